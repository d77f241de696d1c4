"""A complete fitted model, from raw input to predictions, as one module."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from elmtorch.functional.distances import SUBSPACE_BUFFER_NAMES, compute_subspace_distances
from elmtorch.metrics.base import Predictions
from elmtorch.networks import KernelELM, Network, create_network
from elmtorch.networks.elm import INFERENCE_BATCH_SIZE
from elmtorch.outcomes import NamedTensors, Outcome
from elmtorch.schema import Schema
from elmtorch.shift import InputCheck, Profile, RowFlag, check_features, recover_profile
from elmtorch.transforms import PCA
from elmtorch.transforms.extractor import CUSTOM_BACKBONE
from elmtorch.transforms.pixels import find_out_of_range_images, validate_pixel_range
from elmtorch.transforms.registry import create_transform, get_stored_name
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import map_in_threads

NO_CLASS = -1  # the predicted class index of a row that has no input
MAX_EXTRAPOLATION = 20  # in widths of the training range; a value further out is a data entry error
MAX_LOSSLESS_RESIDUAL = 1e-9  # a PCA that discards less of the variance discards only rounding error
# Larger batches spend less of their time between operations, so their size is limited only by memory.
MAX_BATCH_VALUES = 2**24  # features and basis values
MAX_BATCH_SIZE = 8192  # a narrow network's other intermediate values take more memory than its basis


class Classifier(nn.Module):
    """A feature extractor, preprocessing, a network and its calibration, for any type of outcome.

    Args:
        preprocessing: The fitted transforms between the features and the network.
        network: The fitted network. It is converted to float64 and frozen in place.
        schema: The model's inputs and outcome.
        settings: The fields of the ``Recipe`` that it was fitted with.
        support: ``[features]`` mask of the features that the model uses.
        extractor: The module that maps raw input to features. None for a table.

    Attributes:
        slope, offset: ``[outputs]`` calibration. The calibrated scores are ``slope * scores + offset``; class
            probabilities are their softmax.
        threshold: The lowest probability at which the positive class is predicted. If it is NaN, the most
            probable class is predicted.
        prior: ``[outputs]`` output for a row with no values: the training class frequencies, the mean target,
            or a risk of 0.
        span: ``[2, features]`` lower and upper bounds, to which the features are clamped if there is a trend.
        trend: ``[features, outputs]`` slopes with which the scores are extrapolated beyond ``span``. It is
            empty for images and for the unregularised ELM.
    """

    slope: Tensor
    offset: Tensor
    threshold: Tensor
    support: Tensor
    prior: Tensor
    span: Tensor
    trend: Tensor

    def __init__(
        self,
        preprocessing: nn.Sequential,
        network: Network,
        schema: Schema,
        settings: dict[str, Any],
        support: Tensor,
        extractor: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.extractor = extractor
        self.preprocessing = preprocessing
        self.network = network.double().requires_grad_(False)
        self.schema = schema
        self.settings = settings
        self.register_buffer("slope", torch.ones_like(network.readout.bias))
        self.register_buffer("offset", torch.zeros_like(network.readout.bias))
        self.register_buffer("threshold", self.slope.new_tensor(torch.nan))
        self.register_buffer("prior", torch.zeros_like(network.readout.bias))
        self.register_buffer("support", support)
        self.register_buffer("span", self.slope.new_full((2, len(support)), torch.nan))
        self.register_buffer("trend", self.slope.new_zeros(0, len(self.slope)))

    @property
    def outcome(self) -> Outcome:
        """What the model predicts."""
        return self.schema.outcome

    @property
    def calibration(self) -> NamedTensors:
        """The buffers of this module, without those of its submodules. The outcome adds its own to them."""
        return dict(self.named_buffers(recurse=False))

    @property
    def requires_unit_pixels(self) -> bool:
        """Whether the input must be pixels in [0, 1]. A user's own extractor may accept any range."""
        images = self.schema.images
        return self.extractor is not None and images is not None and images["backbone"] != CUSTOM_BACKBONE

    @property
    def profile(self) -> Profile | None:
        """The training distribution of the table columns. None for a model without named columns."""
        if not self.schema.columns:
            return None
        buffers = self.calibration
        return Profile.from_buffers(buffers) or recover_profile(
            buffers, self.schema.columns, self.preprocessing
        )

    @property
    def explained_variance(self) -> Tensor | None:
        """The fraction of the variance that each principal component explains. None without PCA."""
        return next((step.explained_variance for step in self.preprocessing if isinstance(step, PCA)), None)

    def set_calibration(self, buffers: NamedTensors) -> None:
        """Add or replace buffers of this module.

        Args:
            buffers: The tensors by name. They are copied to the model's device.
        """
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.to(self.support.device, copy=True))

    def forward(self, raw: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return ``[batch, outputs]`` class probabilities, regression values or risks.

        Pixels outside [0, 1] raise ``InputError``. A compiled or exported graph cannot raise, and returns NaN
        for that image.

        Args:
            raw: ``[batch, columns]`` table rows, or ``[batch, channels, H, W]`` pixels.
            rows: ``[batch, columns]`` table rows, for a model that takes both pixels and columns.
        """
        outputs = self.from_features(self.features(raw, rows))
        if self.requires_unit_pixels and torch.compiler.is_compiling():
            return torch.where(find_out_of_range_images(raw)[:, None], torch.nan, outputs)
        return outputs

    def features(self, raw: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the ``[batch, features]`` input of the preprocessing: table columns, then image features.

        Args:
            raw: As in ``forward``. For ``[batch, slices, channels, H, W]``, the slices' features are
                averaged. A 3-D extractor takes ``[batch, channels, depth, H, W]``.
            rows: As in ``forward``.
        """
        if self.extractor is None:
            return raw
        if self.schema.is_fused != (rows is not None):
            received = "None" if rows is None else f"shape {list(rows.shape)}"
            raise InputError(
                f"The model takes {len(self.schema.columns)} column(s) in rows, in addition to its pixels; "
                f"got {received}."
            )
        is_image_model = self.schema.images is not None
        if self.requires_unit_pixels:
            validate_pixel_range(raw)
        elif is_image_model and not raw.is_floating_point():
            raise InputError(f"Pixels must be floats, as in training; got {raw.dtype}. Divide uint8 by 255.")
        features = self.extractor(raw)
        if is_image_model:
            feature_count = len(self.support) - len(self.schema.columns)
            has_slice_axis = raw.ndim == 5 and features.ndim == 3 and features.shape[2] == feature_count
            features = features.mean(dim=1) if has_slice_axis else features.flatten(1)
        if rows is None:
            return features
        return torch.cat([rows.to(self.slope), features.to(self.slope)], dim=1)

    def from_features(self, features: Tensor) -> Tensor:
        """Return the outputs of ``forward`` for features that are already extracted.

        Args:
            features: ``[batch, features]``.
        """
        if torch.compiler.is_compiling() or len(features) <= INFERENCE_BATCH_SIZE:
            return self._compute_outputs(features)
        width = features.shape[1] + self.network.readout.in_features
        batch_size = min(max(MAX_BATCH_VALUES // width, INFERENCE_BATCH_SIZE), MAX_BATCH_SIZE)
        return torch.cat(map_in_threads(self._compute_outputs, features.split(batch_size), self.slope.device))

    def _compute_outputs(self, features: Tensor) -> Tensor:
        observed_counts = (~features.isnan()).to(self.slope) @ self.support.to(self.slope)[:, None]
        return self.calibrate_scores(self.scores(features), observed_counts)

    def calibrate_scores(self, scores: Tensor, observed_counts: Tensor) -> Tensor:
        """Return the outputs of ``forward`` for scores that are already computed.

        Args:
            scores: ``[batch, outputs]`` result of ``scores``.
            observed_counts: ``[batch, 1]`` number of used features that are not missing.
        """
        outputs = self.outcome.apply_activation(scores * self.slope + self.offset)
        outputs = self.outcome.constrain_outputs(outputs, self.calibration)
        return torch.where(observed_counts > 0, outputs, self.prior)

    def scores(self, features: Tensor) -> Tensor:
        """Return the ``[batch, outputs]`` scores before calibration.

        Args:
            features: ``[batch, features]``.
        """
        features = features.to(self.slope)
        if len(self.trend) == 0:
            return self.network(self.preprocessing(features))
        clamped, excess = self.clamp_features(features)
        return self.network(self.preprocessing(clamped)) + excess @ self.trend

    def clamp_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features clamped to ``span``, and the excess that ``trend`` extrapolates.

        Args:
            features: ``[batch, features]``, in float64.
        """
        lower = self.span[0]
        upper = self.span[1]
        # Unlike clamp, these comparisons ignore a bound of NaN.
        clamped = torch.where(features < lower, lower, torch.where(features > upper, upper, features))
        excess = torch.where(features.isnan(), 0, features - clamped)
        max_excess = MAX_EXTRAPOLATION * (upper - lower)
        return clamped, torch.where(excess.abs() > max_excess, excess.sign() * max_excess, excess)

    def decide(self, probabilities: Tensor) -> Tensor:
        """Return the ``[batch]`` predicted class indices. The outputs of other outcomes need no decision.

        Args:
            probabilities: ``[batch, outputs]`` result of ``forward``.
        """
        return self.outcome.select_predictions(probabilities, self.calibration)

    def at(self, times: Sequence[float]) -> Outcome:
        """Return the survival outcome that predicts at other follow-up times, for use in ``answer``.

        Args:
            times: The follow-up times.
        """
        return self.outcome.replace_times(times, self.calibration)

    def answer(self, features: Tensor, outcome: Outcome | None = None) -> NamedTensors:
        """Return the predictions by name, such as "probabilities" and "predicted".

        Args:
            features: ``[batch, features]``.
            outcome: A result of ``at``. By default the model's outcome.
        """
        return (outcome or self.outcome).answer(self.from_features(features), self.calibration)

    def answer_known(self, features: Tensor, outcome: Outcome | None = None) -> NamedTensors:
        """Return ``answer``, with NaN or ``NO_CLASS`` for a row in which every used feature is missing.

        Args:
            features: ``[batch, features]``.
            outcome: As in ``answer``.
        """
        has_input = (~features.isnan() & self.support).sum(dim=1) > 0
        predictions = {}
        for name, values in self.answer(features, outcome).items():
            mask = has_input[:, None] if values.ndim > 1 else has_input
            predictions[name] = torch.where(
                mask, values, torch.nan if values.is_floating_point() else NO_CLASS
            )
        return predictions

    @torch.no_grad()
    def answer_arrays(self, features: Tensor, outcome: Outcome | None = None) -> Predictions:
        """Return ``answer`` as NumPy arrays.

        Args:
            features: ``[batch, features]``, on any device.
            outcome: As in ``answer``.
        """
        predictions = self.answer(features.to(self.support.device), outcome)
        return {name: values.numpy(force=True) for name, values in predictions.items()}

    def is_unfamiliar(self, features: Tensor) -> Tensor | None:
        """Return a ``[batch]`` mask of out-of-distribution images, or None if the model has no detector.

        Args:
            features: ``[batch, features]``.
        """
        buffers = self.calibration
        max_distance = buffers.get("familiar_reach")
        if max_distance is None:
            return None
        image_features = features[:, len(self.schema.columns) :].to(self.slope)
        subspace = [buffers[name] for name in SUBSPACE_BUFFER_NAMES]
        return compute_subspace_distances(image_features, *subspace) > max_distance

    def check_inputs(self, features: Tensor) -> InputCheck:
        """Return the rows and columns that lie outside the training distribution.

        Args:
            features: ``[batch, features]``.
        """
        check = InputCheck(len(features))
        if (profile := self.profile) is not None:
            is_used = self.support[: len(self.schema.columns)].numpy(force=True)
            check = check_features(features, self.schema.columns, profile, is_used)
        if (is_outlier := self.is_unfamiliar(features)) is not None:
            for index in is_outlier.nonzero()[:, 0].tolist():
                check.row_flags.setdefault(index, []).insert(0, RowFlag(None, "unlike the training images"))
        return check

    def describe_privacy_risk(self) -> str:
        """Return how the weights disclose the training rows, or "" if they do not."""
        if any(isinstance(module, KernelELM) for module in self.network.modules()):
            return "A kernel ELM stores its training rows"
        if any(isinstance(step, PCA) and _is_lossless_projection(step) for step in self.preprocessing):
            return "This model's principal components span its training rows, and so can identify them"
        return ""

    def describe(self) -> dict[str, Any]:
        """Return the builtin values from which, with the ``state_dict``, the model can be rebuilt."""
        return {
            "preprocessing": [get_stored_name(step) for step in self.preprocessing],
            "network": self.network.stored_name,
            "arguments": self.network.arguments,
            "schema": self.schema.to_dict(),
            "settings": self.settings,
        }

    @classmethod
    def from_description(
        cls, description: dict[str, Any], state_dict: dict[str, Tensor], extractor: nn.Module | None = None
    ) -> Self:
        """Rebuild a model, in evaluation mode.

        Args:
            description: The result of ``describe``.
            state_dict: The model's ``state_dict``.
            extractor: A module with the architecture of the model's extractor. Its weights are overwritten.
        """
        with torch.random.fork_rng(devices=[]):  # the constructor draws weights that are then overwritten
            network = create_network(description["network"], description["arguments"])
        preprocessing = nn.Sequential(*map(create_transform, description["preprocessing"]))
        schema = Schema.from_dict(description["schema"])
        support = state_dict["support"].to("cpu", copy=True)
        classifier = cls(preprocessing, network, schema, description["settings"], support, extractor)
        # load_state_dict needs every top-level buffer to exist already, with its stored shape.
        classifier.set_calibration({name: tensor for name, tensor in state_dict.items() if "." not in name})
        classifier.load_state_dict(state_dict)
        return classifier.eval()


def _is_lossless_projection(pca: PCA) -> bool:
    """Return whether the components span a proper subspace that contains every training row."""
    column_count, component_count = pca.components.shape
    discarded_variance = pca.explained_variance[component_count:].sum()
    return component_count < column_count and bool(discarded_variance < MAX_LOSSLESS_RESIDUAL)
