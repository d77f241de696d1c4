"""The ``elmtorch export`` command."""

from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from elmtorch import io
from elmtorch.cli.checkpoints import MODEL_PATH_HELP, TIMES_HELP, find_model_path
from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, list_output_files, open_command_output
from elmtorch.io.export import CALCULATOR_SUFFIX, EXPORT_SUFFIXES, GRAPH_SUFFIXES, export_model
from elmtorch.utils.errors import InputError, MissingDependencyError


def run_export(arguments: list[str]) -> None:
    """Write a model as graphs or as a calculator, given the command-line ``arguments``."""
    parser = CommandParser.for_command(
        "export",
        "An .onnx or .pt2 file, a directory for both, or an .html file for a calculator that runs in a web "
        "browser. By default the model's directory.",
    )
    parser.add_setting("ckpt_path", str | None, MODEL_PATH_HELP)
    parser.add_setting("times", list[float] | None, TIMES_HELP)
    config = parser.parse_settings(arguments)
    model_path = find_model_path(config.ckpt_path)
    out = Path(config.out).expanduser() if config.out else model_path.parent
    output_paths = list_output_files(out, [f"{model_path.stem}{suffix}" for suffix in EXPORT_SUFFIXES])
    if output_paths != [out]:  # a calculator is written only if --out names it
        output_paths = [path for path in output_paths if path.suffix in GRAPH_SUFFIXES]
    input_paths = [model_path, *list_input_paths(parser, config)]
    with ExitStack() as exit_stack:
        for output_path in output_paths:
            exit_stack.enter_context(open_command_output(output_path, "export", config, input_paths))
        _export_model(model_path, output_paths, config.times)


def _export_model(model_path: Path, output_paths: list[Path], times: list[float] | None) -> None:
    if any(path.suffix == ".onnx" for path in output_paths):
        _require_onnx()  # fails before any file is written
    classifier = io.load_model(model_path)
    if times is not None:
        classifier.schema.outcome = classifier.at(times)
    for path in output_paths:
        max_difference = export_model(classifier, path, overwrite=True)
        if path.suffix == CALCULATOR_SUFFIX:
            print(f"Wrote {path}. Open it in a web browser; it needs no network connection.")
            continue
        runtime = "ONNX Runtime" if path.suffix == ".onnx" else "torch"
        print(f"Wrote {path}. In {runtime}, its predictions differ by at most {max_difference:.1g}.")


def _require_onnx() -> None:
    try:
        import_module("elmtorch.io.onnx")
    except MissingDependencyError as error:
        raise InputError(f"{error}, or skip ONNX with --out model.pt2") from None
