"""The points of a survival model's calibration plot and decision curve, with 95% confidence intervals."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Self

import numpy as np

from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.smooth_calibration import SmoothCurve, fit_smooth_calibration
from elmtorch.evaluation.statistics.estimates import estimate_from_influence
from elmtorch.evaluation.statistics.intervals import Interval, compute_interval
from elmtorch.metrics.horizon import compute_incidence_influence, compute_net_benefit_influence
from elmtorch.metrics.survival import CENSORED, EVENT
from elmtorch.outcomes import Survival

MIN_CASES_PER_BIN = 10  # on average; with fewer, an observed risk is mostly noise
MIN_BIN_COUNT = 3  # fewer points cannot show a trend
MAX_BIN_COUNT = 10  # the customary deciles


class CalibrationBin(NamedTuple):
    """The samples between two quantiles of predicted risk."""

    sample_count: int
    case_count: int
    expected_risk: float
    observed_risk: Interval


@dataclass(kw_only=True)
class HorizonPredictions:
    """One prediction of the risk by the horizon for each sample.

    Attributes:
        times: Follow-up times ``[samples]``.
        statuses: ``[samples]`` statuses.
        groups: ``[samples]`` group IDs. Variances treat each group as one independent unit.
        risks: ``[samples]`` predicted probabilities of the event by ``horizon``.
        horizon: The time of the predictions.
    """

    times: np.ndarray
    statuses: np.ndarray
    groups: np.ndarray
    risks: np.ndarray
    horizon: float

    @classmethod
    def from_model(cls, model: ModelResults) -> Self:
        """Take each sample's prediction from the first split that tested it.

        Args:
            model: The results of a model whose outcome has a horizon.
        """
        samples = model.samples
        assert isinstance(samples.outcome, Survival) and samples.outcome.horizon is not None
        test_indices, predictions = model.concatenate_predictions()
        sample_indices, first_occurrences = np.unique(test_indices, return_index=True)
        return cls(
            times=samples.labels[sample_indices, 0],
            statuses=samples.labels[sample_indices, 1],
            groups=samples.groups[sample_indices],
            risks=predictions["horizon_incidence"][first_occurrences],
            horizon=samples.outcome.horizon,
        )

    def compute_calibration_bins(self) -> list[CalibrationBin]:
        """Compare the observed with the expected risk in bins of equal size. Tied risks share a bin."""
        is_case = (self.statuses == EVENT) & (self.times <= self.horizon)
        is_known = (self.statuses != CENSORED) | (self.times >= self.horizon)
        bin_count = np.clip(is_case.sum() // MIN_CASES_PER_BIN, MIN_BIN_COUNT, MAX_BIN_COUNT)
        cut_points = np.quantile(self.risks, np.arange(1, bin_count) / bin_count, method="inverted_cdf")
        bin_indices = cut_points.searchsorted(self.risks)
        bins = []
        for bin_index in np.unique(bin_indices):
            rows = np.flatnonzero(bin_indices == bin_index)
            incidence, influence = compute_incidence_influence(
                self.times[rows], self.statuses[rows], self.horizon
            )
            estimate = estimate_from_influence(incidence, influence, np.zeros_like(rows), self.groups[rows])
            known_group_count = len(np.unique(self.groups[rows][is_known[rows]]))
            observed_risk = compute_interval(estimate, max(known_group_count, 1))
            expected_risk = float(self.risks[rows].mean())
            bins.append(CalibrationBin(len(rows), int(is_case[rows].sum()), expected_risk, observed_risk))
        return bins

    def compute_smooth_calibration(self) -> SmoothCurve:
        """Smooth pseudo-observations of the event by the horizon, as in Gerds, Andersen and Kattan (2014)."""
        incidence, influence = compute_incidence_influence(self.times, self.statuses, self.horizon)
        pseudo_observations = incidence + len(influence) * influence
        return fit_smooth_calibration(self.risks.astype(float), pseudo_observations, self.groups)

    def compute_net_benefit(self, threshold: float, treat_all: bool = False) -> Interval:
        """Return the net benefit of treating the samples whose predicted risk is at least ``threshold``.

        Args:
            threshold: The risk at which treatment has no expected benefit, below 1.
            treat_all: Treat every sample instead.
        """
        is_treated = (self.risks >= threshold) | treat_all
        benefit, influence = compute_net_benefit_influence(
            self.times, self.statuses, is_treated, threshold, self.horizon
        )
        estimate = estimate_from_influence(benefit, influence, np.zeros_like(self.groups), self.groups)
        return compute_interval(estimate, bounds=(-inf, 1))
