"""Map-style data sets of the samples' images or rows, for a model that trains on mini-batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from elmtorch.data import Samples
from elmtorch.data.images import load_pixels
from elmtorch.data.samples import SliceLocation
from elmtorch.data.torch_datasets import load_item_pixels
from elmtorch.transforms import ImageSettings, Resize
from elmtorch.utils.errors import InputError

type InputReader = Callable[[int], Tensor]
type Transform = Callable[[Any], Any]


class FoldDataset(Dataset):
    """The ``(input, label)`` pairs of a subset. An image is decoded each time that it is accessed.

    Args:
        read_input: Returns the input for a sample index.
        labels: The encoded labels of the whole data set. Floats are converted to float32.
        indices: The sample indices of the subset.
        transforms: Applied to each input, in order.
    """

    def __init__(
        self,
        read_input: InputReader,
        labels: np.ndarray,
        indices: np.ndarray,
        transforms: Iterable[Transform],
    ) -> None:
        self.read_input = read_input
        self.labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
        self.indices = indices
        self.transforms = list(transforms)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        sample_index = int(self.indices[index])
        value = self.read_input(sample_index).clone()  # an in-place transform must not modify the data
        for transform in self.transforms:
            value = transform(value)
        return value, torch.tensor(self.labels[sample_index])


@dataclass(frozen=True)
class SampleInputs:
    """Random access to the inputs of a data set. It can be pickled for DataLoader workers.

    Attributes:
        read_input: Returns the row or the ``[channels, H, W]`` pixels for a sample index.
        default_transform: Gives all images one size, or None if no resizing is needed.
    """

    read_input: InputReader
    default_transform: Transform | None = None


def create_sample_inputs(samples: Samples, data: Any) -> SampleInputs:
    """Return the inputs of ``samples``. Every image is decoded once, to find its channel count and size.

    Args:
        samples: The whole data set.
        data: The images in memory that ``samples`` was read from. Unused for files and tables.
    """
    if samples.schema.images is None:
        return SampleInputs(samples.features.float().__getitem__)
    settings = ImageSettings(**samples.schema.images)
    read_pixels = _create_pixel_reader(samples, data, settings)
    shapes = {read_pixels(index).shape for index in range(len(samples))}
    if {shape[0] for shape in shapes} == {1, 3}:
        read_pixels = partial(_read_rgb_pixels, read_pixels)
    needs_resizing = settings.size is not None or len({shape[1:] for shape in shapes}) > 1
    return SampleInputs(read_pixels, Resize(settings.resolved_size) if needs_resizing else None)


def _create_pixel_reader(samples: Samples, data: Any, settings: ImageSettings) -> InputReader:
    if samples.files:
        return partial(_read_file_pixels, samples.files, settings)
    if isinstance(data, Samples | IterableDataset):
        raise InputError(
            f"batch_size requires image files, or images that can be indexed; got {type(data).__name__}. "
            "Pass a path, a tensor or a map-style Dataset as data."
        )
    return partial(load_item_pixels, data, settings=settings)


def _read_file_pixels(files: list[SliceLocation], settings: ImageSettings, index: int) -> Tensor:
    return load_pixels(files[index], settings)


def _read_rgb_pixels(read_pixels: InputReader, index: int) -> Tensor:
    return read_pixels(index).expand(3, -1, -1)
