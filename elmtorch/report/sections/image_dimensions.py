"""The part of the section "Images" that counts: values in each stage, and images in each fold."""

import numpy as np

from elmtorch.evaluation.records import ModelResults
from elmtorch.report.formatting import format_integer
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.features import compute_cumulative_variance, count_retained_components
from elmtorch.report.tables import ReportColumn, ReportTable


def build_dimension_blocks(models: list[ModelResults]) -> OptionalBlocks:
    """Build the tables, which are omitted unless the samples are images.

    Args:
        models: The models, best first, with one prediction for each image.
    """
    if models[0].samples.schema.images is None:
        return []
    return [_create_dimensions_table(models), _create_folds_table(models[0])]


def _create_dimensions_table(models: list[ModelResults]) -> ReportTable:
    samples = models[0].samples
    counts = {
        "Samples": len(samples),
        "Extracted features": samples.features.shape[1] - len(samples.schema.columns),
    }
    caption = "The number of samples, and of values that describe each."
    pca_model = next((model for model in models if _has_uniform_pca(model)), None)
    if pca_model is not None:
        cumulative_variance = compute_cumulative_variance(pca_model)
        counts["Components after PCA"] = count_retained_components(
            cumulative_variance, pca_model.settings["pca"]
        )
        caption += f" PCA is fitted in each training fold: this count is typical of {pca_model.name}."
    columns = [ReportColumn(title, [count], format_integer) for title, count in counts.items()]
    return ReportTable("dimensions", "Dimensions", columns, caption)


def _has_uniform_pca(model: ModelResults) -> bool:
    """Return whether every fold of ``model`` reduces the data set's own features by the same setting."""
    is_fitted = all(fold.explained_variance is not None for fold in model.folds)
    has_other_inputs = "images" in model.settings or "only" in model.settings
    is_tuned = "pca" in model.settings.get("tune", {})
    return bool(model.settings.get("pca")) and is_fitted and not has_other_inputs and not is_tuned


def _create_folds_table(model: ModelResults) -> ReportTable:
    samples = model.samples
    splits = model.splits
    columns = [
        ReportColumn("Repeat", [split.repeat for split in splits], format_integer),
        ReportColumn("Fold", [split.fold for split in splits], format_integer),
    ]
    indices_by_side = {
        "Training": [split.train for split in splits],
        "Test": [split.test for split in splits],
    }
    for side, index_arrays in indices_by_side.items():
        columns.append(ReportColumn(side, [len(indices) for indices in index_arrays], format_integer))
        for class_index, class_name in enumerate(samples.outcome.class_names):
            counts = [int(np.sum(samples.labels[indices] == class_index)) for indices in index_arrays]
            columns.append(ReportColumn(f"{side}: {class_name}", counts, format_integer))
    caption = "Sizes can differ, because every split assigns each group to one side."
    return ReportTable("folds", "Samples in each split", columns, caption, is_collapsed=True)
