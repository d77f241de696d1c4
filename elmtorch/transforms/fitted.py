"""The base class of the transforms that are fitted on training rows."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from elmtorch.utils.errors import InputError


class FittedTransform(nn.Module):
    """A transform of ``[..., columns]`` whose statistics are buffers, and so are saved and exported with it.

    A subclass implements ``fit_statistics`` and ``transform``.
    """

    def __init__(self, *buffer_names: str) -> None:
        """Register an empty float64 buffer for each of ``buffer_names``."""
        super().__init__()
        for name in buffer_names:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_take_saved_shapes)

    @torch.no_grad()
    def fit(self, x: Tensor, weights: Tensor | None = None) -> Self:
        """Fit the statistics, discarding any earlier fit, and return the transform.

        Args:
            x: ``[rows, columns]`` training rows.
            weights: ``[rows]`` sample weights. A weight of 2 is equivalent to repeating the row.
        """
        x = x.double()
        weights = x.new_ones(len(x)) if weights is None else weights.double()
        self.fit_statistics(x, weights / weights.sum())
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Return the transformed rows, in the dtype of ``x`` if that is floating-point.

        Args:
            x: ``[..., columns]``.
        """
        statistic = next(self.buffers())
        if statistic.shape == (0,):
            raise InputError(f"{type(self).__name__} is not fitted. Call fit with the training rows first.")
        output_dtype = x.dtype if x.is_floating_point() else statistic.dtype
        return self.transform(x.to(statistic.dtype)).to(output_dtype)

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        """Compute the buffers.

        Args:
            x: ``[rows, columns]`` float64 training rows.
            normalized_weights: ``[rows]`` sample weights that sum to 1.
        """
        raise NotImplementedError

    def transform(self, x: Tensor) -> Tensor:
        """Apply the fitted statistics.

        Args:
            x: ``[..., columns]``, in the dtype of the buffers.
        """
        raise NotImplementedError


# torch.save pickles this hook by name with every fitted transform, so it cannot be renamed or moved.
def _take_saved_shapes(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Resize each buffer to its shape in ``state_dict``, which depends on the training data."""
    for name, buffer in list(module.named_buffers()):
        if prefix + name in state_dict:
            setattr(module, name, buffer.new_empty(state_dict[prefix + name].shape))
