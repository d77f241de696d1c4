"""Selection of the samples to train on, to hold out and to score."""

from dataclasses import replace

import numpy as np

from elmtorch.data import Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.lightning.settings import DataSettings
from elmtorch.schema import Schema
from elmtorch.utils.errors import InputError, format_setting

NO_INDICES = np.zeros(0, dtype=np.int64)
PREDICT_ALL_HINT = "To predict the training samples too, set predict_all to true."


def uses_published_split(samples: Samples, settings: DataSettings) -> bool:
    """Return whether a fit holds out the data set's own test subset.

    Args:
        samples: The whole data set.
        settings: A ``fold`` selects from the splits of a study instead.
    """
    is_default_fold = settings.fold is None or (settings.fold == 0 and samples.has_fixed_split)
    return is_default_fold and samples.test_folder is not None


def select_test_indices(samples: Samples, settings: DataSettings) -> np.ndarray:
    """Return the indices of the samples that a fit holds out for testing.

    Args:
        samples: The whole data set.
        settings: Selects the fold and the repeat.
    """
    if settings.fold == "all":
        return NO_INDICES
    if uses_published_split(samples, settings) and samples.test_folder is not None:
        return np.flatnonzero(samples.test_folder)
    if not 0 <= settings.repeat < max(settings.repeats, 1):
        raise InputError(f"repeat must be from 0 to {settings.repeats - 1}; got {settings.repeat}.")
    splitting = replace(settings.to_splitting(), repeats=settings.repeat + 1)
    try:
        splits = samples.splits(splitting)
    except InputError as error:
        raise InputError(f'{error} To train without a test set, set data.fold to "all".') from None
    test_folds = [split.test for split in splits if split.repeat == settings.repeat]
    fold_index = settings.fold or 0
    if fold_index and samples.has_fixed_split:
        raise InputError(
            f"The data set has a published split, so it has no fold {fold_index!r}. To pool the samples, use "
            f"{format_setting('split', 'none')}."
        )
    if fold_index not in range(len(test_folds)):
        raise InputError(f'fold must be from 0 to {len(test_folds) - 1}, or "all"; got {settings.fold!r}.')
    return test_folds[fold_index]


def select_train_indices(samples: Samples, test_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the samples that can be trained on without data leakage.

    These share no group with a test sample, even if they are in a train directory. In a temporal split they
    also precede every test sample.

    Args:
        samples: The whole data set.
        test_indices: The indices of the test samples.
    """
    is_train = ~np.isin(samples.groups, samples.groups[test_indices])
    dates = samples.context.dates
    if dates is not None and len(test_indices):
        is_train &= dates < dates[test_indices].min()
    return np.flatnonzero(is_train)


def select_unseen_indices(
    samples: Samples,
    settings: DataSettings,
    schema: Schema,
    record: TrainingRecord | None,
    for_validation: bool,
) -> np.ndarray:
    """Return the indices of the samples to score a fitted model on.

    Args:
        samples: The data set, encoded with ``schema``.
        settings: Selects the fold, and whether to skip seen samples.
        schema: The model's schema.
        record: The samples that the model was trained on, or None if they are unknown.
        for_validation: Compute a validation score, which may use the fit's validation samples.

    Raises:
        InputError: If the model has seen all selected samples, or some of them without ``skip_seen``.
    """
    is_same_dataset = False
    is_seen = np.zeros(len(samples), dtype=bool)
    validation_indices = NO_INDICES
    if record is not None:
        is_same_dataset = record.matches_dataset(samples, schema)
        is_seen = record.find_seen_samples(samples, schema, include_validation=not for_validation)
        validation_indices = record.validation_indices.numpy()

    if is_same_dataset and for_validation and len(validation_indices):
        indices = validation_indices
    elif is_same_dataset and settings.fold is None and not is_seen.all():
        is_test = samples.test_folder
        # A published test subset is scored alone, without the samples that were excluded for leaking into it.
        indices = np.flatnonzero(~is_seen if is_test is None or is_seen[is_test].any() else is_test)
    elif settings.fold == "all" or (settings.fold is None and samples.test_folder is None):
        indices = np.arange(len(samples))
    else:
        indices = select_test_indices(samples, settings)

    seen_indices = indices[is_seen[indices]]
    if len(seen_indices) == len(indices):
        raise InputError(
            f"The model was trained on all {len(indices)} of these samples, or on their patients, so a score "
            "would be invalid. Score it on its held-out fold, or on other data."
        )
    if len(seen_indices) and not settings.skip_seen:
        seen_ids = format_truncated_list([samples.ids[index] for index in seen_indices])
        raise InputError(
            f"The model was trained on {len(seen_indices)} of these {len(indices)} samples, on their "
            f"near-duplicates or on their patients ({seen_ids}). This data leakage would inflate the score. "
            "To score only the other samples, set data.skip_seen to true."
        )
    return indices[~is_seen[indices]]


def select_prediction_indices(
    samples: Samples, settings: DataSettings, schema: Schema, record: TrainingRecord
) -> np.ndarray:
    """Return the indices of the samples to predict in the data set of a fit: those that ``test`` scores.

    Args:
        samples: The data set of the fit, encoded with ``schema``.
        settings: Selects the fold, and whether to skip seen samples.
        schema: The model's schema.
        record: The samples that the model was trained on.
    """
    try:
        return select_unseen_indices(samples, settings, schema, record, for_validation=False)
    except InputError as error:
        raise InputError(f"{error} {PREDICT_ALL_HINT}") from None
