"""Linear and additive models, and wrappers that apply a network to a few columns or projections."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul
from elmtorch.networks.base import Network, create_network


class DirectLinks(Network, stored_name="DirectLinks"):
    """A linear model: a network whose basis is the identity.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, in_features, torch.float64)

    def basis_with(self, x: Tensor) -> Tensor:
        return x


class AdditiveSines(Network, stored_name="AdditiveSines"):
    """An additive model: a network whose basis is the sine and the cosine of each input.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, 2 * in_features, torch.float64)

    def basis_with(self, x: Tensor) -> Tensor:
        return torch.cat([x, x + math.pi / 2], dim=-1).sin()  # ONNX Runtime has no float64 cosine


class OnColumns(Network, stored_name="OnColumns"):
    """A network that applies another network's basis to a subset of the input columns.

    Args:
        in_features: The number of inputs, before the subset is selected.
        out_features: The number of outputs.
        member: The ``(stored_name, arguments)`` pair of the wrapped network.

    Attributes:
        columns: The indices of the selected columns.
    """

    columns: Tensor

    def __init__(self, in_features: int, out_features: int, member: Sequence[Any]) -> None:
        network = create_network(*member)
        width = network.readout.in_features
        super().__init__(in_features, out_features, width, torch.float64, member=list(member))
        self.member = network
        self.register_buffer("columns", torch.zeros(network.in_features, dtype=torch.long))

    @classmethod
    def from_network(cls, network: Network, columns: Tensor, in_features: int) -> Self:
        """Wrap ``network``, and copy its readout.

        Args:
            network: The network to wrap. It is not copied.
            columns: ``[network.in_features]`` indices of the columns that it receives.
            in_features: The number of inputs of the wrapper.
        """
        with torch.random.fork_rng(devices=[]):  # the constructor draws weights that are then discarded
            wrapper = cls(in_features, network.out_features, (network.stored_name, network.arguments))
        wrapper.member = network
        wrapper.columns = columns
        wrapper.readout.load_state_dict(network.readout.state_dict())
        return wrapper.to(network.readout.weight.device)

    def basis_with(self, x: Tensor) -> Tensor:
        return self.member.basis(x.index_select(-1, self.columns))

    def weighted_basis(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.member.weighted_basis(x.index_select(-1, self.columns), weight)


class OnProjections(Network, stored_name="OnProjections"):
    """A network that applies another network's basis to linear projections of the inputs.

    Args:
        in_features: The number of inputs, before they are projected.
        out_features: The number of outputs.
        member: The wrapped network, or its ``(stored_name, arguments)`` pair.

    Attributes:
        projection: ``[in_features, member.in_features]``, initially 0.
    """

    projection: Tensor

    def __init__(self, in_features: int, out_features: int, member: Network | Sequence[Any]) -> None:
        network = member if isinstance(member, Network) else create_network(*member)
        description = [network.stored_name, network.arguments]
        width = network.readout.in_features
        super().__init__(in_features, out_features, width, torch.float64, member=description)
        self.member = network
        self.register_buffer("projection", torch.zeros(in_features, network.in_features, dtype=torch.float64))

    def basis_with(self, x: Tensor) -> Tensor:
        return self.member.basis(matmul(x, self.projection.to(x.dtype)))
