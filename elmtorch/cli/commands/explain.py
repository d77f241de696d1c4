"""The ``elmtorch explain`` command."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.cli.checkpoints import MODEL_PATH_HELP, find_model_path, read_data_settings
from elmtorch.cli.console import print_note
from elmtorch.cli.devices import resolve_device
from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, select_output_directory
from elmtorch.data import load_samples
from elmtorch.data.images import is_image
from elmtorch.data.samples import Inputs
from elmtorch.explain import column_importance, compute_slice_evidence, heat_map
from elmtorch.io.model_file import find_checkpoint
from elmtorch.lightning.dataloaders import FoldLoader
from elmtorch.lightning.folds import select_unseen_indices
from elmtorch.lightning.settings import DataSettings, build_settings
from elmtorch.predictor import Predictor, load
from elmtorch.report import save_heat_map
from elmtorch.report.figures.effects import save_effect_plots
from elmtorch.report.wording import get_wording
from elmtorch.utils.csv import write_csv
from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.outputs import Output, find_input_paths, open_output_directory
from elmtorch.utils.serialization import to_builtin_types

IMPORTANCE_FILE = "importance.csv"
SLICES_FILE = "slices.csv"
CONTRIBUTIONS_FILE = "contributions.csv"
EFFECTS_FILE = "effects.csv"
EFFECTS_FIGURE_FILE = "effects.png"
FORMULA_FILE = "formula.txt"
TABULAR_MODEL_FILES = (CONTRIBUTIONS_FILE, EFFECTS_FILE, EFFECTS_FIGURE_FILE, FORMULA_FILE)
HEAT_MAP_PATTERN = "[1-9]*_*.png"
OUTPUT_PATTERNS = (IMPORTANCE_FILE, SLICES_FILE, *TABULAR_MODEL_FILES, HEAT_MAP_PATTERN)

# Each explained sample takes many forward passes, and an image far more time than a row.
DEFAULT_ROW_LIMIT = 100
DEFAULT_IMAGE_LIMIT = 8
MAX_PRINTED_IMPORTANCES = 15  # fits a terminal; the CSV file has every column
MAX_EFFECT_COLUMNS = 6  # fits one figure
MIN_ROWS_FOR_EFFECTS = 20  # fewer rows do not span the range of a column
MAX_FILE_STEM_LENGTH = 80  # stays within the path length limit of Windows


def run_explain(arguments: list[str]) -> None:
    """Write explanations of a model's predictions, given the command-line ``arguments``."""
    parser = _create_parser()
    config = parser.parse_settings(arguments)
    if config.limit is not None and config.limit < 1:
        raise InputError(f"limit must be at least 1; got {config.limit}.")
    model_path = find_model_path(config.ckpt_path)
    checkpoint_path = find_checkpoint(model_path)
    explicit_data_path = config.data.path if "data.path" in parser.explicit_names else None
    defaults = {"data": read_data_settings(checkpoint_path, explicit_data_path)}
    data_settings = parser.parse_settings(arguments, defaults).data.as_dict()
    predictor = load(model_path, device=resolve_device(config.trainer.accelerator))

    input_paths = [
        model_path,
        checkpoint_path or model_path,
        *list_input_paths(parser, config),
        *find_input_paths(data_settings),
    ]
    _validate_output_directory(config.out, data_settings["path"])
    with (
        select_output_directory(config.out, "explain") as directory,
        open_output_directory(
            directory, "explain", patterns=OUTPUT_PATTERNS, overwrite=config.overwrite, inputs=input_paths
        ) as output,
    ):
        _reserve_output_files(predictor.classifier, output)
        if predictor.classifier.extractor is not None and _is_image_path(explicit_data_path):
            inputs = predictor.read(explicit_data_path)
            loader = None
        else:
            inputs, loader = _read_inputs(predictor, data_settings)
        _write_explanations(predictor, inputs, loader, config.limit, output)
        output.remove_stale()


def _create_parser() -> CommandParser:
    parser = CommandParser.for_command(
        "explain", "A directory for the tables and figures. By default a new one in runs."
    )
    parser.add_setting(
        "ckpt_path",
        str | None,
        f"{MODEL_PATH_HELP} By default its held-out rows are explained, or else its training rows.",
    )
    parser.add_setting(
        "limit",
        int | None,
        f"The maximum number of samples to explain. By default {DEFAULT_ROW_LIMIT} rows or "
        f"{DEFAULT_IMAGE_LIMIT} images.",
    )
    parser.add_fields(DataSettings, "data")
    parser.add_accelerator()
    return parser


def _validate_output_directory(out: str | None, data_path: str) -> None:
    input_directory = Path(data_path).expanduser().resolve()
    if out and input_directory in Path(out).expanduser().resolve().parents:
        raise InputError(
            f"--out {out} is inside the input directory {data_path}, where heat maps would be read as "
            "images. Choose another --out."
        )


def _has_tabular_inputs(classifier: Classifier) -> bool:
    return classifier.extractor is None or classifier.schema.is_fused


def _reserve_output_files(classifier: Classifier, output: Output) -> None:
    file_names = [IMPORTANCE_FILE] if _has_tabular_inputs(classifier) else []
    file_names += TABULAR_MODEL_FILES if classifier.extractor is None else [SLICES_FILE]
    output.reserve(*file_names)


def _is_image_path(data_path: str | None) -> bool:
    """Return whether ``data_path`` is an image or a directory, rather than a table that lists images."""
    if not data_path:
        return False
    path = Path(data_path)
    return path.exists() and (path.is_dir() or is_image(path))


def _read_inputs(predictor: Predictor, data_settings: dict[str, Any]) -> tuple[Inputs, FoldLoader | None]:
    """Return the unseen labeled samples and their loader or, if there are none, all samples and None."""
    settings = build_settings(DataSettings, to_builtin_types(data_settings))
    schema = predictor.classifier.schema
    try:
        samples = load_samples(settings.to_source(), schema)
        record = predictor.training_record
        indices = select_unseen_indices(samples, settings, schema, record, for_validation=False)
    except InputError as error:  # only the permutation importance needs unseen labeled samples
        inputs = predictor.read(settings.to_source())
        if schema.columns:
            print_note(f"permutation importance is skipped. {error}")
        return inputs, None
    return samples.select_rows(indices), FoldLoader(samples, indices)


def _write_explanations(
    predictor: Predictor,
    inputs: Inputs,
    loader: FoldLoader | None,
    limit: int | None,
    output: Output,
) -> None:
    classifier = predictor.classifier
    is_image_model = classifier.extractor is not None
    # Every file is reserved before the first one is written.
    heat_map_paths = (
        _reserve_heat_maps(inputs, limit or DEFAULT_IMAGE_LIMIT, output) if is_image_model else {}
    )
    if loader is not None and len(loader.indices) > 1 and _has_tabular_inputs(classifier):
        if predictor.training_record is None:
            print("Warning: a model file has no record of its training rows. Make sure that these are new.")
        _write_importance(classifier, loader, output.directory)
    if is_image_model:
        _write_heat_maps(predictor, inputs, heat_map_paths, output.directory)
    else:
        _write_formula(predictor, output.directory)
        _explain_rows(predictor, inputs, limit or DEFAULT_ROW_LIMIT, output.directory)


# Tabular inputs


def _write_importance(classifier: Classifier, loader: FoldLoader, directory: Path) -> None:
    table = column_importance(classifier, loader.rows.features, loader.rows.targets)
    path = directory / IMPORTANCE_FILE
    write_csv(path, list(table.columns), table.itertuples(index=False))
    loss_name = get_wording(classifier.outcome).loss_name
    print(f"Increase in {loss_name} when a column is permuted, on {len(loader.indices)} rows:")
    top_rows = table.head(MAX_PRINTED_IMPORTANCES)
    name_width = top_rows["column"].str.len().max()
    for name, importance, std in top_rows.itertuples(index=False):
        print(f"  {name:{name_width}}  {importance:10.4g} +/- {std:.2g}")
    print(f"Importance: {path}")


def _write_formula(predictor: Predictor, directory: Path) -> None:
    try:
        formula = predictor.formula()
    except InputError:  # most models are too large to write as a formula
        return
    path = directory / FORMULA_FILE
    with atomic_write(path) as file:
        file.write(f"{formula}\n".encode())
    print(f"Formula, for complete rows within the training range: {path}")


def _explain_rows(predictor: Predictor, inputs: Inputs, limit: int, directory: Path) -> None:
    """Write the contributions of the first ``limit`` rows, and the effects of the top columns."""
    try:
        table = predictor.contributions(Inputs(features=inputs.features[:limit], ids=inputs.ids[:limit]))
    except InputError as error:
        print_note(error)
        return
    path = directory / CONTRIBUTIONS_FILE
    write_csv(path, ["sample", *table], table.itertuples())
    contributions = table.iloc[:, 1:]  # the first column is the baseline prediction
    _print_first_sample(predictor, inputs, contributions.iloc[0])
    print(f"Contributions of {len(table)} of {len(inputs)} rows: {path}")
    if len(inputs) >= MIN_ROWS_FOR_EFFECTS and predictor.classifier.schema.columns:
        top_columns = contributions.abs().mean().nlargest(MAX_EFFECT_COLUMNS).index
        _write_effects(predictor, inputs, list(top_columns), directory)


def _print_first_sample(predictor: Predictor, inputs: Inputs, contributions: pd.Series) -> None:
    caption = _describe_prediction(predictor.classifier, inputs.features[:1])
    scale = "log-odds" if predictor.classes else "prediction"
    print(f"Sample {inputs.ids[0]}: {caption}. Contributions to the {scale}, relative to a typical patient:")
    descending_order = contributions.abs().to_numpy().argsort()[::-1]
    for name, contribution in contributions.iloc[descending_order[:MAX_EFFECT_COLUMNS]].items():
        print(f"  {contribution:+10.3g}  {name}")


def _write_effects(predictor: Predictor, inputs: Inputs, column_names: list[str], directory: Path) -> None:
    """Write the partial dependence on each of the columns, as a table and as a figure."""
    effects = [predictor.effect(inputs, name) for name in column_names]
    effects = [effect for effect in effects if len(effect)]
    rows = ((effect.index.name, *row) for effect in effects for row in effect.itertuples())
    write_csv(directory / EFFECTS_FILE, ["column", "value", *effects[0]], rows)

    axis_label = "Probability" if predictor.classes else "Mean prediction"
    positive_index = predictor.classifier.schema.positive
    if positive_index is not None:
        effects = [effect.iloc[:, [positive_index]] for effect in effects]
        axis_label += f" of {predictor.classes[positive_index]}"
    figure_path = directory / EFFECTS_FIGURE_FILE
    save_effect_plots(effects, figure_path, axis_label)
    print(f"Effects of the top columns: {figure_path}")


def _describe_prediction(classifier: Classifier, features: Tensor) -> str:
    """Describe the prediction for ``[1, features]``, such as "malignant (probability 0.93)"."""
    return get_wording(classifier.outcome).describe_prediction(classifier.answer_arrays(features))


# Images


def _reserve_heat_maps(inputs: Inputs, limit: int, output: Output) -> dict[int, Path]:
    """Select up to ``limit`` samples, and return the paths of their heat maps by sample index."""
    stride = max(1, len(inputs) // limit)  # evenly spaced, because the files are sorted by class
    sample_indices = range(0, len(inputs), stride)[:limit]
    paths = {}
    for number, index in enumerate(sample_indices, start=1):
        stem = re.sub(r"[^A-Za-z0-9-]+", "_", Path(inputs.ids[index]).name)
        paths[index] = output.directory / f"{number}_{stem[:MAX_FILE_STEM_LENGTH]}.png"
    output.protect({file for slices in inputs.slices for file, _ in slices})  # a table may list any file
    output.reserve(*(path.name for path in paths.values()))
    return paths


def _write_heat_maps(predictor: Predictor, inputs: Inputs, paths: dict[int, Path], directory: Path) -> None:
    """Write a heat map of each image, or of the slice of a scan that most supports its prediction."""
    classifier = predictor.classifier
    slice_rows = []
    for index, path in paths.items():
        slices = inputs.slices[index]
        sample_features = inputs.features[index, None]
        images = [predictor.pixels(image_slice) for image_slice in slices]
        scores = _score_slices(classifier, images, sample_features)
        best_index = scores.index(max(scores))

        name = Path(inputs.ids[index]).name
        if len(slices) > 1:
            for (file, frame), score in zip(slices, scores, strict=True):
                slice_rows.append((inputs.ids[index], file, frame, score))
            best_file, best_frame = slices[best_index]
            name += f", {Path(best_file).name}" if best_frame is None else f", slice {best_frame}"
        title = f"{name}: {_describe_prediction(classifier, sample_features)}"
        attribution = heat_map(classifier, images[best_index], scan_features=sample_features)
        save_heat_map(
            images[best_index], attribution, path, title, get_wording(classifier.outcome).evidence_unit
        )
        print(title)
    if slice_rows:
        write_csv(directory / SLICES_FILE, ["sample", "file", "slice", "evidence"], slice_rows)
    print(f"Heat maps of {len(paths)} of {len(inputs)} images: {directory}")


def _score_slices(classifier: Classifier, images: list[Tensor], sample_features: Tensor) -> list[float]:
    """Return the evidence that each of the ``images`` of one sample gives for its prediction."""
    device = classifier.support.device
    tabular_features = None
    if classifier.schema.is_fused:
        tabular_features = sample_features[:, : len(classifier.schema.columns)].to(device)
    with torch.no_grad():
        features = torch.cat(
            [classifier.features(image[None].to(device), tabular_features) for image in images]
        )
    return compute_slice_evidence(classifier, features).tolist()
