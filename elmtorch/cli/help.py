"""The ``--help`` text of a command.

jsonargparse's own help would show Python type hints and every Trainer argument.
"""

import re
import shutil
import textwrap
from argparse import SUPPRESS
from collections.abc import Iterable

from elmtorch.cli.settings import SECTION_TITLES, Setting, describe_type, list_choices

MIN_LINE_WIDTH = 60  # leaves 38 columns for the description
MAX_LINE_WIDTH = 110  # longer lines are hard to read
DESCRIPTION_INDENT = 22  # fits most flags

# The help lists only these Trainer arguments.
TRAINER_DESCRIPTIONS = {
    "trainer.accelerator": "The device type: cpu, gpu or auto.",
    "trainer.devices": "The number of devices. Only a closed-form ELM trains on more than one.",
    "trainer.max_steps": "The maximum number of generations or gradient descent steps.",
    "trainer.max_time": "The time limit, as DD:HH:MM:SS.",
    "trainer.callbacks": "Callbacks such as EarlyStopping and ModelCheckpoint. Lightning's other Trainer "
    "arguments are also accepted.",
    "trainer.logger": "The logger. By default a CSV file.",
}
# These are listed first in their section, because they determine which other settings apply.
PRIMARY_SETTINGS = {"model.network", "model.swarm"}


def format_help(command: str, description: str, settings: Iterable[Setting]) -> str:
    """Return the help text of a command.

    Args:
        command: The program and subcommand, such as "elmtorch fit".
        description: The summary of the command.
        settings: The settings that the command accepts.
    """
    line_width = max(MIN_LINE_WIDTH, min(shutil.get_terminal_size().columns, MAX_LINE_WIDTH))
    entries_by_section: dict[str, list[str]] = {section: [] for section in SECTION_TITLES}
    for setting in sorted(settings, key=lambda setting: setting.name not in PRIMARY_SETTINGS):
        if setting_description := TRAINER_DESCRIPTIONS.get(setting.name, setting.description):
            section, _, _ = setting.name.rpartition(".")
            entries_by_section.get(section, entries_by_section[""]).append(
                _format_entry(setting, setting_description, line_width)
            )

    paragraphs = [f"usage: {command} [--config FILE] [--NAME VALUE ...]", description]
    for section, entries in entries_by_section.items():
        if entries:
            paragraphs.append("\n".join([f"{SECTION_TITLES[section]}:", *entries]))
    return "\n\n".join(paragraphs) + "\n"


def _format_entry(setting: Setting, description: str, line_width: int) -> str:
    text = re.sub(r"\s+", " ", description).replace("``", "")
    if any(choice not in text for choice in list_choices(setting.type_hint)):
        text += f" Takes {describe_type(setting.type_hint)}."
    if setting.default is True:
        text += " Default: true."
    elif setting.default is not False and setting.default not in (None, [], SUPPRESS):
        text += f" Default: {setting.default}."
    flag_column = f"  --{setting.name} ".ljust(DESCRIPTION_INDENT)
    return textwrap.fill(
        text, line_width, initial_indent=flag_column, subsequent_indent=" " * DESCRIPTION_INDENT
    )
