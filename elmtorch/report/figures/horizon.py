"""The calibration plot and the decision curves of survival models at a horizon."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from elmtorch.evaluation.horizon_curves import CalibrationBin
from elmtorch.evaluation.smooth_calibration import SmoothCurve
from elmtorch.evaluation.statistics import Interval
from elmtorch.report.figures.base import COLORS, DARK_GRAY, LIGHT_GRAY, TEXT_COLOR, get_line_style
from elmtorch.report.figures.layout import add_legend, add_panel, compute_legend_height, label_axes
from elmtorch.report.figures.probability_curves import draw_band

_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_HEIGHT = 0.12  # as a fraction of the axis, below its zero
_MAX_PLOTTED_QUANTILE = 0.99  # of the predicted risks; a few extreme ones would shrink the rest of the plot


def plot_calibration_bins(
    bins_by_model: dict[str, list[CalibrationBin]],
    curves_by_model: dict[str, SmoothCurve],
    risks_by_model: dict[str, np.ndarray],
    horizon_text: str,
) -> Figure:
    """Plot the observed against the expected risk, above a histogram of the predicted risks.

    Args:
        bins_by_model: The points of each panel, by model name.
        curves_by_model: The smooth curve of each panel, by model name.
        risks_by_model: ``[samples]`` predicted risks, by model name.
        horizon_text: The formatted horizon.
    """
    upper_limits = [np.quantile(risks, _MAX_PLOTTED_QUANTILE) for risks in risks_by_model.values()]
    for bins in bins_by_model.values():
        upper_limits += [point.observed_risk.high for point in bins]
    limit = min(1.05 * float(np.nanmax(upper_limits)), 1) or 1
    figure = Figure(figsize=(3.5 * len(bins_by_model), 3.8))
    for panel_index, (model_name, bins) in enumerate(bins_by_model.items()):
        left = 0.75 + 3.5 * panel_index
        axes = add_panel(figure, left=left, top=0.35, width=2.6, height=2.9, title=model_name)
        counts, edges = np.histogram(
            risks_by_model[model_name].clip(max=limit), _HISTOGRAM_BIN_COUNT, (0, limit)
        )
        baseline = -1.15 * _HISTOGRAM_HEIGHT * limit
        heights = _HISTOGRAM_HEIGHT * limit * counts / counts.max()
        axes.stairs(baseline + heights, edges, baseline=baseline, fill=True, color=LIGHT_GRAY)
        axes.plot([0, limit], [0, limit], color=TEXT_COLOR, linewidth=0.7)
        curve = curves_by_model[model_name]
        draw_band(axes, curve.predicted, curve.low, curve.high, COLORS[panel_index])
        axes.plot(curve.predicted, curve.observed, color=COLORS[panel_index])
        expected = [point.expected_risk for point in bins]
        observed, lows, highs = zip(*(point.observed_risk for point in bins), strict=True)
        axes.vlines(expected, lows, highs, color=COLORS[panel_index], linewidth=0.9)
        axes.plot(expected, observed, "o", color=COLORS[panel_index])
        ticks = [tick for tick in axes.xaxis.get_major_locator().tick_values(0, limit) if 0 <= tick <= limit]
        axes.set(
            xticks=ticks, yticks=ticks, xlim=(-0.02 * limit, 1.02 * limit), ylim=(baseline, 1.02 * limit)
        )
        label_axes(axes, f"Predicted risk at {horizon_text}", "Observed risk")
    return figure


def plot_net_benefits(
    thresholds: np.ndarray,
    benefits_by_model: dict[str, list[Interval]],
    treat_all: Sequence[Interval],
    marked_thresholds: Sequence[float],
) -> Figure:
    """Plot each model's net benefit, with a confidence band for the first.

    Args:
        thresholds: The threshold probabilities, in increasing order.
        benefits_by_model: The net benefit at each threshold, by model name.
        treat_all: The net benefit of treating every sample, at each threshold.
        marked_thresholds: The positions of dotted lines.
    """
    figure = Figure(figsize=(5.2, 3.3 + compute_legend_height(len(benefits_by_model) + 2)))
    axes = add_panel(figure, left=0.75, top=0.1, width=4.2, height=2.65)
    _, lows, highs = np.transpose(next(iter(benefits_by_model.values())))
    draw_band(axes, thresholds, lows, highs, COLORS[0])
    for threshold in marked_thresholds:
        axes.axvline(threshold, color=DARK_GRAY, linewidth=0.8, linestyle=":")
    handles = []
    for index, benefits in enumerate(benefits_by_model.values()):
        handles += axes.plot(thresholds, [benefit.mean for benefit in benefits], **get_line_style(index))
    treat_all_means = [benefit.mean for benefit in treat_all]
    handles += axes.plot(thresholds, np.zeros(len(thresholds)), color=TEXT_COLOR, linewidth=0.7)
    handles += axes.plot(thresholds, treat_all_means, "--", color=TEXT_COLOR, linewidth=0.7)
    max_benefit = np.nanmax([*highs, *treat_all_means, thresholds[0]])
    axes.set(xlim=(0, thresholds[-1]), ylim=(-0.2 * max_benefit, 1.05 * max_benefit))
    label_axes(axes, "Threshold probability", "Net benefit")
    add_legend(axes, handles, [*benefits_by_model, "Treat none", "Treat all"])
    return figure
