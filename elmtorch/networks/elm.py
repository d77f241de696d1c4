"""Extreme Learning Machine. Huang, Zhu and Siew (2006), Neurocomputing 70, 489-501."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from elmtorch.functional.activations import ACTIVATIONS, compute_hidden_layer
from elmtorch.functional.backend import matmul
from elmtorch.functional.precision import compute_bulk_outputs
from elmtorch.networks.base import InitializationData, Network, ParameterBounds, sample_uniform
from elmtorch.networks.ensemble import Ensemble
from elmtorch.networks.fitting import solve_readout
from elmtorch.utils.errors import validate_choice

DEFAULT_NODE_COUNT = 50
DEFAULT_TUNED_NODE_COUNT = 4  # a few nodes suffice when a swarm tunes their weights
DEFAULT_SCALE = 1.5  # standard deviation of a node's input at which a sigmoid is non-linear but not saturated

INFERENCE_BATCH_SIZE = 1536  # the fewest rows that repay a thread and the float32 check
MAX_RANK_ONE_RESIDUAL = 1e-8  # bounds the error of an output, far below that of float32


class ELM(Network, name="elm", stored_name="ELM", supports_batches=True):
    """A fixed random hidden layer, uniform in [-1, 1], with a readout that is solved in closed form.

    The weights are float64, which the solver needs. The output has the dtype of the input.

    >>> x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    >>> xor = torch.tensor([0, 1, 1, 0])
    >>> ELM(2, 2, hidden=10).fit(x, xor)(x).argmax(dim=1)
    tensor([0, 1, 1, 0])

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        hidden: The number of hidden nodes.
        activation: The name of the activation function.
        generator: The source of the random weights. By default the global generator.
    """

    title = "an extreme learning machine"
    solves_readout = True
    has_random_layer = True
    shapes_own_layers = True
    has_direct_links = False
    members = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = DEFAULT_NODE_COUNT,
        activation: str = "sigmoid",
        generator: torch.Generator | None = None,
    ) -> None:
        validate_choice("activation", activation, ACTIVATIONS)
        width = hidden + in_features if self.has_direct_links else hidden
        super().__init__(
            in_features, out_features, width, torch.float64, hidden=hidden, activation=activation
        )
        self.activation = activation
        self.weight = create_random_parameter(hidden, in_features, generator=generator)
        self.bias = create_random_parameter(hidden, generator=generator)

    @classmethod
    def build(
        cls,
        data: InitializationData,
        hidden: int | None,
        activation: str | None,
        ridge: float | None,
        scale: float | None,
        prune: bool,
    ) -> tuple[Network, ParameterBounds]:
        is_unregularized = ridge == 0
        if not hidden:
            is_tuned = cls.shapes_own_layers and not is_unregularized and not prune
            hidden = max(DEFAULT_TUNED_NODE_COUNT, data.outputs) if is_tuned else DEFAULT_NODE_COUNT
        network = cls(data.inputs, data.outputs, hidden, activation or "sigmoid", data.generator)
        # The unregularised ELM keeps the published weight range.
        half_width = 1.0 if is_unregularized and not scale else compute_weight_half_width(data.inputs, scale)
        network.weight.mul_(half_width)
        return network, {"weight": (-half_width, half_width), "bias": (-1, 1)}

    @classmethod
    @torch.no_grad()
    def create_ensemble(cls, networks: Sequence[Network]) -> Network:
        """Return one network whose output is the mean output of ``networks``.

        Args:
            networks: Fitted networks. ELMs of equal width and activation are merged into an ``ELMEnsemble``.
        """
        elms = [network for network in networks if isinstance(network, ELM) and not network.has_direct_links]
        member_arguments = [elm.arguments | {"members": 1} for elm in elms]
        if len(elms) < len(networks) or any(entry != member_arguments[0] for entry in member_arguments):
            return Ensemble.create_ensemble(networks)
        arguments: dict[str, Any] = elms[0].arguments | {"members": sum(elm.members for elm in elms)}
        ensemble = ELMEnsemble(**arguments, generator=torch.Generator()).to(elms[0].weight.device)
        ensemble.weight.copy_(torch.cat([elm.weight for elm in elms]))
        ensemble.bias.copy_(torch.cat([elm.bias for elm in elms]))
        ensemble.average_readouts(elms)
        return ensemble

    def basis_with(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return compute_hidden_layer(x, weight, bias, self.activation)

    def weighted_basis(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return ``basis(x) @ weight.T``. A large batch uses float32 if sampled rows agree with float64.

        Args:
            x: ``[rows, in_features]``.
            weight: ``[outputs, width]``.
        """
        is_step_function = self.activation == "hardlim"  # rounding can flip its output in any row
        if len(x) < INFERENCE_BATCH_SIZE or is_step_function:
            return super().weighted_basis(x, weight)
        float32_forward = self._merge_sine_pairs(weight)
        if float32_forward is None:
            float32_forward = partial(super().weighted_basis, weight=weight.float())
        return compute_bulk_outputs(float32_forward, partial(super().weighted_basis, weight=weight), x)

    def _merge_sine_pairs(self, readout: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Return a float32 ``weighted_basis`` with half the sines, or None if the layer does not allow it.

        A weighted sum of two sines of one direction is one sine with another amplitude and phase. All outputs
        share that phase if the readout has rank 1, as it has for one target or two classes.
        """
        directions = self.weight[::2]
        if self.activation != "sine" or self.has_direct_links or not directions.equal(self.weight[1::2]):
            return None
        node_factors = readout[0]
        output_factors = readout @ node_factors / node_factors.square().sum()
        residual = readout - output_factors.outer(node_factors)
        if not residual.abs().sum() < MAX_RANK_ONE_RESIDUAL:
            return None
        phasors = (node_factors * (1j * self.bias).exp()).view(-1, 2).sum(dim=1)
        layer = (directions.float(), phasors.angle().float(), "sine")
        amplitudes = phasors.abs().float()
        return lambda x: matmul(compute_hidden_layer(x, *layer), amplitudes).outer(output_factors)

    @torch.no_grad()
    def keeping(self, nodes: Tensor) -> Self:
        """Return a copy that has only some of the hidden nodes, and a readout of zeros.

        Args:
            nodes: The indices of the nodes to keep.
        """
        pruned = type(self)(
            self.in_features, self.out_features, len(nodes), self.activation, torch.Generator()
        )
        pruned.weight.copy_(self.weight[nodes])
        pruned.bias.copy_(self.bias[nodes])
        return pruned.to(self.weight.device)

    def fit(self, x: Tensor, y: Tensor, ridge: float = 0.0) -> Self:
        """Solve the readout by least squares, and return the network.

        Args:
            x: ``[rows, in_features]``.
            y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
            ridge: The L2 penalty. 0 gives ``pinv(H) @ Y``.
        """
        solve_readout(self, x, y, ridge)
        return self


class RVFL(ELM, name="rvfl", stored_name="RVFL"):
    """An ELM whose readout also receives the inputs. Pao, Park and Sobajic (1994), Neurocomputing 6."""

    title = "a random vector functional link network"
    has_direct_links = True
    shapes_own_layers = False

    def basis_with(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        activations = super().basis_with(x, weight, bias)
        return torch.cat([activations, x.expand(*activations.shape[:-1], -1)], dim=-1)


class ELMEnsemble(ELM, stored_name="ELMEnsemble"):
    """The mean of several ELMs, which are evaluated and solved as one batch.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        hidden: The number of hidden nodes of each ELM.
        activation: The name of the activation function.
        generator: The source of the random weights. By default the global generator.
        members: The number of ELMs.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = DEFAULT_NODE_COUNT,
        activation: str = "sigmoid",
        generator: torch.Generator | None = None,
        members: int = 10,
    ) -> None:
        super().__init__(in_features, out_features, members * hidden, activation, generator)
        self.members = members
        self.arguments |= {"hidden": hidden, "members": members}


def create_random_parameter(*shape: int, generator: torch.Generator | None) -> nn.Parameter:
    """Return a frozen float64 parameter that is uniform in [-1, 1].

    Args:
        shape: The size of each dimension.
        generator: The random number generator. None uses the global one.
    """
    return nn.Parameter(sample_uniform(*shape, generator=generator, dtype=torch.float64), requires_grad=False)


def compute_weight_half_width(fan_in: int, scale: float | None) -> float:
    """Return the half-width of uniform weights that give a node's input a standard deviation of ``scale``.

    Args:
        fan_in: The number of inputs of the node, each of unit variance.
        scale: The standard deviation. By default ``DEFAULT_SCALE``.
    """
    return (scale or DEFAULT_SCALE) * math.sqrt(3 / fan_in)
