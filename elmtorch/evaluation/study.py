"""The one entry point through which the Python interface and the command line run a study."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.clinical_scores import build_score_models
from elmtorch.evaluation.collection import collect_results
from elmtorch.evaluation.config import Analysis, ExecutorConfig, StudyConfig
from elmtorch.evaluation.executor import execute_jobs
from elmtorch.evaluation.external import create_external_schema
from elmtorch.evaluation.fold_cache import FoldCache
from elmtorch.evaluation.fold_plan import DatasetPlan, plan_dataset
from elmtorch.evaluation.fold_runner import FoldFailure, FoldJob
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.output import (
    MODEL_PATTERNS,
    REPORT_PATTERNS,
    RESULT_PATTERNS,
    open_study_output,
    reserve_study_files,
    start_study,
)
from elmtorch.evaluation.progress import show_progress
from elmtorch.evaluation.records import FoldResult
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.saved_models import list_model_files, remove_stale_models, save_validated_models
from elmtorch.evaluation.serialization import save_results
from elmtorch.utils.errors import InputError, validate_choice

_STUDY_PATTERNS = (*RESULT_PATTERNS, *REPORT_PATTERNS, *MODEL_PATTERNS)


def run_study(
    config: StudyConfig, on_results: Callable[[list[Results]], None] | None = None
) -> list[Results]:
    """Load the data, fit every model on the same splits of each data set, and write the output files.

    Args:
        config: The settings of the study.
        on_results: Called with the results before the report is written, which takes several seconds.

    Returns:
        The results of each data set.
    """
    data = config.data
    has_external = data.load_external is not None
    with ExitStack() as stack:
        output = None
        if config.output_directory is not None:
            output = stack.enter_context(
                open_study_output(
                    config.output_directory, config.overwrite, data.input_paths, _STUDY_PATTERNS
                )
            )
            reserve_study_files(output, data.dataset_count, has_external)

        plans = _plan_study(config)
        dataset_names = [plan.samples.name for plan in plans]
        if output is not None and has_external:
            output.reserve(*list_model_files(plans[0].models).values())
        cache = None if output is None else start_study(output, dataset_names, has_external)
        job_lists = [jobs for plan in plans for jobs in plan.jobs_by_model]
        fold_results = _run_pending_folds(job_lists, config.executor, cache)
        studies = [collect_results(plan, fold_results, config) for plan in plans]

        if on_results is not None:
            on_results(studies)
        if output is not None:
            from elmtorch.report import write_report  # matplotlib is slow to import

            if has_external:
                save_validated_models(studies[0], plans[0].models, output.directory)
            remove_stale_models(output)
            write_report(studies, output.directory)
            save_results(studies, output.directory)  # last, because it marks the study as finished
    return studies


def _plan_study(config: StudyConfig) -> list[DatasetPlan]:
    """Load and validate the data, and list the jobs of each data set."""
    datasets = list(map(config.analysis.apply_horizon, config.data.load_datasets()))
    if not datasets:
        raise InputError("A study needs at least one data set; got none.")
    external = None
    if config.data.load_external is not None:
        external = config.data.load_external(replace(datasets[0], schema=create_external_schema(datasets[0])))
        external = config.analysis.apply_horizon(external)
    outcome_type = type(datasets[0].outcome)
    models = config.comparison.build_model_specs(outcome_type)
    models += build_score_models(config.analysis.scores or [], outcome_type)
    _validate_datasets(datasets, has_external=external is not None)
    _validate_models(models, datasets)
    _validate_analysis(config.analysis, models, datasets)
    plans = [plan_dataset(samples, external, models, config) for samples in datasets]
    if config.analysis.horizon is not None:
        for plan in plans:  # in a split by date, the tested patients have the shortest follow-up
            test_samples = plan.samples.select_rows(np.concatenate([split.test for split in plan.splits]))
            config.analysis.apply_horizon(
                replace(test_samples, name=f"the test samples of {test_samples.name}")
            )
    return plans


def _validate_datasets(datasets: Sequence[Samples], has_external: bool) -> None:
    if has_external and len(datasets) > 1:
        raise InputError(f"An external test set requires exactly one data set; got {len(datasets)}.")
    for name, count in Counter(samples.name for samples in datasets).items():
        if count > 1:
            raise InputError(f"{count} data sets are named {name!r}. Give each a distinct name.")
    dataset_by_outcome = {samples.outcome.name: samples.name for samples in datasets}
    if len(dataset_by_outcome) > 1:
        examples = ", ".join(f"{name} has {outcome!r}" for outcome, name in dataset_by_outcome.items())
        raise InputError(f"The data sets of one study must have the same outcome type, but {examples}.")
    for samples in datasets:
        samples.raise_for_questions()


def _validate_models(models: Sequence[ModelSpec], datasets: Sequence[Samples]) -> None:
    for samples in datasets:
        for model in models:
            model.validate_outcome(samples.outcome)
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise InputError(f"{count} models are named {name!r}. Give each a distinct name under models.")


def _validate_analysis(analysis: Analysis, models: Sequence[ModelSpec], datasets: Sequence[Samples]) -> None:
    if analysis.reference is not None:
        candidate_names = [model.name for model in models if not model.sweep_point]
        validate_choice("reference model", analysis.reference, candidate_names)
    for samples in datasets:
        analysis.validate(samples.outcome)


def _run_pending_folds(
    job_lists: list[list[FoldJob]], executor: ExecutorConfig, cache: FoldCache | None
) -> dict[str, FoldResult | FoldFailure]:
    """Return the result of every job by key, running those that are not cached.

    Each list has the jobs of one model on one data set. After a failure, the rest of that list is skipped and
    gets the same failure.
    """
    sibling_jobs_by_key = {job.key: jobs for jobs in job_lists for job in jobs}
    # The cache holds no models, so a resumed study repeats each fit that it saves.
    cacheable_keys = {job.key for job in chain(*job_lists) if job.split or not job.model.has_model_file}
    results: dict[str, FoldResult | FoldFailure] = {}
    if cache is not None:
        results = {key: fold for key in cacheable_keys if (fold := cache.load(key))}

    def is_pending(job: FoldJob) -> bool:
        return job.key not in results

    with (
        show_progress(len(sibling_jobs_by_key), len(results), executor.progress) as advance_progress,
        closing(execute_jobs(job_lists, executor, is_pending)) as finished_batches,
    ):
        for key, result in chain.from_iterable(batch.items() for batch in finished_batches):
            previous_count = len(results)
            if isinstance(result, FoldFailure):
                for job in sibling_jobs_by_key[key]:
                    results.setdefault(job.key, result)
            else:
                results.setdefault(key, result)
                if cache is not None and key in cacheable_keys:
                    cache.save(key, result)
            advance_progress(len(results) - previous_count)
    return results
