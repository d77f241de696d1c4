"""Validation of one saved model on new samples, as a study with one split."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from elmtorch.classifier import Classifier
from elmtorch.data.grouping.overlap import list_ambiguity_warnings
from elmtorch.data.samples import Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.external import convert_sites_to_subgroups, make_test_split
from elmtorch.evaluation.fold_cache import compute_data_hash, get_library_versions
from elmtorch.evaluation.output import open_study_output, reserve_study_files
from elmtorch.evaluation.patient_level import aggregate_by_patient
from elmtorch.evaluation.records import Development, FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.serialization import save_results
from elmtorch.evaluation.training_record import UNKNOWN_SAMPLES, TrainingRecord
from elmtorch.outcomes import Outcome, Survival
from elmtorch.splits import Splitting
from elmtorch.training.config import Recipe, filter_applicable_settings
from elmtorch.utils.errors import InputError
from elmtorch.utils.references import Reference
from elmtorch.utils.serialization import to_json_types

UNCHECKED_OVERLAP_WARNING = (
    "The record of this model's training samples is not available, so these samples were not checked against "
    "them. The results are valid only if none of these patients was trained on."
)
# The other fields of Analysis need further models or fits.
SAVED_MODEL_ANALYSES = [
    field.name for field in fields(Analysis) if field.name not in ("reference", "learning_curve", "scores")
]


def validate_model(
    classifier: Classifier,
    samples: Samples,
    record: TrainingRecord | None,
    analysis: Analysis,
    is_external: bool = True,
) -> Results:
    """Predict samples with a fitted model, and return the same ``Results`` as an external validation.

    Args:
        classifier: The model.
        samples: Samples that it was not trained on, read with its schema.
        record: Its training record, or None if that is not available.
        analysis: The optional analyses, of ``SAVED_MODEL_ANALYSES``.
        is_external: Whether the samples come from another data set than the training samples.
    """
    analysis.validate(samples.outcome)
    samples = convert_sites_to_subgroups(analysis.apply_horizon(samples))
    splits = [make_test_split(samples)]
    name, settings = _describe_recipe(classifier)
    fold = predict_fold(classifier, samples, _select_outcome(classifier, analysis.horizon))
    warnings = classifier.check_inputs(samples.features).describe_shifts().splitlines()
    warnings += list_overlap_warnings(samples, classifier, record, is_external)
    results = Results(
        samples=samples,
        splitting=Splitting(),
        splits=splits,
        models={
            name: ModelResults(name=name, settings=settings, samples=samples, splits=splits, folds=[fold])
        },
        warnings=warnings,
        data_hash=compute_data_hash(samples),
        versions=get_library_versions(),
        device=classifier.support.device.type,
        analysis=analysis,
        development=Development(
            description=UNKNOWN_SAMPLES if record is None else record.describe_samples(),
            class_fractions=classifier.prior.numpy(force=True),
            is_external=is_external,
        ),
    )
    return replace(results, by_patient=aggregate_by_patient(results))


def predict_fold(classifier: Classifier, samples: Samples, outcome: Outcome | None = None) -> FoldResult:
    """Return a fitted model's predictions for some samples.

    Args:
        classifier: The model.
        samples: The samples, read with its schema.
        outcome: The outcome to predict. By default the model's.
    """
    return FoldResult(
        predictions=classifier.answer_arrays(samples.features, outcome),
        threshold=None if classifier.threshold.isnan() else classifier.threshold.item(),
        seed=classifier.settings.get("random_state") or 0,
    )


def is_other_dataset(samples: Samples, classifier: Classifier, record: TrainingRecord | None) -> bool:
    """Return whether a test on a data set is external: the model was not fitted on a part of it.

    Args:
        samples: A whole data set, read with the model's schema.
        classifier: The model.
        record: Its training record, or None if that is not available.
    """
    if record is None:
        return True
    is_same = record.matches_dataset(samples, classifier.schema)
    return not is_same and is_other_dataset(samples, classifier, record.parent)


def list_overlap_warnings(
    samples: Samples, classifier: Classifier, record: TrainingRecord | None, is_external: bool
) -> list[str]:
    """Return a warning if the model may have been fitted on some samples, although none was recognized.

    Args:
        samples: The samples to score, read with the model's schema.
        classifier: The model.
        record: Its training record, or None if that is not available.
        is_external: The result of ``is_other_dataset``. In its own data set, a record knows each sample.
    """
    if record is None or not record.is_complete:
        return [UNCHECKED_OVERLAP_WARNING]
    if not is_external:
        return []
    return list_ambiguity_warnings(record.find_ambiguous_samples(samples, classifier.schema))


def exclude_seen_samples(samples: Samples, classifier: Classifier, record: TrainingRecord | None) -> Samples:
    """Exclude, with a warning, the samples that a model was fitted on, their duplicates and their patients.

    Args:
        samples: Samples that were read with the model's schema.
        classifier: The model.
        record: Its training record. With None, nothing is excluded.
    """
    if record is None:
        return samples
    is_seen = record.find_seen_samples(samples, classifier.schema, include_validation=True)
    if is_seen.all():
        raise InputError(
            f"The model was fitted on all {len(samples):,} samples of {samples.name}, or on their patients. "
            "Use other patients."
        )
    if not is_seen.any():
        return samples
    warning = (
        f"Excluded {is_seen.sum():,} of the {len(samples):,} samples, as the model was fitted on them, on "
        f"their "
        f"duplicates or on their patients ({format_truncated_list(compress(samples.ids, is_seen))})."
    )
    return replace(samples.select_rows(np.flatnonzero(~is_seen)), warnings=[*samples.warnings, warning])


@contextmanager
def open_validation_output(
    directory: str | Path, overwrite: bool, input_paths: Iterable[str | Path]
) -> Iterator[None]:
    """Lock a directory for ``write_validation``, and raise for any conflict before the data is read.

    Args:
        directory: The output directory.
        overwrite: Allow replacing an earlier report.
        input_paths: The files and directories that the validation reads.
    """
    with open_study_output(directory, overwrite, input_paths) as output:
        reserve_study_files(output, dataset_count=1, has_external=False)
        yield


def write_validation(results: Results, directory: str | Path) -> Path:
    """Write the report, ``results.json`` and ``predictions.csv``, and return the path of the report.

    Args:
        results: The result of ``validate_model``.
        directory: The output directory.
    """
    from elmtorch.report import write_report  # matplotlib is slow to import

    report_path = write_report(results, directory)
    save_results([results], directory)
    return report_path


def _select_outcome(classifier: Classifier, horizon: float | None) -> Outcome:
    """Return the model's outcome, with ``horizon`` if it is set."""
    outcome = classifier.outcome
    if horizon is None or not isinstance(outcome, Survival):
        return outcome
    max_follow_up = classifier.calibration["hazard_times"][-1].item()
    if horizon > max_follow_up:
        raise InputError(
            f"horizon must be at most {max_follow_up:g}, the longest follow-up that the model was fitted on; "
            f"got {horizon:g}."
        )
    return replace(outcome, horizon=float(horizon))


def _describe_recipe(classifier: Classifier) -> tuple[str, dict[str, Any]]:
    """Return the model's name and settings. A setting that its file predates has the default value."""
    defaults = vars(Recipe())
    stored_settings = filter_applicable_settings(classifier.settings)
    settings = {name: stored_settings.get(name, default) for name, default in defaults.items()}
    swarm = settings["swarm"]  # a Reference is not validated, so a custom swarm need not be importable
    recipe_settings: dict[str, Any] = settings | {"swarm": Reference(swarm) if swarm else None}
    return Recipe(**recipe_settings).name, to_json_types(settings)
