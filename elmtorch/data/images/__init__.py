"""Loading of image files and directories as features."""

from elmtorch.data.images.discovery import find_images, is_image
from elmtorch.data.images.inputs import read_images
from elmtorch.data.images.loading import folder_samples
from elmtorch.data.images.synthetic import load_phantom_samples, write_phantoms
from elmtorch.data.images.viewing import compute_stage_images, load_pixels

__all__ = [
    "compute_stage_images",
    "find_images",
    "folder_samples",
    "is_image",
    "load_phantom_samples",
    "load_pixels",
    "read_images",
    "write_phantoms",
]
