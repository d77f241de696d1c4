"""Full-batch gradient descent."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from elmtorch.networks import Network
from elmtorch.networks.fitting import MAX_LOSS, BatchObjective, DescentObjective, describe_divergence
from elmtorch.networks.sgd import DescentOptimizer, MomentumSGD
from elmtorch.training.config import Recipe
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.base import TrainingStrategy, initialize_network
from elmtorch.utils.errors import InputError
from elmtorch.utils.stacking import remove_padding, stack_padded

type GradientClipper = Callable[[Iterable[Tensor]], Any]


@dataclass
class OptimizerTrace:
    """A record of how an external loop trained a network, which the fits on inner folds replay.

    Calibration is valid only if the inner fits are trained as the final one was. Replaying the recorded
    hyperparameters reproduces any scheduler, including one that reacts to a metric.

    Attributes:
        optimizer: The optimizer of the external loop.
        parameter_names: The names of the network's parameters in each of the optimizer's groups.
        clip_gradients: Clips the gradients of the given parameters in place.
        group_settings: The hyperparameters of each group, keyed by the steps at which they changed.
    """

    optimizer: Optimizer
    parameter_names: list[list[str]]
    clip_gradients: GradientClipper | None
    group_settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    def create_optimizer(self, network: Network) -> Optimizer:
        """Return a new optimizer of the same class and groups, for the parameters of ``network``."""
        groups = [{"params": list(map(network.get_parameter, names))} for names in self.parameter_names]
        return type(self.optimizer)(groups, **get_constructor_arguments(self.optimizer))


class GradientDescent(TrainingStrategy):
    """Minimizes a ``DescentObjective`` by SGD with momentum, or as an ``OptimizerTrace`` prescribes.

    Args:
        recipe: The network and its training settings.
        data: The training data.

    Attributes:
        objective: The loss of the network on the training data.
    """

    def __init__(self, recipe: Recipe, data: PreprocessedData) -> None:
        network, _ = initialize_network(recipe, data)
        self.max_steps = recipe.epochs
        self.objective = DescentObjective(
            network, data.features.float(), data.targets.float(), data.normalized_weights.float()
        )
        self.step_value_count = len(data) * (data.input_count + network.readout.in_features)
        self.is_on_cpu = data.features.is_cpu
        self._recipe = recipe
        self._network = network
        self._optimizer = self._create_optimizer(network.parameters())
        self._trace: OptimizerTrace | None = None
        self._step_index = 0

    def replay(self, trace: OptimizerTrace) -> None:
        """Take every step as ``trace`` records it. Call this before the first step."""
        self._trace = trace
        self._optimizer = trace.create_optimizer(self._network)

    def step(self) -> Tensor:
        return self.step_batch([self], 1)[0]

    @property
    def batch_key(self) -> Hashable | None:
        # Another optimizer may couple the parameters, and a user's network may have frozen ones or hooks.
        recipe = self._recipe
        if (
            self._trace is not None
            or recipe.initial_network is not None
            or not self._network.supports_batches
        ):
            return None
        device = self._network.readout.weight.device
        return self._network.batch_key, recipe.learning_rate, recipe.momentum, device

    @classmethod
    def step_batch(cls, strategies: Sequence[Self], max_step_count: int) -> Tensor:
        first = strategies[0]
        losses = []
        with cls._stack(strategies) as (objective, optimizer):
            for step_index in range(first._step_index, first._step_index + max_step_count):
                losses.append(_take_step(objective, optimizer, first._trace, step_index))
        for descent in strategies:
            descent._step_index += max_step_count
        stacked_losses = torch.stack(losses)
        raise_for_divergence(stacked_losses, optimizer)
        return stacked_losses

    def get_best_network(self) -> Network:
        return self._network

    def state_dict(self) -> dict[str, Any]:
        return deepcopy({"network": self._network.state_dict(), "optimizer": self._optimizer.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(deepcopy(state["optimizer"]))

    def _create_optimizer(self, parameters: Iterable[Tensor]) -> DescentOptimizer:
        return MomentumSGD(parameters, self._recipe.learning_rate, self._recipe.momentum)

    @classmethod
    @contextmanager
    def _stack(
        cls, descents: Sequence[Self]
    ) -> Iterator[tuple[DescentObjective | BatchObjective, DescentOptimizer]]:
        """Yield one objective and one optimizer for all ``descents``, which are updated on exit."""
        first = descents[0]
        if len(descents) == 1:
            yield first.objective, first._optimizer
            return
        objective = BatchObjective([descent.objective for descent in descents])
        optimizer = first._create_optimizer(objective.parameters.values())
        for name, stacked in objective.parameters.items():
            states = [descent._optimizer.state[descent._network.get_parameter(name)] for descent in descents]
            optimizer.state[stacked] = {
                key: stack_padded([state[key] for state in states]) for key in states[0]
            }
        yield objective, optimizer
        for index, descent in enumerate(descents):
            for name, parameter in descent._network.named_parameters():
                stacked = objective.parameters[name]
                parameter.detach().copy_(remove_padding(stacked.detach()[index], parameter.shape))
                descent._optimizer.state[parameter] = {
                    key: remove_padding(values[index], parameter.shape).clone()
                    for key, values in optimizer.state[stacked].items()
                }


def _take_step(
    objective: DescentObjective | BatchObjective,
    optimizer: DescentOptimizer,
    trace: OptimizerTrace | None,
    step_index: int,
) -> Tensor:
    """Take one step of ``optimizer``, and return the mean squared error before it."""
    if trace is not None and step_index in trace.group_settings:
        for group, settings in zip(optimizer.param_groups, trace.group_settings[step_index], strict=True):
            group.update(settings)
    losses: list[Tensor] = []  # L-BFGS evaluates several points in a step

    @torch.enable_grad()
    def compute_gradients() -> Any:
        optimizer.zero_grad()
        loss = objective.compute_loss()
        losses.append(loss.detach())
        scaled_loss = (objective.scale * loss).sum()
        scaled_loss.backward()
        if trace is not None and trace.clip_gradients is not None:
            trace.clip_gradients(list_optimized_parameters(optimizer))
        return scaled_loss.detach()

    optimizer.step(compute_gradients)
    return losses[0]


def raise_for_divergence(loss: Tensor, optimizer: DescentOptimizer) -> None:
    """Raise ``InputError`` if any mean squared error in ``loss`` shows that ``optimizer`` has diverged."""
    if not loss.max() < MAX_LOSS:  # also true for NaN
        raise InputError(describe_divergence(optimizer))


def list_optimized_parameters(optimizer: DescentOptimizer) -> list[Tensor]:
    """Return the parameters of every group of ``optimizer``."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_constructor_arguments(optimizer: Optimizer) -> dict[str, Any]:
    """Return the keyword arguments that create another optimizer with the defaults of ``optimizer``."""
    # AdamW, for example, stores a default that its constructor does not accept.
    parameters = inspect.signature(type(optimizer)).parameters
    return {name: value for name, value in optimizer.defaults.items() if name in parameters}
