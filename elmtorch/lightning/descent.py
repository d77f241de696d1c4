"""Gradient descent under Lightning's automatic optimization."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LearningRateFinder
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from elmtorch.training import Recipe, Training
from elmtorch.training.plan import resolve_plan
from elmtorch.training.strategies.gradient_descent import (
    GradientClipper,
    GradientDescent,
    OptimizerTrace,
    get_constructor_arguments,
    list_optimized_parameters,
    raise_for_divergence,
)
from elmtorch.utils.devices import enter_fit_mode
from elmtorch.utils.errors import InputError
from elmtorch.utils.serialization import to_builtin_types

DEFAULT_PLATEAU_MONITOR = "train_loss"  # torch's ReduceLROnPlateau, unlike Lightning's, names no metric

# jsonargparse cannot resolve the aliases of a type statement.
OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]


class AutomaticDescent:
    """Lets the Trainer take the steps of a ``Training``, and records them for its calibration.

    Args:
        training: A training by gradient descent.
        trainer: The Trainer of the fit.

    Attributes:
        network: The network that is being trained.
        is_searching: Whether ``lr_find`` is taking trial steps, which it will undo.
        is_finished: Whether the Trainer has taken its last step.
    """

    def __init__(self, training: Training, trainer: Trainer) -> None:
        if trainer.accumulate_grad_batches != 1:
            raise InputError(
                "accumulate_grad_batches must be 1, because every step uses all training rows; got "
                f"{trainer.accumulate_grad_batches}."
            )
        assert isinstance(training.strategy, GradientDescent)
        self.network = training.strategy.get_best_network()
        self.is_searching = _has_learning_rate_finder(trainer)
        self.is_finished = False
        self._objective = training.strategy.objective
        self._training = training
        self._trainer = trainer
        self._max_epochs = trainer.max_epochs
        self._group_settings: dict[int, list[dict[str, Any]]] = {}
        self._recorded_global_step: int | None = None
        self._saved_description: str | None = None

    def bind_optimizer(self, optimizer: Optimizer) -> None:
        """Make an optimizer that was created before the network update it, with the same hyperparameters."""
        (settings,) = _get_group_settings(optimizer)
        arguments = get_constructor_arguments(optimizer)
        # Its scheduler refers to this instance, so it cannot be replaced by a new one.
        type(optimizer).__init__(optimizer, self.network.parameters(), **arguments)
        optimizer.param_groups[0].update(settings)
        _validate_default_momentum(self._training.recipe)
        _override_learning_rate(optimizer, self._training.recipe)

    def start_fit(self) -> None:
        """Check a resumed fit's optimizer before its state is loaded. Any ``lr_find`` has ended by now."""
        self.is_searching = False
        self.network.float()
        description = self._describe_optimization()
        if self._saved_description not in (None, description):
            raise InputError(
                f"The checkpoint was trained with {self._saved_description}, so it cannot be resumed with "
                f"{description}. Use its settings, or start a new fit."
            )

    def start_training(self) -> None:
        """Give the training a trace of the Trainer's optimizer."""
        self.network.float()  # precision="64-true" has converted the module
        optimizer = self._trainer.optimizers[0]
        name_by_id = {id(parameter): name for name, parameter in self.network.named_parameters()}
        if not any(id(parameter) in name_by_id for parameter in list_optimized_parameters(optimizer)):
            raise InputError("configure_optimizers must optimize self.parameters(); it holds none of them.")
        parameter_names = [
            [name_by_id[id(parameter)] for parameter in group["params"] if id(parameter) in name_by_id]
            for group in optimizer.param_groups
        ]
        self._training.optimizer_trace = OptimizerTrace(
            optimizer, parameter_names, _create_gradient_clipper(self._trainer), self._group_settings
        )
        self._trainer.should_stop |= self._is_done()
        if self.is_searching:  # an epoch may be one step, so max_epochs would end the search early
            self._trainer.fit_loop.max_epochs = -1

    def finish_training(self) -> None:
        """End the fit, or the trial steps of ``lr_find``."""
        if self.is_searching:
            self._trainer.fit_loop.max_epochs = self._max_epochs
        self.is_finished = not self.is_searching

    @enter_fit_mode()
    def compute_loss(self) -> Tensor | None:
        """Return the objective on all training rows, or None if the training is complete."""
        # L-BFGS evaluates the loss several times in one step.
        is_new_step = self._trainer.global_step != self._recorded_global_step
        if is_new_step and self._is_done():
            return None
        loss = self._objective.compute_loss()
        if is_new_step:
            self._record_step(loss)
        return self._objective.scale * loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resumes the fit, other than that of the optimizer and scheduler."""
        return {
            "training": self._training.state_dict(),
            "group_settings": dict(self._group_settings),
            "description": self._describe_optimization(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore ``state``, a result of ``state_dict``."""
        self._training.load_state_dict(state["training"])
        self._group_settings = dict(state["group_settings"])
        self._saved_description = state["description"]
        self._recorded_global_step = None

    def _is_done(self) -> bool:
        return self._training.done and not self.is_searching

    def _record_step(self, loss: Tensor) -> None:
        optimizer = self._trainer.optimizers[0]
        if not self.is_searching:  # lr_find raises the learning rate until the loss diverges
            raise_for_divergence(loss, optimizer)
        settings = _get_group_settings(optimizer)
        if settings != next(reversed(self._group_settings.values()), None):
            self._group_settings[self._training.steps_taken] = settings
        self._training.history.append(loss.item())
        self._recorded_global_step = self._trainer.global_step
        self._trainer.should_stop |= self._is_done()

    def _describe_optimization(self) -> str:
        trainer = self._trainer
        scheduler_names = [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs]
        return (
            f"optimizer={type(trainer.optimizers[0]).__name__}, "
            f"lr_scheduler={'+'.join(scheduler_names) or None} and "
            f"gradient_clip_val={float(trainer.gradient_clip_val or 0)}"
        )


def validate_descent_recipe(recipe: Recipe, feature: str) -> None:
    """Raise ``InputError`` if a model is not trained by gradient descent.

    Args:
        recipe: The model settings.
        feature: The name of the setting that needs gradients.
    """
    if not uses_gradient_descent(recipe):
        raise InputError(
            f"{feature} applies only to gradient descent: network 'bpnn', 'rbfn' or 'flann' without a swarm; "
            f"got {recipe.name}."
        )


def uses_gradient_descent(recipe: Recipe) -> bool:
    """Return whether ``recipe`` is trained by gradient descent."""
    return resolve_plan(recipe).strategy == "gradient_descent"


def list_gradient_features(trainer: Trainer) -> list[str]:
    """Return the names of the features of ``trainer`` that need automatic optimization."""
    is_enabled = {
        "gradient_clip_val": bool(trainer.gradient_clip_val),
        "lr_find": _has_learning_rate_finder(trainer),
    }
    return [name for name in is_enabled if is_enabled[name]]


def create_optimizer_config(
    recipe: Recipe,
    parameters: Iterable[Tensor],
    create_optimizer: OptimizerFactory | None,
    create_scheduler: SchedulerFactory | None,
) -> dict[str, Any]:
    """Return an optimizer and any scheduler, in the format of ``configure_optimizers``.

    Args:
        recipe: The model settings.
        parameters: The parameters to optimize.
        create_optimizer: Creates the optimizer. None gives SGD with the recipe's momentum.
        create_scheduler: Creates the scheduler, if there is one.
    """
    for name, factory in (("optimizer", create_optimizer), ("lr_scheduler", create_scheduler)):
        if factory is not None and not callable(factory):
            raise InputError(f"{name} must be a class, or a function that creates one; got {factory!r}.")
    if create_optimizer is None:
        create_optimizer = partial(torch.optim.SGD, lr=recipe.learning_rate, momentum=recipe.momentum)
    else:
        _validate_default_momentum(recipe)
    optimizer = create_optimizer(parameters)
    _override_learning_rate(optimizer, recipe)
    if create_scheduler is None:
        return {"optimizer": optimizer}
    scheduler = create_scheduler(optimizer)
    scheduler_config: dict[str, Any] = {"scheduler": scheduler}
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler_config["monitor"] = getattr(scheduler, "monitor", DEFAULT_PLATEAU_MONITOR)
    return {"optimizer": optimizer, "lr_scheduler": scheduler_config}


def get_configured_optimizer(config: Any) -> Optimizer:
    """Return the optimizer in ``config``, a result of ``LightningCLI.configure_optimizers``."""
    if isinstance(config, dict):
        return config["optimizer"]
    return config if isinstance(config, Optimizer) else config[0][0]


def get_scheduler_monitor(config: Any) -> str | None:
    """Return the metric that a scheduler monitors in ``config``, a result of ``configure_optimizers``."""
    return config.get("lr_scheduler", {}).get("monitor") if isinstance(config, dict) else None


def create_placeholder_parameter() -> nn.Parameter:
    """Return an empty parameter, with which an optimizer can be created before the data sizes the network."""
    return nn.Parameter(torch.empty(0))


def _validate_default_momentum(recipe: Recipe) -> None:
    if recipe.momentum != Recipe.momentum:
        raise InputError(
            f"momentum={recipe.momentum} applies only to the default optimizer. Set it in optimizer instead."
        )


def _override_learning_rate(optimizer: Optimizer, recipe: Recipe) -> None:
    # lr_find sets learning_rate, which must therefore take precedence over the optimizer's own rate.
    if recipe.learning_rate != Recipe.learning_rate:
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate


def _get_group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        to_builtin_types(
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
        )
        for group in optimizer.param_groups
    ]


def _has_learning_rate_finder(trainer: Trainer) -> bool:
    return any(isinstance(callback, LearningRateFinder) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def _create_gradient_clipper(trainer: Trainer) -> GradientClipper | None:
    if not trainer.gradient_clip_val:
        return None
    if trainer.gradient_clip_algorithm == "value":
        return partial(nn.utils.clip_grad_value_, clip_value=trainer.gradient_clip_val)
    return partial(nn.utils.clip_grad_norm_, max_norm=trainer.gradient_clip_val)
