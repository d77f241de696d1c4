"""The table and the gallery of a model's largest errors, shared by classification and regression."""

from pathlib import Path

import numpy as np
from torch import Tensor

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.images import Thumbnail, plot_gallery
from elmtorch.report.tables import ReportColumn, ReportTable

_GALLERY_COLUMN_COUNT = 6  # the width of the page
_MAX_ERROR_COUNT = 2 * _GALLERY_COLUMN_COUNT


def select_largest_errors(ranked_indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the indices of the samples to show: the first ones, with at most one from each group.

    Args:
        ranked_indices: Sample indices, in descending order of error.
        groups: ``[samples]`` group IDs.
    """
    _, first_occurrences = np.unique(groups[ranked_indices], return_index=True)
    return ranked_indices[np.sort(first_occurrences)[:_MAX_ERROR_COUNT]]


def create_error_table(
    model: ModelResults, indices: np.ndarray, columns: list[ReportColumn]
) -> ReportTable | None:
    """Create the table of a model's largest errors, or return None if there are no errors.

    Args:
        model: The model.
        indices: The sample indices from ``select_largest_errors``.
        columns: The columns that follow the sample IDs.
    """
    if not len(indices):
        return None
    id_column = ReportColumn("Sample", [model.samples.ids[index] for index in indices])
    return ReportTable(
        "mistakes",
        f"The largest errors of {model.name}",
        [id_column, *columns],
        "At most one sample per group, averaged over the splits that tested it. Check these labels first.",
        is_collapsed=True,
    )


def create_error_gallery(model: ModelResults, indices: np.ndarray, captions: list[list[str]]) -> Chart | None:
    """Create a gallery of the images with the largest errors, or return None if there are no errors.

    Args:
        model: The model.
        indices: The sample indices from ``select_largest_errors``.
        captions: For each image, the lines to print below its file name.
    """
    if not len(indices):
        return None
    thumbnails = []
    for index, caption_lines in zip(indices, captions, strict=True):
        file_name = Path(model.samples.ids[index]).name
        thumbnails.append(Thumbnail(load_sample_image(model.samples, index), [file_name, *caption_lines]))
    return Chart(
        "mistakes",
        f"The largest errors of {model.name}",
        plot_gallery(thumbnails, _GALLERY_COLUMN_COUNT),
        "Held-out images, in descending order of error.",
    )


def load_sample_image(samples: Samples, index: int) -> Tensor:
    """Load one sample's image as ``[channels, height, width]`` pixels.

    Args:
        samples: An image data set.
        index: The index of the sample.
    """
    # Imported here, because a study on a table does not need the image libraries.
    from elmtorch.data.images import load_pixels
    from elmtorch.transforms import ImageSettings

    return load_pixels(samples.files[index], ImageSettings(**(samples.schema.images or {})))
