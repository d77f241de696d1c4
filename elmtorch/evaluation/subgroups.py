"""One model's scores within each site and each subgroup."""

from typing import NamedTuple

import numpy as np

from elmtorch.evaluation.records import StudyRecord
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.statistics.jackknife import OutOfFoldPredictions
from elmtorch.evaluation.summary import (
    collect_predictions,
    compute_pooled_intervals,
)
from elmtorch.metrics.survival import COMPETING, EVENT
from elmtorch.outcomes import Classes, Multilabel, Outcome, Survival


class SubgroupScores(NamedTuple):
    """The number of distinct samples in a site or subgroup, the interval of each metric, and the events."""

    sample_count: int
    scores: dict[str, Interval]
    event_counts: dict[str, int]


def compute_site_scores(study: StudyRecord, model_name: str) -> dict[str, SubgroupScores]:
    """Return a model's scores by site name. The result is empty unless the study is split by site.

    Args:
        study: The study of one data set.
        model_name: A key of ``study.models``.
    """
    context = study.samples.context
    if context.sites is None:
        return {}
    out_of_fold = collect_predictions(study, model_name)
    return {
        site_name: _score_subset(study.outcome, out_of_fold[out_of_fold.split_indices == split_index])
        for split_index, site_name in enumerate(context.site_names)
    }


def compute_subgroup_scores(study: StudyRecord, model_name: str) -> dict[str, SubgroupScores]:
    """Return a model's scores for each level of each subgroup column, by "column: level".

    Args:
        study: The study of one data set.
        model_name: A key of ``study.models``.
    """
    out_of_fold = collect_predictions(study, model_name)
    scores = {}
    for column_name, sample_levels in study.samples.context.subgroups.items():
        row_levels = sample_levels[out_of_fold.sample_indices]
        for level in sorted(set(row_levels.tolist()), key=_get_level_sort_key):
            scores[f"{column_name}: {level}"] = _score_subset(study.outcome, out_of_fold[row_levels == level])
    return scores


def _get_level_sort_key(level: str) -> tuple[bool, bool, bool, str]:
    """Order the bins of a numeric column from "up to" to "over", with "missing" last."""
    return level == "missing", "up to" not in level, level.startswith("over"), level


def _score_subset(outcome: Outcome, subset: OutOfFoldPredictions) -> SubgroupScores:
    scores = compute_pooled_intervals(outcome, subset)
    _, first_rows = np.unique(subset.sample_indices, return_index=True)
    return SubgroupScores(len(first_rows), scores, _count_events(outcome, subset.labels[first_rows]))


def _count_events(outcome: Outcome, labels: np.ndarray) -> dict[str, int]:
    """Count the events or positives, or else the samples of each class or label, by column title."""
    masks = {}
    if isinstance(outcome, Survival):
        masks["Events"] = labels[:, 1] == EVENT
        if outcome.competing:
            masks["Competing events"] = labels[:, 1] == COMPETING
    elif isinstance(outcome, Multilabel):
        masks = {f"With {name}": labels[:, index] == 1 for index, name in enumerate(outcome.labels)}
    elif isinstance(outcome, Classes) and outcome.positive is not None:
        masks["Events"] = labels == outcome.positive
    elif isinstance(outcome, Classes):
        masks = {f"Class {name}": labels == index for index, name in enumerate(outcome.classes)}
    return {title: int(mask.sum()) for title, mask in masks.items()}
