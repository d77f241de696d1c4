"""Approximate nearest-neighbor search in near-linear time, and statistics of neighbor distances."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

NEIGHBOR_COUNT = 32  # the farther neighbors estimate the density of unrelated samples
TREE_COUNT = 3  # a pair that one tree separates mostly shares a block in another
_DIRECTION_SAMPLE_SIZE = 128


def subsample_columns(values: np.ndarray, max_columns: int) -> np.ndarray:
    """Return evenly spaced columns of a matrix.

    Args:
        values: The matrix ``[rows, columns]``.
        max_columns: The largest number of columns to return.
    """
    column_count = values.shape[1]
    if column_count <= max_columns:
        return values
    return values[:, np.arange(max_columns) * column_count // max_columns]


def subsample_rows(values: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a view of evenly spaced rows of a matrix.

    Args:
        values: The matrix ``[rows, columns]``.
        max_rows: The largest number of rows to return.
    """
    return values[:: len(values) // max_rows + 1]


def iter_tree_blocks(vectors: Tensor, block_size: int, seed: int) -> Iterator[Tensor]:
    """Yield the row indices of each leaf of a random projection tree. Close vectors mostly share a leaf.

    Args:
        vectors: The points ``[samples, dimensions]``.
        block_size: The largest number of indices in a leaf.
        seed: Selects the tree.
    """
    generator = torch.Generator().manual_seed(seed)
    stack = [torch.arange(len(vectors))]
    while stack:
        indices = stack.pop()
        if len(indices) <= block_size:
            yield indices
            continue
        sample = vectors[indices[torch.randint(len(indices), [_DIRECTION_SAMPLE_SIZE], generator=generator)]]
        sample = sample - sample.mean(0)
        direction = torch.randn(len(sample), generator=generator).to(sample) @ sample
        # One power iteration favors a high-variance direction, which separates fewer neighbors.
        direction = sample.T @ (sample @ direction)
        node_vectors = vectors if len(indices) == len(vectors) else vectors.index_select(0, indices)
        order = (node_vectors @ direction).numpy().argpartition(len(indices) // 2)
        stack += [indices[half] for half in torch.from_numpy(order).tensor_split(2)]


def iter_forest_blocks(vectors: Tensor, block_size: int) -> Iterator[Tensor]:
    """Yield the leaves of ``TREE_COUNT`` random projection trees, or one block if all vectors fit in it.

    Args:
        vectors: The points ``[samples, dimensions]``.
        block_size: The largest number of indices in a leaf.
    """
    for seed in range(TREE_COUNT if len(vectors) > block_size else 1):
        yield from iter_tree_blocks(vectors, block_size, seed)


def find_nearest_neighbors(vectors: Tensor, neighbor_count: int) -> tuple[Tensor, Tensor]:
    """Return the Euclidean distances and indices ``[samples, neighbor_count]``, nearest first.

    Args:
        vectors: The points ``[samples, dimensions]``. A point is not its own neighbor.
        neighbor_count: The number of neighbors of each point; less than ``samples``.
    """
    vectors = vectors - vectors.mean(0)
    squared_norms = vectors.square().sum(1)
    scores = torch.addmm(squared_norms, vectors, vectors.T, alpha=-2).fill_diagonal_(torch.inf)
    scores, neighbors = scores.topk(neighbor_count, largest=False)
    return (scores + squared_norms[:, None]).clamp_(min=0).sqrt_(), neighbors


def find_mutual_pairs(neighbors: Tensor, is_selected: Tensor) -> Tensor:
    """Return the index pairs ``[2, pairs]`` in which each sample selects the other.

    Args:
        neighbors: Each sample's neighbor indices ``[samples, neighbors]``.
        is_selected: A mask of ``neighbors``, of the same shape.
    """
    first, rank = is_selected.nonzero().T
    second = neighbors[first, rank]
    is_mutual = ((neighbors[second] == first[:, None]) & is_selected[second]).any(1)
    return torch.stack([first, second])[:, is_mutual & (first < second)]


def estimate_intrinsic_dimension(distances: Tensor) -> float:
    """Return the exponent by which the neighbor count grows with distance (Levina and Bickel, 2004).

    Args:
        distances: Ascending neighbor distances ``[samples, neighbors]``. Only the farther half is used,
            since the nearer half may be near-duplicates.
    """
    start = distances.shape[1] // 2
    log_ratios = distances[:, start:].clamp(min=1e-12).log().diff()
    inverse_dimensions = (log_ratios * torch.arange(start + 1, distances.shape[1])).mean(1)
    return 1 / max(float(inverse_dimensions.median()), 1e-3)


def select_discoveries(p_values: np.ndarray, false_discovery_rate: float) -> np.ndarray:
    """Return a mask of the hypotheses that the Benjamini-Hochberg procedure rejects.

    SciPy's version would add the import of ``scipy.stats`` to every read of a data set.

    Args:
        p_values: One p-value for each hypothesis ``[hypotheses]``.
        false_discovery_rate: The expected fraction of false discoveries.
    """
    ordered = np.sort(p_values)
    is_rejected = ordered <= false_discovery_rate * np.arange(1, len(ordered) + 1) / len(ordered)
    return p_values <= ordered[is_rejected].max(initial=-1)
