"""Conversion of an estimator's ``X``, ``groups`` and ``sample_weight`` to tensors."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_any_real_numeric_dtype
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import validate_data
from torch import Tensor

from elmtorch.data.diagnostics import Diagnostic
from elmtorch.data.dictionary_file import apply_dictionary_file
from elmtorch.data.grouping.name_hints import is_identifier_name
from elmtorch.data.source import Source
from elmtorch.data.tables.cell_questions import check_sentinels, describe_issue
from elmtorch.data.tables.cells import CellReader
from elmtorch.data.tables.declarations import Declarations, resolve_declarations
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.encoder import EncodedFeatures, encode_features
from elmtorch.data.tables.leakage import find_target_leakage
from elmtorch.data.tables.patient_columns import read_patient_ids
from elmtorch.data.tables.table import Table, get_default_name
from elmtorch.data.tables.visit_rows import find_visit_rows
from elmtorch.data.text import factorize_ids, normalize_ids
from elmtorch.outcomes import Outcome
from elmtorch.schema import Column, Schema
from elmtorch.utils.errors import InputError, validate_choice

MAX_REPORTED_DIAGNOSTICS = 10  # keeps a message about a wide table readable
_OVERRIDE_HINT = (
    'To declare a column, pass dictionary={"columns": {NAME: ENTRY}}, where ENTRY is {"keep": True}, '
    '{"role": "excluded"} or {"missing": [999]}.'
)


class TrainingData(NamedTuple):
    """The encoded rows of an estimator's first fit.

    Attributes:
        features: ``[rows, columns]``.
        targets: The encoded label of each row.
        groups: ``[rows]`` hashes of the patient IDs, or None.
        row_indices: The indices of these rows in ``X``, or None if they are all of its rows.
    """

    features: Tensor
    targets: Tensor
    groups: Tensor | None
    row_indices: np.ndarray | None = None


@dataclass
class InputEncoder:
    """An encoder that applies the data dictionary of the first ``X`` to every later one.

    Attributes:
        schema: The features. Its dictionary has an entry for each column of ``X``, in order.
    """

    schema: Schema

    @classmethod
    def infer(
        cls, estimator: Any, X: Any, groups: Any, outcome: Outcome, targets: Tensor, target_name: object
    ) -> tuple[Self, TrainingData]:
        """Infer the data dictionary of ``X``, and return the encoder and the encoded rows.

        An ambiguous column gets its safest interpretation and a warning.

        Args:
            estimator: Its ``dictionary`` parameter declares entries. Its ``n_features_in_`` and
                ``feature_names_in_`` are set.
            X: ``[rows, columns]``, as an array, a tensor or a DataFrame.
            groups: ``[rows]`` patient IDs, the name of their column, or None to infer them.
            outcome: The outcome that ``targets`` describe.
            targets: The encoded label of each row.
            target_name: The name of the label column, if it has one.
        """
        X = _validate_input(estimator, X, reset=True, as_frame=estimator.dictionary is not None)
        check_consistent_length(X, targets)
        if isinstance(X, pd.DataFrame):
            return cls._infer_from_frame(estimator, X, groups, outcome, targets, target_name)
        columns = [Column(get_default_name(index)) for index in range(X.shape[1])]
        encoder = cls(Schema(outcome=outcome, columns=columns))
        data = TrainingData(torch.from_numpy(X), targets, encoder.encode_groups(X, groups))
        data = _select_baseline_rows(data, outcome)
        _warn_about_array(data, encoder.schema, target_name)
        return encoder, data

    @classmethod
    def _infer_from_frame(
        cls,
        estimator: Any,
        X: pd.DataFrame,
        groups: Any,
        outcome: Outcome,
        targets: Tensor,
        target_name: object,
    ) -> tuple[Self, TrainingData]:
        design = _infer_design(estimator, X, groups, outcome, targets)
        initial_schema = Schema(
            outcome=outcome, columns=design.features.columns, dictionary=design.dictionary
        )
        group_hashes = cls(initial_schema).encode_groups(X, groups)

        row_indices = None
        if "time" in outcome.label_types:  # a survival table may have one row per visit
            patient_ids = None if group_hashes is None else group_hashes.numpy()
            visits = design.find_visit_rows(targets.numpy(), patient_ids)
            if visits is not None:
                design.questions.append(visits.diagnostic)
                design.select_rows(visits.rows)
                row_indices = visits.rows
                targets = torch.from_numpy(visits.labels)
                group_hashes = None if group_hashes is None else group_hashes[row_indices]

        group_indices = _factorize_groups(group_hashes, len(targets))
        leakage = design.check_leakage(outcome, targets.numpy(), group_indices, target_name)
        design.raise_if_featureless()
        _warn_about_design(design, leakage)
        dictionary = design.build_dictionary(leakage)
        schema = Schema(outcome=outcome, columns=design.features.columns, dictionary=dictionary)
        features = torch.from_numpy(design.features.values)
        return cls(schema), TrainingData(features, targets, group_hashes, row_indices)

    def encode(self, estimator: BaseEstimator, X: Any, is_training: bool = False) -> Tensor:
        """Return the ``[rows, features]`` of ``X``.

        Args:
            estimator: The fitted estimator, whose column count and names ``X`` must match.
            X: ``[rows, columns]``, as an array, a tensor or a DataFrame.
            is_training: Raise an error for an unparseable cell, instead of warning.
        """
        dictionary = self.schema.dictionary
        entries = dictionary.get_entries("feature")
        needs_parsing = any(entry.type != "numeric" or entry.missing for entry in entries)
        X = _validate_input(estimator, X, reset=False, as_frame=needs_parsing)
        if not isinstance(X, pd.DataFrame):
            is_feature = [entry.role == "feature" for entry in dictionary.columns]
            return torch.from_numpy(X if all(is_feature) else X[:, is_feature])
        features = encode_features(CellReader(self._create_table(X)), entries)
        if is_training:
            _raise_for_unparseable_cells(features)
        for note in features.format_notes():
            warn_caller(note)
        flags = features.format_flags()
        if flagged_rows := [row for row, flag in enumerate(flags) if flag]:
            first_row = flagged_rows[0]
            warn_caller(
                f"{len(flagged_rows)} row(s) are flagged. Row {X.index[first_row]}: {flags[first_row]}."
            )
        return torch.from_numpy(features.values)

    def encode_groups(self, X: Any, groups: Any) -> Tensor | None:
        """Return ``[rows]`` hashes of the patient IDs, which are stable across calls of ``partial_fit``.

        Args:
            X: ``[rows, columns]``.
            groups: ``[rows]`` patient IDs, the name of their column, or None to apply the dictionary's rules.
        """
        dictionary = self.schema.dictionary
        if isinstance(groups, str):
            validate_choice("column", groups, getattr(X, "columns", []))
            groups = X[groups]
        elif groups is None and isinstance(X, pd.DataFrame):
            if group_entry := dictionary.get_entry("group"):
                groups = X.iloc[:, dictionary.columns.index(group_entry)]
            elif dictionary.patient_rules:
                ids = read_patient_ids(self._create_table(X).frame, dictionary.patient_rules)
                row_hashes = pd.util.hash_pandas_object(X, index=False).to_numpy().view(np.int64)
                return torch.from_numpy(np.where(ids == "", row_hashes, _hash_ids(ids)))
        if groups is None:
            return None
        groups = np.asarray(groups)
        check_consistent_length(X, groups)
        codes, distinct_ids = factorize_ids(pd.Series(groups.ravel()))
        if missing_count := (codes < 0).sum():
            raise InputError(f"groups: the patient or group is missing for {missing_count} row(s).")
        return torch.from_numpy(_hash_ids(distinct_ids)[codes])

    def get_support(self, is_used: Sequence[bool]) -> np.ndarray:
        """Convert ``is_used``, a mask of the model's input features, to a mask of the columns of ``X``."""
        used_names = {
            column.source
            for column, is_selected in zip(self.schema.columns, is_used, strict=True)
            if is_selected
        }
        return np.array([entry.name in used_names for entry in self.schema.dictionary.columns])

    def _create_table(self, X: pd.DataFrame) -> Table:
        names = [entry.name for entry in self.schema.dictionary.columns]
        return Table(X.set_axis(names, axis=1), "X", is_case_sensitive=True)


def validate_sample_weight(sample_weight: Any, X: Any) -> Tensor | None:
    """Convert sample weights to a float64 tensor.

    Args:
        sample_weight: ``[rows]`` weights, or None.
        X: ``[rows, columns]``.
    """
    if sample_weight is None:
        return None
    weights = column_or_1d(sample_weight, dtype=np.float64)
    check_consistent_length(X, weights)
    return torch.from_numpy(weights.copy())


def warn_caller(message: str) -> None:
    """Issue ``message`` as a warning that is attributed to the code that called the estimator."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))


def _validate_input(estimator: BaseEstimator, X: Any, reset: bool, as_frame: bool) -> Any:
    """Return ``X`` as a DataFrame if it is one or ``as_frame`` is set, and otherwise as a float64 array."""
    if isinstance(X, Tensor):
        X = X.numpy(force=True)
    if not as_frame and not isinstance(X, pd.DataFrame):
        array = validate_data(estimator, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
        can_back_tensor = array.flags.writeable and min(array.strides) >= 0
        return array if can_back_tensor else array.copy()
    frame = pd.DataFrame(validate_data(estimator, X, reset=reset, skip_check_array=True))
    if frame.empty:
        raise InputError(f"X is empty: its shape is {frame.shape}.")
    if isinstance(X, pd.DataFrame):
        return frame
    return frame.set_axis([get_default_name(index) for index in range(frame.shape[1])], axis=1)


def _infer_design(
    estimator: Any, X: pd.DataFrame, groups: Any, outcome: Outcome, targets: Tensor
) -> TableDesign:
    table = Table(X, "X", is_case_sensitive=True)
    group_column = groups if isinstance(groups, str) else None
    if group_column is not None:
        validate_choice("column", group_column, X.columns)
    source = apply_dictionary_file(Source(dictionary=estimator.dictionary, group=group_column))
    has_column_names = hasattr(estimator, "feature_names_in_")
    design = TableDesign(table, source, _resolve_declarations(table, source, has_column_names))
    _raise_for_unparseable_cells(design.features)
    design.raise_if_featureless()
    if groups is None and design.features.columns and has_column_names:
        options = design.create_grouping_options(class_count=max(len(outcome.class_names), 2))
        grouping = design.find_groups(options, targets.numpy(force=True))
        design.record_groups(grouping)
        design.questions += grouping.questions
    return design


def _select_baseline_rows(data: TrainingData, outcome: Outcome) -> TrainingData:
    """Reduce a survival array with one row per visit to one row per patient."""
    if "time" not in outcome.label_types or data.groups is None:
        return data
    visits = find_visit_rows(pd.DataFrame(data.features.numpy()), data.targets.numpy(), data.groups.numpy())
    if visits is None:
        return data
    warn_caller(visits.diagnostic.message)
    rows = visits.rows
    return TrainingData(data.features[rows], torch.from_numpy(visits.labels), data.groups[rows], rows)


def _resolve_declarations(table: Table, source: Source, has_column_names: bool) -> Declarations:
    """Return the declarations of the dictionary, and those that the column dtypes imply."""
    if isinstance(source.dictionary, dict):
        # The dictionary of a whole data set may list the labels and other non-features that X lacks.
        columns = {
            name: entry
            for name, entry in source.dictionary["columns"].items()
            if entry.get("role", "feature") == "feature" or table.match_column(name)
        }
        source = replace(source, dictionary=source.dictionary | {"columns": columns})
    declarations = resolve_declarations(table, source)
    for name, dtype in table.frame.dtypes.items():
        is_unnamed_numeric = not has_column_names and is_any_real_numeric_dtype(dtype)
        is_categorical = isinstance(dtype, pd.CategoricalDtype) and not is_identifier_name(name)
        if (is_unnamed_numeric or is_categorical) and declarations.get_role(name) is None:
            declarations.declare(name, role="feature", reason="dtype")
    return declarations


def _raise_for_unparseable_cells(features: EncodedFeatures) -> None:
    issues = [issue for issue in features.issues if issue.kind in ("unparseable", "ambiguous_mark")]
    if issues:
        messages = [describe_issue(issue).message for issue in issues[:MAX_REPORTED_DIAGNOSTICS]]
        raise InputError("\n  ".join(["Correct these cells, or replace them by NaN:", *messages]))


def _warn_about_design(design: TableDesign, leakage: Sequence[Diagnostic]) -> None:
    if any(entry.role != "feature" and entry.status != "declared" for entry in design.dictionary.columns):
        warn_caller(design.describe_excluded())
    for note in design.features.format_notes():
        warn_caller(note)
    _warn_about_diagnostics([*design.questions, *leakage, *design.warnings])


def _warn_about_array(data: TrainingData, schema: Schema, target_name: object) -> None:
    values = data.features.numpy()
    features = EncodedFeatures(schema.columns, values)
    probable_sentinels, possible_sentinels = check_sentinels(features, pd.RangeIndex(len(values)))
    group_indices = _factorize_groups(data.groups, len(values))
    findings = find_target_leakage(values, schema, data.targets.numpy(), group_indices, target_name)
    leakage = [finding.diagnostic for finding in findings]
    _warn_about_diagnostics([*probable_sentinels, *possible_sentinels, *leakage])


def _warn_about_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        messages = [diagnostic.message for diagnostic in diagnostics[:MAX_REPORTED_DIAGNOSTICS]]
        warn_caller("\n".join([*messages, _OVERRIDE_HINT]))


def _factorize_groups(group_hashes: Tensor | None, row_count: int) -> np.ndarray:
    """Return ``[rows]`` consecutive group indices. Without groups, each row is its own group."""
    if group_hashes is None:
        return np.arange(row_count)
    group_indices, _ = pd.factorize(group_hashes.numpy())
    return group_indices


def _hash_ids(ids: Any) -> np.ndarray:
    return pd.util.hash_array(normalize_ids(ids).to_numpy(object)).view(np.int64)
