"""The proportional hazards model of Cox (1972), J. R. Stat. Soc. B 34.

Tied event times are handled as in Efron (1977), JASA 72. A row's score is its log hazard ratio, and its risk
is the exponential of its score.
"""

from collections.abc import Sequence

import numpy as np

from elmtorch.functional.newton import minimize_newton

MAX_ABS_SCORE = 300  # keeps sums of risks from underflowing or overflowing in float64
MIN_SLOPE = 1e-3  # positive, so that calibration preserves the ranking of patients
SLOPE_PRIOR_STRENGTH = 0.25  # a weak L2 penalty, which keeps the slope finite if the ranking is perfect
MAX_NEWTON_ITERATIONS = 50  # a safeguard: the loss is convex, and converges in far fewer
SLOPE_TOLERANCE = 1e-6  # relative; far below the standard error of the slope
# The causes share their ridge, trees and stacking weights. At equal weights, a competing cause's noise makes
# those suit the event less well, which was seen to raise the error of its incidence by up to two thirds.
COMPETING_CAUSE_WEIGHT = 0.1


class PartialLikelihood:
    """The partial likelihood of follow-up data, as a function of the scores.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]``, 1 for an event and 0 for censoring.
        weights: Positive sample weights ``[rows]``.

    Attributes:
        times: The distinct follow-up times, in increasing order.
        event_fraction: The weighted fraction of the rows that had the event.
    """

    def __init__(self, times: np.ndarray, events: np.ndarray, weights: np.ndarray) -> None:
        self.times, self._row_time_indices = np.unique(times, return_inverse=True)
        self.event_fraction = float(weights @ events / weights.sum())
        self._events = events
        self._weights = weights
        # The remaining arrays have one entry for each event, in order of time.
        time_indices = np.sort(self._row_time_indices[events > 0])
        tie_counts = np.bincount(time_indices)[time_indices]
        tie_ranks = np.arange(len(time_indices)) - time_indices.searchsorted(time_indices)
        self._event_time_indices = time_indices
        # Efron's correction: at the k-th of m tied events, k / m of their risk has left the risk set.
        self._efron_fractions = tie_ranks / tie_counts
        self._event_weights = self._sum_rows_by_time(weights * events)[time_indices] / tie_counts

    def evaluate(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log partial likelihood and the martingale residuals ``[rows]``.

        A martingale residual is a row's observed minus its expected number of events. The gradient with
        respect to the scores is ``-weights * residuals``.

        Args:
            scores: Log hazard ratios ``[rows]``.
        """
        scores = _shift_scores(scores)
        risks = np.exp(scores)
        risk_set_totals = self._sum_over_risk_sets(risks)
        hazard_increments = self._event_weights / risk_set_totals
        cumulative_hazard = self._sum_events_by_time(hazard_increments).cumsum()
        tie_corrections = self._sum_events_by_time(hazard_increments * self._efron_fractions)
        time_indices = self._row_time_indices
        row_hazards = cumulative_hazard[time_indices] - self._events * tie_corrections[time_indices]
        loss = self._event_weights @ np.log(risk_set_totals) - (self._weights * self._events) @ scores
        return float(loss), self._events - risks * row_hazards

    def compute_baseline_hazard(self, scores: np.ndarray) -> np.ndarray:
        """Compute the cumulative hazard of a row with score 0, at each of ``self.times``.

        Args:
            scores: Log hazard ratios ``[rows]``.
        """
        risks = np.exp(scores.clip(-MAX_ABS_SCORE, MAX_ABS_SCORE))
        hazard_increments = self._event_weights / self._sum_over_risk_sets(risks)
        return self._sum_events_by_time(hazard_increments).cumsum()

    def compute_derivatives(self, design: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear model's score residuals ``[rows, columns]`` and its observed information.

        The weighted sum of the score residuals is the gradient of the log partial likelihood.

        Args:
            design: The model's inputs ``[rows, columns]``.
            scores: Its log hazard ratios ``[rows]``.
        """
        _, residuals = self.evaluate(scores)
        risks = np.exp(_shift_scores(scores))
        totals = self._sum_over_risk_sets(risks)
        means = np.array([self._sum_over_risk_sets(risks * column) / totals for column in design.T])
        time_indices = self._row_time_indices
        tie_counts = self._sum_events_by_time(np.ones(len(totals))).clip(min=1)
        score_residuals = design * residuals[:, None]
        for index, column_means in enumerate(means):
            increments = column_means * self._event_weights / totals
            cumulative_means = self._sum_events_by_time(increments).cumsum()[time_indices]
            tie_corrections = self._sum_events_by_time(increments * self._efron_fractions)[time_indices]
            event_means = (self._sum_events_by_time(column_means) / tie_counts)[time_indices]
            score_residuals[:, index] += risks * (cumulative_means - self._events * tie_corrections)
            score_residuals[:, index] -= self._events * event_means
        expected_events = self._weights * (self._events - residuals)
        return score_residuals, design.T * expected_events @ design - means * self._event_weights @ means.T

    def fit_slope(self, scores: np.ndarray) -> float:
        """Return the positive ``slope`` that maximizes the penalized likelihood of ``slope * scores``.

        Args:
            scores: Uncalibrated scores ``[rows]``. If they are constant, the slope is 1.
        """
        penalty = SLOPE_PRIOR_STRENGTH * self._weights.mean() * scores.var()
        if not penalty:
            return 1.0

        def evaluate_loss(slope: float) -> tuple[float, float]:
            loss, residuals = self.evaluate(slope * scores)
            gradient = penalty * slope - self._weights * residuals @ scores
            return loss + penalty * slope**2 / 2, gradient

        def compute_step(slope: float, gradient: float) -> tuple[float, bool]:
            risks = np.exp(_shift_scores(slope * scores))
            totals = self._sum_over_risk_sets(risks)
            means = self._sum_over_risk_sets(risks * scores) / totals
            variances = self._sum_over_risk_sets(risks * scores**2) / totals - means**2
            curvature = penalty + self._event_weights @ variances
            return min(gradient / curvature, slope - MIN_SLOPE), False  # SLOPE_TOLERANCE decides convergence

        result = minimize_newton(
            evaluate_loss, compute_step, MIN_SLOPE, MAX_NEWTON_ITERATIONS, SLOPE_TOLERANCE
        )
        return float(result.point)

    def _sum_over_risk_sets(self, row_values: np.ndarray) -> np.ndarray:
        """Return, for each event, the weighted sum over the rows that were still at risk."""
        weighted_values = row_values * self._weights
        at_risk_totals = self._sum_rows_by_time(weighted_values)[::-1].cumsum()[::-1]
        tied_totals = self._sum_rows_by_time(weighted_values * self._events)
        time_indices = self._event_time_indices
        return at_risk_totals[time_indices] - self._efron_fractions * tied_totals[time_indices]

    def _sum_rows_by_time(self, row_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._row_time_indices, row_values, len(self.times))

    def _sum_events_by_time(self, event_values: np.ndarray) -> np.ndarray:
        # Without any event, bincount returns integers.
        return np.bincount(self._event_time_indices, event_values, len(self.times)).astype(float)


class CauseSpecificLikelihood:
    """The product of one partial likelihood for each cause, in which the other causes count as censoring.

    See Prentice et al. (1978), Biometrics 34. Each cause after the first is raised to the power
    ``COMPETING_CAUSE_WEIGHT``. Scores are log hazard ratios divided by ``slopes``: on that scale all causes
    have the same curvature, so one ridge penalty shrinks them alike.

    Args:
        likelihoods: The partial likelihood of each cause.

    Attributes:
        event_fraction: That of the first cause.
        slopes: ``[causes]`` factors that convert scores to log hazard ratios.
    """

    def __init__(self, likelihoods: Sequence[PartialLikelihood]) -> None:
        self._likelihoods = likelihoods
        self.event_fraction = likelihoods[0].event_fraction
        self._cause_weights = np.where(np.arange(len(likelihoods)) == 0, 1, COMPETING_CAUSE_WEIGHT)
        curvatures = self._cause_weights * [likelihood.event_fraction for likelihood in likelihoods]
        self.slopes = np.sqrt([curvatures[0] / curvature if curvature else 1.0 for curvature in curvatures])

    def evaluate(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log likelihood, and the martingale residuals scaled to its gradient.

        Args:
            scores: ``[rows, causes]``, which is also the shape of the residuals.
        """
        results = map(PartialLikelihood.evaluate, self._likelihoods, (scores * self.slopes).T, strict=True)
        losses, residuals = zip(*results, strict=True)
        return self._cause_weights @ losses, np.column_stack(residuals) * self._cause_weights * self.slopes


def _shift_scores(scores: np.ndarray) -> np.ndarray:
    """Subtract the maximum, which leaves the likelihood unchanged and keeps ``exp`` from overflowing."""
    return (scores - scores.max()).clip(min=-MAX_ABS_SCORE)
