"""The input of a training strategy: preprocessed features and least-squares targets."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.leave_one_out import make_group_blocks
from elmtorch.outcomes import Outcome
from elmtorch.rows import Rows


@dataclass(frozen=True)
class FeatureLayout:
    """The order of the preprocessed features: ``[sketch | tabular columns | image features]``.

    Attributes:
        sketch_width: Number of count-sketch features, which ``Narrow`` prepends to a wide input.
        tabular_width: Number of tabular columns that are fused with image features. 0 for a single modality.
    """

    sketch_width: int = 0
    tabular_width: int = 0

    @property
    def sketch(self) -> slice:
        """The count-sketch features."""
        return slice(0, self.sketch_width)

    @property
    def columns(self) -> slice:
        """All features after the sketch."""
        return slice(self.sketch_width, None)

    @property
    def tabular(self) -> slice:
        """The tabular columns of a fused input."""
        return slice(self.sketch_width, self.sketch_width + self.tabular_width)


@dataclass(kw_only=True)
class PreprocessedData(Rows):
    """Rows with preprocessed ``[rows, inputs]`` features and ``[rows, outputs]`` least-squares targets.

    Attributes:
        outcome: What is predicted.
        labels: The labels that ``outcome`` encoded as the targets.
        layout: The order of the features.
    """

    outcome: Outcome
    labels: Tensor
    layout: FeatureLayout = field(default_factory=FeatureLayout)

    @property
    def input_count(self) -> int:
        return self.features.shape[1]

    @property
    def output_count(self) -> int:
        return self.targets.shape[1]

    @cached_property
    def group_count(self) -> int:
        """Number of independent samples: groups, or rows if there are no groups."""
        return len(self) if self.groups is None else len(self.groups.unique())

    @cached_property
    def leave_out_blocks(self) -> list[Tensor]:
        """Row indices of the groups, as the leave-one-group-out solvers take them."""
        return make_group_blocks(self.groups)

    @cached_property
    def normalized_weights(self) -> Tensor:
        """``[rows]`` sample weights that sum to 1."""
        weights = self.get_weights()
        return weights / weights.sum()

    @property
    def target_mean(self) -> Tensor:
        """``[outputs]``, the weighted mean of the targets."""
        return self.normalized_weights @ self.targets

    @property
    def centered_targets(self) -> Tensor:
        return self.targets - self.target_mean

    def get_strata(self) -> np.ndarray:
        """Return each row's stratum for a stratified split."""
        return self.outcome.get_strata(self.labels.numpy(force=True))

    def get_group_ids(self) -> np.ndarray:
        """Return each row's group, or its index if there are no groups."""
        return np.arange(len(self)) if self.groups is None else self.groups.numpy(force=True)

    def split_by_modality(self) -> list[tuple[Tensor | None, Self]]:
        """Return the input indices and the data of the image features, then of the tabular columns.

        Data with a single modality gives ``[(None, self)]``.
        """
        if not self.layout.tabular_width:
            return [(None, self)]
        indices = torch.arange(self.input_count, device=self.features.device)
        tabular_indices = indices[self.layout.tabular]
        # The sketch of a fused input covers only the image features.
        image_indices = torch.cat([indices[self.layout.sketch], indices[self.layout.tabular.stop :]])
        image_layout = FeatureLayout(sketch_width=self.layout.sketch_width)
        image_data = replace(self, features=self.features[:, image_indices], layout=image_layout)
        tabular_data = replace(self, features=self.features[:, tabular_indices], layout=FeatureLayout())
        return [(image_indices, image_data), (tabular_indices, tabular_data)]
