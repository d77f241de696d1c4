"""The calculator: one offline HTML page that computes a table model's prediction for one patient."""
