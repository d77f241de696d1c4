"""The proportional odds model of McCullagh (1980), "Regression models for ordinal data", JRSS B 42.

The log-odds of grade ``k + 1`` or higher are ``score + offsets[k]``, and the offsets decrease.
"""

import numpy as np
import torch
from torch import Tensor

GRADE_PSEUDOCOUNT = 0.5  # patients of each grade, so that an absent or separable grade has finite offsets
MIN_OFFSET_GAP = 1e-9  # keeps the probability of every grade positive
MAX_ITERATIONS = 500  # a safeguard: the loss is convex


def compute_grade_probabilities(logits: Tensor) -> Tensor:
    """Convert cumulative log-odds to the probability ``[..., grades]`` of each grade.

    Args:
        logits: ``[..., grades - 1]`` decreasing log-odds of at least the second grade, the third and so on.
    """
    at_least = logits.sigmoid()
    below = (-logits).sigmoid()
    # This equals the difference of neighboring sigmoids, which would cancel in the tails.
    middle = at_least[..., :-1] * below[..., 1:] * (1 - (logits[..., 1:] - logits[..., :-1]).exp())
    return torch.cat([below[..., :1], middle, at_least[..., -1:]], dim=-1)


def smooth_grades(one_hot_grades: np.ndarray, patient_count: float) -> np.ndarray:
    """Add ``GRADE_PSEUDOCOUNT`` patients of each grade, spread evenly over the rows.

    Args:
        one_hot_grades: ``[rows, grades]``, or the fractions ``[grades]``.
        patient_count: The number of independent samples.
    """
    total_count = patient_count + GRADE_PSEUDOCOUNT * one_hot_grades.shape[-1]
    return (one_hot_grades * patient_count + GRADE_PSEUDOCOUNT) / total_count


def compute_null_offsets(fractions: np.ndarray) -> np.ndarray:
    """Return the offsets ``[grades - 1]`` at which a score of 0 gives each grade its fraction.

    Args:
        fractions: Positive fractions ``[grades]`` that sum to 1.
    """
    below = fractions.cumsum()[:-1]
    return np.log1p(-below) - np.log(below)


def fit_proportional_odds(
    design: np.ndarray,
    grade_weights: np.ndarray,
    penalty: float = 0.0,
    min_coefficient: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the weighted log loss plus ``penalty / 2`` times the squared norm of the coefficients.

    Args:
        design: ``[rows, columns]``, centered and of about unit scale.
        grade_weights: ``[rows, grades]`` weights that sum to 1, with a positive sum for each grade. A row of
            known grade has one entry.
        penalty: The L2 penalty.
        min_coefficient: A lower bound for the coefficients, if any.

    Returns:
        The coefficients ``[columns]`` and the offsets ``[grades - 1]``.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit

    column_count = design.shape[1]
    upper_weights = grade_weights[:, 1:]  # of the grades that start at each threshold
    lower_weights = grade_weights[:, :-1]
    middle_weights = grade_weights[:, 1:-1].sum(axis=0)

    # The parameters are the coefficients, the first offset, and the logs of the gaps between offsets.
    def unpack(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gaps = np.exp(parameters[column_count + 1 :])
        return parameters[:column_count], parameters[column_count] - np.r_[0, gaps.cumsum()], gaps

    def evaluate_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, offsets, gaps = unpack(parameters)
        logits = (design @ coefficients)[:, None] + offsets
        log_likelihood = np.sum(upper_weights * log_expit(logits) + lower_weights * log_expit(-logits))
        log_likelihood += middle_weights @ np.log(-np.expm1(-gaps))
        logit_gradient = (upper_weights + lower_weights) * expit(logits) - upper_weights
        tail_sums = logit_gradient.sum(axis=0)[::-1].cumsum()[::-1]
        gap_gradient = -tail_sums[1:] - middle_weights / np.expm1(gaps)
        coefficient_gradient = logit_gradient.sum(axis=1) @ design + penalty * coefficients
        loss = penalty * (coefficients @ coefficients) / 2 - log_likelihood
        return loss, np.r_[coefficient_gradient, tail_sums[0], gap_gradient * gaps]

    null_offsets = compute_null_offsets(grade_weights.sum(axis=0))
    start = np.r_[
        np.full(column_count, min_coefficient or 0.0), null_offsets[0], np.log(-np.diff(null_offsets))
    ]
    gap_bounds = (np.log(MIN_OFFSET_GAP), np.log(np.log(np.finfo(float).max) / 2))
    bounds = [(min_coefficient, None)] * column_count + [(None, None)] + [gap_bounds] * len(middle_weights)
    options = {"maxiter": MAX_ITERATIONS, "ftol": 1e-12, "gtol": 1e-6}
    result = minimize(evaluate_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    coefficients, offsets, _ = unpack(result.x)
    return coefficients, offsets
