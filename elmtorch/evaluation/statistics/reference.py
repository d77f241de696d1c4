"""Comparison of one prespecified reference model with every other model.

Holm's correction then covers one test for each other model instead of every pair, which has more power.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elmtorch.evaluation.statistics.hypothesis_tests import Difference, holm
from elmtorch.evaluation.statistics.intervals import ALPHA
from elmtorch.evaluation.statistics.verdict import format_name_list

_VERBS_BY_SIGN = {1: "beats", -1: "loses to", 0: "cannot be told apart from"}


@dataclass(kw_only=True)
class ReferenceComparison:
    """The tests of the reference model against each other model.

    Attributes:
        reference: The name of the reference model.
        differences: For each other model, the difference in score. Positive favors the reference.
        p: For each other model, the two-sided, Holm-adjusted p-value.
        test: The name of the hypothesis test.
        text: The conclusion, in one sentence.
    """

    reference: str
    differences: dict[str, float]
    p: dict[str, float]
    test: str
    text: str

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in ``results.json``."""
        return {
            "reference": self.reference,
            "leads": self.differences,
            "p": self.p,
            "test": self.test,
            "text": self.text,
        }


def judge_reference(
    reference: str, differences: Mapping[str, Difference], test_name: str
) -> ReferenceComparison:
    """Apply Holm's correction to the tests of a reference model, and state the conclusion.

    Args:
        reference: The name of the reference model.
        differences: For each other model, the unadjusted test result. A positive mean favors the reference.
        test_name: The name of the test that produced ``differences``.
    """
    adjusted_p_values = holm([difference.p for difference in differences.values()])
    p_values = dict(zip(differences, adjusted_p_values.tolist(), strict=True))
    mean_differences = {name: difference.mean for name, difference in differences.items()}
    signs = {name: np.sign(mean) if p_values[name] < ALPHA else 0 for name, mean in mean_differences.items()}
    clauses = []
    for sign, verb in _VERBS_BY_SIGN.items():
        if names := [name for name in signs if signs[name] == sign]:
            clauses.append(f"{verb} {format_name_list(names, max_count=len(names))}")
    return ReferenceComparison(
        reference=reference,
        differences=mean_differences,
        p=p_values,
        test=test_name,
        text=f"{reference}, tested against each other model, {'; '.join(clauses)}.",
    )
