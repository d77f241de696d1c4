"""The decision curves of a binary classification, over the clinically relevant thresholds."""

from collections.abc import Sequence

import numpy as np

from elmtorch.evaluation.net_benefit import estimate_net_benefit, select_thresholds
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.statistics import Interval
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.probability_curves import Curve, plot_decision_curves
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_TABULATED_THRESHOLDS = slice(4, None, 5)  # every fifth is a round value


def build_decision_blocks(models: list[ModelResults], declared_thresholds: Sequence[float]) -> OptionalBlocks:
    """Build the chart and a table of its values. Without a positive class there are none.

    Args:
        models: The models, best first.
        declared_thresholds: The setting ``thresholds``.
    """
    samples = models[0].samples
    positive = samples.schema.positive
    if positive is None:
        return []
    test_indices = np.concatenate([split.test for split in models[0].splits])
    is_positive = samples.labels[test_indices] == positive
    groups = samples.groups[test_indices]
    prevalence = float(is_positive.mean())
    thresholds = select_thresholds(prevalence, declared_thresholds)
    benefits_by_model = {}
    for model in models:
        risks = np.concatenate([fold.predictions["probabilities"][:, positive] for fold in model.folds])
        benefits_by_model[model.name] = estimate_net_benefit(is_positive, risks, groups, thresholds)
    treat_all = estimate_net_benefit(is_positive, np.ones(len(groups)), groups, thresholds)

    figure = plot_decision_curves(
        {name: Curve(thresholds, benefits[:, 0]) for name, benefits in benefits_by_model.items()},
        prevalence,
        treat_all=Curve(thresholds, treat_all[:, 0]),
        band=benefits_by_model[models[0].name][:, 1:],
        marked_thresholds=declared_thresholds,
    )
    range_note = (
        "Dotted lines mark the declared thresholds."
        if declared_thresholds
        else "The range follows the prevalence, unless thresholds are declared."
    )
    caption = (
        f"The net benefit of treating at or above each threshold, at this prevalence ({prevalence:.1%}), "
        f"with "
        f"the pointwise 95% band of {models[0].name}. A model helps where it is above both black lines. "
        f"{range_note}"
    )
    is_tabulated = np.isin(thresholds, declared_thresholds or thresholds[_TABULATED_THRESHOLDS])
    columns = [ReportColumn("Threshold", thresholds[is_tabulated].tolist(), "{:g}".format)]
    for name, benefits in [*benefits_by_model.items(), ("Treat all", treat_all)]:
        intervals = [Interval(*row) for row in benefits[is_tabulated].tolist()]
        columns.append(ReportColumn(name, intervals, "{:z.3f}".format))
    table_caption = (
        "True positives per sample, less false positives weighted by the odds of the threshold (Vickers and "
        "Elkin, 2006). The 95% intervals sum the variance by patient, and treat the fitted models as fixed."
    )
    return [
        Chart("decision", "Decision curves", figure, caption),
        ReportTable("decision", "Net benefit", columns, table_caption, is_collapsed=not declared_thresholds),
    ]
