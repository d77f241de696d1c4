"""Patient and duplicate detection: which samples must stay on one side of every split."""
