"""An ensemble of networks of any type, width and activation."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from elmtorch.networks.base import Network, create_network
from elmtorch.utils.errors import InputError


class Ensemble(Network, stored_name="Ensemble"):
    """One readout on the concatenated bases of several networks.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        members: The networks, or a ``(stored_name, arguments)`` pair for each.
    """

    def __init__(self, in_features: int, out_features: int, members: Sequence[Any]) -> None:
        networks = [member if isinstance(member, Network) else create_network(*member) for member in members]
        width = sum(network.readout.in_features for network in networks)
        descriptions = [[network.stored_name, network.arguments] for network in networks]
        super().__init__(in_features, out_features, width, torch.float64, members=descriptions)
        self.members: Any = nn.ModuleList(networks).double()

    @classmethod
    def create_ensemble(cls, networks: Sequence[Network]) -> Self:
        shapes = {(network.in_features, network.out_features) for network in networks}
        if len(shapes) != 1:
            raise InputError(
                f"All networks of an ensemble must have the same (in_features, out_features); got "
                f"{sorted(shapes)}."
            )
        in_features, out_features = shapes.pop()
        ensemble = cls(in_features, out_features, deepcopy(list(networks)))
        ensemble.to(networks[0].readout.weight.device)
        ensemble.average_readouts(ensemble.members)
        return ensemble

    def basis_with(self, x: Tensor) -> Tensor:
        return torch.cat([member.basis(x) for member in self.members], dim=-1)

    def weighted_basis(self, x: Tensor, weight: Tensor) -> Tensor:
        member_weights = weight.split([member.readout.in_features for member in self.members], dim=1)
        member_scores = [
            member.weighted_basis(x, member_weight)
            for member, member_weight in zip(self.members, member_weights, strict=True)
        ]
        return torch.stack(member_scores).sum(dim=0)
