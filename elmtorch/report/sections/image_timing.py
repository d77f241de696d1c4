"""The part of the section "Time" for images: how long one new image takes in each stage."""

from statistics import fmean, median
from time import perf_counter

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.timing import plot_image_times
from elmtorch.report.formatting import format_significant
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.largest_errors import load_sample_image
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads

_STAGE_NAMES = ("Extraction", "Reduction", "Prediction")
_TIMED_IMAGE_COUNT = 3  # the fewest whose median ignores a slow first call; a backbone makes each costly
_MILLISECONDS_PER_SECOND = 1000


def build_image_time_blocks(models: list[ModelResults]) -> OptionalBlocks:
    """Build a chart and a table of the time for one image. Both are omitted without image files.

    Args:
        models: The models, best first, with one prediction for each image.
    """
    samples = models[0].samples
    timed_models = [model for model in models if _has_image_timings(model)]
    if not timed_models or not samples.files or samples.extractor is None:
        return []
    try:
        extraction_seconds = _measure_extraction_seconds(samples)
    except InputError:  # the section "Images" reports an image that was moved during the run
        return []
    seconds = np.array([[extraction_seconds, *_compute_test_seconds(model)] for model in timed_models])
    milliseconds = _MILLISECONDS_PER_SECOND * seconds.T  # [stages, models]

    model_names = [model.name for model in timed_models]
    columns = [ReportColumn("Model", model_names)]
    for stage_name, values in zip(_STAGE_NAMES, milliseconds, strict=True):
        columns.append(ReportColumn(f"{stage_name} (ms)", values.tolist(), format_significant))
    columns.append(ReportColumn("Total (ms)", milliseconds.sum(axis=0).tolist(), format_significant))
    caption = (
        "For one new image or pooled scan, without reading its file. Extraction is timed on single images, "
        "on one thread and with no cache. Reduction (scaling and any PCA) and prediction are a test fold's "
        "time divided by its size. All are medians."
    )
    figure = plot_image_times(milliseconds, _STAGE_NAMES, model_names)
    return [
        Chart("time_per_image", "Time per image", figure, caption),
        ReportTable("time_per_image", "Milliseconds for one image", columns, caption, is_collapsed=True),
    ]


def _has_image_timings(model: ModelResults) -> bool:
    """Return whether ``model`` uses the data set's extractor, and every fold has ``reduction_seconds``."""
    is_measured = all(fold.reduction_seconds is not None for fold in model.folds)
    return is_measured and "images" not in model.settings


def _measure_extraction_seconds(samples: Samples) -> float:
    """Time the extractor on one sample. ``samples.seconds`` includes imports, cache hits and augmentation."""
    # Imported here, because a study on a table does not need the image libraries.
    from elmtorch.data.images.encoder import ImageEncoder
    from elmtorch.data.images.readers import DecodedImage

    assert samples.extractor is not None
    encoder = ImageEncoder(samples.extractor, ImageSettings(**(samples.schema.images or {})))
    durations = []
    for index in np.linspace(0, len(samples) - 1, _TIMED_IMAGE_COUNT, dtype=int).tolist():
        image = DecodedImage(load_sample_image(samples, index).numpy())
        with limit_intraop_threads():
            start_time = perf_counter()
            encoder.encode_images([(index, "", image)])
            durations.append(perf_counter() - start_time)
    mean_slice_count = fmean(map(len, samples.slices)) if samples.slices else 1
    return median(durations) * mean_slice_count


def _compute_test_seconds(model: ModelResults) -> list[float]:
    """Return the median seconds of reduction and of prediction, for one test sample."""
    durations = []
    for split, fold in zip(model.splits, model.folds, strict=True):
        assert fold.reduction_seconds is not None
        network_seconds = fold.seconds["prediction"] - fold.reduction_seconds
        durations.append([fold.reduction_seconds / len(split.test), network_seconds / len(split.test)])
    return np.median(durations, axis=0).tolist()
