"""The ``elmtorch inspect`` command."""

from pathlib import Path

from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, list_output_files, open_command_output
from elmtorch.data import Source
from elmtorch.data.diagnostics import format_questions
from elmtorch.data.dictionary_file import apply_dictionary_file, format_dictionary_file
from elmtorch.data.inspection import Inspection, inspect_data
from elmtorch.dictionary import DataDictionary, describe_patient_rule, tabulate_columns
from elmtorch.transforms import ImageSettings
from elmtorch.utils.filesystem import atomic_write

DEFAULT_DICTIONARY_FILE = "data.yaml"


def run_inspect(arguments: list[str]) -> None:
    """Print the data dictionary, and optionally write it as YAML, given the command-line ``arguments``."""
    parser = CommandParser.for_command("inspect", "A .yaml file to write the dictionary to, for editing.")
    parser.add_fields(Source, "data")
    config = parser.parse_settings(arguments)
    data_settings = config.data.as_dict()
    data_settings["images"] = ImageSettings(**data_settings["images"])
    source = Source(**data_settings)
    if not config.out:
        _inspect_source(source, None)
        return
    output_path = Path(config.out).expanduser()
    if output_path.suffix != ".yml":
        (output_path,) = list_output_files(output_path, [DEFAULT_DICTIONARY_FILE])
    with open_command_output(output_path, "inspect", config, list_input_paths(parser, config)):
        _inspect_source(source, output_path)


def _inspect_source(source: Source, output_path: Path | None) -> None:
    source = apply_dictionary_file(source)
    inspection = inspect_data(source)
    _print_inspection(inspection)
    if output_path is not None:
        text = format_dictionary_file(inspection.dictionary, source, inspection.questions)
        with atomic_write(output_path) as file:
            file.write(text.encode())
        print(f"\nDictionary: {output_path}. Edit it, and pass it as --data.dictionary.")


def _print_inspection(inspection: Inspection) -> None:
    sections = [
        _format_column_table(inspection.dictionary),
        [f"Patient ID: {describe_patient_rule(rule)}" for rule in inspection.dictionary.patient_rules],
        inspection.summary,
        inspection.group_summary,
        [f"Warning: {warning}" for warning in inspection.warnings],
        [format_questions(inspection.questions, None) if inspection.questions else "No open questions."],
    ]
    print("\n\n".join("\n".join(lines) for lines in sections if lines))


def _format_column_table(dictionary: DataDictionary) -> list[str]:
    """Return the lines of a left-aligned table with one row for each entry of ``dictionary``."""
    if not dictionary.columns:
        return []
    padded_columns = []
    for header, cells in tabulate_columns(dictionary).items():
        column = [header, *cells]
        width = max(len(cell) for cell in column)
        padded_columns.append([cell.ljust(width) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]
