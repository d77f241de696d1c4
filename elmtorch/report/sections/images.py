"""The section "Images": the extractor's stages and wavelet bands, and the images with the largest errors."""

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.report.blocks import TextBlock
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.images import Thumbnail, plot_gallery
from elmtorch.report.formatting import TIMES_SIGN
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.largest_errors import load_sample_image
from elmtorch.transforms import DWT
from elmtorch.utils.errors import InputError

_MAX_EXAMPLE_IMAGES = 3  # each takes a full row of the page
_BAND_TITLES = ("Approximation", "Vertical detail", "Horizontal detail", "Diagonal detail")
_WHITE_QUANTILE = 0.995  # scaled by their maximum, a few strong edges would leave a detail band black
_MIN_WHITE_LEVEL = 1e-4  # a band that holds only rounding errors stays black


def build_images_section(model: ModelResults) -> OptionalBlocks:
    """Build the section, which is empty unless the samples are image files.

    Args:
        model: The best model, with one prediction for each image.
    """
    samples = model.samples
    if not samples.files or samples.extractor is None:
        return []
    try:
        stages_chart = _create_stages_chart(samples)
        sub_bands_chart = _create_sub_bands_chart(samples)
        error_blocks = get_outcome_sections(samples.outcome).build_image_blocks(model)
        return [stages_chart, sub_bands_chart, *error_blocks]
    except InputError as error:  # an image that was moved during a long run must not abort the report
        return [TextBlock("warnings", "The images could not be shown", [str(error)])]


def _create_stages_chart(samples: Samples) -> Chart:
    """Show the first image of each stratum after each stage of feature extraction."""
    # Imported here, because a study on a table does not need the image libraries.
    from elmtorch.data.images import compute_stage_images

    assert samples.extractor is not None
    _, first_indices = np.unique(samples.strata, return_index=True)
    example_indices = first_indices[:_MAX_EXAMPLE_IMAGES].tolist()
    examples = [
        compute_stage_images(load_sample_image(samples, index), samples.extractor)
        for index in example_indices
    ]
    # A grayscale image has no grayscale conversion stage, so show only the stages that all examples have.
    stage_names = [name for name in examples[0] if all(name in example for example in examples)]
    label_columns = samples.outcome.tabulate_labels(samples.labels[example_indices])

    thumbnails = []
    for row, image_by_stage in enumerate(examples):
        label = ", ".join(f"{name}: {values[row]}" for name, values in label_columns.items())
        for stage_name in stage_names:
            image = image_by_stage[stage_name]
            _, height, width = image.shape
            caption_lines = [f"{stage_name}, {width} {TIMES_SIGN} {height}", label[0].upper() + label[1:]]
            thumbnails.append(Thumbnail(image, caption_lines))
    caption = "Example images after each stage of feature extraction."
    return Chart("stages", "Pipeline stages", plot_gallery(thumbnails, len(stage_names)), caption)


@torch.no_grad()
def _create_sub_bands_chart(samples: Samples) -> Chart | None:
    """Show the first image's four bands at each wavelet level. Return None if the extractor has no DWT."""
    steps = list(samples.extractor) if isinstance(samples.extractor, nn.Sequential) else []
    dwt_index = next((index for index, step in enumerate(steps) if isinstance(step, DWT)), None)
    if dwt_index is None:
        return None
    dwt = steps[dwt_index]
    assert isinstance(dwt, DWT)
    preceding_steps = nn.Sequential(*steps[:dwt_index])
    image = preceding_steps(load_sample_image(samples, 0)[None])[0].mean(dim=0, keepdim=True)

    thumbnails = []
    for level in range(1, dwt.level + 1):
        for title, band in compute_sub_bands(image, dwt.wavelet, level).items():
            _, height, width = band.shape
            magnitudes = band.abs()
            white_level = magnitudes.quantile(_WHITE_QUANTILE).clamp(min=_MIN_WHITE_LEVEL)
            caption_lines = [
                title,
                f"Level {level}, {width} {TIMES_SIGN} {height}",
                "Used as features" if _is_band_used(dwt, title, level) else "",
            ]
            thumbnails.append(Thumbnail(magnitudes / white_level, caption_lines))
    caption = (
        f"The {dwt.wavelet} decomposition of {samples.ids[0]}. Each level splits the approximation above it "
        "into four bands. Brightness is a coefficient's magnitude, scaled separately in each band."
    )
    return Chart("sub_bands", "Wavelet sub-bands", plot_gallery(thumbnails, len(_BAND_TITLES)), caption)


def compute_sub_bands(image: Tensor, wavelet: str, level: int) -> dict[str, Tensor]:
    """Return the four ``[channels, h, w]`` bands of one decomposition level, by title.

    Args:
        image: ``[channels, H, W]`` pixels.
        wavelet: The PyWavelets name of the wavelet.
        level: The level, from 1.
    """
    coefficients = DWT(wavelet, level, bands="coarsest")(image)
    quadrants = [quadrant for half in coefficients.chunk(2, dim=-2) for quadrant in half.chunk(2, dim=-1)]
    return dict(zip(_BAND_TITLES, quadrants, strict=True))


def _is_band_used(dwt: DWT, title: str, level: int) -> bool:
    is_last_level = level == dwt.level
    if title == "Approximation":
        return is_last_level
    return dwt.bands == "all" or (dwt.bands == "coarsest" and is_last_level)
