"""Activations and basis functions: what a network applies to its inputs before the linear readout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from elmtorch.functional.backend import (
    apply_in_place,
    get_array_namespace,
    matmul_shared,
    to_numpy_if_eligible,
    to_tensor,
)

# An activation may overwrite its argument, which saves one pass over the largest tensor of a search.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": Tensor.sigmoid_,
    "sine": lambda z: apply_in_place("sin", z),
    "tribas": lambda z: (1 - z.abs()).relu_(),
    "radbas": lambda z: _exponentiate(z.square(), -1.0),
    "hardlim": lambda z: (z >= 0).to(z.dtype),
    "tanh": lambda z: apply_in_place("tanh", z),
    "relu": Tensor.relu_,
}


def compute_hidden_layer(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    """Compute ``activation(x W' + b)`` ``[..., rows, nodes]`` for one layer or a stack, in one product.

    Args:
        x: Inputs ``[..., rows, inputs]``, whose leading dimensions broadcast to those of ``weight``.
        weight: ``[..., nodes, inputs]``.
        bias: ``[..., nodes]``.
        activation: A key of ``ACTIVATIONS``.

    Example:
        >>> compute_hidden_layer(torch.ones(1, 2), torch.tensor([[1.0, 2.0]]), torch.tensor([-1.0]), "relu")
        tensor([[2.]])
    """
    return ACTIVATIONS[activation](_apply_affine_map(x, weight, bias))


def _apply_affine_map(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x_array, weight_array, bias_array = to_numpy_if_eligible(x, weight, bias)
    if x_array is x and weight.ndim == 2:
        return torch.nn.functional.linear(x, weight, bias)
    xp = get_array_namespace(x_array)
    # A constant input adds the bias within the product, which saves one pass over the result.
    constant_input = xp.ones_like(x_array.mT[..., :1, :])
    augmented_inputs = xp.concat([x_array.mT, constant_input], axis=-2)
    augmented_weight = xp.concat([weight_array, bias_array[..., None]], axis=-1)
    return to_tensor(matmul_shared(augmented_weight, augmented_inputs).mT)


def compute_gaussian_kernel(x: Tensor, centers: Tensor, precision: Tensor | float) -> Tensor:
    """Compute ``exp(-precision |x - center|^2)`` ``[..., rows, centers]``.

    Args:
        x: ``[..., rows, inputs]``.
        centers: ``[..., centers, inputs]``.
        precision: The inverse squared width; a scalar, or a tensor that broadcasts to the result.

    Example:
        >>> compute_gaussian_kernel(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2), 0.04).log()
        tensor([[-1.]])
    """
    x_array, center_array = to_numpy_if_eligible(x, centers)
    # -|x - center|^2, accumulated in place in the product.
    exponents = to_tensor(matmul_shared(center_array, 2 * x_array.mT))
    exponents -= x.square().sum(-1)[..., None, :]
    exponents -= centers.square().sum(-1)[..., None]
    return _exponentiate(exponents.mT, precision)


def _exponentiate(x: Tensor, factor: Tensor | float) -> Tensor:
    """Return ``exp(factor * x)``."""
    array, _ = to_numpy_if_eligible(x, factor)
    if array is x:
        return (x * factor).exp_()
    return (x * (factor * math.log2(math.e))).exp2_()  # twice as fast as exp


def asinh(x: Tensor) -> Tensor:
    """Compute the inverse hyperbolic sine through a logarithm.

    This is several times faster than ``torch.asinh``, and ONNX Runtime supports it in float64.

    Args:
        x: A tensor of any shape.
    """
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def expand_trigonometric(x: Tensor, term_count: int) -> list[Tensor]:
    """Return the first terms of ``x, sin(pi x), cos(pi x), sin(2 pi x), cos(2 pi x), ...``.

    Args:
        x: A tensor of any shape, which is also the shape of each term.
        term_count: The number of terms.
    """
    terms = [x]
    for index in range(term_count - 1):
        frequency = index // 2 + 1
        phase = index % 2 / 2  # a cosine is a shifted sine, so an exported graph needs only one operator
        terms.append(torch.sin(math.pi * (frequency * x + phase)))
    return terms


def expand_chebyshev(x: Tensor, term_count: int) -> list[Tensor]:
    """Return the Chebyshev polynomials of degree 1 to ``term_count``.

    Args:
        x: A tensor of any shape, which is also the shape of each term.
        term_count: The highest degree.
    """
    polynomials = [torch.ones_like(x), x]
    for _ in range(1, term_count):
        polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
    return polynomials[1:]


def expand_legendre(x: Tensor, term_count: int) -> list[Tensor]:
    """Return the Legendre polynomials of degree 1 to ``term_count``.

    Args:
        x: A tensor of any shape, which is also the shape of each term.
        term_count: The highest degree.
    """
    polynomials = [torch.ones_like(x), x]
    for degree in range(1, term_count):
        numerator = (2 * degree + 1) * x * polynomials[-1] - degree * polynomials[-2]
        polynomials.append(numerator / (degree + 1))
    return polynomials[1:]


EXPANSIONS = {
    "trigonometric": expand_trigonometric,
    "chebyshev": expand_chebyshev,
    "legendre": expand_legendre,
}
