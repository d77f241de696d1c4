"""Observed and predicted curves of risk groups: survival, or cumulative incidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from elmtorch.report.figures.base import COLORS, get_line_style, get_marker
from elmtorch.report.figures.layout import add_legend, add_panel, compute_legend_height, label_axes

RISK_GROUP_NAMES = ("Lowest third of risk", "Middle third", "Highest third")


class RiskGroup(NamedTuple):
    """The test samples in one tertile of predicted risk.

    Attributes:
        name: One of ``RISK_GROUP_NAMES``.
        follow_up_times: ``[samples]`` times to the event or to censoring.
        step_times: ``[steps]`` times at which the observed curve may change, from 0.
        observed: ``[steps]`` values of the observed curve from each of those times.
        predicted: ``[times]`` mean predictions at ``Survival.times``.
        ends_in_censoring: Whether the observed curve is undefined after its last step.
    """

    name: str
    follow_up_times: np.ndarray
    step_times: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    ends_in_censoring: bool


def plot_risk_groups(
    groups_by_model: dict[str, list[RiskGroup]], times: Sequence[float], is_incidence: bool
) -> Figure:
    """Plot each risk group's observed curve as a line, and its predictions as markers.

    Args:
        groups_by_model: The risk groups for each panel, by model name.
        times: The times of ``RiskGroup.predicted``.
        is_incidence: Whether the curves are cumulative incidences, and not survival probabilities.
    """
    max_value = max(
        max(group.predicted.max(), group.observed[group.step_times <= times[-1]].max())
        for groups in groups_by_model.values()
        for group in groups
    )
    figure_height = 3.55 + compute_legend_height(len(RISK_GROUP_NAMES))
    figure = Figure(figsize=(3.5 * len(groups_by_model), figure_height))
    for panel_index, (model_name, groups) in enumerate(groups_by_model.items()):
        left = 0.75 + 3.5 * panel_index
        axes = add_panel(figure, left=left, top=0.35, width=2.6, height=2.6, title=model_name)
        handles = []
        for index, group in enumerate(groups):
            handles += axes.step(group.step_times, group.observed, where="post", **get_line_style(index))
            axes.plot(
                times,
                group.predicted,
                get_marker(index),
                color=COLORS[index],
                markerfacecolor="none",
                markeredgewidth=0.7,
            )
        axes.set(xlim=(0, 1.03 * times[-1]), ylim=(0, 1.02 * max_value or 1))
        axes.locator_params("x", nbins=5)
        label_axes(axes, "Time", "Cumulative incidence" if is_incidence else "Survival probability")
        add_legend(axes, handles, [group.name for group in groups])
    return figure
