"""Ranking of models across data sets: Demsar (2006), "Statistical comparisons of classifiers", JMLR 7."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from elmtorch.evaluation.statistics.intervals import ALPHA
from elmtorch.evaluation.statistics.verdict import format_name_list, format_p_value


@dataclass(kw_only=True)
class Ranking:
    """The result of Friedman's test and Nemenyi's post hoc test. The fields are keys of ``results.json``.

    Attributes:
        ranks: The mean rank of each model, best (lowest) first.
        p: The p-value of the hypothesis that all models perform equally.
        critical_difference: Two mean ranks differ significantly if they are further apart than this.
        winner: The model that ranks significantly better than every other, or None.
        headline: The conclusion, in one sentence.
        detail: The evidence for the conclusion.
    """

    ranks: dict[str, float]
    p: float
    critical_difference: float
    winner: str | None
    headline: str
    detail: str

    @property
    def text(self) -> str:
        """The headline followed by the detail."""
        return f"{self.headline} {self.detail}"


def friedman(scores: Mapping[str, ArrayLike]) -> Ranking:
    """Rank two or more models with Friedman's test and Nemenyi's critical difference.

    Args:
        scores: For each model name, the scores on the same data sets ``[data sets]``. Higher is better.
    """
    from scipy import stats  # slow to import, and a study of one data set does not need it

    score_matrix = np.array(list(scores.values()), dtype=float)
    model_count, dataset_count = score_matrix.shape
    p_value = _compute_friedman_p_value(score_matrix)
    mean_ranks = stats.rankdata(-score_matrix, axis=0).mean(axis=1).tolist()
    ranks = dict(sorted(zip(scores, mean_ranks, strict=True), key=itemgetter(1)))
    quantile = stats.studentized_range.ppf(1 - ALPHA, model_count, np.inf)
    critical_difference = float(quantile * np.sqrt(model_count * (model_count + 1) / (12 * dataset_count)))

    leader, *other_names = ranks
    tied_names = [name for name in other_names if ranks[name] - ranks[leader] <= critical_difference]
    if p_value >= ALPHA:
        conclusion = "the models cannot be told apart"
    elif tied_names:
        conclusion = f"{leader} leads, but cannot be told apart from {format_name_list(tied_names)}"
    else:
        conclusion = f"{leader} ranks ahead of every other model"
    evidence = f"{ranks[leader]:.2f} (Friedman's test, {format_p_value(p_value)})"
    return Ranking(
        ranks=ranks,
        p=p_value,
        critical_difference=critical_difference,
        winner=leader if p_value < ALPHA and not tied_names else None,
        headline=f"Across {dataset_count} data sets {conclusion}.",
        detail=f"{leader} has the best mean rank, {evidence}.",
    )


def _compute_friedman_p_value(score_matrix: np.ndarray) -> float:
    """Test the rows of ``score_matrix`` ``[models, data sets]`` for any difference."""
    from scipy import stats

    if not np.ptp(score_matrix, axis=0).any():
        return 1.0
    if len(score_matrix) > 2:
        return float(stats.friedmanchisquare(*score_matrix).pvalue)
    # For two models Friedman's test is the sign test, whose exact form is valid for few data sets.
    first_scores, second_scores = score_matrix
    win_count = int((first_scores > second_scores).sum())
    untied_count = int((first_scores != second_scores).sum())
    return float(stats.binomtest(win_count, untied_count).pvalue)
