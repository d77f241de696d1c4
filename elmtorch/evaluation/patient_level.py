"""Aggregation of an image study to one prediction for each patient."""

from dataclasses import replace
from math import nan

import numpy as np
import pandas as pd

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import FoldResult, ModelResults, StudyRecord
from elmtorch.outcomes import Outcome


def aggregate_by_patient[Study: StudyRecord](results: Study) -> Study | None:
    """Average the predictions for each patient's images.

    Args:
        results: The results with one prediction for each image.

    Returns:
        The results with one sample for each patient. None unless the samples are images, some patient has
        several, and every patient's images share a label.
    """
    if results.samples.schema.images is None:
        return None
    patient_indices, patient_samples = _group_by_patient(results.samples)
    if len(patient_samples) == len(results.samples):
        return None
    external_indices = None
    external_samples = None
    if results.external is not None:
        external_indices, external_samples = _group_by_patient(results.external)
    outcome = results.outcome
    patient_splits = [
        split._replace(
            train=np.unique(patient_indices[split.train]), test=np.unique(patient_indices[split.test])
        )
        for split in results.splits
    ]

    def aggregate_model(model: ModelResults) -> ModelResults:
        folds = [
            _aggregate_fold(outcome, fold, patient_indices[split.test])
            for fold, split in zip(model.folds, results.splits, strict=True)
        ]
        patient_model = replace(model, samples=patient_samples, splits=patient_splits, folds=folds)
        if model.external is None or external_samples is None or external_indices is None:
            return patient_model
        external_fold = _aggregate_fold(outcome, model.external, external_indices)
        external_scores = outcome.compute_metrics(external_samples.labels, external_fold.predictions)
        return replace(patient_model, external=external_fold, external_scores=external_scores)

    return replace(
        results,
        samples=patient_samples,
        splits=patient_splits,
        models={name: aggregate_model(model) for name, model in results.models.items()},
        learning_curve={
            fraction: aggregate_model(model) for fraction, model in results.learning_curve.items()
        },
        external=external_samples,
    )


def _aggregate_fold(outcome: Outcome, fold: FoldResult, patient_indices: np.ndarray) -> FoldResult:
    """Average the predictions of ``fold`` by ``patient_indices``, in ascending order of patient."""
    _, consecutive_indices = np.unique(patient_indices, return_inverse=True)
    threshold = nan if fold.threshold is None else fold.threshold
    return replace(
        fold, predictions=outcome.average_by_patient(fold.predictions, consecutive_indices, threshold)
    )


def _group_by_patient(samples: Samples) -> tuple[np.ndarray, Samples]:
    """Return the patient index of each sample, and the first sample of each patient.

    If any patient has more than one label, every sample counts as a separate patient.
    """
    # Two sites may give one ID to different people, so the group and the site are part of the key.
    key_columns = [samples.groups, samples.patients or samples.ids]
    if samples.context.sites is not None:
        key_columns.append(samples.context.sites)
    patient_indices, _ = pd.MultiIndex.from_arrays(key_columns).factorize()
    _, first_indices = np.unique(patient_indices, return_index=True)
    has_consistent_labels = np.array_equal(samples.labels[first_indices][patient_indices], samples.labels)
    if len(first_indices) == len(samples) or not has_consistent_labels:
        return np.arange(len(samples)), samples
    patient_samples = samples.select_rows(first_indices)
    return patient_indices, replace(patient_samples, ids=patient_samples.patients or patient_samples.ids)
