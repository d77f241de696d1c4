"""The object that a study returns for each data set."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from elmtorch.evaluation import summary
from elmtorch.evaluation.differences import list_compared_metrics, list_model_pairs
from elmtorch.evaluation.external import build_external_study
from elmtorch.evaluation.records import StudyRecord
from elmtorch.evaluation.statistics import Interval, ReferenceComparison, Verdict
from elmtorch.evaluation.statistics.estimates import ScoreInfluence
from elmtorch.evaluation.statistics.jackknife import OutOfFoldPredictions
from elmtorch.metrics.base import Predictions
from elmtorch.metrics.influence import Influences
from elmtorch.utils.errors import validate_choice


@dataclass(kw_only=True)
class Results(StudyRecord):
    """The results of every model on one data set. Statistics are computed on first use and cached."""

    _intervals_by_model: dict[str, dict[str, Interval]] = field(default_factory=dict, init=False, repr=False)
    _influences_by_model: dict[str, Influences] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def verdict(self) -> Verdict:
        """The conclusion about the primary metric."""
        return summary.compute_verdict(self) if self.by_patient is None else self.by_patient.verdict

    @property
    def ranked_names(self) -> list[str]:
        """The names of the compared models, best first. Existing clinical scores come last, as baselines."""
        names = list(dict.fromkeys([*self.verdict.p_chance, *self.compared_models]))
        names.sort(key=lambda name: "score" in self.models[name].settings)
        return names or list(self.models)  # only the points of a sweep may have finished

    @cached_property
    def external_results(self) -> Results | None:
        """The same models' ``Results`` on the external test set, or None without one."""
        return build_external_study(self)

    @property
    def external_verdict(self) -> Verdict | None:
        """The conclusion about the primary metric on the external test set, or None without one."""
        return None if self.external_results is None else self.external_results.verdict

    @cached_property
    def reference_comparison(self) -> ReferenceComparison | None:
        """The tests of ``analysis.reference`` against each other model, or None without a reference."""
        return summary.compare_reference(self.by_patient or self, self.analysis.reference)

    @cached_property
    def differences(self) -> dict[tuple[str, str], Interval]:
        """The ``difference`` of each reported pair, by the names of the model and of its baseline."""
        return {pair: self.difference(*pair) for pair in list_model_pairs(self)}

    @cached_property
    def secondary_differences(self) -> dict[str, dict[tuple[str, str], Interval]]:
        """The ``differences`` in each of the other main metrics, by the metric's name."""
        return {
            metric: {pair: self.difference(*pair, metric) for pair in self.differences}
            for metric in list_compared_metrics(self.outcome)
        }

    def difference(self, name: str, baseline: str, metric: str | None = None) -> Interval:
        """Return one model's score minus another's, with its 95% confidence interval.

        Like the verdict, it is by patient if ``by_patient`` exists.

        Args:
            name: The model's name.
            baseline: The name of the model whose score is subtracted.
            metric: The metric's name in ``results.json``, such as "brier". By default the primary metric.
        """
        if self.by_patient is not None:
            return self.by_patient.difference(name, baseline, metric)
        for model_name in name, baseline:
            validate_choice("model", model_name, self.models)
        if metric is None or metric == self.outcome.primary_metric_name:
            return summary.compute_difference_interval(self, name, baseline)
        score_influences = [self._get_score_influence(model_name, metric) for model_name in (name, baseline)]
        factor = max(
            summary.compute_variance_factor(self, self.models[model_name]) for model_name in (name, baseline)
        )
        return summary.compute_metric_difference(self, metric, score_influences, factor)

    def answered(self, name: str) -> OutOfFoldPredictions:
        """Return a model's out-of-fold predictions from every split.

        Args:
            name: The model's name.
        """
        return summary.collect_predictions(self, name)

    def interval(self, name: str, metric: str) -> Interval:
        """Return a model's score with its 95% confidence interval, as ``(mean, low, high)``.

        Args:
            name: The model's name.
            metric: The metric's name in ``results.json``, such as "auc" or "ppv".
        """
        if name not in self._intervals_by_model:
            self._intervals_by_model[name] = summary.compute_intervals(self, name)
        return self._intervals_by_model[name][metric]

    def lead_interval(self, labels: np.ndarray, groups: np.ndarray, answers: Predictions) -> Interval:
        """Return the primary metric on one test set, with its 95% confidence interval.

        Args:
            labels: The label of each row ``[rows, ...]``.
            groups: The group ID of each row ``[rows]``.
            answers: One model's predicted arrays by name, each ``[rows, ...]``.
        """
        return summary.compute_primary_interval(self.outcome, labels, groups, answers)

    def table(self) -> pd.DataFrame:
        """Return a row for each model: its scores and seconds per fold, or its ``error`` if it failed."""
        return summary.build_score_table(self, self.interval)

    def _get_score_influence(self, name: str, metric: str) -> ScoreInfluence:
        if name not in self._influences_by_model:
            self._influences_by_model[name] = summary.compute_metric_influences(self, name)
        influences = self._influences_by_model[name]
        validate_choice("metric", metric, influences)
        return self.interval(name, metric).mean, influences[metric]
