"""The critical-difference diagram of Demsar (2006)."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from elmtorch.evaluation.statistics import Ranking
from elmtorch.report.figures.base import COLORS, DARK_GRAY, TEXT_COLOR
from elmtorch.report.figures.layout import add_panel, compute_label_margin
from elmtorch.report.formatting import shorten_text

_CLIQUE_SPACING = 0.6  # in label rows
_MAX_TICKS = 13


def find_cliques(ranks: Sequence[float], critical_difference: float) -> list[tuple[float, float]]:
    """Return the lowest and highest rank of each maximal set of models that do not differ significantly.

    Args:
        ranks: The mean ranks, in increasing order.
        critical_difference: The largest difference in rank that is not significant.
    """
    low_by_high: dict[float, float] = {}
    for low in ranks:
        members = [rank for rank in ranks if 0 <= rank - low <= critical_difference]
        if len(members) > 1:
            low_by_high.setdefault(max(members), low)  # a later clique with the same end is a subset
    return [(low, high) for high, low in low_by_high.items()]


def plot_critical_difference(ranking: Ranking) -> Figure:
    """Plot each model at its mean rank, with a bar across each clique.

    Args:
        ranking: The mean ranks across data sets, best first.
    """
    model_count = len(ranking.ranks)
    cliques = find_cliques(list(ranking.ranks.values()), ranking.critical_difference)
    # The y axis counts label rows downward. The better half of the models is labeled on the left.
    left_label_count = (model_count + 1) // 2
    first_label_y = _CLIQUE_SPACING * len(cliques) + 1
    max_y = first_label_y + left_label_count
    margin = compute_label_margin(ranking.ranks) + 0.1
    panel_height = 0.22 * max_y
    figure = Figure(figsize=(2 * margin + 4.2, panel_height + 0.85))
    axes = add_panel(figure, left=margin, top=0.75, width=4.2, height=panel_height)
    ticks = range(1, model_count + 1, model_count // _MAX_TICKS + 1)
    axes.set(xlim=(1, model_count), ylim=(max_y, 0), xticks=ticks, yticks=[])
    axes.xaxis.tick_top()
    axes.spines[:].set_visible(False)
    axes.spines["top"].set_visible(True)

    label_gap = (model_count - 1) / 50
    for index, (name, rank) in enumerate(ranking.ranks.items()):
        is_on_left = index < left_label_count
        y = first_label_y + (index if is_on_left else model_count - 1 - index)
        edge_x = 1 if is_on_left else model_count
        axes.plot([rank, rank, edge_x], [0, y, y], color=DARK_GRAY, linewidth=0.8, clip_on=False)
        if is_on_left:
            axes.text(edge_x - label_gap, y, shorten_text(name), ha="right", va="center")
        else:
            axes.text(edge_x + label_gap, y, shorten_text(name), ha="left", va="center")
    for number, clique in enumerate(cliques, start=1):
        y = _CLIQUE_SPACING * number
        axes.plot(clique, [y, y], color=COLORS[0], linewidth=3, clip_on=False)

    scale_bar_end = min(1 + ranking.critical_difference, model_count)
    axes.plot([1, scale_bar_end], [-1.9, -1.9], "|-", color=TEXT_COLOR, clip_on=False)
    axes.text(1, -2.4, f"Critical difference {ranking.critical_difference:.2f}")
    return figure
