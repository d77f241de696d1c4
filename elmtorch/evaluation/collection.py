"""Collection of finished folds into the ``Results`` of one data set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from elmtorch.evaluation.config import StudyConfig
from elmtorch.evaluation.fold_plan import DatasetPlan
from elmtorch.evaluation.fold_runner import FoldFailure
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.patient_level import aggregate_by_patient
from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.search_summary import list_budget_warnings, list_search_warnings
from elmtorch.utils.errors import InputError
from elmtorch.utils.serialization import to_json_types

MAX_WARNINGS_PER_MODEL = 3  # a warning that contains numbers may differ in every fold


def collect_results(
    plan: DatasetPlan, fold_results: Mapping[str, FoldResult | FoldFailure], config: StudyConfig
) -> Results:
    """Group the finished jobs of one data set by model.

    Args:
        plan: The data set and its jobs.
        fold_results: The result of every job, by key.
        config: The settings of the study.

    Raises:
        InputError: If every model failed.
    """
    models: dict[str, ModelResults] = {}
    learning_curve: dict[float, ModelResults] = {}
    failures: dict[str, FoldFailure] = {}
    for jobs in plan.jobs_by_model:
        model = jobs[0].model
        job_results = [fold_results[job.key] for job in jobs]
        folds = [result for result in job_results if isinstance(result, FoldResult)]
        if len(folds) < len(jobs):
            failures[model.name] = next(result for result in job_results if isinstance(result, FoldFailure))
        elif model.training_fraction is None:
            models[model.name] = _build_model_results(plan, model, folds)
        else:
            learning_curve[model.training_fraction] = _build_model_results(plan, model, folds)
    if not models:
        raise _build_failure_error(plan.samples.name, failures)

    first_model_name = plan.jobs_by_model[0][0].model.name
    if learning_curve and first_model_name in models:
        learning_curve[1.0] = models[first_model_name]
    results = Results(
        samples=plan.samples,
        splitting=config.splitting,
        splits=plan.splits,
        models=models,
        failures={name: failure.message for name, failure in failures.items()},
        external=plan.external,
        warnings=plan.warnings + _list_model_warnings(list(models.values())),
        data_hash=plan.data_hash,
        versions=plan.versions,
        device=config.executor.device,
        analysis=config.analysis,
        learning_curve=learning_curve,
    )
    return replace(results, by_patient=aggregate_by_patient(results))


def _build_model_results(plan: DatasetPlan, model: ModelSpec, folds: list[FoldResult]) -> ModelResults:
    model_results = ModelResults(
        name=model.name,
        settings=model.to_dict(),
        samples=plan.samples,
        splits=plan.splits,
        folds=folds[: len(plan.splits)],
        sweep_point=to_json_types(model.sweep_point),
        sweep_name=model.sweep_name,
    )
    if plan.external is None or model.training_fraction is not None:
        return model_results
    external_fold = folds[-1]
    external_scores = plan.samples.outcome.compute_metrics(plan.external.labels, external_fold.predictions)
    return replace(model_results, external=external_fold, external_scores=external_scores)


def _build_failure_error(dataset_name: str, failures: Mapping[str, FoldFailure]) -> InputError:
    """Report the first of ``failures``, with its traceback as a note."""
    model_name, failure = next(iter(failures.items()))
    other_models = ", as did every other model" if len(failures) > 1 else ""
    error = InputError(f"{model_name} failed on {dataset_name}{other_models}. {failure.message}")
    error.add_note(failure.traceback)
    return error


def _list_model_warnings(models: Sequence[ModelResults]) -> list[str]:
    warnings = list_budget_warnings(models) + list_search_warnings(models)
    for model in models:
        fold_counts = Counter(warning for fold in model.folds for warning in fold.warnings)
        for warning, fold_count in fold_counts.most_common(MAX_WARNINGS_PER_MODEL):
            warnings.append(f"{model.name} warned in {fold_count} of {len(model.folds)} folds: {warning}")
    return warnings
