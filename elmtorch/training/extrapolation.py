"""The linear trend that a model follows beyond the range of its training rows."""

import torch
from torch import Tensor

from elmtorch.functional.losses import compute_squared_error
from elmtorch.functional.ridge import RidgePath
from elmtorch.training.preprocessed_data import PreprocessedData

MAX_TREND_ROWS = 2000  # enough for a linear model
RIDGES_PER_ROW = torch.logspace(-7, 1, 9, dtype=torch.float64)  # for standardized columns
MIN_GROUPS_PER_SLOPE = 5  # with fewer, the slopes are mostly noise
MAX_UNEXPLAINED_FRACTION = 0.1  # of the variance; so close a fit is reliable with any number of groups


def fit_linear_trend(data: PreprocessedData, is_numeric: Tensor) -> Tensor:
    """Return the ``[columns, outputs]`` slopes of a ridge regression of the targets on the raw columns.

    The slopes are 0 if the data does not determine them. The model is then constant beyond its range.

    Args:
        data: Rows in hash order, with untransformed features and encoded targets.
        is_numeric: ``[columns]`` mask of the columns that can have a slope.
    """
    data = data[:MAX_TREND_ROWS]
    features = data.features.double()
    centered = (features - features.nanmean(dim=0)).nan_to_num() * is_numeric
    inverse_stds = (data.normalized_weights @ centered.square()).rsqrt().nan_to_num(posinf=0)
    weights = data.get_weights()
    path = RidgePath(centered * inverse_stds, data.targets, weights)
    ridges = weights.sum() * RIDGES_PER_ROW.to(weights)
    held_out_scores = path.predict_held_out(ridges, data.leave_out_blocks)
    errors = compute_squared_error(held_out_scores, data.targets, data.normalized_weights).nan_to_num(
        torch.inf
    )
    standardized_slopes, _ = path.solve_readout(ridges[errors.argmin(), None], weights.new_ones(1))
    slopes = standardized_slopes * inverse_stds[:, None]

    target_variance = compute_squared_error(data.target_mean, data.targets, data.normalized_weights)
    is_close_fit = errors.min() < MAX_UNEXPLAINED_FRACTION * target_variance
    has_enough_groups = data.group_count >= MIN_GROUPS_PER_SLOPE * is_numeric.sum()
    return slopes if is_close_fit or has_enough_groups else 0 * slopes
