"""Per-column statistics of the training rows, and the cells of new rows that fall outside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.schema import Column

MIN_FAR_DISTANCE = 1.0  # in widths of the training range: the tail of a skewed column seldom goes further
# By field of Profile, the name of its buffer in a model file.
BUFFER_NAMES = {
    "minimum": "profile_minimum",
    "maximum": "profile_maximum",
    "min_magnitude": "profile_min_magnitude",
    "magnitudes": "profile_magnitudes",
    "is_discrete": "profile_is_discrete",
    "missing_fraction": "profile_missing_fraction",
    "max_distance": "profile_max_distance",
    "max_novel_count": "profile_max_novel_count",
    "max_missing_count": "profile_max_missing_count",
    "rows_per_group": "profile_rows_per_group",
}


class OutlyingCells(NamedTuple):
    """The cells that lie outside the training values, as arrays of equal length in row-major order.

    Attributes:
        rows: Row indices.
        columns: Column indices.
        distances: Distance beyond the training range in widths of it, on a linear or logarithmic scale.
        is_novel: Whether the value is of a type that the column never had: negative, zero, or a code
            outside a discrete column's.
        is_missing: Whether the cell is missing, in a column that was complete.
    """

    rows: np.ndarray
    columns: np.ndarray
    distances: np.ndarray
    is_novel: np.ndarray
    is_missing: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A summary of the training distribution. It describes each column separately, and stores no row.

    Attributes:
        minimum: ``[columns]`` lower end of the range. A column is ignored unless it is below ``maximum``.
        maximum: ``[columns]`` upper end of the range.
        min_magnitude: ``[columns]`` smallest non-zero absolute value.
        magnitudes: ``[3, columns]`` low, median and high non-zero absolute value; NaN if unknown.
        is_discrete: ``[columns]`` whether the column has few distinct values, as numeric codes do.
        missing_fraction: ``[columns]`` largest fraction of missing values in any subgroup.
        max_distance: The distance beyond which a cell flags its row.
        max_novel_count: The number of novel cells beyond which a row is flagged.
        max_missing_count: The number of missing cells, in columns that were complete, beyond which a row is
            flagged.
        rows_per_group: The mean number of rows of a patient.
    """

    minimum: np.ndarray
    maximum: np.ndarray
    min_magnitude: np.ndarray
    magnitudes: np.ndarray
    is_discrete: np.ndarray
    missing_fraction: np.ndarray
    max_distance: float = MIN_FAR_DISTANCE
    max_novel_count: float = 0
    max_missing_count: float = 0
    rows_per_group: float = 1

    def to_buffers(self) -> dict[str, Tensor]:
        """Return the fields as float64 tensors, by their names in a model file."""
        return {
            buffer_name: torch.tensor(getattr(self, field_name), dtype=torch.float64)
            for field_name, buffer_name in BUFFER_NAMES.items()
        }

    @classmethod
    def from_buffers(cls, buffers: Mapping[str, Tensor]) -> Self | None:
        """Return the profile that a model stores, or None if it has none.

        Args:
            buffers: The model's buffers by name.
        """
        if BUFFER_NAMES["minimum"] not in buffers:
            return None
        arguments = {}
        for field_name, buffer_name in BUFFER_NAMES.items():
            array = buffers[buffer_name].double().numpy(force=True)
            arguments[field_name] = array[()]  # converts a 0-dimensional array to a scalar
        arguments["is_discrete"] = arguments["is_discrete"] > 0
        return cls(**arguments)

    @np.errstate(all="ignore")
    def find_outlying_cells(self, values: np.ndarray) -> OutlyingCells:
        """Return the cells that lie outside the profile.

        Args:
            values: ``[rows, columns]`` result of ``mask_categories``.
        """
        is_outlying = (values < self.minimum) | (values > self.maximum)
        is_outlying |= (np.abs(values) < self.min_magnitude) & (values != 0)
        is_outlying &= self.minimum < self.maximum
        is_outlying |= np.isnan(values) & (self.missing_fraction == 0)
        rows, columns = np.divmod(np.flatnonzero(is_outlying), values.shape[1])
        cell_values = values[rows, columns]
        minimum = self.minimum[columns]
        maximum = self.maximum[columns]
        min_magnitude = self.min_magnitude[columns]
        linear_distances = np.maximum(minimum - cell_values, cell_values - maximum) / (maximum - minimum)
        # A smaller unit moves values toward 0, which is never far on the linear scale of a wide range.
        log_width = np.log(np.maximum(-minimum, maximum) / min_magnitude)
        log_distances = np.log(min_magnitude / np.abs(cell_values)) / log_width
        has_both_signs = (minimum < 0) & (maximum > 0)  # values near 0 are then inside the distribution
        log_distances[has_both_signs | ~np.isfinite(log_distances)] = 0
        is_novel = (cell_values <= 0) & (minimum >= 0)
        is_novel |= self.is_discrete[columns] & (linear_distances > 0)
        distances = np.fmax(linear_distances, log_distances)
        return OutlyingCells(rows, columns, distances, is_novel, np.isnan(cell_values))


def mask_categories(features: Tensor, columns: Sequence[Column]) -> np.ndarray:
    """Return the table columns of ``features``, with 0 for a known category and NaN for a pooled one.

    Args:
        features: ``[rows, features]``. Image features, which follow the table's columns, are left out.
        columns: The table's columns.
    """
    values = features[:, : len(columns)].detach().double().numpy(force=True)
    categorical_indices = [index for index, column in enumerate(columns) if column.categories is not None]
    if categorical_indices:
        values = values.copy()
    for index in categorical_indices:
        codes = values[:, index]
        values[:, index] = np.where(np.isnan(codes) | np.isin(codes, columns[index].pooled_codes), np.nan, 0)
    return values
