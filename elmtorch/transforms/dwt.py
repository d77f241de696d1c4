"""The 2D discrete wavelet transform, computed by matrix products."""

import operator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from elmtorch.transforms.base import ImageTransform
from elmtorch.transforms.pixels import validate_images
from elmtorch.utils.errors import InputError, validate_choice

Bands = Literal["approximation", "coarsest", "all"]


class _FilterMatrices(NamedTuple):
    """The ``[length, coefficients]`` matrices that map a 1D signal to the coefficients of one level."""

    low_pass: np.ndarray
    high_pass: np.ndarray


class DWT(ImageTransform):
    """The wavelet coefficients of ``[..., channels, H, W]``, equal to those of PyWavelets' ``wavedec2``.

    Args:
        wavelet: The PyWavelets name of a discrete wavelet. Edges are padded symmetrically.
        level: The number of decomposition levels.
        bands: "approximation" gives ``[..., channels, h, w]``. "coarsest" adds the three detail bands of the
            last level, and "all" those of every level, in the layout of ``pywt.coeffs_to_array``.
    """

    def __init__(self, wavelet: str = "haar", level: int = 3, bands: Bands = "approximation") -> None:
        super().__init__()
        import pywt

        validate_choice("wavelet", wavelet, pywt.wavelist(kind="discrete"))
        validate_choice("bands", bands, get_args(Bands))
        if level < 1:
            raise InputError(f"The wavelet level must be at least 1; got {level}.")
        self.wavelet = wavelet
        self.level = level
        self.bands = bands

    def transform_images(self, images: Tensor) -> Tensor:
        validate_images(images)
        vertical_filters = self._get_filters(images.shape[-2])
        horizontal_filters = self._get_filters(images.shape[-1])
        coefficients = _compute_band(images, vertical_filters[0].low_pass, horizontal_filters[0].low_pass)
        detail_level_count = {"approximation": 0, "coarsest": 1, "all": self.level}[self.bands]
        for index in range(detail_level_count):
            vertical = vertical_filters[index]
            horizontal = horizontal_filters[index]
            top_right = _compute_band(images, vertical.low_pass, horizontal.high_pass)
            bottom_left = _compute_band(images, vertical.high_pass, horizontal.low_pass)
            bottom_right = _compute_band(images, vertical.high_pass, horizontal.high_pass)
            # The bands of wavelets longer than Haar do not tile exactly, so the gaps are filled with zeros.
            top_right = pad(top_right, (0, 0, 0, coefficients.shape[-2] - top_right.shape[-2]))
            bottom_left = pad(bottom_left, (0, coefficients.shape[-1] - bottom_left.shape[-1]))
            top = torch.cat([coefficients, top_right], dim=-1)
            bottom = torch.cat([bottom_left, bottom_right], dim=-1)
            coefficients = torch.cat([top, bottom], dim=-2)
        return coefficients

    def _get_filters(self, length: int) -> list[_FilterMatrices]:
        length = operator.index(length)  # specializes a compiled graph to this length
        if 2**self.level > length:
            raise InputError(
                f"The wavelet level {self.level} needs at least {2**self.level} pixels a side; got {length}. "
                "Lower the wavelet level."
            )
        return _get_filter_matrices(self.wavelet, self.level, length)

    def extra_repr(self) -> str:
        return f"{self.wavelet}, level={self.level}, bands={self.bands}"


def _compute_band(images: Tensor, vertical_filter: np.ndarray, horizontal_filter: np.ndarray) -> Tensor:
    vertical = torch.from_numpy(vertical_filter).to(images)
    horizontal = torch.from_numpy(horizontal_filter).to(images)
    return vertical.T @ (images @ horizontal)


def _get_filter_matrices(wavelet: str, level_count: int, length: int) -> list[_FilterMatrices]:
    return _compute_filter_matrices(wavelet, level_count, length)


# The effect of torch.compiler.assume_constant_result, which would import the whole compiler with this module.
_get_filter_matrices._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=32)
def _compute_filter_matrices(wavelet: str, level_count: int, length: int) -> list[_FilterMatrices]:
    """Return the matrices of each level for a signal of ``length`` samples, from coarsest to finest."""
    import ptwt

    def transform_identity() -> list[_FilterMatrices]:
        """Decompose an identity matrix. The transform is linear, so the result is its own matrix."""
        approximation = torch.eye(length, dtype=torch.float64)
        filters = []
        for _ in range(level_count):
            approximation, detail = ptwt.wavedec(approximation, wavelet, level=1, mode="symmetric")
            filters.append(_FilterMatrices(approximation.contiguous().numpy(), detail.contiguous().numpy()))
        return filters[::-1]

    # torch.export traces only the calling thread, so matrices computed in another become graph constants.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(transform_identity).result()
