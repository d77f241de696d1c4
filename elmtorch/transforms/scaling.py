"""Scaling of table columns."""

import torch
from torch import Tensor

from elmtorch.functional.activations import asinh
from elmtorch.transforms.fitted import FittedTransform

MIN_RELATIVE_SCALE = 1e-12  # a scale below this fraction of a column's centre is rounding error
MIN_RELATIVE_FLOAT32_SCALE = 1e-6  # the same for values that were computed in float32
NORMAL_HALF_INTERDECILE_RANGE = 1.28  # in standard deviations
ROBUST_QUANTILES = 0.1, 0.5, 0.9  # unaffected by up to 10% of outliers in each tail


class _AffineScaler(FittedTransform):
    """The transform ``(x - centre) * gain``, where both buffers have the shape ``[columns]``."""

    centre: Tensor
    gain: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "gain")

    def transform(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.gain

    def _set_gain(self, scale: Tensor) -> None:
        """Set ``gain`` to ``1 / scale``, or to 0 for a constant column."""
        self.gain = torch.where(scale > MIN_RELATIVE_SCALE * self.centre.abs(), 1 / scale, 0)


class ZScore(_AffineScaler):
    """Standardization, ``(x - mean) / std``. A column that was constant in training is mapped to 0.

    Args:
        shared: Divide all columns by one standard deviation, which preserves their relative scale.
        spare_rare: Divide a binary column by half its range, so that a rare value does not become an outlier.
        balance: The number of leading columns to balance against the rest, which are scaled down until their
            total variance is no larger. 0 disables this.
    """

    def __init__(self, shared: bool = False, spare_rare: bool = False, balance: int = 0) -> None:
        super().__init__()
        self.shared = shared
        self.spare_rare = spare_rare
        self.balance = balance

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        self.centre = normalized_weights @ x
        variance = normalized_weights @ (x - self.centre).square()
        if self.shared:
            variance = variance.mean().expand_as(variance)
        scale = variance.sqrt()
        if self.spare_rare:
            minimum, maximum = x.aminmax(dim=0)
            is_imputed = torch.isclose(x, self.centre)
            is_binary = ((x == minimum) | (x == maximum) | is_imputed).all(dim=0)
            scale = torch.where(is_binary, (maximum - minimum) / 2, scale)
        self._set_gain(scale)
        trailing_count = len(self.gain) - self.balance
        if 0 < self.balance < trailing_count:
            self.gain[self.balance :] *= (self.balance / trailing_count) ** 0.5


class UnitRange(_AffineScaler):
    """Min-max scaling of each column's training range to [-1, 1].

    Args:
        shared: Centre each column on its mean and divide all by one number, which preserves their relative
            scale.
    """

    def __init__(self, shared: bool = False) -> None:
        super().__init__()
        self.shared = shared

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        if self.shared:
            self.centre = normalized_weights @ x
            half_width = (x - self.centre).abs().max().expand_as(self.centre)
        else:
            minimum, maximum = x.aminmax(dim=0)
            self.centre = (maximum + minimum) / 2
            half_width = (maximum - minimum) / 2
        self._set_gain(half_width)


class Tame(_AffineScaler):
    """Robust scaling, ``asinh((x - median) / scale)``: linear near the median, logarithmic in the tails.

    It stops outliers and heavy tails from dominating a subsequent z-score. ``scale`` is half the interdecile
    range or, if that is 0, the median non-zero deviation from the median. NaN passes through unchanged.

    Args:
        use_moments: Estimate both from the mean and standard deviation, as for a normal distribution. This is
            for float32 image features: it is faster, needs complete rows, and ignores rounding error.
    """

    use_moments = False  # the default for instances that were pickled before format 5

    def __init__(self, use_moments: bool = False) -> None:
        super().__init__()
        self.use_moments = use_moments

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        if self.use_moments:
            self.centre = normalized_weights @ x
            std = (normalized_weights @ (x - self.centre).square()).sqrt()
            is_rounding_error = std < MIN_RELATIVE_FLOAT32_SCALE * self.centre.abs()
            self._set_gain(NORMAL_HALF_INTERDECILE_RANGE * std.masked_fill(is_rounding_error, 0))
            return
        lower, median, upper = x.nanquantile(x.new_tensor(ROBUST_QUANTILES), dim=0).nan_to_num()
        self.centre = median.clone()  # saving a view would save all three quantiles
        fallback_scale = torch.zeros_like(median)
        is_degenerate = upper <= lower
        if is_degenerate.any():
            deviations = (x - median).abs().where(x != median, torch.nan)[:, is_degenerate]
            # nanmedian has no deterministic GPU implementation.
            median_deviations = deviations.nanquantile(0.5, dim=0, interpolation="lower")
            fallback_scale[is_degenerate] = median_deviations.nan_to_num()
        self._set_gain(torch.where(is_degenerate, fallback_scale, (upper - lower) / 2))

    def transform(self, x: Tensor) -> Tensor:
        return asinh(super().transform(x))
