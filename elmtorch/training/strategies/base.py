"""The interface of a training strategy."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor

from elmtorch.networks import InitializationData, Network, ParameterBounds
from elmtorch.training.config import Recipe
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import create_generator
from elmtorch.utils.errors import InputError


class TrainingStrategy(ABC):
    """Trains one network, one step at a time.

    Attributes:
        max_steps: Number of steps in a run that does not stop early.
        step_value_count: Number of values that a step computes, which limits the size of a batch.
        is_on_cpu: Whether the data is on the CPU.
    """

    max_steps = 1
    step_value_count = 1
    is_on_cpu = True

    @abstractmethod
    def step(self) -> Tensor:
        """Take a step, and return the fitness or loss."""

    @property
    def batch_key(self) -> Hashable | None:
        """A value that is equal for the strategies that ``step_batch`` can stack, or None to run alone."""
        return None

    @classmethod
    def step_batch(cls, strategies: Sequence[Self], max_step_count: int) -> Tensor:
        """Step several strategies together, and return their ``[steps, strategies]`` fitness or loss.

        Args:
            strategies: Strategies that have taken equally many steps, and have the same ``batch_key``.
            max_step_count: Maximum number of steps. At least one is taken.
        """
        return torch.stack([strategy.step() for strategy in strategies])[None]

    @abstractmethod
    def get_best_network(self) -> Network:
        """Return the best network so far."""

    def get_initial_network(self) -> Network:
        """Return the network before the first step or, for an ensemble, one of its members."""
        return self.get_best_network()

    def get_held_out_scores(self) -> PreprocessedData:
        """Return training data with ``[rows, outputs]`` held-out scores as features.

        It is called only if the plan's ``calibration_source`` is not cross-fitting.
        """
        raise NotImplementedError

    @property
    def is_at_minimum(self) -> bool:
        """Whether no further step can change the result. ``step`` then evaluates no candidate."""
        return False

    def has_improved(self, history: Sequence[float]) -> bool:
        """Return whether the result has improved since the first step.

        Args:
            history: The loss after each step.
        """
        return history[-1] < history[0]

    def count_evaluations(self, step_count: int) -> int:
        """Return the number of candidates evaluated so far.

        Args:
            step_count: Number of calls of ``step`` so far.
        """
        return step_count

    def state_dict(self) -> dict[str, Any]:
        """Return the state that cannot be recomputed from the seed and the data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a run.

        Args:
            state: A result of ``state_dict``.
        """
        return  # a stateless strategy has nothing to restore


def initialize_network(recipe: Recipe, data: PreprocessedData) -> tuple[Network, ParameterBounds]:
    """Return the untrained network, and the bounds within which a swarm may search its parameters.

    Args:
        recipe: The network and its settings.
        data: The training data, which determines the network's size and initial values.
    """
    network_class = recipe.network_class
    generator = create_generator(recipe.random_state)
    context = InitializationData(data.features, data.targets, data.normalized_weights, generator)
    settings = {name: getattr(recipe, name) for name in network_class.list_setting_names()}
    network, bounds = network_class.build(context, **settings)
    if recipe.initial_network is not None:
        network = _copy_initial_network(recipe.initial_network, network)
    if not network_class.solves_readout:
        network = network.float()  # iterative training uses float32, whatever torch's default dtype is
    return network.to(data.features.device), bounds


def average_networks(networks: Sequence[Network]) -> Network:
    """Return one network whose output is the mean of the outputs of several.

    Args:
        networks: At least one network. A single one is returned unchanged.
    """
    return networks[0] if len(networks) == 1 else networks[0].create_ensemble(networks)


def _copy_initial_network(network: Network, template: Network) -> Network:
    """Return a copy of the user's network, whose sizes must equal those that the data gives ``template``."""
    if (network.in_features, network.out_features) != (template.in_features, template.out_features):
        raise InputError(
            f"network must have in_features={template.in_features} and out_features={template.out_features} "
            f"for this data, after encoding; got {network.in_features} and {network.out_features}. Pass a "
            "name as network to infer them."
        )
    return deepcopy(network).to(template.readout.weight.dtype)
