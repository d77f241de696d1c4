"""Functional link network. Pao (1989), Adaptive Pattern Recognition and Neural Networks."""

import torch
from torch import Tensor

from elmtorch.functional.activations import EXPANSIONS
from elmtorch.networks.base import InitializationData, Network, ParameterBounds
from elmtorch.networks.fitting import DescentNetwork
from elmtorch.utils.errors import validate_choice

READOUT_SCALE = 0.4  # gives a random readout scores as large as the targets
MIN_BASIS_SCALE = 1e-6  # avoids division by 0 when the whole basis is 0


class FLANN(DescentNetwork, name="flann", stored_name="FLANN", supports_batches=True):
    """A linear readout on fixed functions of each input. Inputs are clipped to [-1, 1].

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        terms: The number of functions of each input.
        expansion: The family of functions: "trigonometric", "chebyshev" or "legendre".
    """

    title = "a functional link network"
    has_fixed_basis = True
    needs_unit_range = True

    def __init__(
        self, in_features: int, out_features: int, terms: int = 8, expansion: str = "trigonometric"
    ) -> None:
        validate_choice("expansion", expansion, EXPANSIONS)
        super().__init__(in_features, out_features, in_features * terms, terms=terms, expansion=expansion)
        self.terms = terms
        self.expansion = expansion

    @classmethod
    def build(cls, data: InitializationData, terms: int, expansion: str) -> tuple[Network, ParameterBounds]:
        network = cls(data.inputs, data.outputs, terms, expansion)
        basis = network.basis(data.features)
        # The bounds shrink with a term's order. With equal bounds, nearly every candidate would be noise.
        term_orders = torch.arange(1.0, terms + 1).repeat_interleave(data.inputs).to(data.features)
        relative_widths = term_orders**-2 * data.compute_relevance(basis)
        mean_squares = relative_widths.square() * data.compute_mean(basis.square())
        basis_scale = mean_squares.mean().sqrt().clamp(min=MIN_BASIS_SCALE)
        return network, network.readout_boxes(data, READOUT_SCALE * relative_widths / basis_scale)

    def basis_with(self, x: Tensor) -> Tensor:
        expand = EXPANSIONS[self.expansion]
        return torch.cat(expand(x.clamp(-1, 1), self.terms), dim=-1)
