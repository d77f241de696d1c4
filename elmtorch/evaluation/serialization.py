"""Writing of ``results.json`` and ``predictions.csv``. Their keys and columns are a documented format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from elmtorch.data.samples import Samples
from elmtorch.evaluation.operating_points import compute_operating_points
from elmtorch.evaluation.output import (
    EXTERNAL_PREDICTIONS_FILE,
    PREDICTIONS_FILE,
    RESULT_PATTERNS,
    RESULTS_FILE,
    list_result_directories,
    open_study_output,
    reserve_result_files,
)
from elmtorch.evaluation.protocol import count_excluded_samples, describe_protocol
from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.subgroups import SubgroupScores, compute_site_scores, compute_subgroup_scores
from elmtorch.evaluation.summary import compare_reference_across_datasets, rank_across_datasets
from elmtorch.rows import Rows
from elmtorch.training.rare_categories import pool_rare_categories
from elmtorch.utils.csv import write_csv
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.serialization import to_json_types

RESULTS_FORMAT_VERSION = 2  # has every key of format 1, with the same meaning


def save_results(studies: Sequence[Results], output_directory: str | Path) -> None:
    """Write each data set's files. The top ``results.json`` comes last, and marks the study as finished.

    Args:
        studies: The results of each data set.
        output_directory: The output directory. It must not contain a finished study.
    """
    dataset_names = [results.samples.name for results in studies]
    with open_study_output(output_directory, patterns=RESULT_PATTERNS) as output:
        reserve_result_files(output, dataset_names, has_external=studies[0].external is not None)
        directories = [output.directory / path for path in list_result_directories(dataset_names)]
        for results, directory in zip(studies, directories, strict=True):
            _write_predictions(results, directory / PREDICTIONS_FILE)
            _write_external_predictions(results, directory / EXTERNAL_PREDICTIONS_FILE)
            if len(studies) > 1:
                _write_json(directory / RESULTS_FILE, _serialize_results(results))
        if len(studies) == 1:
            content = _serialize_results(studies[0])
        else:
            content = _serialize_overview(studies, directories)
        output.remove_stale(*RESULT_PATTERNS)
        _write_json(output.directory / RESULTS_FILE, content)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    builtin_content = to_json_types({"format_version": RESULTS_FORMAT_VERSION} | content)
    text = json.dumps(builtin_content, indent=1, allow_nan=False)
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def _serialize_overview(studies: Sequence[Results], directories: Sequence[Path]) -> dict[str, Any]:
    """Return the top ``results.json`` of a study with several data sets."""
    ranking = rank_across_datasets(studies)
    reference_comparison = compare_reference_across_datasets(studies)
    datasets = {}
    for results, directory in zip(studies, directories, strict=True):
        datasets[results.samples.name] = {
            "folder": directory.name,
            "models": {name: _serialize_scores(results, name) for name in results.models},
            "failures": results.failures,
        }
    return {
        "datasets": datasets,
        "ranking": None if ranking is None else asdict(ranking),
        "reference": None if reference_comparison is None else reference_comparison.to_dict(),
    }


def _serialize_results(results: Results) -> dict[str, Any]:
    """Return the ``results.json`` of one data set."""
    samples = results.samples
    rows = Rows(samples.features, torch.tensor(samples.labels), torch.tensor(samples.groups))
    learning_curve = (results.by_patient or results).learning_curve
    reference_comparison = results.reference_comparison
    external_results = results.external_results
    return {
        "dataset": samples.name,
        "n_samples": len(samples),
        "n_groups": len(set(samples.groups.tolist())),
        "classes": [],  # the outcome replaces it if it has classes
        **samples.outcome.to_dict(),
        "positive": results.positive,
        "features": [column.name for column in samples.schema.columns],
        "images": samples.schema.images,
        "dictionary": pool_rare_categories(samples.schema, rows).dictionary.to_dict(),
        "splitting": (asdict(results.splitting) if results.development is None else {})
        | {"unit": samples.unit, "protocol": describe_protocol(results)},
        "left_out": count_excluded_samples(results),
        "prevalence": results.analysis.prevalence,
        "learning_curve": {fraction: model.scores for fraction, model in learning_curve.items()},
        "verdict": asdict(results.verdict),
        "reference": None if reference_comparison is None else reference_comparison.to_dict(),
        "differences": [
            {"model": name, "baseline": baseline}
            | interval._asdict()
            | {
                metric: intervals[name, baseline]._asdict()
                for metric, intervals in results.secondary_differences.items()
            }
            for (name, baseline), interval in results.differences.items()
        ],
        "summary": samples.summary,
        "warnings": samples.warnings + results.warnings,
        "failures": results.failures,
        "external": None if external_results is None else _serialize_results(external_results),
        "data_hash": results.data_hash,
        "versions": results.versions,
        "device": results.device,
        "models": {name: _serialize_model(results, model) for name, model in results.models.items()},
    }


def _collect_external_scores(results: Results, model: ModelResults) -> dict[str, float]:
    """Return the model's external scores without intervals, including the secondary metrics."""
    external_results = results.external_results
    if external_results is None or model.name not in external_results.models:
        return model.external_scores
    secondary_scores = {
        name: external_results.interval(model.name, name).mean for name in results.outcome.secondary_metrics
    }
    return model.external_scores | secondary_scores


def _serialize_model(results: Results, model: ModelResults) -> dict[str, Any]:
    entries = _serialize_scores(results, model.name)
    for metric_name, fold_scores in model.fold_scores.items():
        entries[metric_name]["folds"] = fold_scores
    entries |= {
        "pooled": model.is_pooled,
        **results.outcome.get_result_details(model.total_state),
        "settings": model.settings,
        "seeds": [fold.seed for fold in model.folds],
        "evaluations": [fold.evaluations for fold in model.folds],
        "seconds": model.seconds,
    }
    optional_entries = {
        "by_patient": None
        if results.by_patient is None
        else _serialize_scores(results.by_patient, model.name),
        "fitness": [fold.history[-1] for fold in model.folds if model.settings.get("swarm") and fold.history],
        "search_status": [fold.search_status for fold in model.folds if fold.search_status],
        "selected": model.selection_frequencies,
        "picked": [fold.tuned_settings for fold in model.folds if fold.tuned_settings],
        "swept": model.sweep_point,
        "family": model.sweep_name,
        "external": _collect_external_scores(results, model),
    }
    if not model.sweep_point:
        optional_entries |= _serialize_breakdowns(results.by_patient or results, model.name)
    return entries | {key: value for key, value in optional_entries.items() if value}


def _serialize_scores(results: Results, model_name: str) -> dict[str, Any]:
    metrics = results.outcome.metrics if results.models[model_name].sweep_point else results.metrics
    return _serialize_intervals({name: results.interval(model_name, name) for name in metrics})


def _serialize_breakdowns(results: Results, model_name: str) -> dict[str, Any]:
    points = compute_operating_points(results, results.answered(model_name))
    return {
        "operating_points": {name: _serialize_intervals(intervals) for name, intervals in points.items()},
        "sites": _serialize_subgroups(compute_site_scores(results, model_name)),
        "subgroups": _serialize_subgroups(compute_subgroup_scores(results, model_name)),
    }


def _serialize_subgroups(subgroups: Mapping[str, SubgroupScores]) -> dict[str, Any]:
    return {
        name: _serialize_intervals(subgroup.scores)
        | {"n_samples": subgroup.sample_count, "events": subgroup.event_counts}
        for name, subgroup in subgroups.items()
    }


def _serialize_intervals(intervals: Mapping[str, Interval]) -> dict[str, Any]:
    return {name: {"mean": mean, "low": low, "high": high} for name, (mean, low, high) in intervals.items()}


def _write_predictions(results: Results, path: Path) -> None:
    """Write one row for each model, split and test sample."""
    first_model = next(iter(results.models.values()))
    column_names = _tabulate_fold(results.samples, results.splits[0].test, first_model.folds[0]).keys()

    def iter_rows() -> Iterator[tuple[Any, ...]]:
        for model in results.models.values():
            for split, fold in zip(results.splits, model.folds, strict=True):
                for row in _iter_table_rows(_tabulate_fold(results.samples, split.test, fold)):
                    yield model.name, split.repeat, split.fold, *row

    write_csv(path, ["model", "repeat", "fold", *column_names], iter_rows())


def _write_external_predictions(results: Results, path: Path) -> None:
    """Write one row for each model and external sample, if there is an external test set."""
    if (external := results.external) is None:
        return
    tables = {
        name: _tabulate_fold(external, np.arange(len(external)), model.external)
        for name, model in results.models.items()
        if model.external is not None
    }
    column_names = next(iter(tables.values())).keys()
    rows = ((name, *row) for name, table in tables.items() for row in _iter_table_rows(table))
    write_csv(path, ["model", *column_names], rows)


def _tabulate_fold(samples: Samples, indices: np.ndarray, fold: FoldResult) -> dict[str, np.ndarray]:
    """Return the CSV columns for the samples at ``indices``, which ``fold`` predicted."""
    columns = {"sample": np.array([samples.ids[index] for index in indices], dtype=object)}
    columns |= samples.outcome.tabulate_labels(samples.labels[indices])
    columns |= samples.outcome.columns(fold.predictions)
    if samples.patients is not None and samples.schema.images is not None:
        columns["patient"] = np.array(samples.patients, dtype=object)[indices]
    return columns


def _iter_table_rows(columns: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns.values()), strict=True)
