"""The thumbnail that is stored for each image, and the filters that the duplicate search applies to it."""

from functools import lru_cache

import torch
from torch import Tensor

from elmtorch.transforms.pixels import Grey

THUMBNAIL_SIDE = 48
BATCH_SIZE = 256  # a batch's intermediate tensors stay in the CPU cache
MAX_BLANK_CONTRAST = 1e-4  # rounding error of pixels in [0, 1]


def make_thumbnail(pixels: Tensor) -> Tensor:
    """Return a uint8 ``[THUMBNAIL_SIDE, THUMBNAIL_SIDE]`` thumbnail that spans 0 to 255, or zeros if blank.

    Args:
        pixels: The decoded image ``[channels, height, width]`` in [0, 1], before any resizing.
    """
    # Luma, since a JPEG is decoded as luma for a grayscale extractor.
    gray = Grey()(pixels)[0] if len(pixels) in (1, 3) else pixels.mean(0)
    row_weights = _make_gaussian_weights(gray.shape[0], THUMBNAIL_SIDE, 0.5)
    column_weights = _make_gaussian_weights(gray.shape[1], THUMBNAIL_SIDE, 0.5)
    thumbnail = row_weights @ gray @ column_weights.T
    minimum, maximum = map(float, thumbnail.aminmax())
    scale = 255 / (maximum - minimum) if maximum - minimum > MAX_BLANK_CONTRAST else 0
    return thumbnail.sub_(minimum).mul_(scale).round_().byte()


def blur_images(images: Tensor, sigma: float, side: int = THUMBNAIL_SIDE) -> Tensor:
    """Return the images under a Gaussian blur, resampled to ``[images, side, side]``.

    Args:
        images: Square float images ``[images, size, size]``.
        sigma: The standard deviation of the Gaussian, in output pixels.
        side: The height and width of the output.
    """
    weights = _make_gaussian_weights(images.shape[-1], side, sigma)
    return weights @ images @ weights.T


def extract_detail(images: Tensor, sigma: float, side: int = THUMBNAIL_SIDE) -> Tensor:
    """Return a difference of Gaussians ``[images, side, side]``, with local contrast normalization.

    The normalization keeps a strong edge, such as a skull, from outweighing soft tissue.

    Args:
        images: Square images ``[images, size, size]`` with values from 0 to 255.
        sigma: The standard deviation of the narrower Gaussian, in output pixels.
        side: The height and width of the output.
    """
    images = images.float()
    band = blur_images(images, sigma, side) - blur_images(images, 2 * sigma, side)
    power = blur_images(band.square(), 3 * sigma, side)
    power_floor = 0.05 * power.mean((-2, -1), keepdim=True)  # keeps an empty background from being amplified
    return band * (power + power_floor + 1e-3).rsqrt()


@lru_cache(maxsize=256)
def _make_gaussian_weights(length: int, side: int, sigma: float) -> Tensor:
    """Return the resampling matrix ``[side, length]``. ``sigma`` is in output pixels."""
    with torch.inference_mode(False):
        offsets = (torch.arange(length) + 0.5) * side / length - (torch.arange(side)[:, None] + 0.5)
        weights = (-0.5 * (offsets / max(sigma, 0.5 * side / length)) ** 2).softmax(1).float()
        return weights.where(weights > 1e-6, 0)  # subnormal numbers would slow every product
