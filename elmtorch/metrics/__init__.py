"""Metrics of held-out predictions, as functions of NumPy arrays."""
