"""Tuning, fitting and testing of one model on a batch of splits. This is all that a worker process runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from time import perf_counter
from traceback import format_exc
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.classifier import Classifier
from elmtorch.data.samples import Samples
from elmtorch.evaluation.clinical_scores import convert_risks_to_log_odds
from elmtorch.evaluation.inner_splits import FoldId, derive_fold_seed, make_inner_splits
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.records import FoldResult
from elmtorch.splits import Split, make_holdout_mask
from elmtorch.training import Recipe, Training
from elmtorch.training.batching import MAX_CPU_BATCH_VALUE_COUNT
from elmtorch.training.plan import resolve_plan
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads
from elmtorch.utils.serialization import to_json_types

# Limits of one batch of folds on the CPU.
MAX_BATCH_FOLD_COUNT = 9  # more save few calls, and leave cores idle at the end of a study
MAX_BATCH_ROW_COUNT = 8000  # with more, arithmetic outweighs the calls that a batch saves
MAX_BATCH_CELL_COUNT = 4_000_000  # 32 MB for each float64 copy of the features
GPU_BATCH_SCALE = 8  # a GPU has no other core to share with, and needs more work to be busy

_EXTERNAL_FOLD_ID: FoldId = (0,)


@dataclass(eq=False)
class WorkerDataset:
    """The data that the jobs of one data set share.

    Attributes:
        samples: The data set, reduced to what training needs.
        external_features: The features of the external test set ``[rows, columns]``, or None.
        device: The device on which networks are trained.
    """

    samples: Samples
    external_features: Tensor | None
    device: str

    @classmethod
    def from_samples(cls, samples: Samples, external_features: Tensor | None, device: str) -> Self:
        """Drop the sample IDs, patient IDs and file paths of ``samples``, so that no worker receives them."""
        anonymous_samples = Samples(
            features=samples.features,
            schema=samples.schema,
            labels=samples.labels,
            groups=samples.groups,
            augmented=samples.augmented,
            ids=[],
            name="",
            unit="",
        )
        return cls(anonymous_samples, external_features, device)


@dataclass(eq=False)
class FoldJob:
    """One fit of a study.

    Attributes:
        key: The job's key in the fold cache.
        dataset: The data.
        model: The model to fit.
        split: The training and test indices. None fits on all samples and predicts the external test set.
    """

    key: str
    dataset: WorkerDataset
    model: ModelSpec
    split: Split | None


class FoldFailure(NamedTuple):
    """The error of a failed job. It is text, because an exception may not be picklable."""

    message: str
    traceback: str = ""


class _Fit(NamedTuple):
    dataset: WorkerDataset
    learner: Any
    train_indices: np.ndarray
    test_features: Tensor
    fold_id: FoldId


def compute_batch_size(dataset: WorkerDataset, learner: Any) -> int:
    """Return the maximum number of folds of ``learner`` to train in one batch.

    It does not depend on the number of workers, so neither does the rounding of the results.

    Args:
        dataset: The data.
        learner: A recipe or a scikit-learn estimator.
    """
    if not (isinstance(learner, Recipe) and (plan := resolve_plan(learner)).supports_batches):
        return 1
    row_count, column_count = dataset.samples.features.shape
    scale = 1 if dataset.device == "cpu" else GPU_BATCH_SCALE
    limits = [
        MAX_BATCH_FOLD_COUNT,
        MAX_BATCH_ROW_COUNT / row_count,
        MAX_BATCH_CELL_COUNT / row_count / column_count,
    ]
    if dataset.device == "cpu" and plan.strategy == "swarm_search" and learner.hidden:
        # Folds that would not be stacked anyway are better left to the other cores.
        limits.append(MAX_CPU_BATCH_VALUE_COUNT / (learner.population * row_count * learner.hidden))
    return max(int(scale * min(limits)), 1)


def run_fold_jobs(
    keys: Sequence[str], dataset: WorkerDataset, model: ModelSpec, splits: Sequence[Split | None]
) -> dict[str, FoldResult | FoldFailure]:
    """Run a batch of ``FoldJob`` objects, and return their results, or their shared error, by key.

    The jobs' fields are separate arguments so that Dask can send ``dataset`` to each worker only once.

    Args:
        keys: The key of each job.
        dataset: The data.
        model: The model to fit.
        splits: Each job's training and test indices, or None for the external test set.
    """
    try:
        # The last bits of a sum depend on the thread count, and a swarm amplifies them into another model.
        with limit_intraop_threads():
            fits = [_prepare_fit(dataset, model, split) for split in splits]
            folds = [_tune_and_fit(model, fit) for fit in fits] if model.grid else _run_fits(fits)
    except InputError as error:
        return dict.fromkeys(keys, FoldFailure(str(error), format_exc()))
    except Exception as error:
        return dict.fromkeys(keys, FoldFailure(f"{type(error).__name__}: {error}", format_exc()))
    if not model.has_model_file:
        folds = [replace(fold, classifier=None) for fold in folds]
    return dict(zip(keys, folds, strict=True))


def _prepare_fit(dataset: WorkerDataset, model: ModelSpec, split: Split | None) -> _Fit:
    samples = dataset.samples
    if split is None:
        assert dataset.external_features is not None
        fold_id = _EXTERNAL_FOLD_ID
        train_indices = np.arange(len(samples.labels))
        test_features = dataset.external_features
    else:
        fold_id = (split.repeat, split.fold)
        train_indices = split.train
        test_features = samples.features[split.test]
        if model.training_fraction is not None:
            rng = np.random.default_rng(
                fold_id
            )  # the same for every fraction, so that the subsets are nested
            is_selected = make_holdout_mask(
                samples.strata[train_indices], samples.groups[train_indices], model.training_fraction, rng
            )
            train_indices = train_indices[is_selected]
    if model.is_score:
        samples, test_features = convert_risks_to_log_odds(samples, train_indices, test_features)
        dataset = replace(dataset, samples=samples)
    return _Fit(dataset, model.learner, train_indices, test_features, fold_id)


def _tune_and_fit(model: ModelSpec, fit: _Fit) -> FoldResult:
    start_time = perf_counter()
    best_point = _select_grid_point(model, fit)
    tuning_seconds = perf_counter() - start_time
    (fold,) = _run_fits([fit._replace(learner=model.build_learner(best_point))])
    seconds = {"tuning": tuning_seconds} | fold.seconds
    return replace(fold, tuned_settings=to_json_types(best_point), seconds=seconds)


def _select_grid_point(model: ModelSpec, fit: _Fit) -> dict[str, Any]:
    """Return the grid point with the lowest total loss on inner folds of the training rows of ``fit``."""
    samples = fit.dataset.samples
    train_indices = fit.train_indices
    inner_splits = make_inner_splits(
        samples.strata[train_indices], samples.groups[train_indices], derive_fold_seed(0, fit.fold_id)
    )
    inner_fits = []
    validation_labels = []
    for inner_index, (inner_train, inner_test) in enumerate(inner_splits):
        validation_features = samples.features[train_indices[inner_test]]
        inner_fold_id = (*fit.fold_id, inner_index)
        inner_fits.append(
            _Fit(fit.dataset, None, train_indices[inner_train], validation_features, inner_fold_id)
        )
        validation_labels.append(samples.labels[train_indices[inner_test]])

    def compute_total_loss(point: dict[str, Any]) -> float:
        folds = _run_fits(
            [inner_fit._replace(learner=model.build_learner(point)) for inner_fit in inner_fits]
        )
        return sum(
            np.nansum(samples.outcome.losses(labels, fold.predictions))
            for labels, fold in zip(validation_labels, folds, strict=True)
        )

    return min(model.list_grid_points(), key=compute_total_loss)


def _run_fits(fits: Sequence[_Fit]) -> list[FoldResult]:
    """Train and test folds that have the same learner."""
    dataset, learner, *_ = fits[0]
    if isinstance(learner, Recipe):
        batches = batched(fits, compute_batch_size(dataset, learner), strict=False)
        folds = [fold for batch in batches for fold in _fit_recipes(batch)]
    else:
        folds = [_fit_estimator(fit) for fit in fits]
    for fold in folds:
        primary_predictions = next(iter(fold.predictions.values()))
        if not np.isfinite(primary_predictions).all():
            raise InputError("Training diverged: the predictions contain NaN or infinite values.")
    return folds


def _fit_estimator(fit: _Fit) -> FoldResult:
    from elmtorch.evaluation.sklearn_adapter import fit_estimator  # scikit-learn is slow to import

    samples = fit.dataset.samples
    rows = samples.training_rows(fit.train_indices)
    return fit_estimator(fit.learner, rows, samples.schema, fit.test_features, fit.fold_id)


def _fit_recipes(fits: Sequence[_Fit]) -> list[FoldResult]:
    trainings = []
    for dataset, recipe, train_indices, _, fold_id in fits:
        is_final_fit = fold_id == _EXTERNAL_FOLD_ID  # it is saved, and equals the model of elmtorch fit
        if not is_final_fit:
            recipe = replace(recipe, random_state=derive_fold_seed(recipe.random_state, fold_id))
        rows = dataset.samples.training_rows(train_indices).to(dataset.device)
        trainings.append(Training(recipe, rows, dataset.samples.schema, describes_inputs=is_final_fit))
    classifiers = Training.run_batch(trainings)
    return list(map(_test_classifier, fits, trainings, classifiers, strict=True))


def _test_classifier(fit: _Fit, training: Training, classifier: Classifier) -> FoldResult:
    test_features = fit.test_features.to(fit.dataset.device)
    with _record_forward_durations(classifier.preprocessing) as reduction_durations:
        start_time = perf_counter()
        predictions = classifier.answer_arrays(test_features)
        prediction_seconds = perf_counter() - start_time
    explained_variance = classifier.explained_variance
    return FoldResult(
        predictions=predictions,
        threshold=None if classifier.threshold.isnan() else classifier.threshold.item(),
        seed=training.recipe.random_state,
        seconds=training.seconds | {"prediction": prediction_seconds},
        reduction_seconds=sum(reduction_durations) if training.schema.images else None,
        history=list(training.history),
        evaluations=training.evaluations,
        search_status=training.search_status,
        support=classifier.support.cpu().numpy() if training.recipe.select_features else None,
        explained_variance=None if explained_variance is None else explained_variance.cpu().numpy(),
        classifier=classifier.cpu() if fit.fold_id == _EXTERNAL_FOLD_ID else None,
    )


@contextmanager
def _record_forward_durations(module: nn.Module) -> Iterator[list[float]]:
    """Yield a list that receives the duration, in seconds, of each call to ``module`` in the block."""
    start_times: list[float] = []
    durations: list[float] = []

    def record_start(*_: Any) -> None:
        start_times.append(perf_counter())

    def record_end(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if output.device.type != "cpu":  # an accelerator's kernels run asynchronously
            torch.accelerator.synchronize(output.device)
        durations.append(perf_counter() - start_times.pop())

    with module.register_forward_pre_hook(record_start), module.register_forward_hook(record_end):
        yield durations
