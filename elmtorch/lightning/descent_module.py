"""The LightningModule hooks for optimizers, schedulers, gradient clipping and ``lr_find``."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytorch_lightning import LightningModule
from torch import nn
from torch.optim import Optimizer

from elmtorch.classifier import Classifier
from elmtorch.io.model_file import WEIGHTS_PREFIX
from elmtorch.lightning.descent import (
    AutomaticDescent,
    OptimizerFactory,
    SchedulerFactory,
    create_optimizer_config,
    create_placeholder_parameter,
    get_configured_optimizer,
    get_scheduler_monitor,
    list_gradient_features,
    uses_gradient_descent,
    validate_descent_recipe,
)
from elmtorch.training import Recipe, Training
from elmtorch.utils.errors import InputError

CHECKPOINT_KEY = "gradient_descent"


class DescentModule(LightningModule):
    """The base class of ``ClassifierModule`` that selects automatic or manual optimization for each fit.

    Manual optimization takes many steps per batch, so it is faster and is the default. Automatic optimization
    takes one, and is used with an optimizer, a scheduler, gradient clipping or ``lr_find``.
    """

    recipe: Recipe
    steps_per_epoch: int | None
    _descent: AutomaticDescent | None = None

    @property
    def automatic_optimization(self) -> bool:
        """Whether the Trainer calls ``backward`` and steps the optimizer."""
        # The Trainer reads this to validate clipping before it calls setup, which reports a better error.
        has_clipping = self._trainer is not None and bool(self._trainer.gradient_clip_val)
        return self._descent is not None or has_clipping

    @automatic_optimization.setter
    def automatic_optimization(self, is_automatic: bool) -> None:
        if is_automatic != self.automatic_optimization:
            raise InputError(
                f"automatic_optimization cannot be set to {is_automatic}. Setting optimizer enables it."
            )

    @property
    def learning_rate(self) -> float:
        """The learning rate of gradient descent. ``lr_find`` assigns its suggestion here."""
        return self.recipe.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        # replace validates the value. A running training shares the recipe, so it is modified in place.
        self.recipe.learning_rate = replace(self.recipe, learning_rate=learning_rate).learning_rate
        self.hparams["learning_rate"] = self.recipe.learning_rate

    @property
    def scheduler_monitor(self) -> str | None:
        """The metric that the scheduler monitors. The data module holds out validation rows for it."""
        if self._has_cli_optimizer():
            return get_scheduler_monitor(self.configure_optimizers())
        return self._scheduler_monitor

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Return the parameters or, until the data has sized the network, an empty placeholder.

        ``LightningCLI`` creates its optimizer before any data is read, and an optimizer needs a parameter.
        """
        return iter(list(super().parameters(recurse)) or [create_placeholder_parameter()])

    def configure_optimizers(self) -> Any:
        if self._descent is None:
            return self._create_training_optimizer()
        return create_optimizer_config(
            self.recipe, self._descent.network.parameters(), self._create_optimizer, self._create_scheduler
        )

    def on_fit_start(self) -> None:
        if self._descent is not None:
            self._descent.start_fit()

    def on_train_start(self) -> None:
        if self._descent is not None:
            self._descent.start_training()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._descent is None:
            return
        # Training uses float32. A checkpoint must equal its model file, whose network is float64.
        state = checkpoint["state_dict"]
        for name, value in state.items():
            if name.startswith(f"{WEIGHTS_PREFIX}network.") and value.is_floating_point():
                state[name] = value.double()
        if checkpoint.get("optimizer_states"):
            checkpoint[CHECKPOINT_KEY] = self._descent.state_dict()

    def _create_training_optimizer(self) -> Optimizer:
        """Return the optimizer for manual optimization."""
        raise NotImplementedError

    def _set_optimizer_factories(
        self, create_optimizer: OptimizerFactory | None, create_scheduler: SchedulerFactory | None
    ) -> None:
        self._create_optimizer = create_optimizer
        self._create_scheduler = create_scheduler
        self._scheduler_monitor: str | None = None
        if create_optimizer is None and create_scheduler is None:
            return
        validate_descent_recipe(self.recipe, "optimizer" if create_optimizer else "lr_scheduler")
        # A trial run reports invalid arguments before any data is read.
        parameters = [create_placeholder_parameter()]
        config = create_optimizer_config(self.recipe, parameters, create_optimizer, create_scheduler)
        self._scheduler_monitor = get_scheduler_monitor(config)

    def _has_cli_optimizer(self) -> bool:
        """Return whether ``LightningCLI`` has replaced ``configure_optimizers`` with its own."""
        return "configure_optimizers" in vars(self)

    def _list_automatic_features(self) -> list[str]:
        """Return the names of the settings in use that need automatic optimization."""
        is_overridden = type(self).configure_optimizers is not DescentModule.configure_optimizers
        is_enabled = {
            "optimizer": self._create_optimizer is not None or self._has_cli_optimizer(),
            "lr_scheduler": self._create_scheduler is not None,
            "configure_optimizers": is_overridden and uses_gradient_descent(self.recipe),
        }
        return [name for name in is_enabled if is_enabled[name]] + list_gradient_features(self.trainer)

    def _start_descent(self, training: Training, model: Classifier) -> None:
        """Select the optimization of a new fit. If automatic, give ``model`` the network that is trained."""
        self._descent = None
        features = self._list_automatic_features()
        if not features:
            return
        validate_descent_recipe(self.recipe, features[0])
        if self.steps_per_epoch not in (None, 1):
            raise InputError(
                f"steps_per_epoch={self.steps_per_epoch} cannot be used with {features[0]}, which takes one "
                "step per batch."
            )
        self._descent = AutomaticDescent(training, self.trainer)
        model.network = self._descent.network
        if self._has_cli_optimizer():
            self._descent.bind_optimizer(get_configured_optimizer(self.configure_optimizers()))

    def _resume_descent(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(CHECKPOINT_KEY)
        if self._descent is not None and state is not None:
            self._descent.load_state_dict(state)
        elif state is not None:
            raise InputError(
                f"The checkpoint was trained with {state['description']}. Give these again to resume it."
            )
        elif self._descent is not None and checkpoint.get("optimizer_states"):
            raise InputError(
                f"The checkpoint was trained without {self._list_automatic_features()[0]}, so it cannot be "
                "resumed with it. Remove it, or start a new fit."
            )
