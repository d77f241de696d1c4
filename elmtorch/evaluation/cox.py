"""Ridge-penalized Cox regression, the baseline for survival outcomes.

``results.json`` and the fold cache store the paths of these classes, so they must stay in this module.
"""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.model_selection import check_cv
from torch import Tensor

from elmtorch.functional.cox import PartialLikelihood
from elmtorch.functional.ridge import RidgePath
from elmtorch.metrics.survival import unpack_survival_labels

# Per training row. They range from negligible shrinkage to almost constant predictions.
_RIDGE_PENALTIES = torch.logspace(-3, 1, 9, dtype=torch.float64)


class CoxRegression(BaseEstimator):
    """Cox's linear model of standardized columns, with Efron's ties and a ridge penalty tuned on inner folds.

    The penalty maximizes the cross-validated partial likelihood of Verweij and van Houwelingen (1993).
    Beyond its training range, a column's effect grows logarithmically. Linear extrapolation would let one
    held-out outlier determine the penalty, and the slope with which a study calibrates the predictions.

    Args:
        cv: The inner folds, in any form that scikit-learn accepts.
    """

    def __init__(self, cv: Any = 5) -> None:
        self.cv = cv

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Select the penalty, and fit the coefficients on all rows.

        Args:
            X: The standardized features ``[rows, columns]``.
            y: The event indicator and the follow-up time of each row.
        """
        events, times = (np.array(values, dtype=float) for values in unpack_survival_labels(y))
        full_likelihood = PartialLikelihood(times, events, np.ones(len(X)))
        held_out_losses = np.zeros(len(_RIDGE_PENALTIES))
        for train_indices, _ in check_cv(self.cv).split(X):
            train_likelihood = PartialLikelihood(
                times[train_indices], events[train_indices], np.ones(len(train_indices))
            )
            coefficients = _fit_coefficients(X[train_indices], train_likelihood, _RIDGE_PENALTIES)
            inputs = _compress_extrapolation(X, X[train_indices].min(axis=0), X[train_indices].max(axis=0))
            for penalty_index, log_hazards in enumerate(coefficients @ inputs.T):
                full_loss = full_likelihood.evaluate(log_hazards)[0]
                train_loss = train_likelihood.evaluate(log_hazards[train_indices])[0]
                held_out_losses[penalty_index] += full_loss - train_loss
        best_penalty = _RIDGE_PENALTIES[None, held_out_losses.argmin()]
        (self.coef_,) = _fit_coefficients(X, full_likelihood, best_penalty)
        self.data_min_ = X.min(axis=0)
        self.data_max_ = X.max(axis=0)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the log hazard ratio of each row of ``X`` ``[rows, columns]``."""
        return _compress_extrapolation(X, self.data_min_, self.data_max_) @ self.coef_


class ScoreCoxRegression(CoxRegression):
    """``CoxRegression`` on a clinical score, which enters the event's hazard and not a competing one.

    The incidence is then monotonic in the score. A score that also predicted the competing event could have
    its order reversed, and would not be compared by its own concordance.
    """

    models_competing_hazard = False


def _compress_extrapolation(X: np.ndarray, minimums: np.ndarray, maximums: np.ndarray) -> np.ndarray:
    """Replace each excess over a column's range by ``log1p(excess)``. Unlike clipping, it adds no ties."""
    clipped = X.clip(minimums, maximums)
    excess = X - clipped
    return clipped + np.sign(excess) * np.log1p(np.abs(excess))


def _fit_coefficients(X: np.ndarray, likelihood: PartialLikelihood, penalties: Tensor) -> np.ndarray:
    """Return the coefficients for each per-row penalty ``[penalties, columns]``."""
    basis = torch.tensor(X, dtype=torch.float64)
    path = RidgePath(basis, basis.new_zeros(len(X), 1), basis.new_ones(len(X)))
    coefficients = []
    for penalty in len(X) * penalties[:, None]:
        path.fit_cox_targets(likelihood, penalty)
        weights, _ = path.solve_readout(penalty, torch.ones_like(penalty))
        coefficients.append(weights[:, 0].numpy())
    return np.array(coefficients)
