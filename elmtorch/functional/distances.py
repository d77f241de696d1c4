"""Distances from a linear subspace, by which a model detects out-of-distribution images."""

from torch import Tensor

# The buffers in which a model stores `mean`, `std` and `axes`. Model files hold these names.
SUBSPACE_BUFFER_NAMES = "familiar_mean", "familiar_spread", "familiar_axes"


def compute_subspace_distances(x: Tensor, mean: Tensor, std: Tensor, axes: Tensor) -> Tensor:
    """Compute the squared distance ``[rows]`` of each standardized row from the span of ``axes``.

    Args:
        x: ``[rows, columns]``.
        mean: The mean ``[columns]`` to subtract.
        std: The standard deviation ``[columns]`` to divide by.
        axes: An orthonormal basis ``[columns, components]`` of the subspace.
    """
    standardized = (x - mean) / std
    squared_norms = (standardized * standardized).sum(dim=1)
    squared_projection_norms = (standardized @ axes).square().sum(dim=1)
    return squared_norms - squared_projection_norms
