"""Radial basis function network. Moody and Darken (1989), Neural Computation 1, 281-294."""

import math

import torch
from torch import Tensor, nn

from elmtorch.functional.activations import compute_gaussian_kernel
from elmtorch.networks.base import InitializationData, Network, ParameterBounds, sample_uniform
from elmtorch.networks.fitting import DescentNetwork

DEFAULT_NODE_COUNT = 10
READOUT_SCALE = 3  # gives a random readout scores as large as the targets
K_MEANS_ITERATIONS = 10  # training refines the centres, so k-means need not converge
MIN_TOTAL_VARIANCE = 1e-6  # keeps the log width finite when every input is constant


class RBFN(DescentNetwork, name="rbfn", stored_name="RBFN", supports_batches=True):
    """A readout on Gaussians ``exp(-|x - centre|^2 / width^2)``, each with a trained centre and width.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        hidden: The number of Gaussians.
        generator: The source of the initial centres. By default the global generator.
    """

    title = "a radial basis function network"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = DEFAULT_NODE_COUNT,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, out_features, hidden, hidden=hidden)
        self.centres = nn.Parameter(sample_uniform(hidden, in_features, generator=generator))
        self.log_widths = nn.Parameter(torch.full((hidden,), math.log(in_features) / 2))

    @classmethod
    def build(cls, data: InitializationData, hidden: int | None) -> tuple[Network, ParameterBounds]:
        hidden = hidden or DEFAULT_NODE_COUNT
        network = cls(data.inputs, data.outputs, hidden, data.generator)
        centers = _fit_k_means(data, hidden).float()
        centered_features = data.features - data.compute_mean(data.features)
        total_variance = data.compute_mean(centered_features.square()).sum().clamp(min=MIN_TOTAL_VARIANCE)
        log_width = (total_variance.log() / 2).item()
        with torch.no_grad():
            network.centres.copy_(centers)
            network.log_widths.fill_(log_width)
        half_width = math.exp(log_width) / math.sqrt(data.inputs)
        bounds: ParameterBounds = {
            "centres": (centers - half_width, centers + half_width),
            "log_widths": (log_width - 1, log_width + 1),
        }
        return network, bounds | network.readout_boxes(data, READOUT_SCALE)

    def basis_with(self, x: Tensor, centres: Tensor, log_widths: Tensor) -> Tensor:
        precisions = (-2 * log_widths).exp()
        return compute_gaussian_kernel(x, centres, precisions[..., None, :])


def _fit_k_means(data: InitializationData, cluster_count: int) -> Tensor:
    """Return ``[cluster_count, inputs]`` centres by Lloyd's algorithm, started from random rows."""
    features = data.features
    row_count = len(features)
    sample_weights = data.normalized_weights * row_count
    overall_mean = data.compute_mean(features)
    permutation = torch.randperm(max(row_count, cluster_count), generator=data.generator)
    centers = features[permutation[:cluster_count] % row_count]
    for _ in range(K_MEANS_ITERATIONS):
        assignments = torch.cdist(features, centers).argmin(1)
        memberships = nn.functional.one_hot(assignments, cluster_count).T * sample_weights
        # Each cluster includes the overall mean as one row, so that no centre equals a patient's row.
        centers = (memberships @ features + overall_mean) / (memberships.sum(1, keepdim=True) + 1)
    return centers
