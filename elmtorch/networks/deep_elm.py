"""Deep RVFL. Shi, Katuwal, Suganthan and Tanveer (2021), Pattern Recognition 117, 107978."""

from typing import Self

import torch
from torch import Tensor

from elmtorch.functional.activations import ACTIVATIONS, compute_hidden_layer
from elmtorch.networks.base import InitializationData, Network, ParameterBounds
from elmtorch.networks.elm import DEFAULT_NODE_COUNT, compute_weight_half_width, create_random_parameter
from elmtorch.networks.fitting import solve_readout
from elmtorch.utils.errors import validate_choice


class DeepELM(Network, name="deep_elm", stored_name="DeepELM"):
    """A stack of fixed random layers, each of which receives the inputs and the previous layer's output.

    The readout receives the output of every layer, and the inputs.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        hidden: The number of nodes in each layer.
        layers: The number of hidden layers.
        activation: The name of the activation function.
        generator: The source of the random weights. By default the global generator.

    Attributes:
        weight: ``[layers, hidden, in_features]`` weights on the inputs.
        between: ``[layers - 1, hidden, hidden]`` weights on the previous layer's output.
        bias: ``[layers, hidden]``.
    """

    title = "a deep random vector functional link network"
    solves_readout = True
    has_random_layer = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = DEFAULT_NODE_COUNT,
        layers: int = 3,
        activation: str = "sigmoid",
        generator: torch.Generator | None = None,
    ) -> None:
        validate_choice("activation", activation, ACTIVATIONS)
        width = layers * hidden + in_features
        super().__init__(
            in_features,
            out_features,
            width,
            torch.float64,
            hidden=hidden,
            layers=layers,
            activation=activation,
        )
        self.activation = activation
        self.weight = create_random_parameter(layers, hidden, in_features, generator=generator)
        self.between = create_random_parameter(layers - 1, hidden, hidden, generator=generator)
        self.bias = create_random_parameter(layers, hidden, generator=generator)

    @classmethod
    def build(
        cls,
        data: InitializationData,
        hidden: int | None,
        layers: int,
        activation: str | None,
        scale: float | None,
    ) -> tuple[Network, ParameterBounds]:
        hidden = hidden or DEFAULT_NODE_COUNT
        network = cls(data.inputs, data.outputs, hidden, layers, activation or "sigmoid", data.generator)
        input_half_width = compute_weight_half_width(data.inputs, scale)
        hidden_half_width = compute_weight_half_width(hidden, scale)
        network.weight.mul_(input_half_width)
        network.between.mul_(hidden_half_width)
        return network, {
            "weight": (-input_half_width, input_half_width),
            "between": (-hidden_half_width, hidden_half_width),
            "bias": (-1, 1),
        }

    def basis_with(self, x: Tensor, weight: Tensor, between: Tensor, bias: Tensor) -> Tensor:
        layer_outputs = [compute_hidden_layer(x, weight[..., 0, :, :], bias[..., 0, :], self.activation)]
        x = x.expand(*layer_outputs[0].shape[:-1], -1)
        for layer in range(1, weight.shape[-3]):
            layer_weight = torch.cat([between[..., layer - 1, :, :], weight[..., layer, :, :]], dim=-1)
            layer_input = torch.cat([layer_outputs[-1], x], dim=-1)
            layer_bias = bias[..., layer, :]
            layer_outputs.append(compute_hidden_layer(layer_input, layer_weight, layer_bias, self.activation))
        return torch.cat([*layer_outputs, x], dim=-1)

    def fit(self, x: Tensor, y: Tensor, ridge: float = 0.0) -> Self:
        """Solve the readout by least squares, and return the network.

        Args:
            x: ``[rows, in_features]``.
            y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
            ridge: The L2 penalty. 0 gives ``pinv(H) @ Y``.
        """
        solve_readout(self, x, y, ridge)
        return self
