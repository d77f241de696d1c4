"""The base class of the commands that use a Lightning Trainer: fit, validate and test."""

import inspect
import logging
from argparse import SUPPRESS
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import yaml
from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.utilities import LightningEnum
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from elmtorch.cli.class_paths import is_default_class_path
from elmtorch.cli.commands import COMMANDS
from elmtorch.cli.devices import resolve_device
from elmtorch.cli.parser import CommandParser, find_class_path
from elmtorch.cli.settings import Setting, iterate_settings, list_union_members
from elmtorch.lightning import AtomicCheckpointIO, ClassifierModule, DataSettings, FoldDataModule
from elmtorch.training import Recipe
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.references import resolve_reference

MAX_ARGUMENT_ERROR_LENGTH = 400  # some of Lightning's messages list every registered option
TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": -1,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
}
CLASS_PATH_DESCRIPTIONS = {
    "model": "A subclass of ClassifierModule, as module.Name.",
    "data": "A LightningDataModule, as module.Name.",
}
IN_MEMORY_PARAMETERS = ("data", "labels", "groups")  # of FoldDataModule
# The parameters that every command accepts in a config file, by class.
SHARED_PARAMETERS: dict[type, set[str]] = {
    ClassifierModule: {"steps_per_epoch", *(field.name for field in fields(Recipe))},
    FoldDataModule: {field.name for field in fields(DataSettings)},
}

# Every setting is dumped as YAML, and some of Lightning's defaults, such as Timer's interval, are enums.
yaml.SafeDumper.add_multi_representer(LightningEnum, lambda dumper, enum: dumper.represent_str(enum.value))


class LightningCommandParser(CommandParser, LightningArgumentParser):
    """A ``CommandParser`` that can be passed to ``LightningCLI``."""

    def add_trainer(self) -> None:
        """Add every argument of ``Trainer`` as a setting in the trainer section."""
        self.add_lightning_class_args(Trainer, "trainer")
        self.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
        for key, parameter in inspect.signature(Trainer).parameters.items():
            is_scalar = set(list_union_members(parameter.annotation)) <= {bool, int, float}
            type_hint = parameter.annotation if is_scalar else None
            name = f"trainer.{key}"
            self.settings[name] = Setting(name, type_hint, TRAINER_DEFAULTS.get(key))
        self.complete_sections.add("trainer")

    def add_class(self, section: str, lightning_class: type, only: Collection[str] | None = None) -> None:
        """Add ``class_path``, and a setting for each constructor parameter of a class.

        Args:
            section: "model" or "data".
            lightning_class: The module's or the data module's class.
            only: The names of the parameters to add. By default all of them.
        """
        self.add_setting(f"{section}.class_path", str | None, CLASS_PATH_DESCRIPTIONS[section], SUPPRESS)
        # A saved config omits the defaults that other commands would reject. A custom class gets only the
        # specified settings, since it may pass the others to its base class itself.
        shared_names = SHARED_PARAMETERS.get(lightning_class, set())
        for setting in iterate_settings(lightning_class, f"{section}."):
            parameter_name = setting.name.split(".")[1]
            is_in_memory = lightning_class is FoldDataModule and parameter_name in IN_MEMORY_PARAMETERS
            if not is_in_memory and (only is None or parameter_name in only):
                default = setting.default if parameter_name in shared_names else SUPPRESS
                # The help omits the mini-batch settings, which a ClassifierModule does not use.
                is_hidden = lightning_class is FoldDataModule and default is SUPPRESS
                self.add_setting(
                    setting.name, setting.type_hint, "" if is_hidden else setting.description, default
                )
        if only is None:
            self.complete_sections.add(section)


class LightningCommand(LightningCLI):
    """A command whose constructor parses the arguments and creates the model and the data module.

    LightningCLI's subcommands are not used, because they let a checkpoint's settings silently override flags.

    Args:
        name: A key of ``COMMANDS``.
        arguments: The arguments after the name of the command.
    """

    parser: LightningCommandParser

    def __init__(self, name: str, arguments: list[str]) -> None:
        self.module_class = _import_class(arguments, "model", ClassifierModule, ClassifierModule)
        self.data_class = _import_class(arguments, "data", FoldDataModule, LightningDataModule)
        super().__init__(
            self.module_class,
            self.data_class,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=False,
            parser_kwargs={"prog": f"elmtorch {name}", "description": COMMANDS[name].summary},
            parser_class=LightningCommandParser,
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        seed_help = "Seed every global random generator, and the model unless it has a random_state."
        self.parser.add_setting("seed_everything", bool | int, seed_help, False)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.parser.add_trainer()
        self.parser.add_class("data", self.data_class)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = self.parser.parse_settings(args)
        if checkpoint_settings := self.read_checkpoint_settings():
            self.config = self.parser.parse_settings(args, checkpoint_settings)

    def instantiate_classes(self) -> None:
        accelerator = self.config.trainer.accelerator
        name = "data.images.device"
        if name in self.parser.settings.keys() - self.parser.explicit_names and isinstance(accelerator, str):
            device = resolve_device(accelerator, for_images=True)
            if device != ImageSettings.device:
                self.config[name] = device
        self.datamodule = self._instantiate_section("data", self.data_class)
        self.model = self._instantiate_section("model", self.module_class)
        if isinstance(self.datamodule, FoldDataModule):  # fit reads the data before it creates a Trainer
            self.datamodule.use_module_extractor(self.model.extractor)
        with _translate_argument_errors("trainer"):
            self.config_init = self.parser.instantiate(Namespace(trainer=self.config.trainer))

    def _instantiate_section(self, section: str, lightning_class: type) -> Any:
        with _translate_argument_errors(section):
            config = self.parser.instantiate(Namespace(**{section: self.config.get(section, Namespace())}))
            keywords = config.as_dict().get(section, {})
            keywords.pop("class_path", None)
            for setting in iterate_settings(lightning_class, ""):
                if setting.default is SUPPRESS and setting.name not in keywords:
                    raise InputError(f"{lightning_class.__name__} requires --{section}.{setting.name}.")
            return lightning_class(**keywords)

    def read_checkpoint_settings(self) -> dict[str, Any]:
        """Locate the checkpoint of ``ckpt_path``, and return the settings in it that replace the defaults."""
        raise NotImplementedError

    def build_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        """Create a Trainer from the trainer section, with atomic checkpoints by default.

        Args:
            callbacks: All callbacks, including the configured ones.
            overrides: Arguments of ``Trainer`` that replace the configured values.
        """
        has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        plugins = self.list_trainer_objects("plugins")
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        with _translate_argument_errors("trainer"):
            return self.instantiate_trainer(
                plugins=plugins, callbacks=callbacks, enable_progress_bar=has_progress_bar, **overrides
            )

    def list_trainer_objects(self, name: str) -> list[Any]:
        """Return the value of the Trainer argument ``name``, such as "callbacks", as a new list."""
        value = self.config_init.trainer[name] or []
        return list(value) if isinstance(value, list) else [value]


@contextmanager
def suppress_lightning_logs() -> Iterator[None]:
    """Hide Lightning's log messages below the error level, such as tips and device lists."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    original_levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, original_levels, strict=True):
            logger.setLevel(level)


def _import_class(arguments: list[str], section: str, default_class: type, base_class: type) -> type:
    """Return the class that the ``class_path`` of a section names."""
    class_path = find_class_path(arguments, section)
    if class_path is None:
        return default_class
    if is_default_class_path(class_path):
        class_path = f"elmtorch.lightning.{class_path.rpartition('.')[2]}"
    imported_class = resolve_reference(class_path)
    if not isinstance(imported_class, type) or not issubclass(imported_class, base_class):
        raise InputError(
            f"{section}.class_path must be a subclass of {base_class.__name__}; got {class_path}."
        )
    return imported_class


@contextmanager
def _translate_argument_errors(section: str) -> Iterator[None]:
    """Convert the exceptions that a section's invalid arguments cause to a single-line ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except (MisconfigurationException, ValueError, TypeError, IndexError, ImportError) as error:
        message = " ".join(str(error).split())
        raise InputError(f"{section}: {message[:MAX_ARGUMENT_ERROR_LENGTH]}") from error
