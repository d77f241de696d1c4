"""Synthetic head slices with and without a lesion, as an example data set that needs no download."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from torch import nn

from elmtorch.data.grouping.grouping import GroupingOptions
from elmtorch.data.images.builder import ImageSamplesBuilder
from elmtorch.data.images.readers import DecodedImage
from elmtorch.data.labels import RawLabels, encode_labels
from elmtorch.data.samples import Samples
from elmtorch.data.source import Source
from elmtorch.schema import Schema
from elmtorch.transforms.extractor import NO_BACKBONE
from elmtorch.utils.errors import InputError

PHANTOM_COUNT = 200
PHANTOM_SIZE = 128
PHANTOM_PATH_PREFIX = "phantom:"  # with a phantom's index, this replaces the path in Samples.files
CLASS_NAMES = ["normal", "lesion"]
_VENTRICLE_INTENSITY = 0.14
_SKULL_INTENSITY = 0.95


def generate_phantom(index: int, seed: int = 0) -> np.ndarray:
    """Return one ``[128, 128]`` uint8 slice.

    Args:
        index: The index of the phantom. An odd one has a bright lesion, which may be too faint to see.
        seed: The seed of the data set.
    """
    from scipy.ndimage import gaussian_filter

    generator = np.random.default_rng([seed, index])
    # Points are complex numbers, shifted, rotated and scaled so that the head is the unit disc.
    axis = slice(-1, 1, PHANTOM_SIZE * 1j)
    y, x = np.mgrid[axis, axis] + generator.normal(0, 0.012, (2, 1, 1))
    rotated = (x + 1j * y) * np.exp(1j * generator.normal(0, 0.06))
    points = rotated.real / generator.uniform(0.74, 0.78) + 1j * rotated.imag / generator.uniform(0.88, 0.92)
    radii = np.abs(points)

    texture = gaussian_filter(generator.normal(size=(PHANTOM_SIZE, PHANTOM_SIZE)), 2)
    image = generator.uniform(0.36, 0.44) + 0.05 * texture / texture.std()
    for side in -1, 1:
        centre = complex(side * generator.uniform(0.1, 0.17), generator.normal(-0.08, 0.04))
        is_ventricle = _is_in_ellipse(
            points - centre, generator.uniform(0.05, 0.1), generator.uniform(0.18, 0.32)
        )
        image[is_ventricle] = _VENTRICLE_INTENSITY
    if index % 2:
        offset = generator.uniform(0.3, 0.6) * generator.choice([-1, 1])
        centre = offset * np.exp(1j * generator.normal(0, 0.45))
        is_lesion = _is_in_ellipse(points - centre, *generator.uniform(0.12, 0.32, 2))
        image[is_lesion] += generator.uniform(0.12, 0.4)
    image[radii > generator.uniform(0.9, 0.93)] = _SKULL_INTENSITY
    image[radii > 1] = 0
    noise = generator.normal(0, 0.02, image.shape) * (radii < 1)
    image = gaussian_filter(image, 0.7) + noise
    return (image.clip(0, 1) * 255).round().astype(np.uint8)


def load_phantom_samples(
    source: Source, reference_schema: Schema | None = None, extractor: nn.Module | None = None
) -> Samples:
    """Generate the catalog data set "phantoms". Its default extractor is the wavelet transform.

    Args:
        source: The image settings, the outcome and the positive class.
        reference_schema: The schema of a trained model, whose image settings and classes apply.
        extractor: A module to use instead of the one that the settings describe.
    """
    settings = replace(source.images, backbone=source.images.backbone or NO_BACKBONE)
    builder = ImageSamplesBuilder(settings, reference_schema, extractor)
    indices = range(PHANTOM_COUNT)
    raw_labels = RawLabels(pd.Series([CLASS_NAMES[index % 2] for index in indices]))
    labels = encode_labels(raw_labels, source, reference_schema.outcome if reference_schema else None)
    records = builder.encoder.encode_images(
        (index, f"phantom-{index:03}", DecodedImage(generate_phantom(index)[None])) for index in indices
    )
    return builder.build_samples(
        records,
        labels,
        id_sources=[],
        options=GroupingOptions(),
        name="phantoms (synthetic)",
        file_paths=[f"{PHANTOM_PATH_PREFIX}{index}" for index in indices],
        summary=["These head phantoms are synthetic. Scores on them say nothing about real scans."],
    )


def write_phantoms(folder: str | Path, count: int = PHANTOM_COUNT, seed: int = 0) -> Path:
    """Write phantoms as PNG files in one subdirectory per class, and return the root directory.

    Args:
        folder: The root directory, which must be new or empty.
        count: The number of phantoms.
        seed: The seed of the data set.
    """
    directory = Path(folder)
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"folder must be a new or empty directory, but {directory} is not empty.")
    for index in range(count):
        path = directory / CLASS_NAMES[index % 2] / f"phantom-{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_phantom(index, seed)).save(path)
    return directory


def _is_in_ellipse(offsets: np.ndarray, half_width: float, half_height: float) -> np.ndarray:
    return np.hypot(offsets.real / half_width, offsets.imag / half_height) < 1
