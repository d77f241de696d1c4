"""One-hot encoding and imputation of table columns."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from elmtorch.transforms.fitted import FittedTransform

NUMERIC_CODE = -1.0  # marks an output that is a copy of its input
UNMATCHED_CODE = 0.5  # equals no category code, so its output is always 0


class Encode(FittedTransform):
    """One-hot encoding of the categorical columns. Numeric columns and NaN pass through unchanged.

    Args:
        categorical: The indices of the columns that hold category codes.
        keep: The indices of the columns to use. By default all.
        pooled: By column index, the codes that get no output column and are encoded as all zeros.

    Attributes:
        codes: ``[outputs]`` category code that each output indicates, or -1 for a numeric column.
        sources: ``[outputs]`` index of each output's input column.
    """

    codes: Tensor
    sources: Tensor

    def __init__(
        self,
        categorical: Collection[int] = (),
        keep: Collection[int] | None = None,
        pooled: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        super().__init__("codes")
        self.register_buffer("sources", torch.empty(0, dtype=torch.long))
        self.categorical = set(categorical)
        self.keep = keep
        self.pooled = pooled or {}

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        column_indices = range(x.shape[1]) if self.keep is None else self.keep
        sources: list[int] = []
        codes: list[float] = []
        for index in column_indices:
            column_codes = self._select_codes(x, index) if index in self.categorical else [NUMERIC_CODE]
            sources += [index] * len(column_codes)
            codes += column_codes
        self.sources = x.new_tensor(sources, dtype=torch.long)
        self.codes = x.new_tensor(codes)

    def _select_codes(self, x: Tensor, column_index: int) -> list[float]:
        """Return the codes of a categorical column that get an output; at least one."""
        values = x[:, column_index]
        observed_codes = values[~values.isnan()].unique().tolist()
        pooled_codes = self.pooled.get(column_index, ())
        codes = [code for code in observed_codes if code not in pooled_codes]
        if len(codes) == len(observed_codes) == 2:  # the two indicators would be collinear
            return codes[1:]
        return codes or [UNMATCHED_CODE]

    def transform(self, x: Tensor) -> Tensor:
        values = x.index_select(-1, self.sources)
        is_numeric = self.codes < 0
        indicators = (values == self.codes).to(values.dtype)
        return torch.where(is_numeric | values.isnan(), values, indicators)


class Impute(FittedTransform):
    """Replacement of each NaN by the training mean of its column.

    Args:
        mark_from: Append a missing-value indicator for each column with at least this fraction of missing
            values. Whether a test was ordered can be as informative as its result.

    Attributes:
        means: ``[columns]`` training means.
        marked: The indices of the columns that have an indicator.
    """

    means: Tensor
    marked: Tensor

    def __init__(self, mark_from: float = math.inf) -> None:
        super().__init__("means")
        self.register_buffer("marked", torch.empty(0, dtype=torch.long))
        self.mark_from = mark_from

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        observed_fraction = normalized_weights @ (~x.isnan()).double()
        self.means = (normalized_weights @ x.nan_to_num() / observed_fraction).nan_to_num()
        self.marked = (1 - observed_fraction >= self.mark_from).nonzero()[:, 0]

    def transform(self, x: Tensor) -> Tensor:
        is_missing = x.isnan()
        imputed = torch.where(is_missing, self.means, x)
        if len(self.marked) == 0:
            return imputed
        indicators = is_missing.index_select(-1, self.marked).to(imputed.dtype)
        return torch.cat([imputed, indicators], dim=-1)
