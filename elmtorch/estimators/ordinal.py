"""Classifiers of ordered grades. ``elmtorch.Recipe`` documents their parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from torch import Tensor

from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.grades import get_categorical_order, order_grades
from elmtorch.estimators.classification import ClassEstimator
from elmtorch.metrics.ordinal import compute_ordinal_concordance_influence
from elmtorch.outcomes import Ordinal, Outcome
from elmtorch.training.config import DepthSettings, PruningSettings
from elmtorch.utils.errors import InputError


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkOrdinal(ClassEstimator):
    """A proportional odds classifier. ``score`` returns the ordinal concordance.

    Args:
        order: The grades, the lowest first. Required unless they are numbered, or ``y`` is an ordered
            categorical.

    Attributes:
        grades_: The grades, the lowest first.
        classes_: The grades in sorted order, which scikit-learn's scorers assume for ``predict_proba``.
    """

    order: Sequence[Any] | None = None
    calibration: Literal["auto", "none"] = "auto"
    outcome_class = Ordinal

    def predict(self, X: Any) -> np.ndarray:
        """Return the ``[rows]`` median grades.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        predictions = self._compute_predictions(X)
        return self.grades_[predictions["predicted"]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return ``[rows, grades]`` probabilities, in the order of ``classes_``.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return super().predict_proba(X)[:, self._class_ranks]

    def predict_cumulative(self, X: Any) -> np.ndarray:
        """Return the ``[rows, grades - 1]`` probabilities of at least each of ``grades_[1:]``.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return self._compute_predictions(X)["cumulative"]

    def score(self, X: Any, y: Any) -> float:
        """Return the fraction of pairs of different grades that are ranked correctly.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
            y: The grade of each row.
        """
        expected_grades = self.predict_cumulative(X).sum(axis=1)
        grades = self._encode_targets(y).numpy()
        check_consistent_length(expected_grades, grades)
        return compute_ordinal_concordance_influence(grades, expected_grades)[0]

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        order = get_categorical_order(y) if self.order is None else self.order
        self._fit_classes(y, classes)
        class_indices = list(range(len(self.classes_)))
        if self.classes_.dtype.kind not in "biuf" or len(order):
            try:
                class_indices = order_grades(list(map(str, self.classes_)), order, "y")
            except AmbiguousDataError:
                raise InputError(
                    f"order must list the grades {self.classes_.tolist()}, the lowest first; got None."
                ) from None
        self.grades_ = self.classes_[class_indices]
        self._class_ranks = np.argsort(class_indices)
        return Ordinal(classes=list(map(str, self.grades_.tolist())))

    def _encode_targets(self, y: Any) -> Tensor:
        return torch.from_numpy(self._class_ranks)[super()._encode_targets(y)]


@dataclass(kw_only=True, eq=False, repr=False)
class ELMOrdinal(PruningSettings, NetworkOrdinal):
    """An Extreme Learning Machine for ordered grades, tuned like ``ELMClassifier``."""

    network = "elm"


@dataclass(kw_only=True, eq=False, repr=False)
class RVFLOrdinal(PruningSettings, NetworkOrdinal):
    """A random vector functional link (RVFL) classifier of ordered grades."""

    network = "rvfl"


@dataclass(kw_only=True, eq=False, repr=False)
class DeepELMOrdinal(DepthSettings, NetworkOrdinal):
    """A deep RVFL classifier of ordered grades."""

    network = "deep_elm"
