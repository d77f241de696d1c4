"""Tensors of independent problems, stacked along a leading dimension."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors along a new first dimension, padding the end of each other dimension with zeros.

    Args:
        tensors: Tensors with the same dtype, device and number of dimensions.
    """
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = tensors[0].new_zeros(len(tensors), *shape)
    for padded, tensor in zip(stacked, tensors, strict=True):
        remove_padding(padded, tensor.shape).copy_(tensor.detach())
    return stacked


def stack_problems(tensors: Sequence[Tensor]) -> Tensor:
    """Return one tensor for each problem as ``[problems, 1, ...]``, which broadcasts over candidates.

    Args:
        tensors: As in ``stack_padded``. A single one is returned as it is.
    """
    return tensors[0] if len(tensors) == 1 else stack_padded(tensors)[:, None]


def get_padding_key(tensor: Tensor) -> torch.Size | torch.device:
    """Return a batch key that rules out padding of ``tensor`` on the CPU, and allows it on a GPU.

    Padding changes the rounding of a sum over it, which a swarm amplifies into another model. A CPU gains
    too little from larger batches to justify that.

    Args:
        tensor: The operand of such a sum.
    """
    return tensor.shape if tensor.is_cpu else tensor.device


def remove_padding(padded: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of one problem's values in its entry of ``stack_padded``.

    Args:
        padded: The entry.
        shape: The shape of the problem's own tensor.
    """
    return padded[tuple(slice(size) for size in shape)]


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return ``values[indices]`` for each problem, as ``[*problems, count, ...]``.

    It copies whole rows, which is several times faster than ``torch.gather``.

    Args:
        values: ``[*problems, rows, ...]``, with at most one problem dimension.
        indices: ``[*problems, count]``.
    """
    if indices.ndim == 1:
        return values.index_select(0, indices)
    problem_count, row_count = values.shape[:2]
    offsets = torch.arange(0, problem_count * row_count, row_count, device=indices.device)
    flat_indices = (indices + offsets[:, None]).flatten()
    return values.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)
