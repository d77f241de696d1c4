"""Model files that carry a training record: those of an external validation, and of a recalibration."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from elmtorch import io
from elmtorch.classifier import Classifier
from elmtorch.evaluation.feature_views import select_table_columns
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.output import MODEL_PATTERNS, make_distinct_file_names
from elmtorch.evaluation.records import StudyRecord
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.io.model_file import STUDY_MODELS_DIRECTORY, find_checkpoint, warn_about_privacy_risk
from elmtorch.transforms.extractor import ImageSettings, build_extractor
from elmtorch.utils.outputs import Output

RECORD_KEY = "seen"  # of the training record, in a model file and in a checkpoint's extra state


def list_model_files(models: Sequence[ModelSpec]) -> dict[str, str]:
    """Return the file of each model that an external validation saves, relative to the study's directory.

    Args:
        models: The models of the study.
    """
    names = [model.name for model in models if model.has_model_file]
    stems = make_distinct_file_names(names)
    return {name: f"{STUDY_MODELS_DIRECTORY}/{stem}.pt" for name, stem in zip(names, stems, strict=True)}


def save_validated_models(study: StudyRecord, models: Sequence[ModelSpec], directory: Path) -> None:
    """Write the model files of the fits that predicted the external test set.

    Args:
        study: The study of the development data.
        models: The models of the study. Those that failed are skipped.
        directory: The study's output directory.
    """
    file_by_name = list_model_files(models)
    all_indices = np.arange(len(study.samples))
    for model in models:
        fold = study.models[model.name].external if model.name in study.models else None
        if fold is None or fold.classifier is None:
            continue
        classifier = fold.classifier
        if model.image_settings:
            classifier.extractor = build_extractor(ImageSettings(**classifier.schema.images or {}))
        else:
            classifier.extractor = study.samples.extractor  # a worker receives only the features
        samples = select_table_columns(study.samples, classifier.schema.sources)
        record = TrainingRecord.from_samples(samples, classifier.schema, all_indices, all_indices[:0])
        save_model_with_record(classifier, record, directory / file_by_name[model.name])


def remove_stale_models(output: Output) -> None:
    """Remove the models of the study that ``output`` replaces, and the files that were exported from them."""
    output.remove_stale(*MODEL_PATTERNS)
    output.remove_stale(f"{STUDY_MODELS_DIRECTORY}/*", command="export")


def save_model_with_record(classifier: Classifier, record: TrainingRecord | None, path: Path) -> None:
    """Write a model file, and next to it the fingerprints of the samples that the model was fitted on.

    Args:
        classifier: The model.
        record: Its training record, or None if there is none.
        path: The model file. An existing file is replaced.
    """
    contents = io.pack_model(classifier)
    if record is not None:
        contents[RECORD_KEY] = record.copy_to_directory(path.parent).state_dict()
    io.write_archive(contents, path)
    warn_about_privacy_risk(classifier, path)


def read_training_record(model_path: Path) -> TrainingRecord | None:
    """Return the training record in a model file or in its checkpoint, or None if neither has one.

    Args:
        model_path: A model file or a checkpoint.
    """
    record_path = find_checkpoint(model_path) or model_path
    contents = io.read_archive(record_path)
    state = contents["state_dict"]["_extra_state"] if "state_dict" in contents else contents
    if not state.get(RECORD_KEY):
        return None
    record = TrainingRecord.from_state_dict(state[RECORD_KEY])
    record.relocate_fingerprints(record_path)
    return record
