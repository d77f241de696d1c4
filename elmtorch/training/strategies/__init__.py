"""Algorithms that fit a network to preprocessed data. ``factory.create_strategy`` selects one."""
