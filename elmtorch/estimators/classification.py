"""One classifier for each network. ``elmtorch.Recipe`` documents their parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from elmtorch.data.labels import MAX_CLASSES
from elmtorch.data.multilabel import lists_findings
from elmtorch.data.positive_class import select_positive_class
from elmtorch.estimators.base import NetworkEstimator
from elmtorch.estimators.validation import warn_caller
from elmtorch.outcomes import Classes, Outcome
from elmtorch.training.config import (
    DecisionSettings,
    DepthSettings,
    ExpansionSettings,
    GradientDescentSettings,
    HiddenLayerSettings,
    HiddenSizeSettings,
    PruningSettings,
    RidgeSettings,
)
from elmtorch.utils.errors import InputError


@dataclass(kw_only=True, eq=False, repr=False)
class ClassEstimator(ClassifierMixin, NetworkEstimator):
    """An estimator that predicts one of ``classes_`` for each row."""

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return ``[rows, classes]`` probabilities, in the order of ``classes_``.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return self._compute_outputs(X).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return ``[rows]`` class labels.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        probabilities = self._compute_outputs(X)
        class_indices = self.model_.decide(probabilities).numpy()
        return self.classes_[class_indices]

    def _fit_classes(self, y: Any, classes: Any) -> np.ndarray:
        """Set ``classes_`` in sorted order, and return ``y`` as a validated array."""
        labels = column_or_1d(y, warn=True)
        if missing_count := pd.isna(labels).sum():
            raise InputError(f"Input y contains NaN: the label is missing for {missing_count} row(s).")
        check_classification_targets(labels)
        self.classes_ = np.unique(labels if classes is None else classes)
        if not 2 <= len(self.classes_) <= MAX_CLASSES:
            raise InputError(
                f"y must have more than one class and at most {MAX_CLASSES}; got {len(self.classes_)} "
                f"class(es)."
            )
        return labels

    def _encode_targets(self, y: Any) -> Tensor:
        labels = column_or_1d(y)
        class_indices = pd.Index(self.classes_).get_indexer(labels)
        unknown_labels = labels[class_indices < 0]
        if len(unknown_labels):
            raise InputError(
                f"y contains the unknown class {unknown_labels[0]}. Pass every class as classes= to the "
                f"first call of partial_fit."
            )
        return torch.tensor(class_indices)


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkClassifier(DecisionSettings, ClassEstimator):
    """A classifier with calibrated probabilities.

    Args:
        positive: The class that ``sensitivity`` refers to. ``sensitivity`` requires it unless the class names
            are unambiguous, such as "benign" and "malignant", or 0 and 1.
    """

    positive: Any = None
    outcome_class = Classes

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        labels = self._fit_classes(y, classes)
        class_names = [str(label) for label in self.classes_.tolist()]
        if lists_findings(pd.Series(class_names)):
            warn_caller(
                "y has values that list several findings, and each becomes one class. To predict each "
                "finding, "
                "pass a matrix of indicators to ELMMultilabel."
            )
        class_indices = self._encode_targets(labels).numpy()
        positive, is_guess = select_positive_class(class_names, class_indices, self.positive)
        return Classes(classes=class_names, positive=positive, positive_is_guess=is_guess)


@dataclass(kw_only=True, eq=False, repr=False)
class ELMClassifier(PruningSettings, NetworkClassifier):
    """An Extreme Learning Machine classifier, tuned by exact leave-one-out cross-validation or by a swarm.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ELMClassifier().fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    network = "elm"


@dataclass(kw_only=True, eq=False, repr=False)
class RVFLClassifier(PruningSettings, NetworkClassifier):
    """A random vector functional link (RVFL) classifier."""

    network = "rvfl"


@dataclass(kw_only=True, eq=False, repr=False)
class DeepELMClassifier(DepthSettings, NetworkClassifier):
    """A deep RVFL classifier."""

    network = "deep_elm"


@dataclass(kw_only=True, eq=False, repr=False)
class KernelELMClassifier(RidgeSettings, NetworkClassifier):
    """An ELM classifier whose hidden layer is a Gaussian kernel. The model stores its training rows."""

    network = "kernel_elm"


@dataclass(kw_only=True, eq=False, repr=False)
class FLANNClassifier(ExpansionSettings, GradientDescentSettings, NetworkClassifier):
    """A functional link network, trained by the delta rule or by a swarm."""

    network = "flann"


@dataclass(kw_only=True, eq=False, repr=False)
class RBFNClassifier(HiddenSizeSettings, GradientDescentSettings, NetworkClassifier):
    """A radial basis function network, initialized by k-means and trained by gradient descent or a swarm."""

    network = "rbfn"


@dataclass(kw_only=True, eq=False, repr=False)
class BPNNClassifier(HiddenLayerSettings, GradientDescentSettings, NetworkClassifier):
    """A network with one hidden layer, trained by gradient descent with momentum or by a swarm."""

    network = "bpnn"
