"""Explanations of a fitted model's predictions."""

from elmtorch.explain.formula import generate_formula
from elmtorch.explain.occlusion import compute_slice_evidence, heat_map
from elmtorch.explain.partial_dependence import effect
from elmtorch.explain.permutation_importance import column_importance
from elmtorch.explain.shapley import contributions

__all__ = [
    "column_importance",
    "compute_slice_evidence",
    "contributions",
    "effect",
    "generate_formula",
    "heat_map",
]
