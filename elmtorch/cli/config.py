"""Lookup and parsing of YAML config files."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from elmtorch.cli.class_paths import is_default_class_path, merge_init_args
from elmtorch.utils.errors import InputError, validate_choice

MAX_CONFIG_BYTES = 1_000_000  # a larger file is probably a data set that was passed by mistake
MAX_CONFIG_VALUES = 100_000  # YAML aliases let a short file expand without bound

# These settings name files, columns and classes, so values such as `yes`, `1.0` and `007` stay strings.
STRING_SETTINGS = {
    "ckpt_path",
    "competing",
    "date",
    "date_format",
    "dictionary",
    "encoding",
    "external",
    "folder",
    "group",
    "join",
    "out",
    "path",
    "patient_pattern",
    "positive",
    "reference",
    "sheet",
    "site",
    "split",
    "target",
    "time",
}
STRING_LIST_SETTINGS = {
    "categorical",
    "drop",
    "features",
    "filter",
    "join_key",
    "keep",
    "missing",
    "not_patient",
    "order",
    "scores",
    "subgroups",
}

_STRING_TAG = "tag:yaml.org,2002:str"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_MERGE_KEY = "<<"


class _ConfigLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys, and reads keys and string settings verbatim."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        # The init_args of other classes, in which a name such as "features" or "drop" has another meaning.
        self._custom_argument_nodes: list[yaml.Node] = []

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        has_string_settings = node not in self._custom_argument_nodes
        seen_names = set()
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode) or key_node.value == _MERGE_KEY:
                continue
            name = key_node.value
            if name in seen_names:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {name}", problem_mark=key_node.start_mark)
            seen_names.add(name)
            key_node.tag = _STRING_TAG
            if name == "class_path" and isinstance(value_node, yaml.ScalarNode):
                value_node.value = normalize_lightning_paths(value_node.value)
                if not is_default_class_path(value_node.value):
                    self._custom_argument_nodes += [
                        value for key, value in node.value if key.value == "init_args"
                    ]
            if has_string_settings and (name in STRING_SETTINGS or name in STRING_LIST_SETTINGS):
                _tag_scalars_as_strings(value_node)
        mapping = super().construct_mapping(node, deep)
        for name in STRING_LIST_SETTINGS:
            if has_string_settings and isinstance(mapping.get(name), str):
                mapping[name] = [mapping[name]]
        return mapping


# YAML 1.1 would parse 1e-3 as a string.
_ConfigLoader.add_implicit_resolver(_FLOAT_TAG, re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), "+-.0123456789")


def normalize_lightning_paths(text: str) -> str:
    """Redirect class paths in ``text`` from ``lightning.pytorch``, as in Lightning's documentation."""
    return text.replace("lightning.pytorch.", "pytorch_lightning.")


def list_builtin_configs() -> dict[str, Path]:
    """Return the paths of the config files that are installed with the package, by name."""
    directory = Path(str(files("elmtorch.configs")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """Return the path of a config file.

    Args:
        name: An existing file, or else a built-in config as NAME, NAME.yaml or configs/NAME.yaml.
    """
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if path.parent not in (Path(), Path("configs")):
        raise InputError(f"There is no config file {name}.")
    builtin_configs = list_builtin_configs()
    builtin_name = path.name.removesuffix(".yaml")
    validate_choice("config", builtin_name, builtin_configs)
    return builtin_configs[builtin_name]


def read_config(name: str) -> dict[str, Any]:
    """Return the settings in a config file.

    Args:
        name: A file or a built-in config, as for ``find_config``.
    """
    with find_config(name).open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"The config file {name} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes.")
    config = parse_yaml(content, name)
    if not isinstance(config, dict | None):
        raise InputError(f"{name} must contain a mapping of settings, such as model: {{hidden: 50}}.")
    return merge_init_args(config or {})


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse YAML with the rules of a config file.

    Args:
        text: The YAML document.
        source_name: The file or flag that it came from, for error messages.
    """
    try:
        document = yaml.load(text, _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        location = f"{source_name}, line {error.problem_mark.line + 1}" if error.problem_mark else source_name
        raise InputError(f"{location} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source_name} is not valid YAML: {str(error).splitlines()[0]}.") from None
    _validate_value_count(document, source_name)
    return document


def _tag_scalars_as_strings(node: yaml.Node) -> None:
    """Make a scalar, or each scalar of a sequence, load as a string unless it is null."""
    item_nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item_node in item_nodes:
        if isinstance(item_node, yaml.ScalarNode) and not item_node.tag.endswith("null"):
            item_node.tag = _STRING_TAG


def _validate_value_count(document: Any, source_name: str) -> None:
    stack = [document]
    for _ in range(MAX_CONFIG_VALUES):
        if not stack:
            return
        value = stack.pop()
        if isinstance(value, dict):
            stack.extend(value.values())
        elif isinstance(value, list):
            stack.extend(value)
    raise InputError(f"{source_name} contains more than {MAX_CONFIG_VALUES:,} values.")
