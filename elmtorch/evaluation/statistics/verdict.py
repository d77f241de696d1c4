"""The conclusion of a comparison: whether any model beats chance and the other models.

The leader is selected after the scores are known, so it could have been any model. Holm's correction
therefore covers every model's test against chance, and every pair of models, not only the leader's pairs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import ArrayLike

from elmtorch.evaluation.statistics.estimates import ScoreInfluence, estimate_from_influence
from elmtorch.evaluation.statistics.hypothesis_tests import (
    Difference,
    compare_with_chance,
    compare_with_constant,
    corrected_t_test,
    estimate_difference,
    holm,
    run_t_test,
)
from elmtorch.evaluation.statistics.intervals import ALPHA
from elmtorch.metrics.base import Predictions
from elmtorch.outcomes import Classes, Outcome

# `Outcome.compute_min_variance` applies below two patients of a class in one split. With this fraction, it
# applies below ten in the whole test set.
_NOMINAL_TEST_FRACTION = 0.2


@dataclass(kw_only=True)
class Verdict:
    """The conclusion about the primary metric, such as the AUC. The fields are keys of ``results.json``.

    All p-values are two-sided and Holm-adjusted.

    Attributes:
        headline: The conclusion, in one sentence.
        detail: The evidence for the conclusion.
        leader: The model with the best score, or None if no model has a score.
        winner: The leader, if it is significantly better than chance and than every other model.
        beats_chance: Whether the leader is significantly better than chance.
        tied: The models that do not differ significantly from the leader.
        p_chance: The p-value of each model against the chance level, best model first.
        p_leader: The p-value of each other model against the leader.
    """

    headline: str
    detail: str
    leader: str | None = None
    winner: str | None = None
    beats_chance: bool = False
    tied: list[str] = field(default_factory=list)
    p_chance: dict[str, float] = field(default_factory=dict)
    p_leader: dict[str, float] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The headline followed by the detail."""
        return f"{self.headline} {self.detail}"


def judge_folds(
    scores: Mapping[str, ArrayLike],
    test_share: float,
    min_variance: float = 0.0,
    outcome: type[Outcome] = Classes,
) -> Verdict:
    """Return the verdict on models that were scored on the same resampled splits.

    Args:
        scores: For each model name, the primary metric of each split ``[splits]``.
        test_share: The fraction of the rows that one split tests: 0.2 for five folds.
        min_variance: A lower bound on the variance between splits in the test against chance. A class of two
            or three patients ranks alike in every split, so the observed variance would be too small.
        outcome: The outcome type, which defines the primary metric and its chance level.
    """

    def compare_models(first_name: str, second_name: str) -> Difference:
        return corrected_t_test(scores[first_name], scores[second_name], test_share)

    chance_differences = {
        name: compare_with_constant(split_scores, outcome.chance_level, test_share, min_variance)
        for name, split_scores in scores.items()
    }
    return _build_verdict(chance_differences, compare_models, outcome)


def judge_external(
    outcome: Outcome, labels: np.ndarray, predictions: Mapping[str, Predictions], groups: np.ndarray
) -> Verdict:
    """Return the verdict on fixed models from their predictions for one test set.

    Args:
        outcome: The outcome of the test set.
        labels: The label of each row ``[rows, ...]``.
        predictions: For each model name, its predictions for those rows.
        groups: The group ID of each row ``[rows]``.
    """
    influences = {name: outcome.lead_terms(labels, predictions[name]) for name in predictions}
    return judge_influences(outcome, influences, labels, groups)


def judge_influences(
    outcome: Outcome,
    influences: Mapping[str, ScoreInfluence],
    labels: np.ndarray,
    groups: np.ndarray,
    factors: Mapping[str, float] | None = None,
) -> Verdict:
    """Return the verdict on models from the influence of each test row on their scores.

    Args:
        outcome: The outcome of the test set.
        influences: For each model name, the primary metric and the influence of each row on it ``[rows]``.
        labels: The label of each row ``[rows, ...]``.
        groups: The group ID of each row ``[rows]``.
        factors: For each model name, the factor by which cross-validation increases its variance. A pair of
            models has the larger factor. None if the models are fixed.
    """
    model_factors = factors or dict.fromkeys(influences, 1.0)
    strata = outcome.get_strata(labels)
    case_count = outcome.count_effective_cases(labels, groups).get(outcome.primary_metric_name)
    bounds = outcome.metrics[outcome.primary_metric_name].bounds
    min_variance = (
        outcome.compute_min_variance(labels, groups, _NOMINAL_TEST_FRACTION) * _NOMINAL_TEST_FRACTION
    )

    def compare_models(first_name: str, second_name: str) -> Difference:
        factor = max(model_factors[first_name], model_factors[second_name])
        first = influences[first_name]
        return run_t_test(
            estimate_difference(first, influences[second_name], strata, groups, case_count, factor)
        )

    chance_differences = {}
    for name, score_influence in influences.items():
        estimate = estimate_from_influence(*score_influence, strata, groups, case_count is not None)
        chance_differences[name] = compare_with_chance(
            estimate, outcome.chance_level, case_count, bounds, model_factors[name], min_variance
        )
    return _build_verdict(chance_differences, compare_models, type(outcome))


def format_p_value(p_value: float) -> str:
    """Format ``p_value`` for a sentence, such as "p = 0.031" or "p < 0.001"."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def format_name_list(names: list[str], max_count: int = 4) -> str:
    """Join names for a sentence, such as "A, B and C".

    Args:
        names: One or more names.
        max_count: The maximum number of items. A longer list ends in a count, such as "3 others".
    """
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def _build_verdict(
    chance_differences: dict[str, Difference],
    compare_models: Callable[[str, str], Difference],
    outcome_type: type[Outcome],
) -> Verdict:
    metric = outcome_type.metrics[outcome_type.primary_metric_name]
    chance_level = outcome_type.chance_level
    scores = {
        name: chance_level + difference.mean
        for name, difference in chance_differences.items()
        if np.isfinite(difference.mean)
    }
    if not scores:
        detail = f"No model's {metric.inline_title} is defined on these test rows."
        return Verdict(headline="There is no verdict.", detail=detail)

    sign = -1 if metric.is_loss else 1
    ranked_names = sorted(scores, key=lambda name: -sign * scores[name])
    leader, *other_names = ranked_names
    chance_p_values = holm([chance_differences[name].p for name in ranked_names]).tolist()
    p_chance = dict(zip(ranked_names, chance_p_values, strict=True))
    pair_p_values = holm([compare_models(*pair).p for pair in combinations(ranked_names, 2)]).tolist()
    p_leader = dict(zip(other_names, pair_p_values, strict=False))  # the leader's pairs come first
    tied_names = [name for name in other_names if p_leader[name] >= ALPHA]
    names_above_chance = [
        name for name in ranked_names if sign * (scores[name] - chance_level) > 0 and p_chance[name] < ALPHA
    ]
    beats_chance = leader in names_above_chance

    evidence = (
        f"{metric.format(scores[leader])}, against a chance level of {chance_level:g} "
        f"({format_p_value(p_chance[leader])})"
    )
    if other_names:
        headline, explanation = _describe_comparison(
            leader, tied_names, p_leader, names_above_chance, min(pair_p_values)
        )
        best = "lowest" if metric.is_loss else "highest"
        worst = "highest" if metric.is_loss else "lowest"
        detail = (
            f"{leader} has the {best} {metric.inline_title} of the {len(scores)} models: {evidence}. "
            f"The {worst} is {metric.format(scores[ranked_names[-1]])}. {explanation}"
        )
    else:
        headline = f"{leader} {'does' if beats_chance else 'is not shown to do'} better than chance."
        detail = f"Its {metric.inline_title} is {evidence}."
    return Verdict(
        headline=headline,
        detail=detail,
        leader=leader,
        winner=leader if other_names and beats_chance and not tied_names else None,
        beats_chance=beats_chance,
        tied=tied_names,
        p_chance=p_chance,
        p_leader=p_leader,
    )


def _describe_comparison(
    leader: str,
    tied_names: list[str],
    p_leader: dict[str, float],
    names_above_chance: list[str],
    min_pair_p_value: float,
) -> tuple[str, str]:
    """Return the headline for several models, and a sentence that explains it."""
    if not names_above_chance:
        return "No model is shown to do better than chance.", "The order of the models may be random."
    if leader not in names_above_chance:
        names = format_name_list(names_above_chance)
        explanation = f"The leader's scores vary too much: chance is beaten only by {names}."
        return "There is no clear winner.", explanation
    if not tied_names:
        max_p_value = format_p_value(max(p_leader.values()))
        explanation = f"{leader} beats every other model ({max_p_value} for the closest)."
        return f"{leader} is the best model.", explanation
    if beaten_names := [name for name in p_leader if name not in tied_names]:
        headline = f"{leader} leads, but cannot be told apart from {format_name_list(tied_names)}."
        return headline, f"{leader} beats {format_name_list(beaten_names)}."
    pair_count = comb(len(tied_names) + 1, 2)
    correction = f" after correction for {pair_count} pairwise tests" if pair_count > 1 else ""
    explanation = f"The leader's margin is not statistically significant{correction}."
    if min_pair_p_value < ALPHA:
        return "There is no clear winner.", explanation
    return "The models cannot be told apart.", explanation
