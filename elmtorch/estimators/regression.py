"""Regressors. ``elmtorch.Recipe`` documents their parameters."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array
from torch import Tensor

from elmtorch.estimators.base import NetworkEstimator
from elmtorch.outcomes import Outcome, Regression
from elmtorch.training.config import DepthSettings, PruningSettings


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkRegressor(RegressorMixin, NetworkEstimator):
    """A regressor with one or more outputs. ``score`` returns R squared."""

    calibration: Literal["auto", "none"] = "auto"
    outcome_class = Regression

    def predict(self, X: Any) -> np.ndarray:
        """Return ``[rows]`` predictions, or ``[rows, outputs]`` if ``y`` had two dimensions.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        predictions = self._compute_outputs(X).numpy()
        return predictions[:, 0] if self._target_ndim == 1 else predictions

    def predict_interval(self, X: Any) -> np.ndarray:
        """Return the lower and upper bounds of each 90% prediction interval, along the last axis.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        predictions = self._compute_predictions(X)
        return np.stack([predictions["low"], predictions["high"]], axis=-1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        self._target_ndim = self._encode_targets(y).ndim
        return Regression()

    def _encode_targets(self, y: Any) -> Tensor:
        targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return torch.from_numpy(targets.copy())


@dataclass(kw_only=True, eq=False, repr=False)
class ELMRegressor(PruningSettings, NetworkRegressor):
    """An Extreme Learning Machine regressor with prediction intervals, tuned like ``ELMClassifier``."""

    network = "elm"


@dataclass(kw_only=True, eq=False, repr=False)
class RVFLRegressor(PruningSettings, NetworkRegressor):
    """A random vector functional link (RVFL) regressor."""

    network = "rvfl"


@dataclass(kw_only=True, eq=False, repr=False)
class DeepELMRegressor(DepthSettings, NetworkRegressor):
    """A deep RVFL regressor."""

    network = "deep_elm"
