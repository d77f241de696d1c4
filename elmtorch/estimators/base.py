"""The base class of the estimators."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from elmtorch import io
from elmtorch.data.text import validate_index_alignment
from elmtorch.estimators.validation import InputEncoder, validate_sample_weight, warn_caller
from elmtorch.metrics.base import Predictions
from elmtorch.networks import NETWORKS
from elmtorch.outcomes import Outcome
from elmtorch.rows import Rows
from elmtorch.training import Recipe, Training
from elmtorch.training.config import CommonSettings
from elmtorch.utils.devices import validate_device
from elmtorch.utils.errors import InputError

MAX_SEED = 2**31  # exclusive; the seed must fit in an int32


def _supports_partial_fit(estimator: NetworkEstimator) -> bool:
    has_random_layer = NETWORKS[estimator.network].has_random_layer
    return has_random_layer and not estimator.swarm and estimator.outcome_class.is_additive


# The dataclass decorator generates the keyword-only __init__ that scikit-learn reads parameters from.
@dataclass(kw_only=True, eq=False, repr=False)
class NetworkEstimator(CommonSettings, BaseEstimator):
    """A network with the scikit-learn interface. It accepts missing values and text categories.

    Args:
        device: The device to train and predict on, such as "cuda".
        dictionary: The roles and types of columns of ``X``: a data dictionary file, or its contents as a
            mapping.

    Attributes:
        model_: The fitted model, including its preprocessing, as an ``nn.Module``.
        support_: A boolean mask of the columns of ``X`` that the model uses.
        history_: The fitness or loss after each generation or epoch. A search stops early at its minimum.
        search_status_: "improved", "not_improved", "minimum_reached" or "minimum_at_start". None without
            a swarm.
    """

    network: ClassVar[Any]
    outcome_class: ClassVar[type[Outcome]]
    device: str = "cpu"
    dictionary: str | dict[str, Any] | None = None

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model, discarding any previous fit.

        Args:
            X: ``[rows, columns]``, as an array, a tensor or a DataFrame.
            y: The label of each row.
            groups: ``[rows]`` patient IDs, or the name of their column in ``X``. Every internal split keeps
                the rows of a patient together.
            sample_weight: ``[rows]`` weights.
        """
        return self._fit(X, y, groups, sample_weight)

    @available_if(_supports_partial_fit)
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Update the model with more rows. The readout equals that of one solve on all rows so far.

        The first call, or ``fit``, determines the scaling, the hidden layer and the ridge penalty, so it
        should receive a few hundred representative rows.

        Args:
            X: ``[rows, columns]``, as an array, a tensor or a DataFrame.
            y: The label of each row.
            classes: All class labels. Required only if the rows of the first call lack a class.
            groups: ``[rows]`` patient IDs, or the name of their column in ``X``.
            sample_weight: ``[rows]`` weights.
        """
        if getattr(self, "_incremental_training", None) is None:
            return self._fit(X, y, groups, sample_weight, classes)
        self._incremental_training.update(self._encode_rows(X, y, groups, sample_weight))
        self.model_ = self._incremental_training.classifier()
        return self

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write a model file for ``elmtorch.load`` and ``elmtorch predict``, and return its path.

        Args:
            path: The file to write.
            overwrite: Replace an existing file.
        """
        check_is_fitted(self, "model_")
        return io.save_model(self.model_, path, overwrite)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit_outcome(self, y: Any, classes: Any) -> Outcome:
        """Return the outcome that ``y`` describes, and set the attributes that ``_encode_targets`` needs."""
        raise NotImplementedError

    def _encode_targets(self, y: Any) -> Tensor:
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, groups: Any, sample_weight: Any, classes: Any = None) -> Self:
        recipe = self._build_recipe()
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if hasattr(self, "model_"):
            del self.model_  # if this fit fails, the estimator must not appear fitted
        self._incremental_training: Any = None

        validate_index_alignment(X=X, y=y, groups=groups, sample_weight=sample_weight)
        outcome = self._fit_outcome(y, classes)
        target_name = getattr(y, "name", "")
        self._encoder, data = InputEncoder.infer(
            self, X, groups, outcome, self._encode_targets(y), target_name
        )
        weights = validate_sample_weight(sample_weight, X)
        if weights is not None and data.row_indices is not None:
            weights = weights[data.row_indices]
        rows = Rows(data.features, data.targets, data.groups, weights)

        training = Training(recipe, rows.to(validate_device(self.device)), self._encoder.schema)
        self._encoder.schema = training.schema
        self.model_ = training.run()
        self.history_ = np.array(training.history)
        self.search_status_ = training.search_status
        self.support_ = self._encoder.get_support(self.model_.support.tolist())
        if _supports_partial_fit(self):
            self._incremental_training = training.online()
        return self

    def _build_recipe(self) -> Recipe:
        recipe_fields = {field.name for field in fields(Recipe)}
        settings = {name: value for name, value in vars(self).items() if name in recipe_fields}
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = check_random_state(self.random_state).randint(MAX_SEED)
        return Recipe(network=self.network, **settings)

    def _encode_rows(self, X: Any, y: Any, groups: Any, sample_weight: Any) -> Rows:
        """Encode more training rows with the fitted encoder."""
        validate_index_alignment(X=X, y=y, groups=groups, sample_weight=sample_weight)
        rows = Rows(
            self._encoder.encode(self, X, is_training=True),
            self._encode_targets(y),
            self._encoder.encode_groups(X, groups),
            validate_sample_weight(sample_weight, X),
        )
        check_consistent_length(rows.features, rows.targets, rows.groups)
        return rows.to(validate_device(self.device))

    def _encode_features(self, X: Any) -> Tensor:
        """Encode rows for prediction, and warn if they differ from the training data."""
        check_is_fitted(self, "model_")
        features = self._encoder.encode(self, X)
        if message := self.model_.check_inputs(features).describe():
            warn_caller(message)
        return features

    def _compute_outputs(self, X: Any) -> Tensor:
        """Return the model's ``[rows, outputs]`` on the CPU."""
        with torch.no_grad():
            features = self._encode_features(X)
            return self.model_(features).cpu()

    def _compute_predictions(self, X: Any, outcome: Outcome | None = None) -> Predictions:
        """Return the named prediction arrays of ``outcome``, which defaults to the model's."""
        features = self._encode_features(X)
        return self.model_.answer_arrays(features, outcome)
