"""Tests of whether the samples of a group are more similar than chance allows.

Each sample is compared with its own group and with controls from the groups whose IDs sort next to it.
Adjacent patient IDs are unrelated, whereas adjacent ages or slice numbers are as similar as equal ones,
and so are adjacent rows of a file that is sorted by site or class. None of those passes for a patient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elmtorch.data.grouping.adjacent_slices import compute_detail_vectors
from elmtorch.data.grouping.duplicate_rows import standardize_rows

MAX_VIEW_COLUMNS = 256  # more columns add time and no certainty
VIEW_IMAGE_SIDE = 24
MAX_ANCHORS = 256
MAX_COMPARISONS = 16  # per anchor: in its own group, and on each side of it
SIGNIFICANT_Z = 4.0  # a hundred candidates then pass by chance in less than one data set in 300
MIN_CONSTANT_AGREEMENT = 0.95  # of the pairs in a group; allows for entry errors
MIN_CONSTANT_GAP = 0.5  # standard deviations between adjacent groups; a rounded copy of a column has less
MIN_EXPECTED_TIES = 10  # ties then fail to occur by chance with probability exp(-10)


class Evidence(NamedTuple):
    """What the feature values show about a grouping.

    Attributes:
        similarity: 1 if each sample's nearest neighbor is in its own group, 0 at chance level, and negative
            if the controls are nearer. Columns that the group determines are not counted.
        z_score: The greater of the similarity and the cohesion, in standard errors.
        cohesion: The similarity of a typical member of the group, not the nearest. It is low for a group that
            holds several patients.
        determined_count: The number of columns that the group determines, as a patient determines sex.
        has_visit_column: Whether a column repeats across groups but never within one, as a visit number does.
    """

    similarity: float = 0.0
    z_score: float = 0.0
    cohesion: float = 0.0
    determined_count: int = 0
    has_visit_column: bool = False

    @property
    def is_significant(self) -> bool:
        return self.z_score > SIGNIFICANT_Z


class Comparisons(NamedTuple):
    """The pairs of samples that are compared.

    Attributes:
        anchors: ``[anchors]`` sample indices.
        others: ``[anchors, comparisons]`` the indices of the samples that each is compared with.
        is_member, is_control: Masks of ``others``: those in the anchor's group, and its controls.
    """

    anchors: np.ndarray
    others: np.ndarray
    is_member: np.ndarray
    is_control: np.ndarray


@torch.no_grad()
def compute_views(features: Tensor, thumbnails: Tensor | None = None) -> list[Tensor]:
    """Return the samples as standardized vectors: the ``features``, and the detail of any ``thumbnails``.

    Args:
        features: ``[samples, features]`` values.
        thumbnails: ``[samples, height, width]`` reduced images, or None for a table.
    """
    views = [standardize_rows(features.numpy(force=True), MAX_VIEW_COLUMNS)]
    return views if thumbnails is None else [*views, compute_detail_vectors(thumbnails, VIEW_IMAGE_SIDE)]


def score_grouping(
    views: Sequence[Tensor],
    groups: np.ndarray,
    known_groups: np.ndarray,
    ignored_columns: Sequence[int] = (),
    strata: np.ndarray | None = None,
) -> Evidence:
    """Measure the evidence that a grouping identifies patients.

    Args:
        views: The output of ``compute_views``.
        groups: Each sample's group, numbered from 0 in the order of the IDs.
        known_groups: Samples that share a number here are similar for a known reason, and are not compared.
        ignored_columns: The columns that the groups were read from.
        strata: Each sample's class. Groups that each lie in one class are compared within their class.
    """
    if strata is not None:
        group_strata = np.zeros(groups.max() + 1, strata.dtype)
        group_strata[groups] = strata
        if (group_strata[groups] == strata).all():
            groups = np.argsort(group_strata, kind="stable").argsort()[groups]
        else:
            strata = None
    comparisons = _select_comparisons(groups, known_groups)
    if strata is not None:
        is_same_stratum = strata[comparisons.others] == strata[comparisons.anchors, None]
        comparisons = comparisons._replace(is_control=comparisons.is_control & is_same_stratum)
    return score_comparisons(views, comparisons, ignored_columns)


def score_comparisons(
    views: Sequence[Tensor], comparisons: Comparisons, ignored_columns: Sequence[int] = ()
) -> Evidence:
    """Measure whether anchors are nearer to the members of their groups than to their controls.

    Args:
        views: The output of ``compute_views``. The view with the greatest similarity counts.
        comparisons: The pairs to compare.
        ignored_columns: The columns that the groups were read from.
    """
    is_usable = comparisons.is_member.any(axis=1) & comparisons.is_control.any(axis=1)
    if is_usable.sum() < 2:
        return Evidence()
    is_used = (comparisons.is_member | comparisons.is_control).any(axis=0)
    anchors = torch.from_numpy(comparisons.anchors[is_usable])
    others, is_member, is_control = (
        torch.from_numpy(array[is_usable][:, is_used]) for array in comparisons[1:]
    )
    scores = []
    for vectors in views:
        gaps = (vectors[others] - vectors[anchors, None]).abs_()
        gaps[..., list(ignored_columns)] = 0
        scores.append(_score_gaps(gaps, is_member, is_control))
    return max(scores)


def _select_comparisons(groups: np.ndarray, known_groups: np.ndarray) -> Comparisons:
    generator = np.random.default_rng(0)
    shuffled = generator.permutation(len(groups))
    order = shuffled[np.argsort(groups[shuffled], kind="stable")]
    group_sizes = np.bincount(groups)
    group_starts = group_sizes.cumsum() - group_sizes
    # One anchor per known group, from the groups that hold several known groups.
    first_known = known_groups[order[group_starts.clip(max=len(order) - 1)]]
    is_mixed = np.bincount(groups, known_groups != first_known[groups]) > 0
    positions = generator.permutation(np.flatnonzero(is_mixed[groups[order]]))[: 64 * MAX_ANCHORS]
    first_indices = np.unique(known_groups[order[positions]], return_index=True)[1]
    positions = positions[np.sort(first_indices)][:MAX_ANCHORS]
    anchors = order[positions]
    steps = np.arange(MAX_COMPARISONS)
    starts = group_starts[groups[anchors], None]
    sizes = group_sizes[groups[anchors], None]
    members = order[starts + (positions[:, None] - starts + 1 + steps) % sizes]
    is_member = (steps < sizes - 1) & (known_groups[members] != known_groups[anchors, None])
    control_range = 2 * sizes
    # Each anchor has its own phase, or the anchors of a large group would all share the same few controls.
    phases = generator.random(sizes.shape)
    offsets = ((steps + phases) * np.maximum(control_range / MAX_COMPARISONS, 1)).astype(np.int64)
    control_positions = np.concatenate([starts - 1 - offsets, starts + sizes + offsets], axis=1)
    controls = order.take(control_positions, mode="clip")
    is_control = (
        np.tile(offsets < control_range, 2) & (control_positions >= 0) & (control_positions < len(order))
    )
    return Comparisons(
        anchors,
        np.concatenate([members, controls], axis=1),
        np.pad(is_member, [(0, 0), (0, 2 * MAX_COMPARISONS)]),
        np.pad(is_control, [(0, 0), (MAX_COMPARISONS, 0)]),
    )


def _score_gaps(gaps: Tensor, is_member: Tensor, is_control: Tensor) -> Evidence:
    """Score the ``[anchors, comparisons, columns]`` absolute differences."""
    masks = torch.stack([is_member, is_control])
    weights = (masks / masks.sum(2, keepdim=True) / len(gaps)).flatten(1).to(gaps)
    member_gap, control_gap = weights @ gaps.flatten(0, 1)
    member_ties, control_ties = weights @ (gaps == 0).flatten(0, 1).to(gaps)
    pair_count = len(gaps) / 2  # a pair may be counted from both of its ends
    tie_error = (control_ties * (1 - control_ties) / pair_count).clamp(min=0).sqrt().clamp(min=1 / len(gaps))
    is_constant = (
        (member_ties >= MIN_CONSTANT_AGREEMENT)
        & (member_ties - control_ties > (SIGNIFICANT_Z + 1) * tie_error)  # + 1 for the many columns tested
        & (control_gap >= MIN_CONSTANT_GAP)
    )
    is_visit_column = (member_ties <= (1 - MIN_CONSTANT_AGREEMENT) * control_ties) & (
        control_ties * is_member.sum() / 2 >= MIN_EXPECTED_TIES
    )
    squares = gaps.square_()
    is_variable = control_gap > 0
    determined_count = int(is_constant.sum())
    is_counted = is_variable & ~is_visit_column
    if determined_count <= is_counted.sum() / 2:  # else the constant columns are most of what a model sees
        is_counted &= ~is_constant
    evidence = _rank_distances(squares @ is_counted.to(gaps), is_member, is_control)
    if evidence.is_significant and not determined_count and is_counted.sum() > 1:
        # A code may also determine one column approximately, as a diagnosis does a cost.
        is_counted[(control_gap - member_gap).argmax()] = False
        remaining = _rank_distances(squares @ is_counted.to(gaps), is_member, is_control)
        if remaining.similarity < evidence.similarity / 2:
            evidence = remaining
            determined_count = 1
    return evidence._replace(determined_count=determined_count, has_visit_column=bool(is_visit_column.any()))


def _rank_distances(squared_distances: Tensor, is_member: Tensor, is_control: Tensor) -> Evidence:
    """Compute the similarity from the mid-p-value of the nearest member's rank among the controls."""
    jitter = torch.rand(squared_distances.shape, generator=torch.Generator().manual_seed(0))
    distances = squared_distances.sqrt() + 1e-4 * jitter  # breaks ties
    order = distances.argsort(1)
    is_member = is_member.gather(1, order)
    nearer_controls = is_control.gather(1, order).cumsum(1)
    control_count = is_control.sum(1, keepdim=True)
    member_count = is_member.sum(1, keepdim=True)
    nearest_rank = nearer_controls.gather(1, is_member.byte().argmax(1, keepdim=True))
    draws = torch.arange(distances.shape[1])
    # The probability that the first k samples of a random order are all controls.
    draw_probabilities = (control_count - draws).clamp(min=0) / (control_count + member_count - draws).clamp(
        min=1
    )
    survival = torch.nn.functional.pad(draw_probabilities.cumprod(1), (1, 0), value=1.0)
    excess = float((survival.gather(1, nearest_rank) + survival.gather(1, nearest_rank + 1)).mean() - 1) / 2
    standard_error = (12 * len(distances) / 2) ** -0.5  # uniform variance, with each pair counted twice
    error_rates = (nearer_controls * is_member).sum(1, keepdim=True) / (member_count * control_count)
    cohesion = 1 - 2 * float(error_rates.mean())
    # The variance of a rank-sum statistic is a floor, since that of a few anchors may be zero.
    null_variance = ((member_count + control_count + 1) / (12 * member_count * control_count)).mean()
    cohesion_error = 2 * float(torch.maximum(error_rates.var(), null_variance) / (len(distances) / 2)) ** 0.5
    return Evidence(
        similarity=excess / float(survival[:, 1].mean() / 2),
        z_score=max(excess / standard_error, cohesion / cohesion_error),
        cohesion=cohesion,
    )
