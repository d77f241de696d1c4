"""Recalibration of a fitted model on a local cohort. The network and the preprocessing stay as they are."""

import warnings
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.data.samples import Samples
from elmtorch.evaluation.external import convert_sites_to_subgroups
from elmtorch.evaluation.model_validation import predict_fold
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.functional.calibration import MIN_SLOPE
from elmtorch.networks.elm import INFERENCE_BATCH_SIZE
from elmtorch.outcomes import HeldOutScores, Multilabel, Survival
from elmtorch.outcomes.base import NamedTensors, Settings
from elmtorch.rows import Rows
from elmtorch.splits import Splitting
from elmtorch.training.config import Recipe
from elmtorch.utils.errors import InputError

ORIGINAL_MODEL = "Original"
RECALIBRATED_MODEL = "Recalibrated"
MIN_PATIENTS = 5  # of each class, grade, label or cause: fewer leave a slope undetermined
RECOMMENDED_PATIENTS = 100  # the usual minimum of events for estimating a calibration slope


def select_recalibration_samples(classifier: Classifier, samples: Samples) -> Samples:
    """Return the samples that inform a calibration. Raise ``InputError`` if they are too few, or warn.

    Args:
        classifier: The model.
        samples: The local cohort, read with the model's schema.
    """
    has_input = (~samples.features.isnan() & classifier.support.cpu()).any(dim=1).numpy()
    samples = convert_sites_to_subgroups(samples.select_rows(np.flatnonzero(has_input)))
    patient_count, subject = _count_limiting_patients(samples)
    if patient_count < MIN_PATIENTS:
        raise InputError(
            f"Recalibration needs at least {MIN_PATIENTS} {subject}; {samples.name} has {patient_count}."
        )
    if patient_count < RECOMMENDED_PATIENTS:
        warnings.warn(
            f"{samples.name} has {patient_count} {subject}. With fewer than {RECOMMENDED_PATIENTS}, the new "
            "calibration is imprecise, and can be worse than the original.",
            stacklevel=3,
        )
    return samples


def recalibrate_model(classifier: Classifier, samples: Samples) -> Classifier:
    """Return a copy of a model whose calibration is fitted on a local cohort.

    Args:
        classifier: The model, which is not modified.
        samples: The result of ``select_recalibration_samples``.
    """
    if classifier.settings.get("class_weight") is not None:
        warnings.warn(
            f"The model was fitted with class_weight={classifier.settings['class_weight']!r}. Its new "
            "probabilities are the cohort's unweighted risks, so it predicts a rare class less often.",
            stacklevel=3,
        )
    recalibrated = _refit_calibration(classifier, samples)
    if isinstance(outcome := recalibrated.outcome, Survival):
        recalibrated.schema.outcome = _limit_times_to_follow_up(outcome, samples.labels[:, 0].max())
    return recalibrated


def cross_validate_recalibration(classifier: Classifier, samples: Samples) -> Results:
    """Compare a model with its recalibration, which is fitted without the fold that tests it.

    Args:
        classifier: The original model.
        samples: The result of ``select_recalibration_samples``.
    """
    splitting = Splitting(repeats=1)
    splits = samples.splits(splitting)
    models = {
        name: ModelResults(name=name, settings={}, samples=samples, splits=splits, folds=[])
        for name in (ORIGINAL_MODEL, RECALIBRATED_MODEL)
    }
    models[ORIGINAL_MODEL].is_fixed = True
    for split in splits:
        test_samples = samples.select_rows(split.test)
        recalibrated = _refit_calibration(classifier, samples.select_rows(split.train))
        models[ORIGINAL_MODEL].folds.append(predict_fold(classifier, test_samples))
        models[RECALIBRATED_MODEL].folds.append(predict_fold(recalibrated, test_samples))
    return Results(samples=samples, splitting=splitting, splits=splits, models=models)


def extend_training_record(
    record: TrainingRecord | None, classifier: Classifier, cohort: Samples, used_samples: Samples
) -> TrainingRecord:
    """Return the record of a recalibrated model, which may be scored on neither of its cohorts.

    Args:
        record: The original model's record, or None if it is not available.
        classifier: The original model.
        cohort: The local cohort as it was read, with the thumbnails that identify its images.
        used_samples: Those of its samples that the calibration was fitted on.
    """
    used_indices = np.flatnonzero(np.isin(cohort.groups, used_samples.groups))
    cohort_record = TrainingRecord.from_samples(cohort, classifier.schema, used_indices, used_indices[:0])
    return replace(cohort_record, is_recalibration=True, parent=record)


def _count_limiting_patients(samples: Samples) -> tuple[int, str]:
    """Return the number of patients that limits a calibration's precision, and a phrase for them."""
    outcome = samples.outcome
    labels = samples.labels
    if isinstance(outcome, Survival):
        subjects = ("patients with the event", "patients with a competing event")
        masks = {
            subject: labels[:, 1] == cause for cause, subject in zip(outcome.causes, subjects, strict=False)
        }
    elif isinstance(outcome, Multilabel):
        masks = {}
        for name, indicators in zip(outcome.labels, labels.T, strict=True):
            masks[f"patients with the label {name!r}"] = indicators == 1
            masks[f"patients without the label {name!r}"] = indicators == 0
    elif outcome.label_types in (("class",), ("grade",)):
        (noun,) = outcome.label_types
        masks = {
            f"patients of {noun} {name!r}": labels == index
            for index, name in enumerate(samples.schema.classes)
        }
    else:
        masks = {"patients": np.ones(len(samples), dtype=bool)}
    return min((len(np.unique(samples.groups[mask])), subject) for subject, mask in masks.items())


@torch.no_grad()
def _refit_calibration(classifier: Classifier, samples: Samples) -> Classifier:
    """Calibrate a copy as training does, with ``samples`` as the held-out rows."""
    outcome = classifier.outcome
    # The aim is the local risk, whatever weights and calibration method the model was fitted with.
    settings = vars(Recipe()) | {"sensitivity": classifier.settings.get("sensitivity")}
    rows = samples.training_rows(np.arange(len(samples))).to(classifier.support.device)
    scores = torch.cat([classifier.scores(batch) for batch in rows.features.split(INFERENCE_BATCH_SIZE)])
    buffers = classifier.calibration | outcome.update_buffers(rows, classifier.calibration)
    if not outcome.has_fitted_slope:
        buffers |= _fit_slope_and_offset(classifier, rows, scores, settings)
    targets, _ = outcome.encode(rows, buffers, settings)
    weights = rows.get_weights() / len(rows)
    held_out = HeldOutScores(scores, targets, rows.targets, weights, torch.as_tensor(rows.groups))
    buffers |= outcome.calibrate(held_out, buffers, settings)
    buffers["prior"] = outcome.learn(rows, settings)["prior"]
    recalibrated = deepcopy(classifier, memo={id(classifier.extractor): classifier.extractor})
    recalibrated.set_calibration(buffers)
    return recalibrated


def _fit_slope_and_offset(
    classifier: Classifier, rows: Rows, scores: Tensor, settings: Settings
) -> NamedTensors:
    """Regress each standardized label on its score. The slope stays positive, to keep the ranking."""
    targets, _ = classifier.outcome.encode(rows, classifier.calibration, settings)
    centered_scores = scores - scores.mean(dim=0)
    coefficients = (centered_scores * targets).sum(dim=0) / centered_scores.square().sum(dim=0)
    coefficients = coefficients.nan_to_num(0, 0, 0).clamp(min=MIN_SLOPE)
    intercepts = targets.mean(dim=0) - coefficients * scores.mean(dim=0)
    return {
        "slope": classifier.slope * coefficients,
        "offset": classifier.offset + classifier.slope * intercepts,
    }


def _limit_times_to_follow_up(outcome: Survival, max_follow_up: float) -> Survival:
    """Drop the default times after ``max_follow_up``, at which the new baseline hazard is unknown."""
    times = [time for time in outcome.times if time <= max_follow_up] or [float(max_follow_up)]
    if times != outcome.times:
        warnings.warn(
            f"The cohort was followed for at most {max_follow_up:g}, so the recalibrated model predicts up "
            f"to "
            f"time {times[-1]:g}, and no longer up to {outcome.times[-1]:g}.",
            stacklevel=4,
        )
    horizon = outcome.horizon if (outcome.horizon or 0) <= max_follow_up else None
    return replace(outcome, times=times, horizon=horizon)
