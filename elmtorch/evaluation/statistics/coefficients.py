"""Unpenalized linear, logistic, proportional odds and Cox regression, with 95% Wald intervals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, ndtri, stdtrit

from elmtorch.functional.cox import PartialLikelihood
from elmtorch.functional.newton import minimize_newton

MAX_NEWTON_ITERATIONS = 60  # a coefficient that diverges needs about 25
LOSS_TOLERANCE = 1e-10
# With this floor on the information's eigenvalues, a collinear or separating column gets a huge variance and
# leaves the other columns' estimates as they would be without it.
MIN_EIGENVALUE = 1e-8
MAX_STANDARDIZED_VARIANCE = 1e3  # a larger one comes from that floor, or excludes no conceivable effect
MAX_LEVERAGE = 0.99  # at 1, a residual is rounding error divided by 0


class _Derivatives(NamedTuple):
    """Each row's gradient of the log likelihood ``[rows, parameters]``, and the observed information."""

    row_scores: np.ndarray
    information: np.ndarray


def fit_linear_coefficients(design: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return ``[columns, 3]``: least-squares coefficients and their limits, NaN where not estimable.

    The variance is the larger of the classical and the sandwich estimate, as residuals are seldom
    homoscedastic.

    Args:
        design: ``[rows, columns]``, without a constant column.
        targets: ``[rows]``.
        groups: The group ID of each row ``[rows]``.
    """
    standardized, scales = _standardize(design)
    row_count, column_count = design.shape
    inverse = _invert_information(standardized.T @ standardized)
    centered_targets = targets - targets.mean()
    coefficients = inverse @ (centered_targets @ standardized)
    residuals = centered_targets - standardized @ coefficients
    residual_degrees = row_count - column_count - 1
    leverages = 1 / row_count + (standardized @ inverse * standardized).sum(axis=1)
    # The HC3 correction of MacKinnon and White (1985).
    row_scores = standardized * (residuals / (1 - leverages.clip(max=MAX_LEVERAGE)))[:, None]
    robust_variances, group_count = _compute_sandwich_variances(row_scores @ inverse, groups)
    variances = np.maximum(inverse.diagonal() * (residuals @ residuals) / residual_degrees, robust_variances)
    quantile = stdtrit(min(residual_degrees, group_count - 1), 0.975)
    return _compute_limits(coefficients, quantile * np.sqrt(variances), inverse.diagonal()) / scales[:, None]


def fit_log_odds_ratios(design: np.ndarray, grades: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return ``[columns, 3]``: log odds ratios of a higher grade and their limits, NaN where not estimable.

    The model is McCullagh's (1980) proportional odds model, which for two grades is logistic regression.

    Args:
        design: ``[rows, columns]``, without a constant column.
        grades: ``[rows]`` ordered labels, with at least two distinct values.
        groups: The group ID of each row ``[rows]``.
    """
    standardized, scales = _standardize(design)
    column_count = design.shape[1]
    _, grades, grade_counts = np.unique(grades, return_inverse=True, return_counts=True)
    cut_count = len(grade_counts) - 1
    # A row's probability is expit(upper) - expit(lower), both of which are linear in the parameters.
    upper_design = np.c_[-standardized, grades[:, None] == np.arange(cut_count)]
    lower_design = np.c_[-standardized, grades[:, None] == np.arange(cut_count) + 1]

    def compute_bounds(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        upper = np.where(grades < cut_count, upper_design @ parameters, np.inf)
        lower = np.where(grades > 0, lower_design @ parameters, -np.inf)
        return expit(upper), expit(lower), expit(upper) * expit(-lower) * -np.expm1(lower - upper)

    def compute_loss(parameters: np.ndarray) -> float:
        *_, probabilities = compute_bounds(parameters)
        return -np.log(probabilities).sum() if (probabilities > 0).all() else np.inf

    def compute_derivatives(parameters: np.ndarray) -> _Derivatives:
        upper, lower, probabilities = compute_bounds(parameters)
        upper_scores = upper_design * (upper * (1 - upper) / probabilities)[:, None]
        lower_scores = lower_design * (lower * (1 - lower) / probabilities)[:, None]
        row_scores = upper_scores - lower_scores
        curvature = upper_scores.T * (1 - 2 * upper) @ upper_design
        curvature -= lower_scores.T * (1 - 2 * lower) @ lower_design
        return _Derivatives(row_scores, row_scores.T @ row_scores - curvature)

    start = np.r_[np.zeros(column_count), logit(grade_counts.cumsum()[:-1] / len(grades))]
    limits = _maximize_likelihood(compute_loss, compute_derivatives, start, groups)
    return limits[:column_count] / scales[:, None]


def fit_log_hazard_ratios(design: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return ``[columns, 3]``: Cox's log hazard ratios and their limits, NaN where not estimable.

    Args:
        design: ``[rows, columns]``, without a constant column.
        labels: ``[rows, 2]`` follow-up times, and 1 for an event or 0 for censoring.
        groups: The group ID of each row ``[rows]``.
    """
    standardized, scales = _standardize(design)
    likelihood = PartialLikelihood(labels[:, 0], labels[:, 1], np.ones(len(labels)))

    def compute_loss(coefficients: np.ndarray) -> float:
        return likelihood.evaluate(standardized @ coefficients)[0]

    def compute_derivatives(coefficients: np.ndarray) -> _Derivatives:
        return _Derivatives(*likelihood.compute_derivatives(standardized, standardized @ coefficients))

    start = np.zeros(design.shape[1])
    return _maximize_likelihood(compute_loss, compute_derivatives, start, groups) / scales[:, None]


def _maximize_likelihood(
    compute_loss: Callable[[np.ndarray], float],
    compute_derivatives: Callable[[np.ndarray], _Derivatives],
    start: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """Return ``[parameters, 3]``. If a group has several rows, a larger sandwich variance is used."""

    def compute_step(parameters: np.ndarray, _: None) -> tuple[np.ndarray, bool]:
        row_scores, information = compute_derivatives(parameters)
        gradient = -row_scores.sum(axis=0)
        step = _invert_information(information) @ gradient
        return step, step @ gradient < LOSS_TOLERANCE

    with np.errstate(over="ignore", invalid="ignore"):  # in a trial step, which is then halved
        parameters, remaining_step = minimize_newton(
            lambda point: (compute_loss(point), None), compute_step, start, MAX_NEWTON_ITERATIONS
        )
    if remaining_step is None:
        return np.full((len(start), 3), np.nan)
    row_scores, information = compute_derivatives(parameters)
    inverse = _invert_information(information)
    half_widths = ndtri(0.975) * np.sqrt(inverse.diagonal())
    robust_variances, group_count = _compute_sandwich_variances(row_scores @ inverse, groups)
    if group_count < len(groups):
        robust_variances *= group_count / max(group_count - 1, 1)
        half_widths = np.maximum(half_widths, stdtrit(group_count - 1, 0.975) * np.sqrt(robust_variances))
    return _compute_limits(parameters, half_widths, inverse.diagonal())


def _standardize(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_constant = np.ptp(design, axis=0) == 0
    scales = np.where(is_constant, 1, design.std(axis=0))
    return (design - design.mean(axis=0)) / scales, scales


def _invert_information(information: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return eigenvectors / eigenvalues.clip(min=MIN_EIGENVALUE) @ eigenvectors.T


def _compute_sandwich_variances(influences: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each parameter's variance from ``[rows, parameters]`` influences, and the number of groups."""
    _, group_indices = np.unique(groups, return_inverse=True)
    membership = sparse.csr_array((np.ones(len(groups)), (group_indices, np.arange(len(groups)))))
    return np.square(membership @ influences).sum(axis=0), membership.shape[0]


def _compute_limits(estimates: np.ndarray, half_widths: np.ndarray, variances: np.ndarray) -> np.ndarray:
    limits = np.column_stack([estimates, estimates - half_widths, estimates + half_widths])
    return np.where(variances[:, None] < MAX_STANDARDIZED_VARIANCE, limits, np.nan)
