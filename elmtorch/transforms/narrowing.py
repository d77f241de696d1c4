"""Dimensionality reduction for tables with more columns than rows. Unlike PCA, it reveals no training row."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from elmtorch.transforms.fitted import FittedTransform

MIN_SKETCH_STD = 1e-12  # avoids division by 0 when every column is constant


class Narrow(FittedTransform):
    """A count sketch (sums of randomly signed columns), concatenated with the centred columns.

    The sketch approximately preserves distances, and its signs are independent of the data. Dense hidden
    layers receive only the sketch.

    Args:
        sums: The maximum width of the sketch.
        seed: The seed of the signs.
        skip: The number of leading columns to exclude from the sketch.

    Attributes:
        mean: ``[columns]`` training means.
        signs: ``[columns per sum, sums]`` signs, scaled so that each sum has a variance of about 1.
        directions: In a model of format 2, a projection that is applied to the centred columns. Else empty.
    """

    mean: Tensor
    signs: Tensor
    directions: Tensor

    def __init__(self, sums: int = 512, seed: int = 0, skip: int = 0) -> None:
        super().__init__("mean", "signs", "directions")
        self.sums = sums
        self.seed = seed
        self.skip = skip

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        self.mean = normalized_weights @ x
        column_count = x.shape[1]
        sketch_width = min(self.sums, column_count)
        columns_per_sum = math.ceil(column_count / sketch_width)
        generator = torch.Generator().manual_seed(self.seed)
        random_bits = torch.randint(2, (columns_per_sum, sketch_width), generator=generator)
        variances = normalized_weights @ (x - self.mean).square()
        sketch_std = (variances[self.skip :].sum() / sketch_width).sqrt().clamp(min=MIN_SKETCH_STD)
        self.signs = (2 * random_bits - 1).to(x) / sketch_std
        self.signs.view(-1)[: self.skip] = 0

    def transform(self, x: Tensor) -> Tensor:
        centered = x - self.mean
        padded = pad(centered, (0, self.signs.numel() - centered.shape[-1]))
        sketch = (padded.unflatten(-1, self.signs.shape) * self.signs).sum(-2)
        has_projection = self.directions.ndim > 1
        columns = centered @ self.directions if has_projection else centered
        return torch.cat([sketch, columns], dim=-1)
