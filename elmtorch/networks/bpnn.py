"""Back-propagation network. Rumelhart, Hinton and Williams (1986), Nature 323, 533-536."""

from typing import Any

import torch
from torch import Tensor, nn

from elmtorch.functional.activations import ACTIVATIONS, compute_hidden_layer
from elmtorch.networks.base import InitializationData, Network, ParameterBounds, sample_uniform
from elmtorch.networks.fitting import DescentNetwork
from elmtorch.utils.errors import InputError, validate_choice

DEFAULT_NODE_COUNT = 10
PREACTIVATION_SCALE = 1.2  # root mean square of a node's input when its weights are at their bounds
READOUT_SCALE = 2  # gives a random readout scores as large as the targets
SIGMOID_SCALE_FACTOR = 3  # a sigmoid needs a wider input than other activations to be equally non-linear
BASELINE_RELEVANCE = 0.05  # keeps the bounds open for an input that matters only in an interaction
MIN_WEIGHTED_MEAN_SQUARE = 1e-12  # avoids division by 0 when every input is 0


class BPNN(DescentNetwork, name="bpnn", stored_name="BPNN", supports_batches=True):
    """A multilayer perceptron with one trained hidden layer.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        hidden: The number of hidden nodes.
        activation: The name of the activation function. "radbas" gives Gaussian nodes.
        generator: The source of the initial weights. By default the global generator.
    """

    title = "a network with one trained hidden layer"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = DEFAULT_NODE_COUNT,
        activation: str = "sigmoid",
        generator: torch.Generator | None = None,
    ) -> None:
        validate_choice("activation", activation, ACTIVATIONS)
        super().__init__(in_features, out_features, hidden, hidden=hidden, activation=activation)
        self.activation = activation
        self.weight = nn.Parameter(
            sample_uniform(hidden, in_features, generator=generator) / in_features**0.5
        )
        self.bias = nn.Parameter(sample_uniform(hidden, generator=generator))
        self.set_readout(sample_uniform(hidden, out_features, generator=generator) / hidden**0.5)

    @classmethod
    def build(
        cls, data: InitializationData, hidden: int | None, activation: str | None
    ) -> tuple[Network, ParameterBounds]:
        network = cls(
            data.inputs, data.outputs, hidden or DEFAULT_NODE_COUNT, activation or "sigmoid", data.generator
        )
        relevance = data.compute_relevance(data.features) + BASELINE_RELEVANCE
        mean_square = (relevance @ data.compute_mean(data.features.square())).clamp(
            min=MIN_WEIGHTED_MEAN_SQUARE
        )
        scale = PREACTIVATION_SCALE
        if network.activation == "sigmoid":
            scale *= SIGMOID_SCALE_FACTOR
        half_width = scale * (relevance / mean_square).sqrt()
        bounds: ParameterBounds = {"weight": (-half_width, half_width), "bias": (-1, 1)}
        return network, bounds | network.readout_boxes(data, READOUT_SCALE)

    @classmethod
    def validate_settings(cls, has_swarm: bool, **settings: Any) -> None:
        if settings["activation"] == "hardlim" and not has_swarm:
            raise InputError("activation='hardlim' has no gradient. Choose another activation, or set swarm.")

    def basis_with(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return compute_hidden_layer(x, weight, bias, self.activation)
