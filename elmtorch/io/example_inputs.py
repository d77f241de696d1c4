"""Inputs on which an exported graph is traced and verified. They are synthetic, as a model stores no rows."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from elmtorch.classifier import Classifier
from elmtorch.transforms import Encode, ImageSettings
from elmtorch.transforms.extractor import CUSTOM_BACKBONE
from elmtorch.utils.errors import InputError

ROW_COUNT = 256
MISSING_FRACTION = 0.1  # enough missing values to exercise the imputation of every column
SHAPE_GRID_SIZE = 6  # an image is a grid of random values of this size, upsampled, plus noise
NOISE_FRACTION = 0.4  # pixel noise reveals a runtime that resizes without antialiasing

type GraphInputs = tuple[Tensor, ...]


def create_example_inputs(classifier: Classifier, example: Tensor | None = None) -> list[GraphInputs]:
    """Return the arguments of ``classifier.forward`` for two batches of different sizes.

    Args:
        classifier: The model, on the CPU.
        example: A batch of raw inputs to use instead of synthetic ones.
    """
    if example is not None:
        raw_batches = [example.cpu(), example[:1].cpu()]
    elif classifier.extractor is None:
        rows = _generate_rows(classifier, ROW_COUNT)
        raw_batches = [rows, rows[-1:]]
    else:
        raw_batches = _generate_image_batches(classifier)
    if not classifier.schema.is_fused:
        return [(raw,) for raw in raw_batches]
    column_count = len(classifier.schema.columns)
    # Skip the first generated row, which is empty.
    return [(raw, _generate_rows(classifier, len(raw) + 1)[1:, :column_count]) for raw in raw_batches]


def _generate_rows(classifier: Classifier, row_count: int) -> Tensor:
    """Return rows with the training location and scale, and some missing values. The first row is empty."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(row_count, len(classifier.support), dtype=torch.float64, generator=generator)
    first_step = classifier.preprocessing[0]
    source_indices = first_step.sources if isinstance(first_step, Encode) else torch.arange(rows.shape[1])
    center, gain = _find_scaling(classifier)
    rows[:, source_indices] = center + (rows[:, source_indices] / gain).nan_to_num(posinf=0, neginf=0)
    for index, column in enumerate(classifier.schema.columns):
        if column.categories:
            rows[:, index] = torch.randint(len(column.categories), [row_count], generator=generator)
    rows[torch.rand(rows.shape, generator=generator) < MISSING_FRACTION] = torch.nan
    rows[0] = torch.nan
    return rows


def _find_scaling(classifier: Classifier) -> tuple[Tensor, Tensor | float]:
    """Return the centre and inverse scale of the encoded columns, from the first steps that store them."""
    step_buffers = [dict(step.named_buffers()) for step in classifier.preprocessing]
    center = next(
        buffers[name] for buffers in step_buffers for name in ("centre", "means") if name in buffers
    )
    for buffers in step_buffers:
        if "gain" in buffers and buffers["gain"].shape == center.shape:
            return center, buffers["gain"]
    return center, 1


def _generate_image_batches(classifier: Classifier) -> list[Tensor]:
    """Return non-square images that the extractor must downsample, and others that it must upsample."""
    settings = classifier.schema.images
    if settings is None or settings["backbone"] == CUSTOM_BACKBONE:
        raise InputError("The input shape of your own extractor is unknown. Pass a batch as example=.")
    size = ImageSettings(**settings).resolved_size
    generator = torch.Generator().manual_seed(0)
    if classifier.schema.dictionary.pools_slices:
        three_volumes = _generate_images(6, size + 40, size + 72, generator).unflatten(0, (3, 2))
        one_volume = _generate_images(3, size - 5, size - 3, generator)[None]
        return [three_volumes, one_volume]
    return [
        _generate_images(3, 2 * size + 40, 2 * size + 72, generator),
        _generate_images(1, size - 5, size - 3, generator),
    ]


def _generate_images(image_count: int, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Return ``[image_count, 3, height, width]`` smooth random shapes with pixel noise."""
    grid = torch.rand(image_count, 3, SHAPE_GRID_SIZE, SHAPE_GRID_SIZE, generator=generator)
    shapes = interpolate(grid, (height, width), mode="bilinear")
    noise = torch.rand(shapes.shape, generator=generator)
    return (1 - NOISE_FRACTION) * shapes + NOISE_FRACTION * noise
