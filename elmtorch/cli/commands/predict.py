"""The ``elmtorch predict`` command."""

import sys
from collections.abc import Iterator
from glob import escape
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import pandas as pd
from jsonargparse import Namespace

from elmtorch.cli.checkpoints import (
    MODEL_PATH_HELP,
    TIMES_HELP,
    find_model_path,
    read_data_settings,
)
from elmtorch.cli.console import print_note
from elmtorch.cli.devices import resolve_device
from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, list_output_files, open_command_output
from elmtorch.data import Source
from elmtorch.data.samples import Inputs
from elmtorch.io.model_file import find_checkpoint
from elmtorch.metrics.multilabel import DECISION_THRESHOLD
from elmtorch.outcomes import Multilabel
from elmtorch.predictor import Predictor, load
from elmtorch.shift import ShiftError
from elmtorch.utils.csv import write_csv, write_csv_stream
from elmtorch.utils.outputs import Output

DEFAULT_PREDICTIONS_FILE = "predictions.csv"
# The fields of Source that describe how to open new data. The model determines all others.
READER_SETTINGS = {
    "decimal",
    "dictionary",
    "encoding",
    "filter",
    "folder",
    "header",
    "join",
    "join_key",
    "missing",
    "sheet",
    "transpose",
}


def run_predict(arguments: list[str]) -> None:
    """Write predictions to a CSV file or to standard output, given the command-line ``arguments``."""
    parser = _create_parser()
    config = parser.parse_settings(arguments)
    model_path = find_model_path(config.ckpt_path)
    output_path = _get_output_path(config.out)
    if config.data.path is None:
        fit_settings = read_data_settings(find_checkpoint(model_path), None)
        defaults = {name: fit_settings[name] for name in ("path", *READER_SETTINGS) if name in fit_settings}
        config = parser.parse_settings(arguments, {"data": defaults})
        print_note("--data.path is not set, so the fit's data is used, including its training rows.")

    if output_path is None:
        _print_predictions(config, model_path)
        return
    input_paths = [model_path, *list_input_paths(parser, config)]
    patterns = [escape(_get_patient_output_path(output_path).name)]
    with open_command_output(output_path, "predict", config, input_paths, patterns) as output:
        _write_predictions(config, model_path, output_path, output)
        output.remove_stale()


def _create_parser() -> CommandParser:
    parser = CommandParser.for_command(
        "predict",
        f"A CSV file, a directory, or - for standard output. By default {DEFAULT_PREDICTIONS_FILE}.",
    )
    parser.add_setting("ckpt_path", str | None, MODEL_PATH_HELP)
    parser.add_setting("times", list[float] | None, TIMES_HELP)
    parser.add_setting(
        "allow_shift", bool, "Predict even if a column is empty or shifted, and flag every row.", False
    )
    parser.add_setting(
        "data.path", str | None, "A table, an image, a directory of images, or a table that lists images."
    )
    parser.add_fields(Source, "data", only=READER_SETTINGS)
    parser.add_accelerator()
    return parser


def _get_output_path(out: str | None) -> Path | None:
    """Return the CSV file that ``--out`` selects, or None for standard output."""
    if out == "-":
        return None
    path = Path(out or DEFAULT_PREDICTIONS_FILE).expanduser()
    return list_output_files(path, [DEFAULT_PREDICTIONS_FILE])[0]


def _get_patient_output_path(output_path: Path) -> Path:
    return output_path.with_stem(f"{output_path.stem}_by_patient")


def _print_predictions(config: Namespace, model_path: Path) -> None:
    predictor, inputs = _load_model_and_inputs(config, model_path)
    predictions = _predict_samples(predictor, inputs, config)
    if isinstance(sys.stdout, TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # redirected output must equal the CSV file
    write_csv_stream(sys.stdout, list(predictions.columns), _iterate_rows(predictions))


def _write_predictions(config: Namespace, model_path: Path, output_path: Path, output: Output) -> None:
    predictor, inputs = _load_model_and_inputs(config, model_path)
    predictions = _predict_samples(predictor, inputs, config)
    patient_output_path = None
    if inputs.patients is not None and len(set(inputs.patients)) < len(inputs):
        patient_output_path = _get_patient_output_path(output_path)
        output.reserve(patient_output_path.name)  # raises before either file is written

    _write_table(output_path, predictions)
    if patient_output_path is not None:
        by_patient = predictor.predict(inputs, config.times, allow_shift=config.allow_shift, by_patient=True)
        _write_table(patient_output_path, by_patient.reset_index())
        print(f"By patient: {patient_output_path}")
    _print_summary(predictor, predictions)
    print(f"Predictions: {output_path}")


def _load_model_and_inputs(config: Namespace, model_path: Path) -> tuple[Predictor, Inputs]:
    predictor = load(model_path, device=resolve_device(config.trainer.accelerator))
    return predictor, predictor.read(Source(**config.data.as_dict()))


def _predict_samples(predictor: Predictor, inputs: Inputs, config: Namespace) -> pd.DataFrame:
    """Return one row of predictions for each sample, and print the notes about the inputs."""
    try:
        predictions = predictor.predict(inputs, config.times, allow_shift=config.allow_shift).reset_index()
    except ShiftError as error:
        raise ShiftError(error.description, "--allow_shift true") from None
    for note in predictions.attrs["notes"]:
        print_note(note)
    return predictions


def _print_summary(predictor: Predictor, predictions: pd.DataFrame) -> None:
    outcome = predictor.classifier.outcome
    class_counts = []
    for name in predictor.classes:
        if isinstance(outcome, Multilabel):
            is_predicted = predictions[f"probability_{name}"] >= DECISION_THRESHOLD
        else:
            is_predicted = predictions["predicted"] == name
        class_counts.append(f"{name} ({is_predicted.sum()})")
    summary = ", ".join(class_counts) or outcome.name
    print(f"Predicted {len(predictions)} sample(s): {summary}.")
    flagged_rows = predictions[predictions["flag"] != ""]
    if len(flagged_rows):
        first_row = flagged_rows.iloc[0]
        print(
            f"{len(flagged_rows)} sample(s) are flagged; see the flag column. "
            f"{first_row['sample']}: {first_row['flag']}"
        )


def _write_table(path: Path, table: pd.DataFrame) -> None:
    write_csv(path, list(table.columns), _iterate_rows(table))


def _iterate_rows(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Return the rows of ``table`` as tuples of built-in values."""
    columns = [table[name].tolist() for name in table]
    return zip(*columns, strict=True)
