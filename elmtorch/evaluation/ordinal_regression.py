"""Ridge-penalized ordinal logistic regression, the baseline for ordinal outcomes.

``results.json`` and the fold cache store the path of ``OrdinalRegression``, so it must stay in this module.
"""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv

from elmtorch.functional.proportional_odds import compute_grade_probabilities, fit_proportional_odds
from elmtorch.metrics.classification import compute_log_losses

# Per training row. They range from almost constant predictions to negligible shrinkage.
_RIDGE_PENALTIES = np.logspace(1, -4, 11)


class OrdinalRegression(ClassifierMixin, BaseEstimator):
    """The proportional odds model, with a ridge penalty that minimizes the log loss on inner folds.

    Args:
        cv: The inner folds, in any form that scikit-learn accepts.
    """

    def __init__(self, cv: Any = 5) -> None:
        self.cv = cv

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Select the penalty, and fit the coefficients on all rows.

        Args:
            X: The standardized features ``[rows, columns]``.
            y: ``[rows]`` integers that increase with the grade.
        """
        splits = list(check_cv(self.cv, y, classifier=True).split(X, y))
        self.penalty_ = _RIDGE_PENALTIES[0]
        min_loss = np.inf
        for penalty in _RIDGE_PENALTIES:
            loss = sum(self._compute_held_out_loss(X, y, train, test, penalty) for train, test in splits)
            if loss > min_loss:  # smaller penalties overfit more, and are the slowest to fit
                break
            min_loss = loss
            self.penalty_ = penalty
        self._fit_coefficients(X, y, self.penalty_)
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the ``[rows, grades]`` probabilities of ``X`` ``[rows, columns]``."""
        logits = (X @ self.coef_)[:, None] + self.intercept_
        return compute_grade_probabilities(torch.from_numpy(logits)).numpy()

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the median grade of each row of ``X`` ``[rows, columns]``."""
        return self.classes_[(self.predict_proba(X).cumsum(axis=1) < 0.5).sum(axis=1)]

    def _fit_coefficients(self, X: np.ndarray, y: np.ndarray, penalty: float) -> None:
        self.classes_, grades = np.unique(y, return_inverse=True)
        grade_weights = np.eye(len(self.classes_))[grades] / len(y)
        self.coef_, self.intercept_ = fit_proportional_odds(X, grade_weights, penalty)

    def _compute_held_out_loss(
        self, X: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray, penalty: float
    ) -> float:
        """Sum the log loss of the test rows whose grade occurs in the training rows."""
        if len(np.unique(y[train])) < 2:
            return 0.0
        self._fit_coefficients(X[train], y[train], penalty)
        test = test[np.isin(y[test], self.classes_)]
        return float(
            compute_log_losses(self.classes_.searchsorted(y[test]), self.predict_proba(X[test])).sum()
        )
