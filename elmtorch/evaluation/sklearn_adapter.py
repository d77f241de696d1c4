"""Any scikit-learn estimator as a study's model, with preprocessing and grouped inner folds in each fold."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import StackingClassifier, StackingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import get_tags
from torch import Tensor

from elmtorch.evaluation.binary_relevance import BinaryRelevance
from elmtorch.evaluation.inner_splits import FoldId, derive_fold_seed, make_inner_splits
from elmtorch.evaluation.records import FoldResult
from elmtorch.metrics.base import Predictions
from elmtorch.metrics.survival import EVENT, unpack_survival_labels
from elmtorch.outcomes import Classes, HeldOutScores, Multilabel, Outcome, Survival
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.training.calibration import CALIBRATION_FOLD_COUNT
from elmtorch.training.config import Recipe
from elmtorch.utils.devices import record_duration
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.process_state import catch_warnings, limit_native_threads


def build_estimator(estimator: Any, arguments: Mapping[str, Any]) -> Any:
    """Return an unfitted scikit-learn estimator.

    Args:
        estimator: An instance, a class, or a class path such as "sklearn.svm.SVC".
        arguments: The parameters to set.
    """
    if isinstance(estimator, str):
        try:
            estimator = resolve_name(estimator)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import the estimator {estimator!r} ({error}). Use a class path like sklearn.svm.SVC."
            ) from None
    if isinstance(estimator, type) and issubclass(estimator, BaseEstimator):
        try:
            estimator = estimator(**arguments)
        except TypeError as error:
            raise InputError(f"{error}.") from None
        arguments = {}
    if not isinstance(estimator, BaseEstimator) or not hasattr(estimator, "fit"):
        raise InputError(f"{estimator!r} is not a scikit-learn estimator.")
    return clone_with_settings(estimator, arguments)


def clone_with_settings(estimator: Any, settings: Mapping[str, Any]) -> Any:
    """Return an unfitted copy of ``estimator`` with the parameters ``settings``, which are copied too."""
    for name in settings:
        validate_choice(f"setting of {type(estimator).__name__}", name, estimator.get_params())
    return clone(estimator).set_params(**clone(dict(settings), safe=False))


def validate_estimator_type(estimator: Any, outcome: Outcome) -> None:
    """Raise ``InputError`` unless ``estimator`` can predict ``outcome``."""
    if get_tags(estimator).estimator_type == outcome.estimator_type and hasattr(type(estimator), "predict"):
        return
    if outcome.estimator_type:
        expected_type = f"scikit-learn {outcome.estimator_type}"
    else:
        expected_type = f"{outcome.name} estimator"
    raise InputError(
        f"{type(estimator).__name__} is not a {expected_type}, which the outcome {outcome.name!r} requires."
    )


def fit_estimator(
    estimator: Any, rows: Rows, schema: Schema, test_features: Tensor, fold_id: FoldId
) -> FoldResult:
    """Fit a copy of an estimator on one fold, and predict the fold's test rows.

    Args:
        estimator: An unfitted scikit-learn estimator.
        rows: The training rows.
        schema: The columns and the outcome.
        test_features: The features to predict ``[test rows, columns]``.
        fold_id: The fold, from which the seed is derived.
    """
    estimator, seed = _clone_for_fold(estimator, fold_id)
    outcome = schema.outcome
    seconds: dict[str, float] = {}
    prediction_seconds: dict[str, float] = {}
    # Warnings are recorded, because printing them in every fold would hide the results.
    with (
        limit_native_threads(),
        np.errstate(all="warn", under="ignore"),
        catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # addressed to library authors, not to users
        with record_duration(seconds, "preprocessing"):
            preprocessor = _build_preprocessor(schema)
            train_inputs = preprocessor.fit_transform(rows.features.double().numpy())
            rows = replace(rows, features=torch.from_numpy(train_inputs))
        with record_duration(seconds, "training"):
            fitted_estimator = _fit_clone(estimator, rows, outcome, seed)
        with record_duration(seconds, "prediction"):
            with record_duration(prediction_seconds, "reduction"):
                test_inputs = preprocessor.transform(test_features.double().numpy())
            predictions = outcome.predict_with_estimator(fitted_estimator, test_inputs)
            test_outputs = fitted_estimator.predict(test_inputs) if predictions is None else None
        if predictions is None:
            with record_duration(seconds, "calibration"):
                predictions = _calibrate_outputs(test_outputs, estimator, rows, outcome, seed)
    first_lines = {str(warning.message).strip().partition("\n")[0] for warning in caught_warnings}
    return FoldResult(
        predictions=predictions,
        seed=seed,
        seconds=seconds,
        reduction_seconds=prediction_seconds["reduction"] if schema.images else None,
        warnings=sorted(first_lines),
    )


class GroupedSplitter(BaseCrossValidator):
    """``make_inner_splits`` as a scikit-learn splitter, which gets its groups through metadata routing.

    Args:
        seed: The seed of the assignment to folds.
        fold_count: The maximum number of splits, or None for the default.
        is_stratified: Whether to stratify by class or event indicator.
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(self, seed: int, fold_count: int | None, is_stratified: bool) -> None:
        self.seed = seed
        self.fold_count = fold_count
        self.is_stratified = is_stratified

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield training and test indices that assign each of ``groups`` to one side."""
        strata = unpack_survival_labels(y)[0] if self.is_stratified else np.zeros(len(groups))
        yield from make_inner_splits(
            np.asarray(strata, dtype=np.int64), np.asarray(groups), self.seed, self.fold_count
        )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits, which may be below ``fold_count`` for few ``groups``."""
        return len(list(self.split(X, y, groups)))


class _GroupsConsumer(BaseEstimator):
    """An identity transformer that accepts the routed ``groups`` and ignores them."""

    __metadata_request__fit: ClassVar = {"groups": True}

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> Any:
        return X


class _CauseSpecificEstimator:
    """One fitted copy of a survival estimator for each cause, in which the other cause is censoring."""

    def __init__(self, estimator: Any, rows: Rows, outcome: Survival, seed: int) -> None:
        times, statuses = rows.targets.T
        single_outcome = replace(outcome, competing=None)
        models_competing_hazard = getattr(estimator, "models_competing_hazard", True)
        self.estimators = []
        for cause in outcome.causes:
            is_cause = statuses == cause
            cause_rows = replace(rows, targets=torch.column_stack([times, is_cause]))
            # Estimators reject labels without an event. Such a cause has no hazard, whatever its scores.
            is_fitted = is_cause.any() and (cause == EVENT or models_competing_hazard)
            self.estimators.append(
                _fit_clone(estimator, cause_rows, single_outcome, seed) if is_fitted else None
            )

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the risk scores ``[rows, causes]``."""
        return np.column_stack(
            [np.zeros(len(X)) if estimator is None else estimator.predict(X) for estimator in self.estimators]
        )


def _build_preprocessor(schema: Schema) -> Any:
    numeric_steps = make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler()
    )
    categorical_indices = [
        index for index, column in enumerate(schema.columns) if column.categories is not None
    ]
    if not categorical_indices:
        return numeric_steps
    one_hot_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return ColumnTransformer([("categories", one_hot_encoder, categorical_indices)], remainder=numeric_steps)


def _clone_for_fold(estimator: Any, fold_id: FoldId) -> tuple[Any, int]:
    """Return a seeded, single-threaded copy, and its seed. A classifier's copy predicts probabilities."""
    estimator = clone(estimator)
    random_states = _find_parameters(estimator, "random_state")
    model_seed = next((value for value in random_states.values() if isinstance(value, int)), 0)
    seed = derive_fold_seed(model_seed, fold_id)
    seeds = {path: seed + offset for offset, path in enumerate(random_states)}
    job_counts = {path: 1 for path, job_count in _find_parameters(estimator, "n_jobs").items() if job_count}
    estimator.set_params(**seeds, **job_counts)
    if hasattr(estimator, "decision_function") and not hasattr(estimator, "predict_proba"):
        estimator = CalibratedClassifierCV(estimator, ensemble=True)
    return estimator, seed


def _fit_clone(estimator: Any, rows: Rows, outcome: Outcome, seed: int) -> Any:
    if isinstance(outcome, Multilabel):
        binary_outcome = Classes(classes=["absent", "present"])
        return BinaryRelevance(partial(_fit_clone, estimator, outcome=binary_outcome, seed=seed), rows)
    if isinstance(outcome, Survival) and outcome.competing:
        return _CauseSpecificEstimator(estimator, rows, outcome, seed)
    estimator = clone(estimator)
    labels = rows.targets.numpy()
    groups = np.asarray(rows.groups)
    if getattr(estimator, "scoring", None) == "neg_log_loss":
        estimator.set_params(scoring=_compute_mean_log_likelihood)
    needs_routing = _set_grouped_inner_folds(estimator, outcome.get_strata(labels), groups, seed)
    if needs_routing:
        _accept_groups_in_stacks(estimator)
    fit_arguments = {"groups": groups} if needs_routing else {}
    with config_context(enable_metadata_routing=needs_routing):
        estimator.fit(rows.features.numpy(), outcome.estimator_labels(labels), **fit_arguments)
    return estimator


def _compute_mean_log_likelihood(estimator: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Replace scikit-learn's scorer "neg_log_loss", which fails on an inner fold that lacks a class."""
    class_indices = np.searchsorted(estimator.classes_, y)
    label_probabilities = estimator.predict_proba(X)[np.arange(len(y)), class_indices]
    return float(np.log(label_probabilities.clip(np.finfo(float).eps)).mean())


def _set_grouped_inner_folds(estimator: Any, strata: np.ndarray, groups: np.ndarray, seed: int) -> bool:
    """Replace every ``cv`` parameter with grouped folds, and return whether ``fit`` must route the groups.

    Some estimators reject metadata routing, so the outermost folds, whose rows are known, are given as
    explicit indices. Only nested folds need routing.
    """
    outermost_depth = 1 if isinstance(estimator, Pipeline) else 0  # a pipeline's steps receive every row
    needs_routing = False
    for path, cv in _find_parameters(estimator, "cv").items():
        fold_count = getattr(cv, "n_splits", cv)
        splitter = GroupedSplitter(
            seed, fold_count if isinstance(fold_count, int) else None, bool(strata.any())
        )
        if path.count("__") <= outermost_depth:
            estimator.set_params(**{path: list(splitter.split(strata, strata, groups))})
        else:
            estimator.set_params(**{path: splitter})
            needs_routing = True
    return needs_routing


def _accept_groups_in_stacks(estimator: Any) -> None:
    """Make each stack's final estimator accept ``groups``, which the stack passes on unconditionally."""
    for component in [estimator, *estimator.get_params().values()]:
        if not isinstance(component, StackingClassifier | StackingRegressor):
            continue
        final_estimator = component.final_estimator
        if final_estimator is None:  # scikit-learn's defaults
            final_estimator = LogisticRegression() if isinstance(component, StackingClassifier) else RidgeCV()
        component.final_estimator = make_pipeline(_GroupsConsumer(), final_estimator)


def _find_parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters called ``name`` at any depth, by their path for ``set_params``."""
    return {path: value for path, value in estimator.get_params().items() if path.split("__")[-1] == name}


def _calibrate_outputs(
    test_outputs: Any, estimator: Any, rows: Rows, outcome: Outcome, seed: int
) -> Predictions:
    """Turn the output of ``predict`` into the outcome's predictions, calibrated as for a network."""
    held_out_rows, held_out_outputs = _predict_out_of_fold(estimator, rows, outcome, seed)
    settings = vars(Recipe())
    buffers = {"slope": torch.ones(1, dtype=torch.float64), "offset": torch.zeros(1, dtype=torch.float64)}
    buffers |= outcome.learn(rows, settings)
    held_out_scores = _convert_to_scores(held_out_outputs, buffers)
    test_scores = _convert_to_scores(test_outputs, buffers)

    encoded_targets, _ = outcome.encode(held_out_rows, buffers, settings)
    normalized_weights = held_out_rows.get_weights() / len(held_out_rows)
    groups = torch.tensor(np.asarray(held_out_rows.groups))
    held_out = HeldOutScores(
        held_out_scores, encoded_targets, held_out_rows.targets, normalized_weights, groups
    )
    buffers |= outcome.calibrate(held_out, buffers, settings)

    outputs = outcome.apply_activation(test_scores * buffers["slope"] + buffers["offset"])
    predictions = outcome.answer(outcome.constrain_outputs(outputs, buffers), buffers)
    return {name: tensor.numpy() for name, tensor in predictions.items()}


def _predict_out_of_fold(estimator: Any, rows: Rows, outcome: Outcome, seed: int) -> tuple[Rows, np.ndarray]:
    """Return the test rows of inner folds, and the output of ``predict`` for each from a fit without it."""
    strata = outcome.get_strata(rows.targets.numpy())
    splits = make_inner_splits(strata, np.asarray(rows.groups), seed, CALIBRATION_FOLD_COUNT)
    outputs = []
    for train_indices, test_indices in splits:
        fitted_estimator = _fit_clone(estimator, rows[train_indices], outcome, seed)
        outputs.append(fitted_estimator.predict(rows[test_indices].features.numpy()))
    held_out_indices = np.concatenate([test_indices for _, test_indices in splits])
    return rows[held_out_indices], np.concatenate(outputs)


def _convert_to_scores(outputs: Any, buffers: Mapping[str, Tensor]) -> Tensor:
    """Undo the slope and offset, to map ``outputs`` to a network's scores ``[rows, outputs]``."""
    output_matrix = torch.tensor(outputs).double().reshape(len(outputs), -1)
    return (output_matrix - buffers["offset"]) * (1 / buffers["slope"])
