"""The commands ``elmtorch cross-validate`` and ``elmtorch compare``."""

import sys
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from jsonargparse import Namespace

from elmtorch.cli.console import print_data_summary
from elmtorch.cli.devices import resolve_device
from elmtorch.cli.flags import format_command_line
from elmtorch.cli.parser import CommandParser
from elmtorch.cli.paths import list_input_paths, select_output_directory
from elmtorch.data import Samples, Source, load_samples
from elmtorch.data.loading import derive_external_source
from elmtorch.evaluation.clinical_scores import include_score_columns
from elmtorch.evaluation.comparison import Comparison
from elmtorch.evaluation.config import Analysis, ExecutorConfig, StudyConfig, StudyData
from elmtorch.evaluation.output import REPORT_FILE, is_unfinished_study
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.study import run_study
from elmtorch.evaluation.summary import compare_reference_across_datasets, rank_across_datasets
from elmtorch.io.model_file import STUDY_MODELS_DIRECTORY
from elmtorch.report.console import print_results
from elmtorch.splits import Splitting
from elmtorch.training import Recipe
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.outputs import find_input_paths

# The torch device for an accelerator on a Dask cluster, whose hardware cannot be inspected from here.
_CLUSTER_DEVICES = {"gpu": "cuda", "auto": "cpu"}


@dataclass(kw_only=True)
class DataSection(Splitting, Source):
    """The data set and its folds."""


def run_cross_validate(arguments: list[str]) -> None:
    """Run ``elmtorch cross-validate`` with the command-line ``arguments``."""
    parser = _build_parser("cross-validate")
    config = parser.parse_settings(arguments)
    comparison = Comparison(models=[config.model.as_dict()], baselines=False)
    _run_study_command("cross-validate", parser, config, comparison)


def run_compare(arguments: list[str]) -> None:
    """Run ``elmtorch compare`` with the command-line ``arguments``."""
    parser = _build_parser("compare")
    parser.add_fields(Comparison)
    parser.add_setting(
        "datasets",
        list[Any] | dict[str, Any] | None,
        "Several data sets instead of data.path: a list, or a mapping by name, of paths or data settings.",
    )
    config = parser.parse_settings(arguments)
    _run_study_command("compare", parser, config, _build_comparison(parser, config))


def _build_parser(command: str) -> CommandParser:
    parser = CommandParser.for_command(
        command,
        out_help="The output directory. An interrupted study resumes from it. By default a new one in runs.",
    )
    parser.add_setting("external", str | None, "An external test set, read like data.path.")
    parser.add_setting("seed_everything", bool | int, "", False)  # accepted for configs shared with fit
    parser.add_fields(Analysis)
    parser.add_fields(ExecutorConfig, only=["jobs", "dask"])
    parser.add_fields(DataSection, "data")
    parser.add_fields(Recipe, "model")
    parser.add_accelerator()
    return parser


def _run_study_command(
    command: str, parser: CommandParser, config: Namespace, comparison: Comparison
) -> None:
    study_config = StudyConfig(
        executor=ExecutorConfig(jobs=config.jobs, dask=config.dask, device=_select_training_device(config)),
        data=_build_study_data(parser, config),
        comparison=comparison,
        splitting=_build_dataclass(Splitting, config.data),
        analysis=_build_dataclass(Analysis, config),
        overwrite=config.overwrite,
    )
    with select_output_directory(config.out, command) as directory:
        study_config.output_directory = directory
        try:
            run_study(study_config, on_results=_print_studies)
        except KeyboardInterrupt:
            if is_unfinished_study(directory):
                resume_command = format_command_line(parser.prog, parser.flags, out=directory)
                print(f"To resume, run: {resume_command}", file=sys.stderr)
            raise
    if config.external is not None:
        for model_path in sorted(directory.glob(f"{STUDY_MODELS_DIRECTORY}/*.pt")):
            print(f"Model: {model_path}")
    print(f"Report: {directory / REPORT_FILE}")


def _build_dataclass(dataclass_type: type, values: Namespace | dict[str, Any]) -> Any:
    """Instantiate ``dataclass_type`` from its fields in ``values``, which may have other keys too."""
    return dataclass_type(**{field.name: values[field.name] for field in fields(dataclass_type)})


def _build_comparison(parser: CommandParser, config: Namespace) -> Comparison:
    """Merge the ``model`` section in as shared settings and, if no model is listed, as the only model."""
    model_settings = {
        name: value
        for name, value in config.model.as_dict().items()
        if f"model.{name}" in parser.explicit_names
    }
    comparison = _build_dataclass(Comparison, config)
    comparison.shared = (comparison.shared or {}) | model_settings
    if "network" in model_settings and comparison.methods and not comparison.networks:
        comparison.networks = [model_settings["network"]]
    has_models = comparison.networks or comparison.methods or comparison.models
    if not has_models and model_settings.keys() & {"network", "swarm"}:
        comparison.models = [{}]  # one model, with only the shared settings
    return comparison


def _select_training_device(config: Namespace) -> str:
    accelerator = config.trainer.accelerator
    if config.dask is None:
        return resolve_device(accelerator)
    return _CLUSTER_DEVICES.get(accelerator, accelerator)


def _build_study_data(parser: CommandParser, config: Namespace) -> StudyData:
    if "data.images.device" not in parser.explicit_names and config.dask is None:
        config.data.images.device = resolve_device(config.trainer.accelerator, for_images=True)
    named_sources = [
        (name, _build_source(parser, config, overrides))
        for name, overrides in _list_dataset_entries(parser, config)
    ]
    sources = [source for _, source in named_sources]
    load_external = partial(_load_external, sources[0], config.external)
    return StudyData(
        dataset_count=len(sources),
        load_datasets=lambda: [
            _load_dataset(source, name, config.scores or []) for name, source in named_sources
        ],
        load_external=None if config.external is None else load_external,
        # The sources are searched too, because a data set's name may be its path.
        input_paths=[*list_input_paths(parser, config), *find_input_paths(sources)],
        listed_features=sources[0].features,
    )


def _list_dataset_entries(
    parser: CommandParser, config: Namespace
) -> list[tuple[str | None, dict[str, Any]]]:
    """Return the name (None for the default) of each data set, and its overrides of the ``data`` section."""
    has_path_flag = "data.path" in parser.flag_names
    if has_path_flag and "datasets" in parser.flag_names:
        raise InputError("Give --data.path or --datasets, not both.")
    datasets = config.get("datasets")
    if has_path_flag or not datasets:
        return [(None, {})]
    named_entries = datasets.items() if isinstance(datasets, dict) else [(None, entry) for entry in datasets]
    entries = []
    for name, entry in named_entries:
        if isinstance(entry, dict):
            entries.append((name, entry))
        else:
            entries.append((name, {"path": str(name if entry is None else entry)}))
    return entries


def _build_source(parser: CommandParser, config: Namespace, overrides: dict[str, Any]) -> Source:
    for field in fields(Splitting):
        if field.name in overrides:
            raise InputError(f"{field.name} is the same for all data sets: set it under data.")
    settings = parser.merge_settings({"data": overrides}, config).data.as_dict()
    settings["images"] = ImageSettings(**settings["images"])
    return _build_dataclass(Source, settings)


def _load_dataset(source: Source, name: str | None, score_names: list[str]) -> Samples:
    samples = load_samples(
        replace(source, **include_score_columns(score_names, source.features, source.drop))
    )
    if name:
        samples = replace(samples, name=name)
    print_data_summary(samples)
    return samples


def _load_external(training_source: Source, path: str, training: Samples) -> Samples:
    source = replace(
        derive_external_source(training_source, path), subgroups=list(training.context.subgroups)
    )
    samples = load_samples(source, training.schema, training.extractor)
    print_data_summary(samples)
    return samples


def _print_studies(studies: list[Results]) -> None:
    for results in studies:
        print_results(results)
        print()
    if ranking := rank_across_datasets(studies):
        print(ranking.text, end="\n\n")
    if reference_comparison := compare_reference_across_datasets(studies):
        print(reference_comparison.text, end="\n\n")
