"""The outline of the report: which sections each chapter has, and in which order.

An external validation is a ``Results`` like any other, and gets its chapter from the same functions. A
section that needs only labels and predictions belongs in ``_build_evaluation_sections``, and so serves both.
One that describes the fits or the training samples belongs in ``_build_training_sections``.
"""

from collections.abc import Mapping, Sequence

from elmtorch.evaluation.differences import describe_input_differences
from elmtorch.evaluation.protocol import describe_protocol
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.summary import compare_reference_across_datasets, rank_across_datasets
from elmtorch.report.blocks import Block, Chapter, TextBlock
from elmtorch.report.calibration_summary import describe_mean_risk
from elmtorch.report.figures.base import COLORS
from elmtorch.report.formatting import format_count
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.associations import build_associations_section
from elmtorch.report.sections.checklist import build_checklist_section
from elmtorch.report.sections.differences import build_differences_section
from elmtorch.report.sections.features import build_features_section
from elmtorch.report.sections.image_dimensions import build_dimension_blocks
from elmtorch.report.sections.image_timing import build_image_time_blocks
from elmtorch.report.sections.images import build_images_section
from elmtorch.report.sections.learning_curve import build_learning_curve_section
from elmtorch.report.sections.methods import build_methods_section
from elmtorch.report.sections.networks import build_networks_section, get_featured_name
from elmtorch.report.sections.overview import build_overview_section
from elmtorch.report.sections.population import build_data_section
from elmtorch.report.sections.sample_size import build_sample_size_section
from elmtorch.report.sections.scores import build_results_section
from elmtorch.report.sections.search import build_search_section
from elmtorch.report.sections.subgroups import build_sites_section, build_subgroups_section
from elmtorch.report.sections.sweeps import build_sweeps_section
from elmtorch.report.sections.timing import build_time_section
from elmtorch.report.wording import get_wording

EXTERNAL_PREFIX = "external"  # of the file names of an external validation that follows a study
APPENDIX_TITLES = ("Search", "Time")  # these sections end a chapter, and are collapsed
_SCORE_TABLE_NAME = "results"
_MAX_SUMMARY_DIFFERENCES = 3  # more are easier to read in their table


def build_chapters(studies: Sequence[Results]) -> list[Chapter]:
    """Build a chapter for each data set and external test set, after an overview of several data sets.

    Args:
        studies: The results on each data set.
    """
    if len(studies) == 1:
        return _build_study_chapters(studies[0], first_number=1)
    chapters = [_build_overview_chapter(studies)]
    for number, results in enumerate(studies, start=1):
        for chapter in _build_study_chapters(results, first_number=len(chapters) + 1):
            for attachment in chapter.attachments:
                attachment.name = f"set{number}_{attachment.name}"
            chapters.append(chapter)
    return chapters


def build_dataset_chapter(results: Results) -> Chapter:
    """Build the chapter on one data set.

    Args:
        results: The results on the data set.
    """
    ranked_names = results.ranked_names
    sections = _build_evaluation_sections(results, ranked_names)
    if results.development is None:
        sections |= _build_training_sections(results, ranked_names)
    else:
        best_model = results.models[ranked_names[0]]
        if best_model.samples.slices:
            sections["Images"] = get_outcome_sections(results.outcome).build_image_blocks(best_model)
    sections["Sample size"] = build_sample_size_section(results)
    sections["Methods"] = build_methods_section(results)
    chapter = Chapter(
        title=results.samples.name,
        subtitle=_format_subtitle(results, len(ranked_names)),
        summary=_build_summary(results),
        sections=_drop_empty_sections(sections),
    )
    if results.development is not None and results.development.is_external:
        chapter.title = f"External validation on {chapter.title}"
        for attachment in chapter.attachments:
            attachment.title = f"{attachment.title} (external)"
    return chapter


def _build_study_chapters(results: Results, first_number: int) -> list[Chapter]:
    chapters = [build_dataset_chapter(results)]
    if results.external_results is not None:
        chapters.append(build_dataset_chapter(results.external_results))
        for attachment in chapters[-1].attachments:
            is_score_table = attachment.name == _SCORE_TABLE_NAME  # its documented file is external.csv
            attachment.name = EXTERNAL_PREFIX if is_score_table else f"{EXTERNAL_PREFIX}_{attachment.name}"
    for number, chapter in enumerate(chapters, start=first_number):
        chapter.number = number
    sections = chapters[0].sections
    sections |= _drop_empty_sections({"TRIPOD+AI": build_checklist_section(results, chapters)})
    chapters[0].sections = dict(sorted(sections.items(), key=lambda section: section[0] in APPENDIX_TITLES))
    return chapters


def _build_evaluation_sections(
    results: Results, ranked_names: list[str]
) -> dict[str, Sequence[Block | None]]:
    """Build the sections that need only the test samples and their predictions."""
    primary_results = results.by_patient or results  # scores are reported by patient where possible
    primary_models = [primary_results.models[name] for name in ranked_names]
    curve_models = _promote_model(primary_models, get_featured_name(results))
    outcome_sections = get_outcome_sections(results.outcome)
    return {
        "Data": build_data_section(results),
        "Results": build_results_section(results, ranked_names),
        "Differences": build_differences_section(results),
        "Sites": build_sites_section(primary_results, ranked_names[0]),
        "Subgroups": build_subgroups_section(primary_results, ranked_names[0]),
        "Curves": [
            *outcome_sections.build_curve_blocks(curve_models),
            *outcome_sections.build_threshold_blocks(curve_models, results.analysis.thresholds or []),
        ],
        "Errors": outcome_sections.build_error_blocks(primary_models),
    }


def _build_training_sections(results: Results, ranked_names: list[str]) -> dict[str, Sequence[Block | None]]:
    """Build the sections on how the study fitted its models."""
    primary_results = results.by_patient or results
    sample_models = [results.models[name] for name in ranked_names]  # training details exist only by sample
    return {
        "Associations": build_associations_section(results),
        "Sweeps": build_sweeps_section(primary_results),
        "Networks": build_networks_section(primary_results),
        "Learning curve": build_learning_curve_section(primary_results),
        "Images": [*build_images_section(sample_models[0]), *build_dimension_blocks(sample_models)],
        "Search": build_search_section(results),
        "Features": build_features_section(sample_models),
        "Time": [*build_time_section(sample_models), *build_image_time_blocks(sample_models)],
    }


def _promote_model(models: list[ModelResults], name: str) -> list[ModelResults]:
    """Move the model ``name`` up to the last rank that has a color, if it would be drawn in gray."""
    last_color_index = len(COLORS) - 1
    lower_models = sorted(models[last_color_index:], key=lambda model: model.name != name)
    return models[:last_color_index] + lower_models


def _format_subtitle(results: Results, model_count: int) -> str:
    phrases = [
        format_count(len(results.samples), "sample"),
        get_outcome_sections(results.outcome).describe_task(results.samples),
        format_count(model_count, "model"),
        describe_protocol(results),
    ]
    return " \N{MIDDLE DOT} ".join(phrases)


def _build_summary(results: Results) -> list[TextBlock]:
    """Return the verdict, followed by any warnings that qualify it."""
    verdict_lines = [results.verdict.headline, results.verdict.detail]
    if results.reference_comparison is not None:
        verdict_lines.append(results.reference_comparison.text)
    difference_lines = describe_input_differences(results, results.differences)
    if len(difference_lines) <= _MAX_SUMMARY_DIFFERENCES:
        verdict_lines += difference_lines
    if results.by_patient is not None:
        patient_count = len(results.by_patient.samples)
        verdict_lines.append(f"Scores are by patient ({patient_count:,}), unless stated otherwise.")
    first_model = next(iter(results.models.values()))
    if first_model.is_pooled and results.development is None:
        pooling_reason = get_wording(results.outcome).pooling_reason
        verdict_lines.append(f"Some folds {pooling_reason}, so scores are pooled, and uncertain.")

    warnings = [*results.samples.warnings, *results.warnings]
    verdict_lines += describe_mean_risk(results)
    if results.external_results is not None:
        verdict_lines.append(f"On the external test set: {results.external_results.verdict.headline}")
        verdict_lines += describe_mean_risk(results.external_results)
    warnings += [f"{name} failed and is excluded: {error}" for name, error in results.failures.items()]

    blocks = [TextBlock("verdict", "Verdict", verdict_lines)]
    if warnings:
        blocks.append(TextBlock("warnings", "Warnings", warnings))
    return blocks


def _build_overview_chapter(studies: Sequence[Results]) -> Chapter:
    ranking = rank_across_datasets(studies)
    comparison = compare_reference_across_datasets(studies)
    if ranking is None:
        verdict_lines = ["There is no ranking.", "Fewer than two models ran on every data set."]
    else:
        verdict_lines = [ranking.headline, ranking.detail]
    if comparison is not None:
        verdict_lines.append(comparison.text)
    dataset_verdicts = [f"{results.samples.name}: {results.verdict.headline}" for results in studies]
    return Chapter(
        title=format_count(len(studies), "data set"),
        subtitle="Ranks treat the data sets as independent: sets that share patients overstate the evidence.",
        summary=[
            TextBlock("verdict", "Verdict", verdict_lines),
            TextBlock("facts", "On each data set", dataset_verdicts),
        ],
        sections=_drop_empty_sections(
            {"Across data sets": build_overview_section(studies, ranking, comparison)}
        ),
    )


def _drop_empty_sections(sections: Mapping[str, Sequence[Block | None]]) -> dict[str, list[Block]]:
    """Remove the blocks that are None, then the sections that have no blocks."""
    non_empty_sections = {}
    for title, optional_blocks in sections.items():
        blocks = [block for block in optional_blocks if block is not None]
        if blocks:
            non_empty_sections[title] = blocks
    return non_empty_sections
