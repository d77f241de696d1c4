"""Occlusion sensitivity of image models. Zeiler and Fergus (2014), Proc. ECCV, 818-833."""

from functools import partial
from itertools import batched, product

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from elmtorch.classifier import Classifier
from elmtorch.explain.base import MAX_BATCH_VALUE_COUNT
from elmtorch.utils.errors import InputError

PATCH_CELL_COUNT = 2  # along each side of a patch, so that adjacent patches overlap by half
MIN_GRID_SIZE = 3  # the smallest grid with more than one patch
MAX_GRID_SIZE = 32  # the number of forward passes is quadratic in the grid size
FILTER_PIXELS_PER_CELL = 4  # the median filter runs on a downsampled image, for speed
FILTER_RADIUS = 10  # in downsampled pixels: the window is five cells wide, so it removes a whole patch


@torch.no_grad()
def heat_map(
    classifier: Classifier,
    pixels: Tensor,
    target: str | int | None = None,
    grid: int = 14,
    scan_features: Tensor | None = None,
) -> Tensor:
    """Measure how much each region of an image raises the prediction, by occluding it.

    Args:
        classifier: A model of images, with any extractor.
        pixels: ``[channels, H, W]`` image with values in [0, 1].
        target: Name or index of a class. The default is the predicted class. Other outcomes take None.
        grid: Number of cells along each side. A patch is two cells wide, so the model is evaluated on
            ``(grid - 1) ** 2`` images.
        scan_features: ``[1, features]`` features of the scan that contains the image. The scan's predicted
            class is then the default ``target``, and a model with clinical columns reads them from here.

    Returns:
        The ``[H, W]`` decrease, when a region is occluded, in the log-odds of the class, in the regression
        target (in its standard deviations) or in the risk. It is negative where a region lowers them.
    """
    _validate_arguments(classifier, pixels, grid)
    image = pixels.to(classifier.support.device)
    clinical_row = None
    if scan_features is not None:
        scan_features = scan_features.to(image.device)
        if classifier.schema.is_fused:
            clinical_row = scan_features[:, : len(classifier.schema.columns)]

    def compute_outputs(images: Tensor) -> Tensor:
        return classifier(images, None if clinical_row is None else clinical_row.expand(len(images), -1))

    image_outputs = compute_outputs(image[None])
    reference_outputs = image_outputs if scan_features is None else classifier.from_features(scan_features)

    def compute_evidence(outputs: Tensor) -> Tensor:
        return classifier.outcome.compute_evidence(outputs, classifier.calibration, reference_outputs, target)

    image_evidence = compute_evidence(image_outputs)

    occlude = partial(_occlude_patch, image, _apply_median_filter(image, grid), grid)
    patch_count = grid - PATCH_CELL_COUNT + 1  # along each side
    batch_size = max(1, MAX_BATCH_VALUE_COUNT // image.numel())
    occluded_outputs = []
    for corners in batched(product(range(patch_count), repeat=2), batch_size, strict=False):
        occluded_outputs.append(compute_outputs(torch.stack([occlude(corner) for corner in corners])))
    patch_decreases = image_evidence - compute_evidence(torch.cat(occluded_outputs))

    # Each cell gets the mean of the patches that contain it.
    cell_decreases = avg_pool2d(
        patch_decreases.reshape(1, 1, patch_count, patch_count),
        PATCH_CELL_COUNT,
        stride=1,
        padding=PATCH_CELL_COUNT - 1,
        count_include_pad=False,
    )
    return interpolate(cell_decreases.float(), image.shape[1:], mode="bilinear")[0, 0].cpu()


@torch.no_grad()
def compute_slice_evidence(classifier: Classifier, features: Tensor) -> Tensor:
    """Measure how much each slice of a scan raises the scan's prediction, by leaving it out.

    Args:
        classifier: A model of images.
        features: ``[slices, features]`` features of one scan, which the model averages.

    Returns:
        The ``[slices]`` decrease without each slice, in the units of ``heat_map``.
    """
    features = features.to(classifier.support.device)
    leave_one_out_means = (features.sum(dim=0) - features) / max(len(features) - 1, 1)
    outputs = classifier.from_features(torch.cat([features.mean(dim=0, keepdim=True), leave_one_out_means]))
    evidence = classifier.outcome.compute_evidence(outputs, classifier.calibration, outputs[:1], None)
    return evidence[0] - evidence[1:]


def _validate_arguments(classifier: Classifier, pixels: Tensor, grid: int) -> None:
    if classifier.extractor is None:
        raise InputError("This model takes a table, not images. Explain it with column importance.")
    if pixels.ndim != 3 or not pixels.is_floating_point():
        raise InputError(
            "pixels must be one float image of shape [channels, height, width]; "
            f"got {pixels.dtype} of shape {list(pixels.shape)}."
        )
    max_grid_size = min(*pixels.shape[1:], MAX_GRID_SIZE)
    if not MIN_GRID_SIZE <= grid <= max_grid_size:
        raise InputError(f"grid must be from {MIN_GRID_SIZE} to {max_grid_size}; got {grid}.")


def _apply_median_filter(image: Tensor, grid: int) -> Tensor:
    """Remove detail but keep edges. A constant patch would itself look like a lesion to the model."""
    size = FILTER_PIXELS_PER_CELL * grid
    window_size = 2 * FILTER_RADIUS + 1
    downsampled = interpolate(image[None].cpu(), (size, size), mode="area")
    padded = pad(downsampled, [FILTER_RADIUS] * 4, mode="replicate")
    windows = padded.unfold(2, window_size, 1).unfold(3, window_size, 1)
    medians = windows.flatten(-2).median(dim=-1).values
    return interpolate(medians, image.shape[1:], mode="bilinear")[0].to(image)


def _occlude_patch(image: Tensor, background: Tensor, grid: int, corner: tuple[int, ...]) -> Tensor:
    """Return a copy of ``image`` with ``background`` in the patch whose top left cell is ``corner``."""
    rows, columns = (
        slice(cell * length // grid, (cell + PATCH_CELL_COUNT) * length // grid)
        for cell, length in zip(corner, image.shape[1:], strict=True)
    )
    occluded = image.clone()
    occluded[:, rows, columns] = background[:, rows, columns]
    return occluded
