"""Lightning's ``class_path`` and ``init_args`` syntax, for the model and data sections."""

from typing import Any

from elmtorch.utils.errors import InputError

DEFAULT_CLASS_NAMES = {"model": "ClassifierModule", "data": "FoldDataModule"}  # by section


def is_default_class_path(class_path: object) -> bool:
    """Return whether ``class_path`` names one of ``DEFAULT_CLASS_NAMES``, without importing it."""
    module_name, _, class_name = str(class_path).rpartition(".")
    return class_name in DEFAULT_CLASS_NAMES.values() and module_name.partition(".")[0] in ("", "elmtorch")


def merge_init_args(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a config file, with each ``init_args`` mapping merged into its section."""
    merged_config = dict(config)
    for section in DEFAULT_CLASS_NAMES:
        settings = config.get(section)
        if not isinstance(settings, dict) or "init_args" not in settings:
            continue
        settings = dict(settings)
        init_args = settings.pop("init_args") or {}
        if not isinstance(init_args, dict):
            raise InputError(f"{section}.init_args must be a mapping of settings; got {init_args!r}.")
        if duplicate_names := sorted(settings.keys() & init_args.keys()):
            raise InputError(f"{duplicate_names[0]} is set both in {section} and in {section}.init_args.")
        merged_config[section] = settings | init_args
    return merged_config


def remove_init_args(flag_name: str) -> str:
    """Return "data.path" for the ``flag_name`` "data.init_args.path", and any other name unchanged."""
    section, separator, name = flag_name.partition(".init_args.")
    return f"{section}.{name}" if separator and section in DEFAULT_CLASS_NAMES else flag_name
