"""The result of reading a target."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from elmtorch.outcomes import Outcome


@dataclass
class Labels[OutcomeType: Outcome = Outcome]:
    """Encoded labels.

    Attributes:
        outcome: What they describe.
        values: ``[samples]`` class indices or target values, ``[samples, 2]`` times and events, or
            ``[samples, labels]`` indicators.
        summary: Lines about how they were read.
        warnings: Lines about what may be wrong.
    """

    outcome: OutcomeType
    values: np.ndarray
    summary: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the labels at the given indices.

        Args:
            rows: Zero-based row indices.
        """
        return replace(self, values=self.values[rows])

    @property
    def class_count(self) -> int:
        """The number of classes; two for an outcome without classes."""
        return max(len(self.outcome.class_names), 2)
