"""Validation, greyscale conversion and resizing of float images ``[..., channels, H, W]`` in [0, 1]."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from elmtorch.transforms.base import ImageTransform
from elmtorch.utils.errors import InputError, validate_choice

Interpolation = Literal["bilinear", "bicubic"]

# Bicubic resizing overshoots [0, 1] by up to 0.445. Normalized and 8-bit values lie much further outside.
MAX_PIXEL_OVERSHOOT = 0.45
# The luma coefficients of ITU-R BT.601. Green has the remainder.
RED_LUMA_WEIGHT = 0.299
BLUE_LUMA_WEIGHT = 0.114


class Grey(ImageTransform):
    """The ITU-R 601 luma ``[..., 1, H, W]`` of ``[..., 1 or 3, H, W]``, as in Pillow and OpenCV."""

    def transform_images(self, images: Tensor) -> Tensor:
        validate_channels(images)
        if images.shape[-3] == 1:
            return images
        red, green, blue = images.split(1, dim=-3)
        # Weighting the differences keeps the values exact when all three channels are equal.
        return green.add(red - green, alpha=RED_LUMA_WEIGHT).add_(blue - green, alpha=BLUE_LUMA_WEIGHT)


class Resize(ImageTransform):
    """Antialiased resizing of ``[..., channels, H, W]`` to a square, without cropping.

    Args:
        size: The side length of the output, in pixels.
        mode: The interpolation: "bilinear" or "bicubic".
    """

    def __init__(self, size: int = 256, mode: Interpolation = "bilinear") -> None:
        super().__init__()
        validate_choice("interpolation", mode, ["bilinear", "bicubic"])
        self.size = size
        self.mode = mode

    def transform_images(self, images: Tensor) -> Tensor:
        validate_images(images)
        planes = images.reshape(-1, 1, *images.shape[-2:])
        resized = interpolate(planes, (self.size, self.size), mode=self.mode, antialias=True)
        if self.mode == "bicubic":
            resized = resized.clamp(0, 1)  # bicubic interpolation overshoots at edges
        return resized.reshape(*images.shape[:-2], self.size, self.size)

    def transform_annotation(self, annotation: Tensor) -> Tensor:
        from torchvision.transforms.v2.functional import resize

        return resize(annotation, [self.size, self.size])

    def extra_repr(self) -> str:
        return f"{self.size}, {self.mode}"


def validate_images(images: Tensor) -> None:
    """Raise ``InputError`` unless ``images`` is a floating-point tensor with at least three dimensions.

    Args:
        images: ``[..., channels, H, W]``. Integers are rejected, because their range cannot be inferred.
    """
    if images.ndim < 3 or not images.is_floating_point():
        raise InputError(
            f"Expected float images [..., channels, height, width] in [0, 1]; got {images.dtype} of shape "
            f"{list(images.shape)}. Convert integers with torchvision's v2.ToDtype(torch.float32, "
            f"scale=True)."
        )


def validate_channels(images: Tensor) -> None:
    """Raise ``InputError`` unless ``images`` are greyscale or RGB float images.

    Args:
        images: ``[..., channels, H, W]``.
    """
    validate_images(images)
    if images.shape[-3] not in (1, 3):
        raise InputError(
            f"Expected 1 or 3 channels before the height and width; got shape {list(images.shape)}."
        )


def validate_pixel_range(images: Tensor) -> None:
    """Raise ``InputError`` unless ``images`` are floats in [0, 1]. A traced graph skips the range check.

    Args:
        images: ``[..., channels, H, W]``.
    """
    validate_images(images)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or images.is_meta or not images.numel():
        return
    # item() fails under vmap, but works on the wrapped tensor, which holds the whole batch.
    pixels = torch.func.debug_unwrap(images).detach()
    minimum = pixels.min().item()
    maximum = pixels.max().item()
    if not -MAX_PIXEL_OVERSHOOT <= minimum <= maximum <= 1 + MAX_PIXEL_OVERSHOOT:
        raise InputError(
            f"Pixel values must be in [0, 1]; got {minimum:.3g} to {maximum:.3g}. Divide 8-bit values by "
            "255, and remove any Normalize transform: the extractor normalizes its input."
        )


def find_out_of_range_images(images: Tensor) -> Tensor:
    """Return a ``[batch]`` mask of the images that contain NaN or a value outside [0, 1].

    Args:
        images: ``[batch, ..., H, W]``.
    """
    is_in_range = (images >= -MAX_PIXEL_OVERSHOOT) & (images <= 1 + MAX_PIXEL_OVERSHOOT)
    return (~is_in_range).flatten(1).any(dim=1)
