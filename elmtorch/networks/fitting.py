"""Fitting of a bare network to tensors, in closed form or by gradient descent."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from elmtorch.functional.incremental import BasisBatch, solve_batch
from elmtorch.functional.losses import compute_squared_error
from elmtorch.networks.base import Network
from elmtorch.networks.sgd import DescentOptimizer, MomentumSGD
from elmtorch.utils.devices import enter_fit_mode
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads
from elmtorch.utils.stacking import stack_padded

DEFAULT_LEARNING_RATE = 0.5
DEFAULT_MOMENTUM = 0.9
DEFAULT_EPOCH_COUNT = 300
MAX_LOSS = 1e6  # targets have unit scale, so a larger loss means divergence
POWER_ITERATION_COUNT = 20  # a step size needs only an approximate eigenvalue


class DescentObjective:
    """Half the squared error of a network, summed over outputs and divided by its curvature.

    The curvature is that of the initial readout. Dividing by it makes the readout stable under SGD at any
    learning rate below 2, whatever the width of the basis, so published rates work on every data set.

    Args:
        network: The network to train.
        features: ``[rows, inputs]``, in the dtype of the network.
        targets: ``[rows, outputs]``.
        normalized_weights: ``[rows]`` sample weights that sum to 1.

    Attributes:
        scale: The factor that converts the mean squared error to the objective.
    """

    def __init__(
        self, network: Network, features: Tensor, targets: Tensor, normalized_weights: Tensor
    ) -> None:
        with torch.no_grad():
            basis = network.basis(features)
        self.scale = network.out_features / (2 * _estimate_curvature(basis, normalized_weights))
        self.network = network
        self._targets = targets
        self._normalized_weights = normalized_weights
        # A fixed basis is computed once, and only the readout runs in each step.
        self._trained_module: nn.Module = network.readout if network.has_fixed_basis else network
        self._inputs = basis if network.has_fixed_basis else features

    def compute_loss(self) -> Tensor:
        """Return the mean squared error of the current weights."""
        scores = self._trained_module(self._inputs)
        return compute_squared_error(scores, self._targets, self._normalized_weights)


class BatchObjective:
    """The objectives of networks with the same ``batch_key``, as one function of their stacked parameters.

    Rows and inputs are padded with zeros. The parameters of padding inputs get no gradient, and stay zero.

    Args:
        objectives: The objective of each problem.

    Attributes:
        scale: ``[problems]``, as in ``DescentObjective``.
        parameters: A ``[problems, ...]`` copy of each parameter, by name.
    """

    def __init__(self, objectives: Sequence[DescentObjective]) -> None:
        self._network = objectives[0].network
        self._inputs = stack_padded([objective._inputs.T for objective in objectives]).mT
        self._targets = stack_padded([objective._targets.T for objective in objectives]).mT
        self._normalized_weights = stack_padded([objective._normalized_weights for objective in objectives])
        self.scale = self._targets.new_tensor([objective.scale for objective in objectives])
        self.parameters = {
            name: nn.Parameter(
                stack_padded([objective.network.get_parameter(name) for objective in objectives])
            )
            for name, _ in self._network.named_parameters()
        }

    def compute_loss(self) -> Tensor:
        """Return the ``[problems]`` mean squared errors of the current weights."""
        parameters = dict(self.parameters)
        weight = parameters.pop("readout.weight")
        bias = parameters.pop("readout.bias")
        basis = self._inputs
        if not self._network.has_fixed_basis:
            basis = self._network.basis_with(self._inputs, **parameters)
        scores = torch.baddbmm(bias[..., None], weight, basis.mT).mT
        return compute_squared_error(scores, self._targets, self._normalized_weights)


class DescentNetwork(Network):
    """A network whose weights are all trained by gradient descent."""

    @enter_fit_mode()
    @torch.enable_grad()
    def fit(
        self,
        x: Tensor,
        y: Tensor,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        momentum: float = DEFAULT_MOMENTUM,
        epochs: int = DEFAULT_EPOCH_COUNT,
    ) -> Self:
        """Train from the current weights by full-batch SGD on the squared error, and return the network.

        If training diverges, the weights are restored and ``InputError`` is raised.

        Args:
            x: ``[rows, in_features]``, standardized or, for a FLANN, scaled to [-1, 1].
            y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
            learning_rate: Step size, relative to the curvature of the readout.
            momentum: Fraction of the previous step that is added to the next.
            epochs: Number of steps.
        """
        if not 0 < learning_rate < math.inf:
            raise InputError(f"learning_rate must be a number above 0; got {learning_rate}.")
        if not 0 <= momentum < 1:
            raise InputError(f"momentum must be at least 0 and below 1; got {momentum}.")
        if epochs < 1:
            raise InputError(f"epochs must be at least 1; got {epochs}.")
        features, targets = prepare_fit_inputs(self, x, y, self.readout.weight.dtype)
        # The copies have no autograd history, and are usable even if inference mode created the originals.
        features = features.detach().clone()
        targets = targets.detach().clone()
        objective = DescentObjective(self, features, targets, features.new_full((len(x),), 1 / len(x)))
        optimizer = MomentumSGD(self.parameters(), learning_rate, momentum)
        initial_state = {name: value.clone() for name, value in self.state_dict().items()}
        max_loss = MAX_LOSS * max(1.0, targets.square().mean().item())
        loss = objective.compute_loss()
        for _ in range(epochs):
            optimizer.zero_grad()
            (objective.scale * loss).backward()
            optimizer.step()
            loss = objective.compute_loss()
            if not loss < max_loss:  # also true for NaN
                self.load_state_dict(initial_state)
                raise InputError(describe_divergence(optimizer))
        optimizer.zero_grad()
        return self


def describe_divergence(optimizer: DescentOptimizer) -> str:
    """Return the error message for a loss that has diverged under ``optimizer``."""
    settings = optimizer.param_groups[0]
    message = f"Gradient descent diverged with learning_rate={settings['lr']}"
    if "momentum" in settings:
        return f"{message} and momentum={settings['momentum']}. Lower one of them."
    return f"{message}. Lower it."


@torch.no_grad()
@limit_intraop_threads()
def solve_readout(network: Network, x: Tensor, y: Tensor, ridge: float) -> None:
    """Set the readout of a network with a fixed basis to the least-squares solution.

    Args:
        network: The network to fit.
        x: ``[rows, in_features]``.
        y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
        ridge: The L2 penalty. 0 gives ``pinv(H) @ Y``.
    """
    features, targets = prepare_fit_inputs(network, x, y, torch.float64)
    if ridge < 0:
        raise InputError(f"ridge must be at least 0; got {ridge}.")
    weights = solve_batch(BasisBatch(network.member_bases, features, targets), ridge)
    network.set_readout(weights / network.arguments.get("members", 1))


def prepare_fit_inputs(network: Network, x: Tensor, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Validate the arguments of ``fit``, and return features and targets on the network's device.

    Args:
        network: The network to fit.
        x: ``[rows, in_features]``.
        y: ``[rows]`` class indices, or ``[rows, out_features]`` floating-point targets.
        dtype: The dtype of both results.
    """
    if len(x) != len(y) or len(x) == 0:
        raise InputError(f"x and y must have the same, non-zero number of rows; got {len(x)} and {len(y)}.")
    if x.shape[1:] != (network.in_features,):
        raise InputError(f"x must have shape [rows, {network.in_features}]; got {list(x.shape)}.")
    for name, values in (("x", x), ("y", y)):
        if not values.isfinite().all():
            invalid_count = int((~values.isfinite()).sum())
            raise InputError(f"{name} must be finite; got {invalid_count} NaN or infinite value(s).")
    targets = y
    if not y.is_floating_point():
        if y.min() < 0 or y.max() >= network.out_features:
            raise InputError(
                f"An integer y must hold class indices from 0 to {network.out_features - 1}; got values from "
                f"{int(y.min())} to {int(y.max())}."
            )
        targets = nn.functional.one_hot(y.long(), network.out_features)
    if targets.numel() != len(x) * network.out_features:
        raise InputError(
            f"y must hold {len(x)} class indices, or floating-point targets of shape "
            f"[{len(x)}, {network.out_features}]; got {y.dtype} of shape {list(y.shape)}."
        )
    device = network.readout.weight.device
    return x.to(device, dtype), targets.reshape(len(x), network.out_features).to(device, dtype)


def _estimate_curvature(basis: Tensor, sample_weights: Tensor) -> float:
    """Return the largest eigenvalue of the second moments of the basis and intercept, by power iteration."""
    design_matrix = nn.functional.pad(basis, (0, 1), value=1.0)
    vector = torch.ones_like(design_matrix[0])
    for _ in range(POWER_ITERATION_COUNT):
        projections = design_matrix @ (vector / vector.norm())
        vector = (sample_weights * projections) @ design_matrix
    return vector.norm().item()
