"""Reproducible data augmentation."""

from collections.abc import Callable
from zlib import crc32

import torch
from torch import Tensor

from elmtorch.utils.process_state import preserve_random_state

Augmentation = Callable[[Tensor], Tensor]


def create_default_augmentation() -> Augmentation:
    """Return small random affine and exposure changes. There is no flip, as laterality can be the finding."""
    from torchvision.transforms import InterpolationMode, v2

    affine = v2.RandomAffine(
        degrees=10, translate=(0.05, 0.05), scale=(0.9, 1.1), interpolation=InterpolationMode.BILINEAR
    )
    return v2.Compose([affine, v2.ColorJitter(brightness=0.1, contrast=0.1)])


def generate_augmented_copies(
    pixels: Tensor, augmentation: Augmentation, copy_count: int, seed: int
) -> list[Tensor]:
    """Return augmented copies that depend only on the pixels and the seed, not on the order of reading.

    Args:
        pixels: ``[channels, H, W]`` values in [0, 1].
        augmentation: The random transform.
        copy_count: The number of copies.
        seed: The seed, which is combined with a checksum of the pixels.
    """
    image_seed = crc32(pixels.contiguous().numpy().tobytes(), seed)
    with preserve_random_state():  # torchvision's transforms draw from the global generator
        torch.default_generator.manual_seed(image_seed)
        return [augmentation(pixels.clone()) for _ in range(copy_count)]
