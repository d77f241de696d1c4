"""Multi-label classifiers. ``elmtorch.Recipe`` documents their parameters."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from torch import Tensor

from elmtorch.estimators.base import NetworkEstimator
from elmtorch.metrics.multilabel import UNKNOWN, compute_mean_auc_influence
from elmtorch.outcomes import Multilabel, Outcome
from elmtorch.training.config import DepthSettings, PruningSettings
from elmtorch.utils.errors import InputError


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkMultilabel(ClassifierMixin, NetworkEstimator):
    """A multi-label classifier with a calibrated probability for each label.

    ``y`` is a ``[rows, labels]`` matrix of 1 and 0, with NaN where a label is unknown.

    Attributes:
        classes_: The column names of ``y``, or the indices of its columns.
    """

    calibration: Literal["auto", "none"] = "auto"
    outcome_class = Multilabel

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return ``[rows, labels]`` probabilities, in the order of ``classes_``.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return self._compute_outputs(X).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return ``[rows, labels]`` indicators: 1 where the probability is at least one half.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return self._compute_predictions(X)["predicted"]

    def score(self, X: Any, y: Any) -> float:
        """Return the mean AUC of the labels.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
            y: ``[rows, labels]`` indicators.
        """
        probabilities = self.predict_proba(X)
        indicators = self._encode_targets(y).numpy()
        check_consistent_length(probabilities, indicators)
        return compute_mean_auc_influence(indicators, probabilities)[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        indicators = _convert_to_indicators(y)
        self._has_label_names = isinstance(y, pd.DataFrame)
        self.classes_ = y.columns.to_numpy() if self._has_label_names else np.arange(indicators.shape[1])
        return Multilabel.from_indicators(indicators, labels=list(map(str, self.classes_)))

    def _encode_targets(self, y: Any) -> Tensor:
        indicators = _convert_to_indicators(y)
        has_other_names = (
            self._has_label_names and isinstance(y, pd.DataFrame) and list(y) != list(self.classes_)
        )
        if has_other_names or indicators.shape[1] != len(self.classes_):
            raise InputError(
                f"y must have the columns {self.classes_.tolist()}; got "
                f"{list(y) if has_other_names else indicators.shape[1]}."
            )
        return torch.from_numpy(indicators)


@dataclass(kw_only=True, eq=False, repr=False)
class ELMMultilabel(PruningSettings, NetworkMultilabel):
    """An Extreme Learning Machine for several labels at once, tuned like ``ELMClassifier``."""

    network = "elm"


@dataclass(kw_only=True, eq=False, repr=False)
class RVFLMultilabel(PruningSettings, NetworkMultilabel):
    """A random vector functional link (RVFL) multi-label classifier."""

    network = "rvfl"


@dataclass(kw_only=True, eq=False, repr=False)
class DeepELMMultilabel(DepthSettings, NetworkMultilabel):
    """A deep RVFL multi-label classifier."""

    network = "deep_elm"


def _convert_to_indicators(y: Any) -> np.ndarray:
    values = check_array(
        y.toarray() if hasattr(y, "toarray") else y,
        ensure_2d=False,
        dtype=np.float64,
        ensure_all_finite="allow-nan",
        input_name="y",
    )
    if values.ndim != 2 or values.shape[1] < 2:
        raise InputError(f"y must have a column for each of at least 2 labels; got shape {values.shape}.")
    is_invalid = ~(np.isin(values, [0, 1]) | np.isnan(values))
    if is_invalid.any():
        raise InputError(f"y must hold 1, 0, or NaN for an unknown label; got {values[is_invalid][0]:g}.")
    return np.nan_to_num(values, nan=UNKNOWN)
