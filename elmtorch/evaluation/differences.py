"""The pairs of models whose difference a study reports."""

from collections.abc import Mapping
from itertools import combinations
from math import inf, isnan
from typing import Any

from elmtorch.evaluation.records import ModelResults, StudyRecord
from elmtorch.evaluation.statistics import Interval
from elmtorch.metrics.base import Metric
from elmtorch.outcomes import Outcome

# Reported beside the primary metric: they have a better direction, and depend on no decision threshold.
_COMPARED_METRIC_NAMES = (
    "horizon_auc",
    "weighted_kappa",
    "mae",
    "brier",
    "horizon_brier",
    "integrated_brier",
)


def list_compared_metrics(outcome: Outcome) -> dict[str, Metric]:
    """Return the metrics, other than the primary one, in which a study reports differences.

    Args:
        outcome: The outcome of the study.
    """
    metrics = {**outcome.fold_metrics, **outcome.secondary_metrics}
    return {name: metrics[name] for name in _COMPARED_METRIC_NAMES if name in metrics}


def list_model_pairs(study: StudyRecord) -> list[tuple[str, str]]:
    """Return each pair as the name of a model, and of the baseline whose score is subtracted.

    These are the pairs that have different inputs, or that include the reference model. Without any, each
    model is paired with the first.

    Args:
        study: The study of one data set.
    """
    models = list(study.compared_models.values())
    ranked_models = sorted(models, key=_count_inputs)  # a stable sort, which puts each baseline first
    pairs = [
        (model.name, baseline.name)
        for baseline, model in combinations(ranked_models, 2)
        if _get_inputs(model) != _get_inputs(baseline)
        or study.analysis.reference in (model.name, baseline.name)
    ]
    return pairs or [(model.name, models[0].name) for model in models[1:]]


def describe_input_differences(
    study: StudyRecord, differences: Mapping[tuple[str, str], Interval]
) -> list[str]:
    """Return a sentence for each difference between two models that have different inputs.

    Args:
        study: The study of one data set.
        differences: The difference of each pair of ``list_model_pairs``.
    """
    return [
        f"{study.primary_metric.title} of {name} minus {baseline}: {mean:+z.3f} (95% interval {low:+z.3f} to "
        f"{high:+z.3f})."
        for (name, baseline), (mean, low, high) in differences.items()
        if _get_inputs(study.models[name]) != _get_inputs(study.models[baseline]) and not isnan(low)
    ]


def _get_inputs(model: ModelResults) -> list[Any]:
    features = model.settings.get("features", model.samples.schema.sources)
    return [features, *map(model.settings.get, ("score", "only", "images"))]


def _count_inputs(model: ModelResults) -> float:
    """Return the sort key: 0 for a clinical score, infinite with images and columns, else the columns."""
    if model.settings.get("score"):
        return 0
    modality = model.settings.get("only")
    if model.samples.schema.is_fused and modality is None:
        return inf
    return len(model.settings.get("features", model.samples.schema.sources))
