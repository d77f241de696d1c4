"""Rows that are rounded or jittered copies of one another, or visits that hardly differ."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elmtorch.data.grouping.neighbors import (
    NEIGHBOR_COUNT,
    estimate_intrinsic_dimension,
    find_mutual_pairs,
    find_nearest_neighbors,
    iter_forest_blocks,
    select_discoveries,
    subsample_columns,
    subsample_rows,
)
from elmtorch.functional.activations import asinh
from elmtorch.utils.parallel import map_in_threads

MAX_COLUMNS = 512  # more columns add time and no evidence
BLOCK_SIZE = 1024
PROBED_BLOCK_COUNT = 16  # the search ends if these blocks average less than one pair
SMALL_GROUP_SIZE = 8  # this many samples may be one patient's in any data set
MIN_ROW_COUNT = 15  # fewer rows give no estimate of the density of unrelated rows
MAX_EXPECTED_MATCHES = 1e-3  # unrelated rows expected to be as close as a pair is, in every column
STATISTICS_SAMPLE_SIZE = 10_000
# Real tables of unrelated patients have at most half of their rows in clusters that pass LENIENT.
MOSTLY_COPIED_FRACTION = 0.65


class ClusterThresholds(NamedTuple):
    """The conditions under which a cluster of rows counts as near-duplicates.

    Attributes:
        max_radius_ratio: The bound on its radius divided by the distance to the next row.
        false_discovery_rate: The expected fraction of accepted clusters that are due to chance.
    """

    max_radius_ratio: float
    false_discovery_rate: float


STRICT = ClusterThresholds(max_radius_ratio=0.6, false_discovery_rate=0.01)
LENIENT = ClusterThresholds(max_radius_ratio=0.85, false_discovery_rate=0.25)


def standardize_rows(values: np.ndarray, max_columns: int = MAX_COLUMNS) -> Tensor:
    """Return float32 vectors ``[rows, columns]`` with unit variance and compressed tails.

    Args:
        values: The encoded features ``[rows, columns]``. NaN is replaced by the column's median.
        max_columns: The largest number of columns to use.
    """
    values = subsample_columns(values, max_columns)
    stride = len(values) // STATISTICS_SAMPLE_SIZE + 1
    sample = torch.tensor(values[::stride], dtype=torch.float64)
    median = sample.nanmedian(0).values
    scale = (sample - median).square().nanmean(0).sqrt()

    def compress_tails(chunk: np.ndarray) -> Tensor:
        return asinh((torch.tensor(chunk) - median) / scale).float().nan_to_num_(0, 0, 0)

    vectors = torch.cat(map_in_threads(compress_tails, np.array_split(values, stride)))  # each fits the cache
    return vectors.div_(vectors[::stride].std(0, correction=0).clamp(min=1e-3))


def find_duplicate_row_pairs(vectors: Tensor, strict: bool = False) -> np.ndarray:
    """Return the index pairs ``[2, pairs]`` of rows that form a small cluster, isolated from other rows.

    A gap must separate the cluster from the next row, so a continuum of similar rows forms no chain.

    Args:
        vectors: Distinct rows ``[rows, columns]`` from ``standardize_rows``.
        strict: Use ``STRICT`` thresholds even if most rows have near-duplicates.
    """
    pairs = [torch.empty(2, 0, dtype=torch.long)]
    if len(vectors) < MIN_ROW_COUNT:
        return pairs[0].numpy()
    sorted_columns = np.sort(subsample_rows(vectors.numpy(), STATISTICS_SAMPLE_SIZE).T)
    for index, block in enumerate(iter_forest_blocks(vectors, BLOCK_SIZE)):
        if index == PROBED_BLOCK_COUNT and torch.cat(pairs, dim=1).shape[1] < PROBED_BLOCK_COUNT:
            break
        pairs.append(block[_find_pairs_in_block(vectors[block], sorted_columns, len(vectors), strict)])
    return torch.cat(pairs, dim=1).numpy()


def _find_pairs_in_block(vectors: Tensor, sorted_columns: np.ndarray, row_count: int, strict: bool) -> Tensor:
    distances, neighbors = find_nearest_neighbors(vectors, min(NEIGHBOR_COUNT, len(vectors) // 3))
    max_size = distances.shape[1] * 3 // 4
    sizes = torch.arange(1, max_size + 1)
    radii = distances[:, :max_size]
    ratios = (radii / distances[:, 1 : max_size + 1].clamp(min=1e-9)).double()
    # Among unrelated rows, ratio ** (dimension * size) is uniform. Real tables are clustered, so the
    # exponent takes the square root of the size.
    p_values = ratios ** (estimate_intrinsic_dimension(distances) * sizes.sqrt()) * sizes

    def select_pairs(thresholds: ClusterThresholds) -> Tensor:
        is_cluster = ratios < thresholds.max_radius_ratio
        if thresholds is STRICT:  # a large cluster that is isolated but not tight is a rare class
            is_tight = radii < thresholds.max_radius_ratio * distances[:, 0].quantile(0.9)
            is_cluster &= (sizes <= SMALL_GROUP_SIZE) | is_tight
        best_p_values, last_ranks = p_values.where(is_cluster, 1).min(1)
        is_discovery = select_discoveries(best_p_values.numpy(), thresholds.false_discovery_rate)
        is_member = torch.arange(neighbors.shape[1]) <= last_ranks[:, None]
        pairs = find_mutual_pairs(neighbors, is_member & torch.from_numpy(is_discovery)[:, None])
        expected_matches = row_count * _estimate_match_probabilities(vectors[pairs].numpy(), sorted_columns)
        return pairs[:, torch.from_numpy(expected_matches < MAX_EXPECTED_MATCHES)]

    lenient_pairs = select_pairs(LENIENT)
    is_mostly_copied = len(lenient_pairs.unique()) > MOSTLY_COPIED_FRACTION * len(vectors)
    if (is_mostly_copied and not strict) or not lenient_pairs.shape[1]:
        return lenient_pairs
    return select_pairs(STRICT)


def _estimate_match_probabilities(pair_vectors: np.ndarray, sorted_columns: np.ndarray) -> np.ndarray:
    """Return the probability that a row of independent columns lies between each pair in every column."""
    probabilities = np.ones(pair_vectors.shape[1])
    if pair_vectors.shape[1]:
        bounds = zip(sorted_columns, pair_vectors.min(axis=0).T, pair_vectors.max(axis=0).T, strict=True)
        for column, lower, upper in bounds:
            between_counts = column.searchsorted(upper, "right") - column.searchsorted(lower, "left")
            probabilities *= np.maximum(between_counts - 1, 1) / len(column)
    return probabilities
