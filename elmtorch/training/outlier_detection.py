"""Detection of out-of-distribution images by the PCA reconstruction error of their features."""

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.distances import SUBSPACE_BUFFER_NAMES, compute_subspace_distances
from elmtorch.rows import Rows
from elmtorch.splits import assign_folds

MAX_COMPONENTS = 20  # bounds the size of the stored subspace
MIN_GROUPS_PER_COMPONENT = 5  # so that the stored subspace contains no training image
MAX_ROWS = 500  # the eigendecomposition is cubic in the rows
FOLD_COUNT = 5  # the threshold is set on held-out images, which have larger errors than fitted ones
INLIER_FRACTION = 0.97  # of new images from the training distribution
MIN_RELATIVE_STD = 0.1  # of the mean std, so that near-constant background features are not amplified


def fit_outlier_detector(rows: Rows) -> dict[str, Tensor]:
    """Return the detector's buffers: the features' mean, std and principal axes, and an error threshold.

    The result is empty if there are fewer groups than folds.

    Args:
        rows: Image features, in hash order.
    """
    rows = rows[:MAX_ROWS]
    features = rows.features.float()
    row_count, feature_count = features.shape
    groups = np.arange(row_count) if rows.groups is None else rows.groups.numpy(force=True)
    folds = assign_folds(np.zeros(row_count, int), groups, FOLD_COUNT, np.random.default_rng(0))
    if len(np.unique(folds)) < FOLD_COUNT:
        return {}
    group_count = len(np.unique(groups))
    component_count = min(MAX_COMPONENTS, group_count // MIN_GROUPS_PER_COMPONENT, feature_count // 2)
    held_out_errors = []
    for fold in range(FOLD_COUNT):
        subspace = _fit_subspace(features[folds != fold], component_count)
        held_out_errors.append(compute_subspace_distances(features[folds == fold], *subspace))
    buffers = dict(zip(SUBSPACE_BUFFER_NAMES, _fit_subspace(features, component_count), strict=True))
    buffers["familiar_reach"] = torch.cat(held_out_errors).quantile(INLIER_FRACTION, interpolation="higher")
    return {name: buffer.double() for name, buffer in buffers.items()}


def _fit_subspace(features: Tensor, component_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features' mean, std and ``[features, components]`` principal axes."""
    std, mean = torch.std_mean(features, dim=0)
    std = std.clamp(min=MIN_RELATIVE_STD * std.mean() + 1e-12)
    standardized = (features - mean) / std
    _, eigenvectors = torch.linalg.eigh(standardized @ standardized.T)
    leading_vectors = eigenvectors.flip(1)[:, :component_count]
    axes = torch.nn.functional.normalize(standardized.T @ leading_vectors, dim=0)
    return mean, std, axes
