"""Rows that an oversampler, such as SMOTE or ADASYN, interpolated between two patients."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elmtorch.data.grouping.filled_rows import MAX_COLUMNS, MIDPOINT_NEIGHBOR_COUNT, FillDetector
from elmtorch.data.grouping.neighbors import (
    iter_tree_blocks,
    select_discoveries,
    subsample_columns,
    subsample_rows,
)

BLOCK_SIZE = 4096
TREE_COUNT = 6  # a row is detected only if both ends of its line share its block
PROBED_ROW_COUNT = 128  # a block is skipped if this many of its rows include no synthetic row
START_COUNT = 4  # the neighbors that are tried as the start of a row's line; any row may be its end
MAX_LINE_POSITION = 0.98  # a line that ends at the row, or at its copy, explains nothing
MIN_RANK = 3  # in a plane, every row lies near some line

# In standard deviations of a column.
MAX_RESOLUTION = 0.25  # on a coarser grid, rows are collinear by chance
MIN_RESOLUTION = 3e-4  # keeps one column from deciding alone which line fits best
MAX_RESIDUAL = 0.01  # the distance of a row from its line, beyond rounding

INITIAL_FALSE_DISCOVERY_RATE = 0.01
FALSE_DISCOVERY_RATE = 0.1  # once the table is known to be oversampled
MAX_MEASURED_DECIMALS = 4  # no instrument reports more, counted from a small number's first digit
MIN_MIXED_FRACTION = 0.1  # of rounded rows, and of unrounded rows, in a table that has both
MIN_EXCESS_FIT_FRACTION = 0.3  # of unrounded rows that fit a line, above that of rounded rows
MAX_FILLED_FRACTION = 0.3  # of an oversampler's rows, that resemble rows of a time series by chance
_BATCH_SIZE = 16


class _Lines(NamedTuple):
    """The best line from each start, by column: both fields are ``[rows, START_COUNT, columns]``."""

    end_distances: Tensor  # from the row's projection to the nearer end
    residuals: Tensor


def find_synthetic_rows(values: np.ndarray, patient_ids: np.ndarray | None = None) -> np.ndarray:
    """Return a mask ``[rows]`` of the rows that an oversampler interpolated between two other rows.

    Rows of a named patient, imputed rows and rows that were interpolated in time are never synthetic.

    Args:
        values: The encoded features ``[rows, columns]`` in file order; NaN is a missing value.
        patient_ids: Each row's patient ``[rows]``, or None. An empty or missing ID names no patient, and
            neither does a unique one in a column that mostly numbers the rows.
    """
    is_synthetic = np.ones(len(values), bool) if patient_ids is None else ~_find_named_rows(patient_ids)
    if not is_synthetic.any():
        return is_synthetic
    values = subsample_columns(values, MAX_COLUMNS)
    points, resolutions = _standardize_fine_columns(values)
    # A column that is a sum of others fits any line that those fit, so it adds no evidence.
    rank = _estimate_rank(points)
    if rank < MIN_RANK:
        return np.zeros(len(values), bool)
    is_collinear = _find_unrounded_rows(values)
    if not (is_collinear.any() and _fit_lines_as_a_set(points, resolutions, is_collinear)):
        is_collinear = _find_collinear_rows(points, resolutions, rank)
    rows = np.flatnonzero(is_collinear)
    # Rows that a regression imputed from one or two columns lie in a plane of their own.
    if _estimate_rank(points[torch.from_numpy(rows)]) < MIN_RANK or _are_filled_in_time(values, points, rows):
        return np.zeros(len(values), bool)
    return is_synthetic & is_collinear


def _find_named_rows(patient_ids: np.ndarray) -> np.ndarray:
    codes, names = pd.factorize(np.asarray(patient_ids))
    has_id = np.append(names.astype(object) != "", False)[codes]
    is_repeated = has_id & (np.bincount(codes + 1)[codes + 1] > 1)
    return has_id if 2 * is_repeated.sum() > has_id.sum() else is_repeated


def _standardize_fine_columns(values: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the z-scores ``[rows, columns]`` of the finely measured columns, and their resolutions."""
    sample = torch.tensor(subsample_rows(values, BLOCK_SIZE)).double()
    mean = sample.nanmean(0)
    std = (sample - mean).square().nanmean(0).sqrt()
    gaps = sample.sort(0).values.diff(dim=0) / std
    resolutions = torch.cat([gaps.where(gaps > 0, torch.inf), torch.full_like(std, torch.inf)[None]]).amin(0)
    is_row_number = (gaps > 0).all(0) & (sample == sample.round()).all(0)  # assigned after oversampling
    is_fine = (resolutions < MAX_RESOLUTION) & ~is_row_number
    fine_values = values.compress(is_fine.numpy(), axis=1)  # unlike indexing, it gives contiguous rows
    points = torch.from_numpy(fine_values).double().sub_(mean[is_fine]).div_(std[is_fine])
    return points, resolutions[is_fine].clamp(min=1e-6)  # the precision of float32


def _estimate_rank(points: Tensor) -> int:
    sample = points[:BLOCK_SIZE].nan_to_num()
    return int(torch.linalg.matrix_rank(sample - sample.mean(0), rtol=MAX_RESIDUAL)) if sample.numel() else 0


def _find_unrounded_rows(values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows with long decimals in a column where many other rows have short ones."""

    def has_long_decimals(cells: np.ndarray) -> np.ndarray:
        magnitudes = np.abs(cells).clip(1e-30)
        scaled = magnitudes * 10 ** (MAX_MEASURED_DECIMALS - np.floor(np.log10(magnitudes)).clip(max=0))
        return np.abs(scaled - scaled.round()) > scaled * np.finfo(np.float32).eps

    def is_mixed(mask: np.ndarray) -> np.ndarray:
        return np.minimum(mask.mean(axis=0), 1 - mask.mean(axis=0)) >= MIN_MIXED_FRACTION

    is_unrounded = np.zeros(len(values), bool)
    for column in values.T[is_mixed(has_long_decimals(subsample_rows(values, BLOCK_SIZE)))]:
        is_imputed = pd.Series(column).duplicated(keep=False).to_numpy()  # a mean is long, but repeats
        is_unrounded |= has_long_decimals(column) & ~is_imputed
    return is_unrounded & is_mixed(is_unrounded)


def _fit_lines_as_a_set(points: Tensor, resolutions: Tensor, is_unrounded: np.ndarray) -> bool:
    """Return whether the unrounded rows fit lines between rounded rows far more often than those do.

    If integer columns were truncated after oversampling, no single row has enough evidence.
    """
    block = next(iter_tree_blocks(points.nan_to_num(), BLOCK_SIZE, seed=0))
    block = block[torch.randperm(len(block), generator=torch.Generator().manual_seed(0))]
    unrounded = points[block[is_unrounded[block.numpy()]]]
    rounded = points[block[~is_unrounded[block.numpy()]]]
    if min(len(unrounded), len(rounded)) <= 2 * START_COUNT:
        return False

    def compute_fit_fraction(rows: Tensor) -> float:
        lines = _fit_lines(rows[:PROBED_ROW_COUNT], rounded, resolutions)
        is_fit = _compute_excess_residuals(lines, resolutions) < MAX_RESIDUAL
        # A jittered copy is close to a line only because it is close to the line's end.
        is_interior = lines.end_distances.nan_to_num().amax(-1) > 2 * MAX_RESIDUAL
        return float((is_fit & is_interior).any(1).double().mean())

    return compute_fit_fraction(unrounded) - compute_fit_fraction(rounded) > MIN_EXCESS_FIT_FRACTION


def _find_collinear_rows(points: Tensor, resolutions: Tensor, rank: int) -> np.ndarray:
    """Return a mask of the rows that lie between two others more exactly than chance allows."""
    p_values = np.ones(len(points))
    is_certain = np.zeros(len(points), bool)
    for seed in range(TREE_COUNT if len(points) > BLOCK_SIZE else 1):
        for index, block in enumerate(iter_tree_blocks(points, BLOCK_SIZE, seed)):
            if index == TREE_COUNT and (p_values == 1).all():
                return is_certain
            block_points = points[block]
            rows = np.random.default_rng(index).permutation(block.numpy())
            rows = rows[~is_certain[rows]]
            probe = _compute_p_values(points[rows[:PROBED_ROW_COUNT]], block_points, resolutions, rank)
            if select_discoveries(probe, INITIAL_FALSE_DISCOVERY_RATE).any():
                block_p_values = _compute_p_values(points[rows], block_points, resolutions, rank)
                p_values[rows] = np.minimum(p_values[rows], block_p_values)
        is_certain = select_discoveries(p_values, INITIAL_FALSE_DISCOVERY_RATE)
        if is_certain.sum() <= MIN_RANK:  # a single collinear row may be an average that was entered
            return np.zeros(len(points), bool)
    return select_discoveries(p_values, FALSE_DISCOVERY_RATE)


def _are_filled_in_time(values: np.ndarray, points: Tensor, rows: np.ndarray) -> bool:
    """Return whether many of ``rows`` lie between their neighbors in the file, or at a midpoint.

    An oversampler draws both the ends and the position at random, so it seldom produces either.
    """
    rows = subsample_rows(rows, PROBED_ROW_COUNT)
    points = points.nan_to_num()
    batches = points[rows].split(_BATCH_SIZE)
    neighbors = torch.cat(
        [_find_distinct_neighbors(batch, points, MIDPOINT_NEIGHBOR_COUNT) for batch in batches]
    )
    detector = FillDetector(values)
    is_midpoint, _ = detector.find_midpoints(rows, neighbors.numpy())
    is_filled = is_midpoint | detector.fit_consecutive(rows.clip(min=1)).is_filled
    return bool(is_filled.mean() > MAX_FILLED_FRACTION)


def _compute_p_values(rows: Tensor, points: Tensor, resolutions: Tensor, rank: int) -> np.ndarray:
    """Return for each row the probability that a real row fits a line between ``points`` as well."""
    lines = _fit_lines(rows, points, resolutions)
    excess = _compute_excess_residuals(lines, resolutions)
    # A column confirms the line by the factor by which the distance to the nearer end exceeds the tolerance.
    factors = lines.end_distances / (resolutions / 2 + excess[..., None])
    evidence = factors.nan_to_num().clamp(min=1).log().topk(rank).values
    probabilities = (-evidence[..., 1:].sum(-1)).exp()  # one column only determines the position
    best = probabilities.where(excess < MAX_RESIDUAL, 1).amin(1)
    return (best * START_COUNT * len(points)).clamp(max=1).numpy()


def _compute_excess_residuals(lines: _Lines, resolutions: Tensor) -> Tensor:
    """Return the largest residual ``[rows, START_COUNT]`` that rounding does not explain."""
    return (lines.residuals.abs() - resolutions).nan_to_num().amax(-1).clamp(min=0)


def _find_distinct_neighbors(rows: Tensor, points: Tensor, neighbor_count: int) -> Tensor:
    """Return the indices ``[rows, neighbor_count]`` of the nearest points that are not copies of the row."""
    distances = torch.cdist(rows, points)
    distances[distances < MIN_RESOLUTION] = torch.inf
    return distances.topk(min(neighbor_count, len(points)), largest=False).indices


def _fit_lines(rows: Tensor, points: Tensor, resolutions: Tensor) -> _Lines:
    """From each of a row's nearest ``points``, find the segment to another point that passes it closest."""
    weights = 1 / (resolutions + MIN_RESOLUTION)
    imputed_points = points.nan_to_num()
    weighted_points = imputed_points * weights
    squared_norms = weighted_points.square().sum(1)
    segments = []
    for batch in rows.nan_to_num().split(_BATCH_SIZE):
        start_index = _find_distinct_neighbors(batch, imputed_points, START_COUNT)
        starts = weighted_points[start_index]
        offsets = batch[:, None] * weights - starts
        # Each of these is [batch, START_COUNT, points], for the segment from a start to any point.
        products = (offsets @ weighted_points.T).sub_((offsets * starts).sum(-1, keepdim=True))
        squared_lengths = (starts @ weighted_points.T).mul_(-2).add_(squared_norms)
        squared_lengths.add_(squared_norms[start_index][..., None] + 1e-6)
        positions = products.div(squared_lengths).clamp_(min=0)
        explained = products.mul_(positions).masked_fill_(positions > MAX_LINE_POSITION, -1)
        segments.append(torch.stack([start_index, torch.from_numpy(explained.numpy().argmax(-1))]))
    starts, ends = points[torch.cat(segments, dim=1)]
    offsets = rows[:, None] - starts
    spans = ends - starts
    weighted_spans = spans * weights.square()
    positions = (offsets * weighted_spans).nansum(-1, True) / (spans * weighted_spans).nansum(-1, True)
    positions = positions.nan_to_num().clamp(0, 1)
    return _Lines(torch.minimum(positions, 1 - positions) * spans.abs(), offsets - positions * spans)
