"""The container for training data, and summaries of its columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

CLAMP_MARGIN = 0.05  # as a fraction of a column's range: ordinary new rows fall slightly outside that range


@dataclass
class Rows:
    """Training rows. Indexing, moving and concatenating them also applies to a subclass's tensor fields.

    Attributes:
        features: ``[rows, columns]``, with NaN for a missing value.
        targets: Class indices ``[rows]``, continuous values ``[rows, outputs]``, or follow-up times and
            events ``[rows, 2]``.
        groups: Group indices ``[rows]``. Every inner split assigns each group to one side.
        weights: Sample weights ``[rows]``. A weight of 2 is equivalent to repeating the row.
    """

    features: Tensor
    targets: Tensor
    groups: Tensor | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Tensor | np.ndarray | slice) -> Self:
        return self._map_tensors(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> Self:
        """Return these rows on a device.

        Args:
            device: The device.
        """
        return self._map_tensors(lambda tensor: tensor.to(device))

    def get_weights(self) -> Tensor:
        """Return the sample weights ``[rows]`` in float64; ones if ``weights`` is None."""
        if self.weights is None:
            return torch.ones(len(self), dtype=torch.float64, device=self.features.device)
        return self.weights.double()

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        """Yield views of consecutive rows.

        Args:
            batch_size: The number of rows in each batch but the last.
        """
        for start in range(0, len(self), batch_size):
            yield self[start : start + batch_size]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate batches of rows. If any has weights, the rows of the others get a weight of 1.

        Args:
            batches: One or more batches. Fields that are not tensors are taken from the first.
        """
        tensors: dict[str, Any] = {}
        for name in batches[0]._get_tensor_names():
            if name != "weights":
                tensors[name] = torch.cat([getattr(batch, name) for batch in batches])
        if any(batch.weights is not None for batch in batches):
            tensors["weights"] = torch.cat([batch.get_weights() for batch in batches])
        return replace(batches[0], **tensors)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict[str, Any] = {name: function(getattr(self, name)) for name in self._get_tensor_names()}
        return replace(self, **tensors)

    def _get_tensor_names(self) -> list[str]:
        return [field.name for field in fields(self) if isinstance(getattr(self, field.name), Tensor)]


def compute_column_ranges(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum ``[columns]`` and the maximum ``[columns]`` of each column, ignoring NaN.

    Args:
        features: ``[rows, columns]``. For a column of only NaN, the minimum exceeds the maximum.
    """
    minimums = features.nan_to_num(torch.inf).amin(0)
    maximums = features.nan_to_num(-torch.inf).amax(0)
    return minimums, maximums


def compute_clamp_bounds(column_ranges: Tensor, is_numeric: Tensor) -> Tensor:
    """Return the bounds ``[2, columns]`` to which the inputs of a model's nonlinear part are clamped.

    Args:
        column_ranges: The minimum and the maximum ``[2, columns]`` of the training rows.
        is_numeric: Boolean ``[columns]``. Categorical and empty columns get infinite bounds.
    """
    minimums, maximums = column_ranges
    infinite_bounds = column_ranges.new_tensor([[-torch.inf], [torch.inf]])
    widened_ranges = column_ranges + infinite_bounds.sign() * CLAMP_MARGIN * (maximums - minimums)
    return widened_ranges.where(is_numeric & (minimums <= maximums), infinite_bounds)


def compute_weighted_counts(labels: Tensor, weights: Tensor, min_length: int = 0) -> Tensor:
    """Sum the weights of each label. NumPy does it, as ``torch.bincount`` is not deterministic on a GPU.

    Args:
        labels: Non-negative integers ``[rows]``.
        weights: ``[rows]``. The result has their dtype and device.
        min_length: The minimum length of the result.
    """
    counts = np.bincount(labels.numpy(force=True), weights.numpy(force=True), min_length)
    return weights.new_tensor(counts)
