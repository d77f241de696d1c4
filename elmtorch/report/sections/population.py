"""The section "Data": what was read and excluded, and the characteristics of the study population."""

from typing import NamedTuple

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.dictionary import describe_patient_rule, tabulate_columns
from elmtorch.evaluation.protocol import count_excluded_samples
from elmtorch.evaluation.results import Results
from elmtorch.metrics.base import format_number
from elmtorch.report.blocks import TextBlock
from elmtorch.report.formatting import MISSING_VALUE, format_count, format_integer
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.schema import Column

# These limits keep the table of characteristics readable.
_MAX_COLUMNS = 100
_MAX_STRATA = 6
_MAX_CATEGORIES = 12
_MIN_CATEGORY_SIZE = 5  # a rarer category could identify a patient
_POOLED_CATEGORY_LABEL = "(rare or unseen in training)"
_MAX_EXPANDED_ROWS = 20  # a longer table would push the results off the screen


class _CharacteristicRow(NamedTuple):
    """One row of the table of characteristics. Only a column's first row has a ``missing_count``."""

    label: str
    stratum_cells: list[str]
    missing_count: int | None


def build_data_section(results: Results) -> OptionalBlocks:
    """Build the section.

    Args:
        results: The results on one data set.
    """
    samples = results.samples
    outcome_sections = get_outcome_sections(results.outcome)
    population = (results.by_patient or results).samples
    # The page puts the second block beside the facts, where the dictionary would be too wide.
    return [
        TextBlock("facts", "Data and splits", _list_facts(results)),
        _create_exclusion_table(results),
        *outcome_sections.build_label_blocks(samples),
        _create_dictionary_table(samples),
        create_characteristics_table(population, outcome_sections.get_stratum_names(samples)),
    ]


def _list_facts(results: Results) -> list[str]:
    samples = results.samples
    facts = list(samples.summary)
    if results.development is not None:
        return [*facts, f"All {len(samples):,} samples were tested once, and none was trained on."]
    if not any(samples.unit in fact for fact in facts):
        facts.append(f"Split by {samples.unit}.")
    test_sizes = [len(split.test) for split in results.splits]
    size_range = f"{min(test_sizes):,}"
    if max(test_sizes) > min(test_sizes):
        size_range += f" to {max(test_sizes):,}"
    facts.append(f"{format_count(len(test_sizes), 'split')}, each testing {size_range} samples.")
    return facts


def _create_dictionary_table(samples: Samples) -> ReportTable | None:
    """List each column's role, type and reason, and the patient rules. None for images without a table."""
    dictionary = samples.schema.dictionary
    if not dictionary.columns:
        return None
    columns = [ReportColumn(title, cells) for title, cells in tabulate_columns(dictionary).items()]
    caption = " ".join(f"Patient ID: {describe_patient_rule(rule)}." for rule in dictionary.patient_rules)
    is_collapsed = len(dictionary.columns) > _MAX_EXPANDED_ROWS
    return ReportTable("dictionary", "Data dictionary", columns, caption, is_collapsed)


def _create_exclusion_table(results: Results) -> ReportTable | None:
    count_by_reason = count_excluded_samples(results)
    if not count_by_reason:
        return None
    read_count = len(results.samples) + sum(results.samples.excluded_row_counts.values())
    counts = {"Read": read_count}
    for reason, count in count_by_reason.items():
        counts[f"Left out: {reason.lower()}"] = count
    counts["Analysed"] = read_count - sum(count_by_reason.values())
    columns = [
        ReportColumn("Samples", list(counts)),
        ReportColumn("Number", list(counts.values()), format_integer),
    ]
    return ReportTable("flow", "Excluded samples", columns)


def create_characteristics_table(samples: Samples, stratum_names: list[str]) -> ReportTable | None:
    """Summarize each column, overall and by stratum, as in "Table 1" of a clinical paper.

    Args:
        samples: The data set.
        stratum_names: The name of each value of ``samples.strata``. Empty if the outcome has no strata.

    Returns:
        The table, or None if there are no columns to summarize.
    """
    titles = ["All"]
    stratum_masks = [np.ones(len(samples), bool)]
    if len(stratum_names) <= _MAX_STRATA:
        titles += [name.rstrip() for name in stratum_names]
        stratum_masks += [samples.strata == index for index in range(len(stratum_names))]

    rows = []
    for index, column in enumerate(samples.schema.columns[:_MAX_COLUMNS]):
        rows += _summarize_column(column, samples.features[:, index].numpy(), stratum_masks)
    rows += _summarize_context(samples, stratum_masks)
    if not rows:
        return None

    columns = [ReportColumn("Column", [row.label for row in rows])]
    for index, (title, mask) in enumerate(zip(titles, stratum_masks, strict=True)):
        cells = [row.stratum_cells[index] for row in rows]
        columns.append(ReportColumn(f"{title} (n = {mask.sum():,})", cells))
    columns.append(ReportColumn("Missing", [row.missing_count for row in rows], format_integer))
    caption = "Of the samples: median (quartiles), or count (percentage of the non-missing values)."
    if len(samples.schema.columns) > _MAX_COLUMNS:
        caption += f" The first {_MAX_COLUMNS} columns."
    is_collapsed = len(rows) > _MAX_EXPANDED_ROWS
    return ReportTable("characteristics", "Characteristics", columns, caption, is_collapsed)


def _summarize_column(
    column: Column, values: np.ndarray, stratum_masks: list[np.ndarray]
) -> list[_CharacteristicRow]:
    """Summarize a continuous column by its quartiles, and a categorical or binary one by its counts."""
    is_missing = np.isnan(values)
    distinct_values = np.unique(values[~is_missing])
    if column.categories is None and len(distinct_values) > 2:
        cells = [_format_quartiles(values[mask & ~is_missing]) for mask in stratum_masks]
        return [_CharacteristicRow(column.name, cells, int(is_missing.sum()))]
    mask_by_category = {}
    for value in distinct_values:
        category = column.categories[int(value)] if column.categories else format_number(value)
        mask_by_category[category or _POOLED_CATEGORY_LABEL] = values == value
    return _count_categories(column.name, mask_by_category, stratum_masks)


def _summarize_context(samples: Samples, stratum_masks: list[np.ndarray]) -> list[_CharacteristicRow]:
    """Count the subgroups and sites, unless they are also input columns."""
    values_by_name = dict(samples.context.subgroups)
    if samples.context.sites is not None:
        values_by_name["Site"] = samples.context.sites
    rows = []
    for name, values in values_by_name.items():
        if name not in samples.schema.sources:
            categories = sorted(set(values.tolist()) - {"missing"})
            mask_by_category = {category: values == category for category in categories}
            rows += _count_categories(name, mask_by_category, stratum_masks)
    return rows


def _format_quartiles(values: np.ndarray) -> str:
    if not len(values):
        return MISSING_VALUE
    lower, median, upper = map(format_number, np.quantile(values, [0.25, 0.5, 0.75]))
    return f"{median} ({lower} to {upper})"


def _count_categories(
    column_name: str, mask_by_category: dict[str, np.ndarray], stratum_masks: list[np.ndarray]
) -> list[_CharacteristicRow]:
    if not mask_by_category:
        return []
    has_value = np.any(list(mask_by_category.values()), axis=0)
    listed_categories = list(_merge_rare_categories(mask_by_category).items())
    if len(listed_categories) == 2:
        del listed_categories[0]  # it is the complement of the other
    rows = []
    for index, (category, category_mask) in enumerate(listed_categories):
        cells = [_format_proportion(category_mask & mask, has_value & mask) for mask in stratum_masks]
        missing_count = int((~has_value).sum()) if index == 0 else None
        rows.append(_CharacteristicRow(f"{column_name}: {category}", cells, missing_count))
    return rows


def _merge_rare_categories(mask_by_category: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    sizes = {category: mask.sum() for category, mask in mask_by_category.items()}
    largest_categories = sorted(sizes, key=lambda category: -sizes[category])[:_MAX_CATEGORIES]
    merged_masks = {}
    rare_masks = []
    for category, mask in mask_by_category.items():
        if category in largest_categories and sizes[category] >= _MIN_CATEGORY_SIZE:
            merged_masks[category] = mask
        else:
            rare_masks.append(mask)
    if rare_masks:
        merged_masks["(others)"] = np.any(rare_masks, axis=0)
    return merged_masks


def _format_proportion(numerator_mask: np.ndarray, denominator_mask: np.ndarray) -> str:
    count = numerator_mask.sum()
    return f"{count:,} ({count / max(denominator_mask.sum(), 1):.0%})"
