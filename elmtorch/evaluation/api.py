"""The Python interface to studies: ``cross_validate``, ``compare`` and ``evaluate``."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from elmtorch.data import Samples, Source, as_samples
from elmtorch.data.loading import derive_external_source
from elmtorch.evaluation.clinical_scores import include_score_columns
from elmtorch.evaluation.comparison import Comparison
from elmtorch.evaluation.config import Analysis, ExecutorConfig, StudyConfig, StudyData
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.study import run_study
from elmtorch.evaluation.summary import compare_reference_across_datasets, rank_across_datasets
from elmtorch.splits import Splitting
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.outputs import find_input_paths


def cross_validate(
    data: Any, labels: Any = None, groups: Any = None, *, model: Any = None, **options: Any
) -> Results:
    """Cross-validate one model on one data set, and return its ``Results``.

    Args:
        data: A path, a known data set's name, a ``Source``, a DataFrame, an array, a tensor or a ``Dataset``.
        labels: Each sample's class, regression target or event indicator, or the label column's name.
        groups: Each sample's patient ID, or the patient column's name.
        model: A recipe's settings, a ``Recipe`` or a scikit-learn estimator. None is the default ELM.
        options: Keyword arguments of ``evaluate``.
    """
    if _is_dataset_collection(data):
        raise InputError(f"cross_validate takes one data set; got a collection of {len(data)}. Use compare.")
    (results,) = evaluate(data, labels, groups, models=[model], baselines=False, **options)
    return results


def compare(data: Any, labels: Any = None, groups: Any = None, **options: Any) -> pd.DataFrame:
    """Compare models on shared folds, and return a table of their scores.

    Args:
        data: One data set or several, as for ``evaluate``.
        labels: Each sample's class, regression target or event indicator, or the label column's name.
        groups: Each sample's patient ID, or the patient column's name.
        options: Keyword arguments of ``evaluate``.

    Returns:
        One row for each model, or for each data set and model. ``attrs["verdict"]`` states whether the models
        differ significantly, and ``attrs["warnings"]`` lists the warnings.
    """
    studies = evaluate(data, labels, groups, **options)
    if _is_dataset_collection(data):
        table = pd.concat({results.samples.name: results.table() for results in studies}, names=["dataset"])
    else:
        table = studies[0].table()
    table.attrs["verdict"] = _describe_conclusion(studies)
    table.attrs["warnings"] = [
        warning for results in studies for warning in results.samples.warnings + results.warnings
    ]
    return table


def evaluate(
    data: Any,
    labels: Any = None,
    groups: Any = None,
    *,
    networks: list[str] | dict[str, Any] | None = None,
    methods: list[str] | dict[str, Any] | None = None,
    models: list[Any] | dict[str, Any] | None = None,
    shared: dict[str, Any] | None = None,
    baselines: bool = True,
    reference: str | None = None,
    thresholds: list[float] | None = None,
    prevalence: float | None = None,
    learning_curve: bool = False,
    scores: str | list[str] | None = None,
    horizon: float | None = None,
    outcome: str | None = None,
    order: Sequence[Any] | None = None,
    time: Any = None,
    site: Any = None,
    date: Any = None,
    split: Any = None,
    subgroups: list[str | int] | None = None,
    positive: str | int | list[str | int] | None = None,
    keep: list[str | int] | None = None,
    drop: list[str | int] | None = None,
    relatives: bool | None = None,
    images: ImageSettings | dict[str, Any] | None = None,
    external: Any = None,
    folds: int = 5,
    repeats: int = 5,
    holdout: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    dask: str | None = None,
    device: str = "cpu",
    progress: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **data_settings: Any,
) -> list[Results]:
    """Compare models on shared folds, and return the ``Results`` of each data set.

    Args:
        data: A path, a known data set's name, a ``Source``, a DataFrame, an array, a tensor or a ``Dataset``.
            For several data sets, a list or a mapping by name, with arrays as ``(X, y)`` or
            ``(X, y, groups)``.
        labels: Each sample's class, regression target or event indicator, or the label column's name.
        groups: Each sample's patient ID, or the patient column's name.
        networks: The networks to train with each method: a list, or a mapping to each one's settings.
        methods: The training methods, "conventional" or any swarm: a list, or a mapping to settings.
        models: Additional models, as a list or by name. Each is a recipe's settings, a ``Recipe`` or a
            scikit-learn estimator.
        shared: Settings for every network that accepts them, such as ``pca`` or ``population``.
        baselines: Add the default ELM, random search and the outcome's standard baseline models.
        reference: The name of one model to test against each other model.
        thresholds: With two classes or a horizon, additional decision thresholds to report.
        prevalence: The fraction of positives in the population for which PPV and NPV are reported.
        learning_curve: Also fit the first model on 25%, 50% and 75% of the training patients.
        scores: The columns that hold an existing clinical score. Each is compared as a model.
        horizon: For survival, a time at which the predicted risk is also scored.
        outcome: The outcome type, as in ``Source``. By default it is inferred from the labels.
        order: The grades of an ordinal outcome, the lowest first, as in ``Source``.
        time: Each sample's follow-up time, that column's name, or two columns of dates as "START,END".
        site: Each sample's site, or that column's name. Each site is then held out in turn.
        date: Each sample's date, or that column's name. The latest patients are then held out.
        split: Each sample's subset in a published split, that column's name, "folder" or "none".
        subgroups: The columns by whose levels the scores are also reported.
        positive: The positive class or the event, as in ``Source``.
        keep: The columns to use as features even if inference would exclude them.
        drop: The columns to exclude from the features.
        relatives: Whether near-duplicates share a group, as in ``Source``.
        images: The settings that turn images into features.
        external: An external test set, in any form that an entry of several data sets may take.
        folds: The number of folds in each repeat.
        repeats: The number of times that the data is split anew.
        holdout: The fraction of the samples to test in each repeat, instead of folds.
        seed: The seed of the splits.
        jobs: The number of folds to run in parallel; -1 uses all cores. By default it follows the workload.
        dask: The address of a Dask scheduler on whose cluster to run the folds.
        device: The device on which networks are trained.
        progress: Show the number of finished folds and the remaining time.
        out: The directory for the report, the results and the finished folds. An interrupted study resumes
            from it.
        overwrite: Replace a finished study in ``out``.
        data_settings: Other fields of ``Source``, such as ``features``, ``competing`` or ``dictionary``.
    """
    image_settings = ImageSettings(**images) if isinstance(images, dict) else images
    score_names = [scores] if isinstance(scores, str) else [str(name) for name in scores or []]
    load_datasets = partial(
        _load_datasets,
        data,
        labels,
        groups,
        score_names,
        outcome=outcome,
        order=order,
        time=time,
        site=site,
        date=date,
        split=split,
        subgroups=subgroups,
        positive=positive,
        keep=keep,
        drop=drop,
        relatives=relatives,
        settings=image_settings,
        **data_settings,
    )
    load_external = partial(_load_external, external, data, labels, groups, data_settings)
    sources = _list_sources(data)
    study_data = StudyData(
        dataset_count=len(sources),
        load_datasets=load_datasets,
        load_external=None if external is None else load_external,
        input_paths=[
            *_iter_input_paths([*sources, external, image_settings]),
            *find_input_paths(data_settings),
        ],
        listed_features=_get_column_list("features", sources[0], data_settings),
    )
    config = StudyConfig(
        data=study_data,
        comparison=Comparison(
            networks=networks, methods=methods, models=models, shared=shared, baselines=baselines
        ),
        splitting=Splitting(folds=folds, repeats=repeats, holdout=holdout, seed=seed),
        executor=ExecutorConfig(jobs=jobs, dask=dask, device=device, progress=progress),
        analysis=Analysis(
            reference=reference,
            thresholds=thresholds,
            prevalence=prevalence,
            learning_curve=learning_curve,
            scores=score_names or None,
            horizon=horizon,
        ),
        output_directory=out,
        overwrite=overwrite,
    )
    return run_study(config)


def _describe_conclusion(studies: list[Results]) -> str:
    """Return the ranking across data sets or else each one's verdict, followed by any reference test."""
    if ranking := rank_across_datasets(studies):
        sentences = [ranking.text]
        reference_comparison = compare_reference_across_datasets(studies)
    else:
        sentences = [results.verdict.text for results in studies]
        reference_comparison = studies[0].reference_comparison
    if reference_comparison is not None:
        sentences.append(reference_comparison.text)
    return " ".join(sentences)


def _is_array_tuple(data: Any) -> bool:
    """Return whether ``data`` is ``(X, y)`` or ``(X, y, groups)``."""
    return isinstance(data, tuple) and len(data) in (2, 3) and getattr(data[0], "ndim", 0) > 1


def _is_dataset_collection(data: Any) -> bool:
    """Return whether ``data`` holds data sets, rather than the rows or columns of one data set."""
    if not isinstance(data, Mapping | list | tuple) or not data:
        return False
    dataset_types = str | PathLike | Source | Samples | pd.DataFrame
    entries = data.values() if isinstance(data, Mapping) else data
    return all(isinstance(entry, dataset_types) or _is_array_tuple(entry) for entry in entries)


def _list_sources(data: Any) -> list[Any]:
    """Return one entry for each data set in ``data``."""
    if not _is_dataset_collection(data):
        return [data]
    return list(data.values() if isinstance(data, Mapping) else data)


def _iter_input_paths(sources: list[Any]) -> Iterator[Path]:
    """Yield the paths among ``sources``. Data in memory is not searched."""
    for source in sources:
        if isinstance(source, str | PathLike | Source | ImageSettings):
            yield from find_input_paths(source, include_directories=isinstance(source, str | PathLike))


def _load_dataset(data: Any, labels: Any, groups: Any, **options: Any) -> Samples:
    if _is_array_tuple(data):
        return as_samples(*data, **options)
    return as_samples(data, labels, groups, **options)


def _get_column_list(name: str, source: Any, options: Mapping[str, Any]) -> list[str | int]:
    """Return the setting ``name`` of ``options``, or else of ``source`` if that is a ``Source``."""
    columns = options.get(name)
    if columns is None:
        return getattr(source, name) if isinstance(source, Source) else []
    return [columns] if isinstance(columns, str | int) else list(columns)


def _load_datasets(
    data: Any, labels: Any, groups: Any, score_names: list[str], **options: Any
) -> list[Samples]:
    """Load each data set in ``data``, under a distinct name."""
    datasets = []
    for source in _list_sources(data):
        features, drop = (_get_column_list(name, source, options) for name in ("features", "drop"))
        score_options = include_score_columns(score_names, features, drop)
        datasets.append(_load_dataset(source, labels, groups, **options | score_options))
    if isinstance(data, Mapping) and _is_dataset_collection(data):
        return [replace(samples, name=str(name)) for name, samples in zip(data, datasets, strict=True)]
    has_duplicate_names = len({samples.name for samples in datasets}) < len(datasets)
    if has_duplicate_names:  # as with DataFrames, which all get the same default name
        return [
            replace(samples, name=f"{samples.name} {number}") for number, samples in enumerate(datasets, 1)
        ]
    return datasets


def _load_external(
    external: Any, data: Any, labels: Any, groups: Any, data_settings: Mapping[str, Any], training: Samples
) -> Samples:
    """Load the external test set with the schema and settings of the data set ``training``."""
    if isinstance(external, Samples):
        return external
    if isinstance(external, str | PathLike):
        training_source = data if isinstance(data, Source) else Source()
        external = derive_external_source(replace(training_source, **data_settings), external)
    label_column = labels if isinstance(labels, str | int) else None
    group_column = groups if isinstance(groups, str | int) else None
    is_file = isinstance(external, Source) and Path(external.path).is_file()
    has_columns = is_file or isinstance(external, pd.DataFrame) or training.schema.images is None
    subgroups = list(training.context.subgroups) if has_columns else []
    return _load_dataset(
        external,
        label_column,
        group_column,
        like=training.schema,
        extractor=training.extractor,
        relatives=training.groups_near_duplicates,
        subgroups=subgroups or None,
    )
