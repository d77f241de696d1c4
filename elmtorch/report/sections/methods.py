"""The section "Methods": the methods text, and what is needed to reproduce the study."""

from elmtorch.evaluation.results import Results
from elmtorch.report.blocks import TextBlock
from elmtorch.report.formatting import format_settings
from elmtorch.report.methods_text import create_methods_paragraphs
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable


def build_methods_section(results: Results) -> OptionalBlocks:
    """Build the section.

    Args:
        results: The results on one data set.
    """
    return [
        TextBlock("prose", "", create_methods_paragraphs(results)),
        _create_provenance_table(results),
        _create_settings_table(results),
    ]


def _create_provenance_table(results: Results) -> ReportTable:
    provenance = {
        "Data hash (SHA-256)": results.data_hash,
        "Seed of the splits": str(results.splitting.seed),
        "Device": results.device,
        **results.versions,
    }
    columns = [ReportColumn("Item", list(provenance)), ReportColumn("Value", list(provenance.values()))]
    caption = "The hash covers the data as it was read."
    return ReportTable("provenance", "Seeds, versions and data", columns, caption)


def _create_settings_table(results: Results) -> ReportTable:
    models = list(results.compared_models.values())
    seed_lists = [", ".join(str(fold.seed) for fold in model.folds) for model in models]
    columns = [
        ReportColumn("Model", [model.name for model in models]),
        ReportColumn("Settings", [format_settings(model.settings) for model in models]),
        ReportColumn("Seed in each fold", seed_lists),
    ]
    is_cross_validated = results.development is None
    caption = (
        "A fold's seed is derived from the model's random_state and the fold's index."
        if is_cross_validated
        else ""
    )
    return ReportTable("settings", "Every model's settings and seeds", columns, caption, is_collapsed=True)
