"""An adapter from ``Training`` to the ``torch.optim`` interface."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from elmtorch.training import Training


class TrainingOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is one swarm generation, gradient descent step or closed-form solve.

    Its state is sufficient to resume the fit.

    Args:
        training: The training to advance.
        parameters: The network's parameters.
    """

    def __init__(self, training: Training, parameters: Iterable[Tensor]) -> None:
        learning_rate = training.recipe.learning_rate if training.plan.strategy == "gradient_descent" else 0.0
        super().__init__(parameters, {"lr": learning_rate})
        self.training = training

    def step(self, closure: Callable[[], Any] | None = None) -> float:  # type: ignore[override]
        if closure is not None:
            closure()
        return self.training.step()

    def replace_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Track the ``parameters`` of a newer network, whose size a solve may have changed."""
        self.param_groups[0]["params"] = list(parameters)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"training": self.training.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["training"] is not None:
            self.training.load_state_dict(state_dict["training"])
