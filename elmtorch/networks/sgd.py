"""Gradient descent with momentum that does not import TorchDynamo."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.sgd import sgd

type DescentOptimizer = Optimizer | MomentumSGD


class MomentumSGD:
    """Takes the steps of ``torch.optim.SGD``, and reads its state.

    The constructor of every ``Optimizer`` imports TorchDynamo, which takes longer than most fits.

    Args:
        parameters: The tensors to train.
        learning_rate: Step size.
        momentum: Fraction of the previous step that is added to the next.

    Attributes:
        param_groups: As in ``Optimizer``, with one group.
        state: As in ``Optimizer``.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, momentum: float) -> None:
        self._parameters = list(parameters)
        self._settings: dict[str, Any] = {"lr": learning_rate, "momentum": momentum}
        self.param_groups = [self._settings | {"params": self._parameters}]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Update each parameter that has a gradient.

        Args:
            closure: Computes the gradients, with autograd enabled by itself.
        """
        if closure is not None:
            closure()
        gradients = {
            parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None
        }
        buffers = [self.state[parameter].get("momentum_buffer") for parameter in gradients]
        fixed_settings: dict[str, Any] = {
            "weight_decay": 0,
            "dampening": 0,
            "nesterov": False,
            "maximize": False,
        }
        sgd(
            list(gradients),
            list(gradients.values()),
            buffers,
            foreach=False,
            **self._settings,
            **fixed_settings,
        )
        for parameter, buffer in zip(gradients, buffers, strict=True):
            if buffer is not None:
                self.state[parameter]["momentum_buffer"] = buffer

    def state_dict(self) -> dict[str, Any]:
        """Return the momentum buffers by parameter index, under the key that ``Optimizer`` uses."""
        return {"state": {index: self.state[parameter] for index, parameter in enumerate(self._parameters)}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the momentum buffers.

        Args:
            state_dict: The ``state_dict()`` of this class or of ``torch.optim.SGD``.
        """
        for index, parameter in enumerate(self._parameters):
            buffer = state_dict["state"].get(index, {}).get("momentum_buffer")
            self.state[parameter] = {} if buffer is None else {"momentum_buffer": buffer.to(parameter)}
