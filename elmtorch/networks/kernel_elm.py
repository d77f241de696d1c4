"""Kernel ELM. Huang, Zhou, Ding and Zhang (2012), IEEE Trans. Syst. Man Cybern. B 42, 513-529."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from elmtorch.functional.activations import compute_gaussian_kernel
from elmtorch.networks.base import InitializationData, Network, ParameterBounds
from elmtorch.networks.ensemble import Ensemble
from elmtorch.networks.fitting import prepare_fit_inputs
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads

BYTES_PER_ROW_PAIR = 160  # training memory, summed over all candidate kernel widths
MAX_ROW_COUNT = 8_000  # about 10 GB
DEFAULT_SCALE = 0.5  # gives two typical standardized rows a kernel value of exp(-0.25)
DEFAULT_RIDGE = 0.1  # small beside the diagonal of the kernel matrix, which is 1
MAX_LOG_RELEVANCE = 2  # a swarm may scale an input by a factor of about 7 in either direction


class KernelELM(Network, name="kernel_elm", stored_name="KernelELM"):
    """A readout on Gaussian kernels that are centred on the training rows.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        rows: The number of training rows.
        members: The number of kernel widths.

    Attributes:
        centres: ``[rows, in_features]`` training rows.
        precisions: ``[members]`` values of ``gamma`` in ``exp(-gamma * distance^2)``.
        log_relevance: ``[in_features]`` logarithm of each input's scale factor, which a swarm can tune.
    """

    title = "a kernel extreme learning machine"
    solves_readout = True

    centres: Tensor
    precisions: Tensor

    def __init__(self, in_features: int, out_features: int, rows: int, members: int = 1) -> None:
        super().__init__(in_features, out_features, members * rows, torch.float64, rows=rows, members=members)
        self.register_buffer("centres", torch.zeros(rows, in_features, dtype=torch.float64))
        self.register_buffer("precisions", torch.ones(members, dtype=torch.float64))
        self.log_relevance = nn.Parameter(torch.zeros(in_features, dtype=torch.float64), requires_grad=False)

    @classmethod
    def build(cls, data: InitializationData, scale: float | None) -> tuple[Network, ParameterBounds]:
        row_count = len(data.features)
        if row_count > MAX_ROW_COUNT:
            gigabytes = BYTES_PER_ROW_PAIR * row_count**2 / 1e9
            raise InputError(
                f"A kernel ELM on {row_count:,} rows needs about {gigabytes:,.0f} GB; the limit is "
                f"{MAX_ROW_COUNT:,} rows. Use network='elm', which has no limit."
            )
        network = cls(data.inputs, data.outputs, row_count)
        network.centres = data.features.clone()
        network.precisions.fill_((scale or DEFAULT_SCALE) ** 2 / (2 * data.inputs))
        return network, {"log_relevance": (-MAX_LOG_RELEVANCE, MAX_LOG_RELEVANCE)}

    @classmethod
    def validate_settings(cls, has_swarm: bool, **settings: Any) -> None:
        if settings["ridge"] == 0:
            raise InputError("A kernel ELM needs a ridge above 0; got 0. Leave ridge unset to have it tuned.")

    @classmethod
    def create_ensemble(cls, networks: Sequence[Network]) -> Network:
        """Return one network whose output is the mean output of ``networks``.

        Args:
            networks: Fitted networks. Kernel ELMs that differ only in width share one copy of their centres.
        """
        members = [
            network for network in networks if isinstance(network, KernelELM) and len(network.precisions) == 1
        ]
        if len(members) < len(networks) or not all(
            _has_same_distances(member, members[0]) for member in members
        ):
            return Ensemble.create_ensemble(networks)
        reference = members[0]
        arguments = reference.arguments | {"members": len(members)}
        ensemble = cls(**arguments).to(reference.centres.device)
        ensemble.centres = reference.centres
        ensemble.log_relevance = reference.log_relevance
        ensemble.precisions = torch.cat([member.precisions for member in members])
        ensemble.average_readouts(members)
        return ensemble

    def basis_with(self, x: Tensor, log_relevance: Tensor) -> Tensor:
        relevance = log_relevance.exp()
        precisions = self.precisions[:, None, None]
        kernels = compute_gaussian_kernel(x * relevance, self.centres * relevance, precisions)
        return kernels.transpose(0, 1).flatten(1)

    @torch.no_grad()
    @limit_intraop_threads()
    def fit(
        self,
        x: Tensor,
        y: Tensor,
        ridge: float = DEFAULT_RIDGE,
        scale: float | Sequence[float] = DEFAULT_SCALE,
    ) -> Self:
        """Store the rows as centres, solve the readout by kernel ridge regression, and return the network.

        Args:
            x: ``[rows, in_features]``, standardized.
            y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
            ridge: The value that is added to the diagonal of the kernel matrix.
            scale: The kernel's inverse width, or one for each member: ``gamma = scale^2 / (2 in_features)``.
        """
        features, targets = prepare_fit_inputs(self, x, y, torch.float64)
        row_count = len(self.centres)
        member_count = len(self.precisions)
        scales = torch.tensor(scale, dtype=torch.float64).flatten()
        if len(x) != row_count:
            raise InputError(f"x must have the constructor's rows={row_count} rows; got {len(x)}.")
        if not ridge > 0:
            raise InputError(f"ridge must be above 0; got {ridge}.")
        if len(scales) not in (1, member_count) or not (scales > 0).all():
            raise InputError(
                f"scale must be a number above 0, or one for each of members={member_count}; got {scale}."
            )
        self.centres = features.clone()
        self.precisions.copy_(scales.square() / (2 * self.in_features))
        kernels = self.member_bases(features).clone()
        kernels.diagonal(dim1=1, dim2=2).add_(ridge)
        weights = torch.stack([torch.linalg.solve(kernel, targets) for kernel in kernels])
        self.set_readout(weights / member_count)
        return self


def _has_same_distances(network: KernelELM, reference: KernelELM) -> bool:
    return network.centres.equal(reference.centres) and network.log_relevance.equal(reference.log_relevance)
