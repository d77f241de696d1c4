"""The ``elmtorch recalibrate`` command."""

from jsonargparse import Namespace

from elmtorch.cli.checkpoints import MODEL_PATH_HELP, find_model_path
from elmtorch.cli.console import print_data_summary, print_note
from elmtorch.cli.devices import resolve_device
from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, select_output_directory
from elmtorch.data import Source, load_samples
from elmtorch.evaluation.training_record import FINGERPRINT_PATTERN
from elmtorch.io import MODEL_FILENAME
from elmtorch.predictor import Predictor, load
from elmtorch.report.console import print_metrics_by_model
from elmtorch.shift import ShiftError
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.outputs import open_output_directory


def run_recalibrate(arguments: list[str]) -> None:
    """Write a model with its calibration refitted on a local cohort, given the command-line ``arguments``."""
    parser = CommandParser.for_command(
        "recalibrate", "A directory for the new model.pt. By default a new one in runs."
    )
    parser.add_setting("ckpt_path", str | None, MODEL_PATH_HELP)
    parser.add_setting("allow_shift", bool, "Recalibrate even if a column is empty or shifted.", False)
    parser.add_fields(Source, "data")
    parser.add_accelerator()
    config = parser.parse_settings(arguments)
    model_path = find_model_path(config.ckpt_path)
    if "data.path" not in parser.explicit_names:
        raise InputError("--data.path is required: the local cohort, with its outcomes.")
    input_paths = [model_path, *list_input_paths(parser, config)]
    with (
        select_output_directory(config.out, "recalibrate") as directory,
        open_output_directory(
            directory,
            "recalibrate",
            patterns=[FINGERPRINT_PATTERN],
            overwrite=config.overwrite,
            inputs=input_paths,
        ) as output,
    ):
        output.reserve(MODEL_FILENAME)
        predictor = load(model_path, device=resolve_device(config.trainer.accelerator))
        _recalibrate_on_cohort(predictor, config).save(directory / MODEL_FILENAME, overwrite=True)
        output.remove_stale()
        output.remove_stale("model.*", command="export")  # they hold the calibration that was replaced
    print(f"Model: {directory / MODEL_FILENAME}")


def _recalibrate_on_cohort(predictor: Predictor, config: Namespace) -> Predictor:
    settings = config.data.as_dict()
    source = Source(**settings | {"images": ImageSettings(**settings["images"])})
    cohort = load_samples(source, predictor.classifier.schema, predictor.classifier.extractor)
    print_data_summary(cohort)
    try:
        recalibrated = predictor.recalibrate(cohort, allow_shift=config.allow_shift)
    except ShiftError as error:
        raise ShiftError(error.description, "--allow_shift true") from None
    results = recalibrated.recalibration_results
    if results is None:
        print_note("the cohort is too small to cross-validate the recalibration.")
    else:
        print(f"{len(results.samples):,} samples, each predicted by a recalibration on the other folds:")
        print_metrics_by_model(results)
    return recalibrated
