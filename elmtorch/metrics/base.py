"""Types and helpers that the metrics of all outcomes share."""

from dataclasses import dataclass
from math import inf, isnan
from typing import Self

import numpy as np

# A model's outputs by name, such as "probabilities". Each array has one row for each sample.
Predictions = dict[str, np.ndarray]
# Metrics by name, as (value, sample size). The sample size is NaN unless the metric is a proportion.
Measurements = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Metric:
    """How a metric is named, formatted and interpreted.

    Attributes:
        title: Its name in a table.
        short_title: A narrower name for the console, if it needs one.
        is_loss: Whether lower is better.
        bounds: Its minimum and maximum.
        has_unit: Whether it is in the unit of the target, and so may have any magnitude.
        is_eponym: Whether ``title`` starts with a person's name, which stays capitalized within a sentence.
        is_pooled: Whether it is computed on the pooled folds of a repeat, because a small fold biases it.
        is_marginal: Whether it uses only the mean prediction or the mean label, and not how they pair up.
            Cross-validation then adds nothing to its variance.
    """

    title: str
    short_title: str = ""
    is_loss: bool = False
    bounds: tuple[float, float] = (0, inf)
    has_unit: bool = False
    is_eponym: bool = False
    is_pooled: bool = False
    is_marginal: bool = False

    @property
    def inline_title(self) -> str:
        """The title as it is written within a sentence."""
        is_abbreviation = not self.title[1].islower()
        if self.is_eponym or is_abbreviation:
            return self.title
        return self.title[0].lower() + self.title[1:]

    def format(self, value: float) -> str:
        """Format a value of this metric for display.

        Args:
            value: The value. NaN is shown as a dash.
        """
        if isnan(value):
            return "-"
        return format_number(value, keep_trailing_zeros=True) if self.has_unit else f"{value:.3f}"


@dataclass
class MetricState:
    """The sums over samples from which metrics are computed.

    Unlike metrics, states can be added to pool folds, and subtracted to leave a fold out. Every field of a
    subclass must be additive.
    """

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{name: value - getattr(other, name) for name, value in vars(self).items()})

    @property
    def is_complete(self) -> bool:
        """Whether every metric is defined for these samples."""
        raise NotImplementedError

    def compute_scores(self) -> dict[str, float]:
        """Compute every metric. One that is undefined for these samples is NaN."""
        raise NotImplementedError


def format_number(value: float, keep_trailing_zeros: bool = False) -> str:
    """Format a number to four significant digits or, from 1,000 on, as an integer.

    Args:
        value: The number.
        keep_trailing_zeros: Whether to write 1.5 as "1.500".
    """
    if abs(value) >= 999.95:  # rounds to 1,000
        return f"{value:,.0f}"
    return format(value, "#.4g" if keep_trailing_zeros else ".4g")


def compute_nanmean(values: np.ndarray) -> float:
    """Compute the mean of the values that are not NaN.

    Args:
        values: An array of any shape. If all are NaN, so is the result, without NumPy's warning.
    """
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if len(defined_values) else np.nan
