"""Loading of the images that a manifest lists, with its labels, patients and clinical columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from elmtorch.data.diagnostics import AmbiguousDataError, raise_for_questions
from elmtorch.data.grouping.name_hints import is_patient_name
from elmtorch.data.images.inputs import read_images
from elmtorch.data.images.loading import assign_directory_subsets, load_image_samples
from elmtorch.data.images.manifest import MATCHED_FILE_COLUMN, Manifest
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.source import Source
from elmtorch.data.subsets import assign_subsets
from elmtorch.data.tables.alignment import align_table
from elmtorch.data.tables.declarations import Declarations, resolve_declarations, resolve_model_declarations
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.encoder import EncodedFeatures
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.labelled_rows import read_labelled_table
from elmtorch.data.tables.loading import encode_model_features
from elmtorch.data.tables.patient_columns import create_column_sources, read_patient_ids
from elmtorch.data.tables.split_columns import read_context
from elmtorch.data.tables.subset_column import read_subsets
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import is_bookkeeping
from elmtorch.data.text import format_truncated_list, normalize_text
from elmtorch.dictionary import DataDictionary
from elmtorch.schema import Schema
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import format_setting

DIRECTORY_LABEL_COLUMN = "class folder"


def load_manifest_samples(
    manifest: Manifest, source: Source, reference_schema: Schema | None, extractor: nn.Module | None
) -> Samples:
    """Read the labelled images that a manifest lists. Its columns are features only if they are declared so.

    Args:
        manifest: The table of images.
        source: The settings, as ``apply_dictionary_file`` returns them.
        reference_schema: The schema of a trained model, whose columns, outcome and image settings apply.
        extractor: A module to use in place of the one that the image settings describe.
    """
    table, declarations = _declare_columns(manifest, source, reference_schema)
    labelled = read_labelled_table(
        table, source, declarations, reference_schema.outcome if reference_schema else None
    )
    design = labelled.design
    location = "" if manifest.file_column == MATCHED_FILE_COLUMN else f" in column {manifest.file_column!r}"
    summary = [f"{table.name} lists {len(design.table.frame):,} images{location}."]
    summary += labelled.summary
    if reference_schema is None:
        summary += _describe_columns(design)
    raise_for_questions(design.questions, _build_dictionary(design), summary)
    labels = labelled.labels
    assert labels is not None
    options = design.create_grouping_options(labels.class_count)
    if manifest.patient_column and source.group is None and not any(map(is_patient_name, table.frame)):
        options = replace(options, group_column=options.group_column or manifest.patient_column)
    row_groups = _get_repeated_rows(design.table)
    if row_groups is not None:
        options = replace(options, volume_noun="table row")
    covariates = design.get_covariate_frame(("target", "time", "site", "date", "split", "feature"))
    id_columns = [
        name for name in covariates if name not in manifest.listing_columns and not is_bookkeeping(name)
    ]
    files = manifest.resolve_files(design.table.frame)
    try:
        samples = load_image_samples(
            files,
            labels,
            source.images,
            options,
            name=manifest.matcher.directory.resolve().name,
            file_groups=row_groups,
            id_sources=create_column_sources(covariates[id_columns], design.identifiers, options),
            reference_schema=reference_schema,
            extractor=extractor,
            summary=summary,
            warnings=[*table.warnings, *map(str, design.warnings)],
        )
    except AmbiguousDataError as error:
        design.questions += error.questions
        raise AmbiguousDataError(
            error.questions, _build_dictionary(design, error.dictionary), error.summary
        ) from None
    if (subsets := read_subsets(design)) is not None:
        samples = assign_subsets(samples, subsets[samples.file_indices], is_fixed=True)
    elif not declarations.get_columns("site", "date"):
        samples = assign_directory_subsets(samples, files, source.split)
    warning_count = len(design.warnings)
    context = read_context(design)[samples.file_indices]
    if reference_schema is not None:
        warnings = [*samples.warnings, *map(str, design.warnings[warning_count:])]
        return _prepend_columns(replace(samples, context=context, warnings=warnings), design.features)
    questions = []
    leakage_warnings = []
    if design.features.columns:
        groups = _get_row_groups(samples, len(design.table.frame))
        warning_count = len(design.warnings)
        questions = design.check_leakage(
            labels.outcome, labels.values, groups, declarations.get_column("target")
        )
        leakage_warnings = [str(warning) for warning in design.warnings[warning_count:]]
    dictionary = _build_dictionary(design, samples.schema.dictionary)
    schema = replace(samples.schema, columns=design.features.columns, dictionary=dictionary)
    samples = replace(
        samples,
        schema=schema,
        context=context,
        excluded_row_counts=labelled.excluded_row_counts,
        questions=questions,
        warnings=samples.warnings + leakage_warnings,
    )
    return _prepend_columns(samples, design.features)


def load_manifest_inputs(
    manifest: Manifest, schema: Schema, extractor: nn.Module | None, source: Source
) -> Inputs:
    """Read the images that a manifest lists, with their patients and the columns that the model takes.

    Args:
        manifest: The table of images.
        schema: The model's schema.
        extractor: The model's extractor.
        source: Its ``missing`` and ``decimal`` apply in addition to the model's dictionary.
    """
    frame = manifest.table.frame
    files = manifest.resolve_files(frame)
    features = encode_model_features(*align_table(manifest.table, schema), source) if schema.columns else None
    rules = schema.dictionary.patient_rules
    inputs = read_images(files, ImageSettings(**schema.images or {}), extractor, rules)
    patient_ids = read_patient_ids(frame, rules).tolist()
    named_columns = [*filter(is_patient_name, frame), *filter(None, [manifest.patient_column])]
    if not any(patient_ids) and named_columns:
        patient_ids = normalize_text(frame[named_columns[0]]).tolist()
    if not any(patient_ids) and inputs.patients is None and _get_repeated_rows(manifest.table) is not None:
        patient_ids = [f"row {number}" for number in manifest.table.get_row_ids()]
    if any(patient_ids):
        patients = [
            patient_ids[row] or sample_id
            for row, sample_id in zip(inputs.file_indices, inputs.ids, strict=True)
        ]
        inputs = replace(inputs, patients=patients)
    inputs = replace(inputs, warnings=[*manifest.table.warnings, *inputs.warnings])
    return inputs if features is None else _prepend_columns(inputs, features)


def _declare_columns(
    manifest: Manifest, source: Source, reference_schema: Schema | None
) -> tuple[Table, Declarations]:
    table = manifest.table
    if reference_schema is None:
        declarations = resolve_declarations(table, source)
    else:
        table, dictionary = (
            align_table(table, reference_schema)
            if reference_schema.columns
            else (table, reference_schema.dictionary)
        )
        declarations = resolve_model_declarations(table, source, dictionary)
    declarations.lists_features = True
    for name in manifest.listing_columns:
        declarations.declare(name, role="excluded", status="inferred", reason="image_file")
    names = [
        name for name in table.frame if name not in manifest.listing_columns and not is_bookkeeping(name)
    ]
    if declarations.get_column("target") is None and all(
        detect_identifier(table.frame[name]) for name in names
    ):
        classes = [file.parent.name for file in manifest.resolve_files(table.frame)]
        notes = [*table.notes, "The table has no label, so each image's directory is its class."]
        table = replace(table, frame=table.frame.assign(**{DIRECTORY_LABEL_COLUMN: classes}), notes=notes)
        declarations.declare(DIRECTORY_LABEL_COLUMN, role="target", status="declared", reason="setting")
    return table, declarations


def _get_repeated_rows(table: Table) -> np.ndarray | None:
    """Return the index of each image's original row, or None if no row has several images."""
    if table.row_numbers is None or pd.Index(table.row_numbers).is_unique:
        return None
    return pd.factorize(table.row_numbers)[0]


def _get_row_groups(samples: Samples, row_count: int) -> np.ndarray:
    """Give each row the group of its first sample, or a new group if it has no sample."""
    groups = np.full(row_count, -1)
    groups[samples.file_indices[::-1]] = samples.groups[::-1]
    return np.where(groups < 0, groups.max() + 1 + np.arange(row_count), groups)


def _describe_columns(design: TableDesign) -> list[str]:
    lines = []
    if unused := [entry.name for entry in design.dictionary.columns if entry.reason == "not_listed"]:
        lines.append(
            f"Columns not used: {format_truncated_list(unused, 30)}. To join some to the images, list them "
            f"as {format_setting('features')}."
        )
    if names := [entry.name for entry in design.dictionary.get_entries("feature")]:
        lines.append(f"Columns joined to the images: {format_truncated_list(names, 30)}.")
    return lines


def _build_dictionary(design: TableDesign, image_dictionary: DataDictionary | None = None) -> DataDictionary:
    """Combine the table's entries, except the columns added here, with the rules inferred from the images."""
    image_dictionary = image_dictionary or DataDictionary()
    design.record_rules(image_dictionary.patient_rules)
    dictionary = design.build_dictionary()
    added_names = (MATCHED_FILE_COLUMN, DIRECTORY_LABEL_COLUMN)
    entries = [entry for entry in dictionary.columns if entry.name not in added_names]
    return replace(dictionary, columns=entries, pools_slices=image_dictionary.pools_slices)


def _prepend_columns[InputsType: Inputs](inputs: InputsType, features: EncodedFeatures) -> InputsType:
    """Put each image's row of clinical columns before its features."""
    if not features.columns:
        return inputs
    values = torch.from_numpy(features.values[inputs.file_indices])
    row_flags = features.format_flags()
    flags = [
        "; ".join(filter(None, [flag, row_flags[row]]))
        for flag, row in zip(inputs.flags, inputs.file_indices, strict=True)
    ]
    changes: dict[str, Any] = {"features": torch.cat([values, inputs.features.double()], dim=1)}
    if isinstance(inputs, Samples) and inputs.augmented is not None:
        repeated_values = values[:, None].expand(-1, inputs.augmented.shape[1], -1)
        changes["augmented"] = torch.cat([repeated_values, inputs.augmented.double()], dim=2)
    return replace(inputs, flags=flags, **changes)
