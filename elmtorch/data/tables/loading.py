"""A table as labelled samples, or as the inputs of a trained model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_integer_dtype

from elmtorch.data.assemble import assemble_samples
from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution, raise_for_questions
from elmtorch.data.grouping.grouping import Grouping, GroupingOptions
from elmtorch.data.grouping.name_hints import is_identifier_name
from elmtorch.data.grouping.synthetic_rows import find_synthetic_rows
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.source import Source
from elmtorch.data.subsets import DIRECTORY_SPLIT, assign_subsets, is_split_keyword
from elmtorch.data.tables.alignment import align_table
from elmtorch.data.tables.cell_questions import find_unreadable_columns
from elmtorch.data.tables.cells import CellReader
from elmtorch.data.tables.declarations import (
    Declarations,
    declare_missing_values,
    resolve_declarations,
    resolve_model_declarations,
)
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.encoder import EncodedFeatures, encode_features
from elmtorch.data.tables.labelled_rows import LabelledTable, read_labelled_table
from elmtorch.data.tables.split_columns import read_context
from elmtorch.data.tables.subset_column import read_subsets
from elmtorch.data.tables.table import Table, format_rows
from elmtorch.data.text import (
    TEXT_DTYPE,
    format_truncated_list,
    normalize_text,
    normalize_unique_cells,
)
from elmtorch.dictionary import DataDictionary
from elmtorch.groups import count_groups
from elmtorch.outcomes import Survival
from elmtorch.schema import Schema
from elmtorch.utils.errors import InputError, format_setting

# A small sum, or the sum of a few rows, may equal the last row by chance.
MIN_TOTAL = 10
MIN_ROWS_FOR_TOTAL = 6


def load_table_samples(table: Table, source: Source, trained: Schema | None = None) -> Samples:
    """Read a table's labelled rows.

    Args:
        table: The table.
        source: The settings, as ``apply_dictionary_file`` returns them.
        trained: The schema of a model, whose features and outcome are used instead of inferred ones.

    Raises:
        AmbiguousDataError: A question is open that has no safe reading.
    """
    if trained is None:
        declarations = resolve_declarations(table, source)
    else:
        table, model_dictionary = align_table(table, trained)
        declarations = resolve_model_declarations(table, source, model_dictionary)
    labelled = read_labelled_table(table, source, declarations, trained.outcome if trained else None)
    design = labelled.design
    design.raise_if_featureless()
    if not design.features.columns:
        raise AmbiguousDataError(design.questions, design.build_dictionary(), labelled.summary)
    _raise_for_totals_row(design.features, design.table.frame.index)
    grouping = _group_rows(labelled)
    labels = labelled.labels
    leakage_questions: list[Diagnostic] = []
    if labels is not None and trained is None:
        target_name = declarations.get_column("target")
        leakage_questions = design.check_leakage(labels.outcome, labels.values, grouping.groups, target_name)
    design.raise_if_featureless()
    header_note = "" if table.has_header else ", which has no header"
    summary = [f"Read {len(design.table.frame):,} rows from {table.name}{header_note}."]
    summary += [*labelled.summary, *design.describe_features()]
    sample_id, ids = _get_sample_ids(design)
    dictionary = replace(design.build_dictionary(leakage_questions), sample_id=sample_id)
    if design.questions:
        summary.append(f"Split by {grouping.describe_unit()}: {count_groups(grouping.groups)} groups.")
        raise AmbiguousDataError([*design.questions, *leakage_questions], dictionary, summary)
    assert labels is not None
    features = design.features
    inputs = Inputs(features=torch.from_numpy(features.values), ids=ids, flags=features.format_flags())
    flagged = [f"{ids[row]}: {flag}" for row, flag in enumerate(inputs.flags) if flag]
    if flagged:
        message = f"{len(flagged)} row(s) are flagged: {format_truncated_list(flagged, 3)}."
        design.warnings.append(Diagnostic("flagged_rows", message))
    context = read_context(design)
    samples = assemble_samples(
        inputs,
        labels,
        grouping,
        name=Path(table.name).stem,
        schema=trained or Schema(outcome=labels.outcome, columns=features.columns, dictionary=dictionary),
        summary=summary,
        warnings=[*table.warnings, *map(str, design.warnings)],
        groups_near_duplicates=source.relatives,
        excluded_row_counts=labelled.excluded_row_counts,
        questions=leakage_questions,
        context=context,
    )
    subsets = read_subsets(design)
    if subsets is None and is_split_keyword(source.split, DIRECTORY_SPLIT):
        raise InputError(
            f"{format_setting('split', source.split)} applies to images; {table.name} lists none."
        )
    return samples if subsets is None else assign_subsets(samples, subsets, is_fixed=True)


def load_table_inputs(table: Table, schema: Schema, source: Source) -> Inputs:
    """Read every row of a table as the model's training table was read.

    Args:
        table: The new rows.
        schema: The model's schema.
        source: Its ``missing`` and ``decimal`` apply in addition to the model's dictionary.
    """
    if len(table.frame) == 0:
        raise InputError(f"{table.name} has no rows.")
    table, dictionary = align_table(table, schema)
    features = encode_model_features(table, dictionary, source)
    ids = table.get_row_ids().astype(TEXT_DTYPE).tolist()
    if id_column := _find_id_column(table, dictionary):
        cells = normalize_text(table.frame[id_column])
        ids = [cell or f"row {row_id}" for cell, row_id in zip(cells, ids, strict=True)]
    return Inputs(
        features=torch.from_numpy(features.values),
        ids=ids,
        flags=features.format_flags(),
        summary=table.notes + features.format_notes(),
        warnings=table.warnings,
    )


def encode_model_features(table: Table, dictionary: DataDictionary, source: Source) -> EncodedFeatures:
    """Encode a model's features from the table and the dictionary that ``align_table`` returned.

    Args:
        table: The new table, with the model's column names.
        dictionary: The data dictionary.
        source: The data's path and reading settings.
    """
    entries = dictionary.get_entries("feature")
    if source.missing:
        declarations = Declarations()
        declare_missing_values(declarations, table, source, dictionary)
        entries = [
            replace(entry, missing=[*entry.missing, *declarations.get_missing(entry.name)])
            for entry in entries
        ]
    features = encode_features(CellReader(table), entries, source.decimal)
    raise_for_questions(find_unreadable_columns(features))
    return features


def _group_rows(labelled: LabelledTable) -> Grouping:
    """Find the groups. Synthetic rows and follow-up visits, which the patients reveal, are excluded first."""
    design = labelled.design

    def find_groups(options: GroupingOptions) -> Grouping:
        return design.find_groups(options, labelled.labels.values if labelled.labels else None)

    options = design.create_grouping_options(labelled.labels.class_count if labelled.labels else 2)
    grouping = find_groups(options)
    if options.near_duplicates and _exclude_synthetic_rows(labelled, grouping):
        grouping = find_groups(options)
    design.record_groups(grouping)
    design.questions += grouping.questions
    if options.find_patients and design.features.columns and _exclude_visit_rows(labelled, grouping):
        grouping = find_groups(replace(options, rules=grouping.rules))
    return replace(grouping, questions=[])


def _exclude_synthetic_rows(labelled: LabelledTable, grouping: Grouping) -> bool:
    design = labelled.design
    values = design.features.drop_columns(grouping.patient_columns).values
    patient_ids = (
        np.array(grouping.patients.get_ids([""] * len(values)), dtype=object) if grouping.rules else None
    )
    is_synthetic = find_synthetic_rows(values, patient_ids)
    if not is_synthetic.any():
        return False
    rows = design.table.frame.index[is_synthetic]
    message = (
        f"Excluded {len(rows):,} row(s) that lie between two others, as SMOTE makes them "
        f"({format_rows(rows)}): "
        "they would leak test rows into training. For a rare class, set the model's class_weight to balanced."
    )
    resolution = Resolution("the rows are real", {"relatives": False})
    design.warnings.append(Diagnostic("synthetic_rows", message, rows=rows, resolutions=[resolution]))
    labelled.select_rows(np.flatnonzero(~is_synthetic), "Interpolated between two other rows")
    return True


def _exclude_visit_rows(labelled: LabelledTable, grouping: Grouping) -> bool:
    design = labelled.design
    if labelled.labels is None or "time" not in labelled.labels.outcome.label_types:
        return False
    visits = design.find_visit_rows(labelled.labels.values, grouping.patients.groups)
    if visits is None:
        return False
    if visits.is_question:
        design.questions.append(visits.diagnostic)
    else:
        design.warnings.append(visits.diagnostic)
    labelled.select_rows(visits.rows, "Follow-up visit of a patient")
    outcome = labelled.labels.outcome
    if isinstance(outcome, Survival) and not design.is_for_model:  # the times to score at depend on follow-up
        outcome = replace(outcome, times=Survival.from_follow_up_times(visits.labels[:, 0]).times)
    labelled.labels = replace(labelled.labels, outcome=outcome, values=visits.labels)
    return True


def _get_sample_ids(design: TableDesign) -> tuple[str | None, list[str]]:
    """Return the column that names rows at prediction, if any, and a unique name for each row."""
    frame = design.table.frame
    patient_columns = [entry.name for entry in design.dictionary.get_entries("patient", "group")]
    for name in dict.fromkeys([*patient_columns, *design.identifiers]):
        if frame[name].is_unique and (ids := normalize_unique_cells(frame[name])):
            return name, ids
    row_ids = design.table.get_row_ids()
    ids = (
        list(map(str, row_ids.tolist())) if is_integer_dtype(row_ids) else row_ids.astype(TEXT_DTYPE).tolist()
    )
    rules = design.dictionary.patient_rules
    return next((rule.column for rule in rules if rule.source == "column"), None), ids


def _find_id_column(table: Table, dictionary: DataDictionary) -> str | None:
    # The ID column of new rows is known only by its name, since one row's value says nothing about it.
    if dictionary.sample_id and (name := table.match_column(dictionary.sample_id)):
        return name
    feature_names = {entry.name for entry in dictionary.get_entries("feature")}
    return next(
        (name for name in table.frame if name not in feature_names and is_identifier_name(name)), None
    )


def _raise_for_totals_row(features: EncodedFeatures, index: pd.Index) -> None:
    """Raise if the last row holds the sums of the others, which it need not say."""
    numeric_indices = [
        position for position, column in enumerate(features.columns) if column.categories is None
    ]
    last_row = features.values[-1, numeric_indices]
    sums = np.nansum(features.values[:-1], axis=0)[numeric_indices]
    is_informative = ~np.isnan(last_row) & (np.abs(sums) > MIN_TOTAL)
    if len(index) < MIN_ROWS_FOR_TOTAL or is_informative.sum() < 2:
        return
    if np.allclose(last_row[is_informative], sums[is_informative], rtol=1e-3):
        raise InputError(
            f"The last row ({format_rows(index[-1:])}) holds the totals of the others. Remove it."
        )
