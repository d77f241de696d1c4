"""The data that a study produces: for one fold, for one model, and for one data set."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

import numpy as np

from elmtorch.classifier import Classifier
from elmtorch.data.samples import Samples
from elmtorch.evaluation.config import Analysis
from elmtorch.metrics.base import Metric, MetricState, Predictions, compute_nanmean
from elmtorch.outcomes import Outcome
from elmtorch.splits import Split, Splitting


@dataclass(kw_only=True)
class FoldResult:
    """The test predictions and training details of one model on one split.

    Attributes:
        predictions: The outcome's predicted arrays by name, such as ``probabilities`` and ``predicted``, in
            the order of ``Split.test``.
        threshold: The model's decision threshold, if it has one.
        seed: The seed of this fit.
        seconds: The duration of each stage.
        reduction_seconds: For images, the part of ``seconds["prediction"]`` spent in the fitted
            preprocessing, such as scaling and PCA. None if it was not measured.
        history: The best fitness after each generation, or the loss after each epoch.
        evaluations: The number of fitness evaluations.
        search_status: ``Training.search_status``. None without a swarm.
        support: The mask of selected columns ``[input columns]``. None without feature selection.
        explained_variance: The fraction of the variance in each principal component. None without PCA.
        tuned_settings: The grid point that the inner folds selected.
        warnings: The first line of each warning that the estimator issued.
        classifier: For the fit on all samples, the model itself if it is to be saved. It is not cached.
    """

    predictions: Predictions
    threshold: float | None = None
    seed: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    reduction_seconds: float | None = None
    history: list[float] = field(default_factory=list)
    evaluations: int = 0
    search_status: str | None = None
    support: np.ndarray | None = None
    explained_variance: np.ndarray | None = None
    tuned_settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    classifier: Classifier | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class ModelResults:
    """The folds of one model on one data set, and their scores.

    Attributes:
        name: The model's name in the output.
        settings: The fields of a ``Recipe``, or ``estimator`` (a class path) and ``arguments``. A tuned model
            also has its grid, as ``tune``.
        samples: The data set.
        splits: The splits, which all models share.
        folds: One result for each split.
        sweep_point: The model's grid point, if it is part of a sweep. The best point's score is optimistic.
        sweep_name: For a point of a sweep, the model that selects a point inside each training fold, and so
            has the sweep's unbiased score.
        external: The predictions for the external test set, by a model fitted on all samples.
        external_scores: The metrics of ``external``.
        is_fixed: Whether one model, fitted on other data, predicts every split.
    """

    name: str
    settings: dict[str, Any]
    samples: Samples = field(repr=False)
    splits: list[Split] = field(repr=False)
    folds: list[FoldResult] = field(repr=False)
    sweep_point: dict[str, Any] = field(default_factory=dict)
    sweep_name: str | None = None
    external: FoldResult | None = field(default=None, repr=False)
    external_scores: dict[str, float] = field(default_factory=dict)
    is_fixed: bool = False

    @cached_property
    def fold_states(self) -> list[MetricState]:
        """The additive metric state of each split."""
        return [
            self.samples.outcome.tally(self.samples.labels[split.test], fold.predictions)
            for split, fold in zip(self.splits, self.folds, strict=True)
        ]

    @cached_property
    def total_state(self) -> Any:
        """The sum of ``fold_states``. Its class depends on the outcome."""
        return reduce(add, self.fold_states)

    @cached_property
    def fold_scores(self) -> dict[str, np.ndarray]:
        """Each metric in each split ``[splits]``, NaN where it is undefined."""
        return self._reduce_states(self.fold_states)

    @cached_property
    def repeat_scores(self) -> dict[str, np.ndarray]:
        """Each metric, pooled over the folds of each repeat ``[repeats]``."""
        states_by_repeat: dict[int, list[MetricState]] = {}
        for split, state in zip(self.splits, self.fold_states, strict=True):
            states_by_repeat.setdefault(split.repeat, []).append(state)
        return self._reduce_states([reduce(add, states) for states in states_by_repeat.values()])

    @property
    def is_pooled(self) -> bool:
        """Whether a metric is undefined in some fold, so that ``scores`` average ``repeat_scores``."""
        return self.samples.context.sites is None and not all(state.is_complete for state in self.fold_states)

    @cached_property
    def scores(self) -> dict[str, float]:
        """The reported value of each metric."""
        outcome = self.samples.outcome
        if self.samples.context.sites is not None:
            scores = {name: float(values[0]) for name, values in self.repeat_scores.items()}
            primary_score, _ = self._average_primary_metric([[index] for index in range(len(self.splits))])
            return scores | {outcome.primary_metric_name: primary_score}
        return {
            name: compute_nanmean(
                (self.repeat_scores if self.is_pooled or metric.is_pooled else self.fold_scores)[name]
            )
            for name, metric in outcome.fold_metrics.items()
        }

    @cached_property
    def primary_influence(self) -> tuple[float, np.ndarray]:
        """The reported primary metric, and the influence on it of each row of ``concatenate_predictions``.

        The folds of a repeat are pooled, because one fold may have too few cases to show their variance.
        """
        has_sites = self.samples.context.sites is not None
        test_sets: dict[int, list[int]] = {}
        for index, split in enumerate(self.splits):
            test_sets.setdefault(index if has_sites else split.repeat, []).append(index)
        _, influence = self._average_primary_metric(list(test_sets.values()))
        return self.scores[self.samples.outcome.primary_metric_name], influence

    @property
    def seconds(self) -> dict[str, float]:
        """The median duration of each stage in one fold. A mean would include the first fold's imports."""
        stages = dict.fromkeys(stage for fold in self.folds for stage in fold.seconds)
        return {
            stage: float(np.median([fold.seconds.get(stage, 0) for fold in self.folds])) for stage in stages
        }

    @property
    def selection_frequencies(self) -> dict[str, float]:
        """The fraction of folds that selected each input column. Empty without feature selection."""
        supports = [fold.support for fold in self.folds if fold.support is not None]
        if not supports:
            return {}
        frequencies = np.mean(supports, axis=0).tolist()
        table_columns = [] if self.settings.get("only") == "images" else self.samples.schema.columns
        if "features" in self.settings:
            table_columns = [column for column in table_columns if column.source in self.settings["features"]]
        names = [column.name for column in table_columns]
        names += [f"feature {index}" for index in range(len(frequencies) - len(table_columns))]
        return dict(zip(names, frequencies, strict=True))

    def concatenate_predictions(
        self, split_indices: list[int] | None = None
    ) -> tuple[np.ndarray, Predictions]:
        """Return the test indices of the splits, concatenated in order, and the matching predictions.

        Args:
            split_indices: The splits to include. None includes all.
        """
        indices = range(len(self.splits)) if split_indices is None else split_indices
        predictions = {
            name: np.concatenate([self.folds[index].predictions[name] for index in indices])
            for name in self.folds[0].predictions
        }
        return np.concatenate([self.splits[index].test for index in indices]), predictions

    def _average_primary_metric(self, test_sets: list[list[int]]) -> tuple[float, np.ndarray]:
        """Return the primary metric's size-weighted mean over sets of splits, and each row's influence."""
        set_scores = []
        set_influences = []
        for split_indices in test_sets:
            sample_indices, predictions = self.concatenate_predictions(split_indices)
            score, influence = self.samples.outcome.lead_terms(
                self.samples.labels[sample_indices], predictions
            )
            set_scores.append(score)
            set_influences.append(influence)
        test_sizes = np.where(np.isfinite(set_scores), list(map(len, set_influences)), 0)
        weights = test_sizes / max(test_sizes.sum(), 1)
        weighted_influences = [
            weight * np.nan_to_num(influence)
            for weight, influence in zip(weights, set_influences, strict=True)
        ]
        mean_score = float(weights @ np.nan_to_num(set_scores)) if test_sizes.any() else np.nan
        return mean_score, np.concatenate(weighted_influences)

    def _reduce_states(self, states: list[MetricState]) -> dict[str, np.ndarray]:
        """Return each metric as an array ``[states]``."""
        outcome = self.samples.outcome
        scores_by_state = [outcome.reduce_state(state) for state in states]
        return {name: np.array([scores[name] for scores in scores_by_state]) for name in outcome.fold_metrics}


@dataclass(frozen=True, kw_only=True)
class Development:
    """The origin of models that were fitted before the study that tests them.

    Attributes:
        description: A phrase for their training data, such as "all 400 samples of hospital_a".
        class_fractions: The fraction of each stratum, such as a class, in that data ``[strata]``.
        is_external: Whether the test samples come from another data set, and not from a held-out fold.
    """

    description: str
    class_fractions: np.ndarray
    is_external: bool = True


@dataclass(kw_only=True)
class StudyRecord:
    """The design of a study on one data set, and the folds of every model.

    Attributes:
        samples: The data set.
        splitting: The split settings, including the seed.
        splits: The splits, ordered by repeat.
        models: The models that finished, by name, in the requested order.
        failures: The error message of each model that failed, by name.
        external: The external test set, without the samples that overlap ``samples``.
        warnings: Warnings about the study, in addition to ``samples.warnings``.
        data_hash: The SHA-256 of the features, labels, groups and schema.
        versions: The versions of Python and of the libraries that affect the results.
        device: The device on which the networks were trained.
        analysis: The optional analyses.
        learning_curve: If requested, the first model's results by fraction of the training patients.
        by_patient: The same study with one prediction for each patient, if every patient's images share a
            label. The verdict is then based on it.
        development: For a validation of models that were fitted beforehand, their origin. There is then one
            split, which tests every sample and has no training indices. None if the study fits its models.
    """

    samples: Samples = field(repr=False)
    splitting: Splitting
    splits: list[Split] = field(repr=False)
    models: dict[str, ModelResults]
    failures: dict[str, str] = field(default_factory=dict)
    external: Samples | None = field(default=None, repr=False)
    warnings: list[str] = field(default_factory=list)
    data_hash: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"
    analysis: Analysis = field(default_factory=Analysis)
    learning_curve: dict[float, ModelResults] = field(default_factory=dict, repr=False)
    by_patient: Self | None = field(default=None, repr=False)
    development: Development | None = None

    @property
    def outcome(self) -> Outcome:
        """The outcome of the data set."""
        return self.samples.outcome

    @property
    def primary_metric(self) -> Metric:
        """The metric on which verdicts are based."""
        return self.outcome.metrics[self.outcome.primary_metric_name]

    @property
    def metrics(self) -> dict[str, Metric]:
        """Every metric that has an interval, including the secondary metrics."""
        return self.outcome.fold_metrics | self.outcome.secondary_metrics

    @property
    def positive(self) -> str | None:
        """The class that sensitivity, specificity and F1 refer to, or None."""
        schema = self.samples.schema
        return None if schema.positive is None else schema.classes[schema.positive]

    @property
    def test_fraction(self) -> float:
        """The fraction of the samples that one split tests."""
        return self.splitting.holdout or 1 / self.splitting.folds

    @property
    def is_resampled(self) -> bool:
        """Whether variances are estimated between random splits, rather than between test patients."""
        return len(self.splits) > 1 and self.samples.context.sites is None

    @property
    def compared_models(self) -> dict[str, ModelResults]:
        """The models that the verdict compares: all except the points of sweeps."""
        return {name: model for name, model in self.models.items() if not model.sweep_point}

    @cached_property
    def case_counts(self) -> dict[str, float]:
        """For each metric that is a proportion, the number of independent cases in its denominator."""
        return self.outcome.count_effective_cases(self.samples.labels, self.samples.groups)
