"""External validation, as a study whose one split tests every sample of the external test set."""

from dataclasses import replace
from itertools import compress

import numpy as np
import torch

from elmtorch.data.context import Context
from elmtorch.data.grouping.overlap import SampleFingerprints, list_ambiguity_warnings
from elmtorch.data.samples import Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.evaluation.fold_cache import compute_data_hash
from elmtorch.evaluation.patient_level import aggregate_by_patient
from elmtorch.evaluation.records import Development, ModelResults, StudyRecord
from elmtorch.rows import Rows
from elmtorch.schema import POOLED_CATEGORY, Schema
from elmtorch.shift import check_features, fit_profile
from elmtorch.splits import Split
from elmtorch.training.rare_categories import pool_rare_categories
from elmtorch.utils.errors import InputError


def build_external_study[Study: StudyRecord](study: Study) -> Study | None:
    """Return the study of the models' predictions for the external test set, or None without one.

    Args:
        study: The study of the development data.
    """
    if study.external is None:
        return None
    samples = convert_sites_to_subgroups(study.external)
    splits = [make_test_split(samples)]
    models = {
        name: ModelResults(
            name=name, settings=model.settings, samples=samples, splits=splits, folds=[model.external]
        )
        for name, model in study.compared_models.items()
        if model.external is not None
    }
    if not models:
        return None
    training = study.samples
    external_study = replace(
        study,
        samples=samples,
        splits=splits,
        models=models,
        failures={},
        external=None,
        warnings=[],
        data_hash=compute_data_hash(samples),
        learning_curve={},
        by_patient=None,
        development=Development(
            description=f"all {len(training):,} samples of {training.name}",
            class_fractions=np.bincount(training.strata) / len(training),
        ),
    )
    return replace(external_study, by_patient=aggregate_by_patient(external_study))


def make_test_split(samples: Samples) -> Split:
    """Return the split that tests all of ``samples``, and trains on none."""
    return Split(repeat=0, fold=0, train=np.zeros(0, dtype=np.int64), test=np.arange(len(samples)))


def convert_sites_to_subgroups(samples: Samples) -> Samples:
    """Return ``samples`` without sites and dates, which define splits. Any sites become subgroups."""
    context = samples.context
    site_subgroups = {} if context.sites is None else {"Site": context.sites}
    return replace(samples, context=Context(subgroups=context.subgroups | site_subgroups))


def create_external_schema(training: Samples) -> Schema:
    """Return the schema to read an external test set with.

    A saved model encodes an unseen category like its pooled rare ones, if it has any, and else as missing.
    Such a column gets one more code here, so that the validated predictions equal the saved model's.

    Args:
        training: The samples that the models are fitted on.
    """
    rows = Rows(training.features, torch.tensor(training.labels), torch.tensor(training.groups))
    pooled_columns = pool_rare_categories(training.schema, rows).columns
    columns = [
        replace(column, categories=[*column.categories, POOLED_CATEGORY])
        if column.categories and pooled_column.pooled_codes
        else column
        for column, pooled_column in zip(training.schema.columns, pooled_columns, strict=True)
    ]
    return replace(training.schema, columns=columns)


def exclude_training_overlap(test: Samples, training: Samples) -> tuple[Samples, list[str]]:
    """Exclude the test samples that duplicate a training sample or belong to a training patient.

    Args:
        test: The external samples, read with the training schema.
        training: The samples that the models are fitted on.

    Returns:
        The remaining test samples, and warnings about overlap and distribution shift.
    """
    _validate_same_schema(test, training)
    warnings = _list_shift_warnings(test, training)
    fingerprints = SampleFingerprints.from_samples(training, np.arange(len(training)))
    is_overlap, is_id_collision = fingerprints.find_overlap(test)
    warnings += list_ambiguity_warnings(fingerprints.find_ambiguous_samples(test)[~is_overlap])
    if is_id_collision.any():
        warnings.append(
            f"{is_id_collision.sum():,} external test samples have an ID that the training set also has, but "
            "unrelated data. They were scored as different patients, as for two cohorts numbered from 1."
        )
    if not is_overlap.any():
        return test, warnings
    overlap_description = (
        f"{is_overlap.sum():,} of the {len(test):,} external test samples duplicate training samples, or "
        f"belong to training patients ({format_truncated_list(compress(test.ids, is_overlap))})"
    )
    if len(np.unique(test.strata[~is_overlap])) < len(np.unique(test.strata)):
        raise InputError(
            f"{overlap_description}, which leaves too few to test on. Test on other patients; if different "
            "patients share an ID, make the IDs distinct."
        )
    remaining_samples = test.select_rows(np.flatnonzero(~is_overlap))
    return remaining_samples, [f"{overlap_description}. They were excluded from the test.", *warnings]


def _list_shift_warnings(test: Samples, training: Samples) -> list[str]:
    """Return a warning if the distribution of a column differs. The values are scored unchanged."""
    if not training.schema.columns:
        return []
    training_rows = replace(training, augmented=None).training_rows(np.arange(len(training)))
    profile = fit_profile(training_rows, training.schema)
    features = test.features.clone()
    for index, column in enumerate(test.schema.columns):
        for code in column.pooled_codes:
            features[features[:, index] == code, index] = torch.nan
    check = check_features(features, training.schema.columns, profile)
    return [f"In the external test set, {check.describe_shifts()}"] if check.shifts else []


def _validate_same_schema(test: Samples, training: Samples) -> None:
    has_same_schema = (
        test.outcome.name == training.outcome.name
        and test.schema.classes == training.schema.classes
        and test.schema.columns in (training.schema.columns, create_external_schema(training).columns)
        and test.features.shape[1] == training.features.shape[1]
    )
    if not has_same_schema:
        raise InputError(
            "The columns or labels of the external test set differ from those of the training set. "
            "Read it with like=samples.schema."
        )
