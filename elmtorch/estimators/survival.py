"""Survival models. ``elmtorch.Recipe`` documents their parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from elmtorch.data.event_values import EventValues
from elmtorch.data.survival_labels import decode_statuses, split_survival_labels
from elmtorch.estimators.base import NetworkEstimator
from elmtorch.outcomes import Outcome, Survival
from elmtorch.training.config import DepthSettings, PruningSettings
from elmtorch.utils.errors import InputError


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkSurvival(NetworkEstimator):
    """A time-to-event model.

    ``y`` is a scikit-survival structured array with an event and a time, or those two columns.
    A ``timedelta64`` time is converted to days.

    Args:
        positive: The status that marks the event, or a list of several. Not needed for 0 and 1.
        competing: The status that marks a competing event, or a list of several. "none" counts every status
            but the event as censored. It is required if there are more than two.
    """

    calibration: Literal["auto", "none"] = "auto"
    positive: Any = None
    competing: Any = None
    outcome_class = Survival

    def predict(self, X: Any) -> np.ndarray:
        """Return ``[rows]`` risk scores: log hazard ratios relative to a typical training patient.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
        """
        return self._compute_outputs(X)[:, 0].numpy()

    def predict_survival(self, X: Any, times: Sequence[float]) -> np.ndarray:
        """Return ``[rows, times]`` probabilities that neither the event nor a competing one has occurred.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
            times: The time points, in the unit of the training data.
        """
        check_is_fitted(self, "model_")
        return self._compute_predictions(X, self.model_.at(times))["survival"]

    def predict_incidence(self, X: Any, times: Sequence[float]) -> np.ndarray:
        """Return ``[rows, times]`` probabilities that the event has occurred: its cumulative incidence.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
            times: The time points, in the unit of the training data.
        """
        check_is_fitted(self, "model_")
        outcome = self.model_.at(times)
        assert isinstance(outcome, Survival)
        return outcome.get_incidence(self._compute_predictions(X, outcome))

    def score(self, X: Any, y: Any) -> float:
        """Return Harrell's concordance index or, with a competing event, that of Wolbers.

        Args:
            X: ``[rows, columns]``, with the columns of the training data.
            y: The event and time of each row.
        """
        predictions = self._compute_predictions(X)
        labels = self._encode_targets(y).numpy()
        check_consistent_length(predictions["risk"], labels)
        return self.model_.outcome.lead_terms(labels, predictions)[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        labels, values = self._decode_labels(y)
        return Survival.from_follow_up_times(labels[:, 0], **values.to_outcome_fields())

    def _encode_targets(self, y: Any) -> Tensor:
        return torch.from_numpy(self._decode_labels(y)[0])

    def _decode_labels(self, y: Any) -> tuple[np.ndarray, EventValues]:
        """Return ``[rows, 2]`` times and statuses, and the meaning of each status in ``y``."""
        labels = split_survival_labels(y, is_event_declared=self.positive is not None)
        if labels is None:
            raise InputError(
                "y must be a structured array of a boolean event and a time, or two columns of which one is "
                f"the event (0 or 1) and the other the time; got shape {np.shape(y)}."
            )
        statuses, times = labels
        times = check_array(
            times, ensure_2d=False, dtype=np.float64, input_name="y", ensure_non_negative=True
        )
        trained = self.model_.outcome if hasattr(self, "model_") else None
        assert isinstance(trained, Survival | None)
        statuses, values = decode_statuses(statuses, self.positive, self.competing, trained)
        return np.column_stack([times, statuses]), values


@dataclass(kw_only=True, eq=False, repr=False)
class ELMSurvival(PruningSettings, NetworkSurvival):
    """An Extreme Learning Machine survival model with a regularized Cox readout."""

    network = "elm"


@dataclass(kw_only=True, eq=False, repr=False)
class RVFLSurvival(PruningSettings, NetworkSurvival):
    """A random vector functional link (RVFL) survival model."""

    network = "rvfl"


@dataclass(kw_only=True, eq=False, repr=False)
class DeepELMSurvival(DepthSettings, NetworkSurvival):
    """A deep RVFL survival model."""

    network = "deep_elm"
