"""A table's columns and index as sources of patient IDs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from elmtorch.data.grouping.duplicates import find_duplicates
from elmtorch.data.grouping.grouping import Grouping, GroupingOptions, apply_rules, group_samples
from elmtorch.data.grouping.id_candidates import MIN_SCHEME_FRACTION, IdSource, Prior
from elmtorch.data.grouping.id_scoring import MAX_VIEW_COLUMNS
from elmtorch.data.grouping.name_hints import is_category_name, is_identifier_name, is_patient_name
from elmtorch.data.grouping.neighbors import subsample_columns
from elmtorch.data.grouping.patient_search import MAX_GROUP_FRACTION, MIN_PATIENT_COUNT
from elmtorch.data.tables.dates import infer_date_format
from elmtorch.data.tables.identifiers import MAX_SAMPLED_ROWS, MIN_LONG_ID, is_unrounded
from elmtorch.data.text import TEXT_DTYPE, normalize_names
from elmtorch.dictionary import PatientRule
from elmtorch.schema import Column

MAX_EDGE_FEATURES = 48  # are examined at each edge of a table, where IDs are
MAX_FEATURE_SOURCES = 24
MAX_ID_LENGTH = 100  # characters; longer text is a note
MAX_COMMON_MEASUREMENT = 300  # ages, pulses and weights lie below
MAX_WITHIN_VARIANCE = 0.95  # as a fraction of the total; a feature that explains less is not worth scoring
_SCREENED_PAIRS = 512


def find_table_groups(
    frame: pd.DataFrame,
    values: np.ndarray,
    feature_columns: Sequence[Column],
    *,
    identifiers: Collection[str],
    declared_features: Collection[str],
    options: GroupingOptions,
    labels: np.ndarray | None = None,
) -> Grouping:
    """Find the patients and duplicates of a table. The caller removes ``patient_columns`` from its features.

    Args:
        frame: Every column but the label.
        values: ``[rows, features]`` the encoded features.
        feature_columns: The columns of ``values``.
        identifiers: The columns for which ``detect_identifier`` gave a reason.
        declared_features: The columns that the user declared as features. They never identify patients.
        options: The user's settings.
        labels: The encoded labels, which help to tell a few patients from a few batches.
    """
    feature_keys = set(normalize_names(column.source for column in feature_columns))
    is_feature = [key in feature_keys for key in normalize_names(frame.columns)]
    sources = create_column_sources(frame.loc[:, np.logical_not(is_feature)], identifiers, options)
    if options.find_patients and not options.rules:
        sources += _create_feature_sources(frame, values, feature_columns, declared_features)
    grouping = group_samples(torch.from_numpy(values), None, sources, options, labels=labels)
    patient_columns = grouping.patient_columns
    is_retained = [column.source not in patient_columns for column in feature_columns]
    if any(is_retained) and not all(is_retained):  # rows that differ only in the ID are copies
        retained_values = torch.from_numpy(values.compress(is_retained, axis=1))
        return replace(grouping, duplicates=find_duplicates(retained_values, None, options.near_duplicates))
    return grouping


def create_column_sources(
    frame: pd.DataFrame, identifiers: Collection[str], options: GroupingOptions
) -> list[IdSource]:
    """Create a source for each column that is not a feature and may hold IDs, and for the index.

    Args:
        frame: The columns that are neither features nor labels.
        identifiers: The columns for which ``detect_identifier`` gave a reason.
        options: The user's settings. The source of ``group_column`` is marked as declared.
    """
    rule_keys = normalize_names(rule.column for rule in options.rules)
    sources = []
    for (name, cells), key in zip(frame.items(), normalize_names(frame.columns), strict=True):
        is_declared = name == options.group_column
        if is_declared or name in identifiers:
            sources.append(IdSource("column", cells, _get_id_prior(name), name, is_declared=is_declared))
        elif key in rule_keys or (options.find_patients and _may_hold_ids(cells)):
            sources.append(IdSource("column", cells, Prior.EXCLUDED, name, has_parts=_may_have_parts(cells)))
    return sources + _create_index_sources(frame.index)


def read_patient_ids(frame: pd.DataFrame, rules: Sequence[PatientRule]) -> np.ndarray:
    """Read the patient ID of new rows.

    Args:
        frame: The rows.
        rules: The training set's rules. One whose column is absent is skipped.

    Returns:
        One string per row, spelled alike for all of a patient's rows; "" for a row with no ID.
    """
    rule_keys = normalize_names(rule.column for rule in rules)
    sources = [
        IdSource("column", frame[name], Prior.PATIENT, name)
        for name, key in zip(frame.columns, normalize_names(frame.columns), strict=True)
        if key in rule_keys
    ]
    return np.array(
        apply_rules(rules, sources + _create_index_sources(frame.index), len(frame)), dtype=object
    )


def _get_id_prior(name: object) -> Prior:
    if is_patient_name(name):
        return Prior.PATIENT
    return Prior.EXCLUDED if is_category_name(name) else Prior.IDENTIFIER


def _create_index_sources(index: pd.Index) -> list[IdSource]:
    """Create a source for each named level of ``index``, and one for an index with unnamed levels."""
    levels = [
        index.get_level_values(position) for position, name in enumerate(index.names) if name is not None
    ]
    if None in index.names:
        levels.append(index.to_flat_index().rename(None))
    sources = []
    for level in levels:
        prior = _get_id_prior(level.name) if is_identifier_name(level.name) else Prior.EXCLUDED
        is_integer = level.dtype.kind in "iu"
        if is_integer and prior is Prior.EXCLUDED and level.is_unique:  # row or line numbers
            continue
        cells = pd.Series(level)
        sources.append(IdSource("index", cells, prior, level.name, not is_integer and _may_have_parts(cells)))
    return sources


def _may_hold_ids(cells: pd.Series) -> bool:
    if cells.dtype.kind == "f" and (cells.iloc[:100] % 1 > 0).any():
        return _may_have_decimal_visits(cells.dropna().to_numpy(np.float64))
    sample = cells.iloc[:: len(cells) // MAX_SAMPLED_ROWS + 1].astype(TEXT_DTYPE).dropna()
    return sample.nunique() > 2 and sample.str.len().median() <= MAX_ID_LENGTH


def _may_have_parts(cells: pd.Series) -> bool:
    """Return False for dates, whose days would look like the visits of a month."""
    return infer_date_format(cells.iloc[:100]) is None


def _create_feature_sources(
    frame: pd.DataFrame, values: np.ndarray, columns: Sequence[Column], declared_features: Collection[str]
) -> list[IdSource]:
    """Create a source for each feature whose values may be IDs."""
    width = len(columns)
    view_columns = subsample_columns(np.arange(width)[None], MAX_VIEW_COLUMNS)[0]
    view_names = np.array([columns[index].source for index in view_columns], dtype=object)
    edge_indices = sorted(range(width), key=lambda index: min(index, width - index))[: 2 * MAX_EDGE_FEATURES]
    sources: dict[str, IdSource] = {}
    for index in edge_indices:
        column = columns[index]
        name = column.source
        if name in sources or name in declared_features or name not in frame:
            continue
        column_values = values[:, index]
        is_text = column.categories is not None or column.pair is not None  # 12/3 may be patient and visit
        is_first = name == frame.columns[0]
        sample = column_values[:MAX_SAMPLED_ROWS]
        if (sample % 1 > 0).any():
            is_at_edge = is_first or index == width - 1
            prior = Prior.FEATURE if _may_have_decimal_visits(column_values, is_at_edge) else None
            has_parts = True
        elif _may_be_sample_numbers(sample, is_first):
            prior = Prior.FEATURE
            has_parts = True
        elif _explains_other_columns(column_values, values, view_columns[view_names != name]):
            prior = Prior.FEATURE if is_text else _get_number_prior(column_values, is_first)
            has_parts = is_text or prior is Prior.EXCLUDED
        else:
            continue
        if prior is not None:
            view_indices = np.flatnonzero(view_names == name).tolist()
            sources[name] = IdSource(
                "column", frame[name], prior, name, has_parts, view_indices, is_text_feature=is_text
            )
        if len(sources) == MAX_FEATURE_SOURCES:
            break
    return list(sources.values())


def _may_be_sample_numbers(values: np.ndarray, is_first: bool) -> bool:
    """Return whether integers may number the samples, as 100402 does, or be IDs on first rows only."""
    present = values[~np.isnan(values)]
    if len(present) == 0 or len(pd.unique(present)) < MIN_SCHEME_FRACTION * len(present):
        return False
    if len(present) < MIN_SCHEME_FRACTION * len(values) and not np.isnan(values[0]):
        return True
    return bool(present.min() >= (100 if is_first else MIN_LONG_ID) and is_unrounded(present))


def _may_have_decimal_visits(values: np.ndarray, is_at_edge: bool = True) -> bool:
    """Return whether 12.3 may be visit 3 of patient 12: the values seldom tie, but their decimals repeat."""
    sample = values[:MAX_SAMPLED_ROWS]
    sample = sample[~np.isnan(sample)]
    distinct_count = len(pd.unique(sample))
    if distinct_count < MIN_SCHEME_FRACTION * len(sample) or sample.min() < 0:  # visit 12.10 ties with 12.1
        return False
    if (np.abs(sample % 1 - 0.2) < 0.01).all():  # the decimals are a date, as in 12.20200105
        return True
    if len(pd.unique((sample % 1).round(9))) > len(sample) / 2:
        return False
    values = values[~np.isnan(values)]
    if is_at_edge and distinct_count == len(values):
        return True
    # Nearly every patient has a first visit, whereas no decimal follows most integers of a measurement.
    visits, patients = np.modf(pd.unique(values))
    baseline_count = pd.Series(visits.round(9)).value_counts().max()
    return baseline_count >= MIN_SCHEME_FRACTION * max(len(pd.unique(patients)), MIN_PATIENT_COUNT)


def _explains_other_columns(codes: np.ndarray, values: np.ndarray, other_columns: np.ndarray) -> bool:
    """Screen a feature cheaply: return whether rows with equal ``codes`` are more alike than random rows."""
    _, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    if len(counts) < 3 or counts.max() > MAX_GROUP_FRACTION * len(codes) or not len(other_columns):
        return False
    generator = np.random.default_rng(0)
    shuffled = generator.permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    positions = generator.permutation(np.flatnonzero(np.diff(codes[order]) == 0))[:_SCREENED_PAIRS]
    anchors = values[np.ix_(order[positions], other_columns)]
    within = np.nansum(np.abs(anchors - values[np.ix_(order[positions + 1], other_columns)]), axis=0)
    between = np.nansum(np.abs(anchors - np.roll(anchors, 1, axis=0)), axis=0)
    ratios = within[between > 0] / between[between > 0]
    return bool(len(ratios) and np.square(ratios).mean() <= MAX_WITHIN_VARIANCE)


def _get_number_prior(values: np.ndarray, is_first: bool) -> Prior:
    present = values[~np.isnan(values)]
    distinct = np.unique(present)
    low = distinct[0]
    span = np.ptp(distinct) + 1
    if low >= MIN_LONG_ID and span > len(values) and is_unrounded(distinct):
        # No measurement is so fine and yet repeats in most rows.
        return Prior.EXCLUDED if len(distinct) <= len(present) / 2 else Prior.FEATURE
    is_large = low > MAX_COMMON_MEASUREMENT
    is_counter = len(distinct) >= MIN_SCHEME_FRACTION * span and (0 <= low <= 1 or low > 100)
    is_blockwise = np.count_nonzero(np.diff(present)) + 1 == len(distinct) and present[-1] > present[0]
    return Prior.FEATURE if is_counter or (is_first and (is_large or is_blockwise)) else Prior.MEASUREMENT
