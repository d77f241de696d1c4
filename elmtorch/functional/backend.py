"""Run one implementation on NumPy or on torch, whichever is faster for the given tensors.

During a fit on the CPU, NumPy is faster for two reasons. Its BLAS is tuned for more processors than torch's,
and computes ``x.mT @ x`` with half the operations. Its small operations also keep the GIL, whereas each torch
operation releases the GIL and must wait to reacquire it. Torch is used on a GPU, with autograd and in export.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from elmtorch.utils.parallel import get_thread_budget

Array = Any  # a tensor or a NumPy array, used only through the operations that both support


def to_numpy_if_eligible(*values: Array) -> Sequence[Array]:
    """Return zero-copy NumPy views of tensors, or all values unchanged if NumPy cannot replace torch.

    NumPy is eligible inside ``limit_intraop_threads``, outside compilation, and if every tensor is on the
    CPU and requires no gradient.

    Args:
        values: The operands of one computation. Anything but a tensor is returned as it is.
    """
    if torch.compiler.is_compiling() or not get_thread_budget():
        return values
    arrays = []
    for value in values:
        if not isinstance(value, Tensor):
            arrays.append(value)
        elif value.is_cpu and not value.requires_grad:
            arrays.append(value.numpy())
        else:
            return values
    return arrays


def get_array_namespace(array: Array) -> Any:
    """Return the module that operates on ``array``: ``torch`` or ``numpy``.

    Args:
        array: A tensor or a NumPy array.
    """
    return torch if isinstance(array, Tensor) else np


def to_tensor(array: Array) -> Tensor:
    """Return a tensor that shares the memory of ``array``.

    Args:
        array: A tensor, or a NumPy array or scalar.
    """
    return array if isinstance(array, Tensor) else torch.from_numpy(np.asarray(array))


def matmul(left: Array, right: Array) -> Tensor:
    """Compute the matrix product ``[..., m, n]`` with the faster backend.

    Args:
        left: ``[..., m, k]``.
        right: ``[..., k, n]``.
    """
    left, right = to_numpy_if_eligible(left, right)
    return to_tensor(left @ right)


def matmul_shared(left: Array, right: Array) -> Array:
    """Compute ``left @ right``, as one tall product if a stack of matrices shares ``right``.

    That is up to twice as fast as a product for each matrix.

    Args:
        left: ``[..., stack, m, k]`` or ``[m, k]``.
        right: ``[..., k, n]``, of the same backend. It is shared if it broadcasts along ``stack``.
    """
    if left.ndim < 3 or right.shape[-3:-2] not in ((), (1,)):
        return left @ right
    *leading_shape, stack_size, row_count, inner_size = left.shape
    product = left.reshape(*leading_shape, 1, stack_size * row_count, inner_size) @ right
    return product.reshape(*product.shape[:-3], stack_size, row_count, -1)


def apply_in_place(function_name: str, x: Tensor) -> Tensor:
    """Overwrite ``x`` with an elementwise function of it, and return it. NumPy is faster only in float32.

    Args:
        function_name: A function that NumPy and torch both have, such as "tanh".
        x: A tensor of any shape.
    """
    (array,) = to_numpy_if_eligible(x)
    if array is x or x.dtype != torch.float32:
        return getattr(x, f"{function_name}_")()
    getattr(np, function_name)(array, out=array)
    return x
