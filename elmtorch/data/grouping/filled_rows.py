"""Rows of a time series whose gaps were filled by carrying a value forward or by linear interpolation.

A filled row repeats its patient's measurements, so it is grouped with the rows that it was computed from.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from elmtorch.data.grouping.neighbors import (
    find_nearest_neighbors,
    iter_forest_blocks,
    select_discoveries,
    subsample_columns,
    subsample_rows,
)

MAX_COLUMNS = 64
SAMPLE_SIZE = 1024
MIN_FILLED_FRACTION = 0.1  # of the rows; a table with fewer filled rows is not treated as a time series
MAX_EXPECTED_MATCHES = 0.01  # unrelated rows expected to fit as well as a filled row does
FALSE_DISCOVERY_RATE = 0.15  # of the weaker links between consecutive rows of a time series
MIDPOINT_NEIGHBOR_COUNT = 8  # the neighbors among which the two ends of a midpoint are searched
MAX_MIDPOINT_OFFSET = 0.03  # as a fraction of the segment; rounding moves a midpoint less
_CHUNK_SIZE = 8192


class LineFit(NamedTuple):
    """How well rows are explained by the line between two other rows. Each field is ``[rows]``.

    Attributes:
        is_filled: Whether the cells on the line hold most of the row's information, and chance is excluded.
        uses_end: Whether the row differs from the line's start, as a carried-forward row does not.
    """

    is_filled: np.ndarray
    uses_end: np.ndarray


class FillDetector:
    """Tests rows against pairs of other rows, up to the resolution of each column.

    Args:
        values: The encoded features ``[rows, columns]`` in file order; NaN is a missing value.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = subsample_columns(values, MAX_COLUMNS)
        sample = subsample_rows(self.values, 4 * SAMPLE_SIZE).astype(np.float64)
        self.sorted_columns = np.sort(sample.T)
        gaps = np.diff(self.sorted_columns)
        resolution = np.min(gaps, axis=1, where=gaps > 0, initial=np.inf)
        magnitude = np.max(np.abs(sample), axis=0, where=np.isfinite(sample), initial=0)
        rounding_error = 4 * np.finfo(np.float32).eps * magnitude + np.finfo(np.float32).tiny
        self.tolerance = np.nan_to_num(resolution, posinf=0) + rounding_error
        self.scale = np.sum(gaps, axis=1, where=gaps > 0) + self.tolerance  # each column's range
        self.min_evidence = np.log(len(values) / MAX_EXPECTED_MATCHES)

    def fit_consecutive(self, rows: np.ndarray) -> LineFit:
        """Test whether rows were carried forward from the previous row, or interpolated up to the next.

        Args:
            rows: The indices of the rows to test ``[rows]``; none is 0.
        """
        triples = np.stack([rows - 1, rows, np.minimum(rows + 1, len(self.values) - 1)])
        chunks = np.array_split(triples, len(rows) // _CHUNK_SIZE + 1, axis=1)
        fits = [self._fit_chunk(*self.values[chunk].astype(np.float64)) for chunk in chunks]
        return LineFit(*map(np.concatenate, zip(*fits, strict=True)))

    def find_midpoints(self, rows: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the rows that lie halfway between two of their neighbors, as on a regular time grid.

        Args:
            rows: The indices of the rows to test ``[rows]``.
            neighbors: The indices of each row's nearest neighbors ``[rows, neighbors]``.

        Returns:
            A mask ``[rows]`` of the midpoints, and the indices ``[2, rows]`` of the best two neighbors.
        """
        offsets = (self.values[neighbors] - self.values[rows, None]) / self.scale
        offsets = np.nan_to_num(offsets)
        ranks = np.stack(np.triu_indices(neighbors.shape[1], 1))
        best = np.abs(offsets[:, ranks[0]] + offsets[:, ranks[1]]).sum(axis=-1).argmin(axis=1)
        ends = neighbors[np.arange(len(rows)), ranks[:, best]]
        start, end = self.values[ends].astype(np.float64)
        residuals = (self.values[rows] - (start + end) / 2) / self.tolerance
        spans = (end - start) / self.tolerance
        # The neighbors were chosen for being close, so only the position between them is evidence.
        information = np.log(np.fmax(np.abs(spans) / 2, 1))
        is_match = np.abs(residuals) <= 1
        evidence = (information * is_match).sum(axis=1)
        is_midpoint = evidence > np.log(ranks.shape[1] / MAX_EXPECTED_MATCHES)
        is_midpoint &= 2 * evidence > information.sum(axis=1)
        # Coarse cells match over a wide range of positions, which their least-squares estimate narrows.
        projections = np.sum(residuals * spans, axis=1, where=is_match)
        is_midpoint &= np.abs(projections) < MAX_MIDPOINT_OFFSET * np.sum(spans**2, axis=1, where=is_match)
        return is_midpoint, ends

    def _fit_chunk(self, start: np.ndarray, row: np.ndarray, end: np.ndarray) -> LineFit:
        information = self._compute_information(row)
        offsets = row - start
        spans = end - start
        with np.errstate(all="ignore"):
            ratios = np.where(np.abs(spans) > self.tolerance, offsets / spans, np.nan)
        # The median of each row's ratios, with NaN sorted last.
        middle = np.isfinite(ratios).sum(axis=1, keepdims=True) // 2
        position = np.take_along_axis(np.sort(ratios), middle.clip(max=ratios.shape[1] - 1), axis=1)
        position = np.where((position > 0) & (position < 1), position, 0)
        carried = information * (np.abs(offsets) <= self.tolerance)
        interpolated = information * (np.abs(offsets - position * spans) <= self.tolerance)
        carried_evidence = carried.sum(axis=1)
        # One cell only determines the position on the line.
        interpolated_evidence = interpolated.sum(axis=1) - interpolated.max(axis=1)
        evidence = np.maximum(carried_evidence, interpolated_evidence)
        is_filled = (evidence > self.min_evidence) & (2 * evidence > information.sum(axis=1))
        return LineFit(is_filled, interpolated_evidence > carried_evidence)

    def _compute_information(self, rows: np.ndarray) -> np.ndarray:
        """Return the negative log frequency of each cell's value in its column, or 0 if it is missing."""
        counts = [
            column.searchsorted(cells + tolerance, "right") - column.searchsorted(cells - tolerance)
            for column, cells, tolerance in zip(self.sorted_columns, rows.T, self.tolerance, strict=True)
        ]
        frequencies = np.maximum(np.stack(counts, axis=1), 1) / self.sorted_columns.shape[1]
        return np.where(np.isnan(rows), 0, -np.log(frequencies))


def find_filled_row_pairs(
    values: np.ndarray, vectors: Tensor, distinct_rows: np.ndarray, distinct_index: np.ndarray, strict: bool
) -> np.ndarray:
    """Return the index pairs ``[2, pairs]`` of ``vectors`` that are consecutive in a filled time series.

    Args:
        values: The encoded features ``[rows, columns]`` in file order.
        vectors: The distinct rows ``[distinct rows, columns]``, from ``standardize_rows``.
        distinct_rows: An index into ``values`` for each of ``vectors``.
        distinct_index: An index into ``vectors`` for each of ``values``.
        strict: Link a filled row to its sources only, and no other consecutive rows.
    """
    detector = FillDetector(values)
    probed_rows = subsample_rows(np.arange(1, len(values)), SAMPLE_SIZE)
    if detector.fit_consecutive(probed_rows).is_filled.mean() >= MIN_FILLED_FRACTION:
        first_rows = np.flatnonzero(_link_consecutive_rows(detector, vectors, distinct_index, strict))
        return distinct_index[np.stack([first_rows, first_rows + 1])]
    # In any other order of the rows, an interpolated row is halfway between two of its neighbors.
    pairs = [np.empty((2, 0), np.int64)]
    for index, block in enumerate(iter_forest_blocks(vectors, SAMPLE_SIZE)):
        rows = distinct_rows[block.numpy()]
        neighbors = find_nearest_neighbors(vectors[block], MIDPOINT_NEIGHBOR_COUNT)[1]
        is_midpoint, ends = detector.find_midpoints(rows, rows[neighbors.numpy()])
        if index == 0 and is_midpoint.mean() < MIN_FILLED_FRACTION:
            break
        pairs += [distinct_index[np.stack([rows, end])[:, is_midpoint]] for end in ends]
    return np.concatenate(pairs, axis=1)


def _link_consecutive_rows(
    detector: FillDetector, vectors: Tensor, distinct_index: np.ndarray, strict: bool
) -> np.ndarray:
    """Return a mask ``[rows - 1]`` of the rows that have the same patient as the next row."""
    rows = np.arange(1, len(distinct_index))
    fit = detector.fit_consecutive(rows)
    is_linked = fit.is_filled.copy()
    is_linked[1:] |= (fit.is_filled & fit.uses_end)[:-1]
    if strict:
        return is_linked

    def compute_distances(row_pairs: np.ndarray) -> np.ndarray:
        first, second = vectors[distinct_index[row_pairs]]
        return (first - second).norm(dim=1).numpy()

    # The rows are in time order, so other consecutive rows are linked if they are closer than random rows.
    random_pairs = np.random.default_rng(0).integers(len(distinct_index), size=(2, 4 * SAMPLE_SIZE))
    null_distances = np.sort(compute_distances(random_pairs))
    distances = compute_distances(np.stack([rows - 1, rows])[:, ~is_linked])
    p_values = (1 + null_distances.searchsorted(distances, "right")) / (1 + len(null_distances))
    is_linked[~is_linked] = select_discoveries(p_values, FALSE_DISCOVERY_RATE)
    return is_linked
