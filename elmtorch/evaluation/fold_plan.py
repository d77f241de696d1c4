"""The splits of one data set, and the jobs that fit each model on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from elmtorch.data.samples import Samples
from elmtorch.data.text import normalize_names
from elmtorch.evaluation.clinical_scores import list_missing_score_warnings
from elmtorch.evaluation.config import StudyConfig
from elmtorch.evaluation.external import exclude_training_overlap
from elmtorch.evaluation.feature_views import (
    build_modality_ablations,
    find_feature_columns,
    resolve_model_features,
    select_model_features,
)
from elmtorch.evaluation.fold_cache import (
    compute_data_hash,
    compute_fold_key,
    compute_model_hash,
    get_library_versions,
)
from elmtorch.evaluation.fold_runner import FoldJob, WorkerDataset
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.splits import Split

LEARNING_CURVE_FRACTIONS = (0.25, 0.5, 0.75)


@dataclass(kw_only=True)
class DatasetPlan:
    """The work of a study on one data set.

    Attributes:
        samples: The data set.
        splits: The splits, which all models share.
        external: The external test set, without the samples that overlap ``samples``.
        warnings: Warnings about the external test set.
        data_hash: The hash of ``samples``.
        versions: The versions of Python and of the libraries that affect the results.
        jobs_by_model: For each model, one job for each split, followed by any job for the external test set.
    """

    samples: Samples
    splits: list[Split]
    external: Samples | None
    warnings: list[str]
    data_hash: str
    versions: dict[str, str]
    jobs_by_model: list[list[FoldJob]]

    @property
    def models(self) -> list[ModelSpec]:
        """Every model that is fitted, in order."""
        return [jobs[0].model for jobs in self.jobs_by_model]


def plan_dataset(
    samples: Samples, external: Samples | None, models: Sequence[ModelSpec], config: StudyConfig
) -> DatasetPlan:
    """Split a data set, and list the jobs of every model.

    Args:
        samples: The data set.
        external: The external test set, or None.
        models: The requested models. Modality ablations and learning curve points are added to them.
        config: The settings of the study.
    """
    splits = samples.splits(config.splitting)
    warnings: list[str] = []
    if external is not None:
        external, warnings = exclude_training_overlap(external, samples)
    score_names = find_feature_columns(config.analysis.scores or [], samples)
    warnings += list_missing_score_warnings(score_names, [samples, external])
    listed_keys = set(normalize_names([str(name) for name in config.data.listed_features]))
    score_keys = normalize_names(score_names)
    withheld_names = [
        name for name, key in zip(score_names, score_keys, strict=True) if key not in listed_keys
    ]
    models = [resolve_model_features(model, samples, withheld_names) for model in models]
    models += build_modality_ablations(models[0], samples)
    if config.analysis.learning_curve:
        models += _build_learning_curve_models(models[0])

    device = config.executor.device
    versions = get_library_versions()
    data_hash = compute_data_hash(samples)
    external_hash = "" if external is None else compute_data_hash(external)
    worker_datasets = _build_worker_datasets(samples, external, models, device)
    jobs_by_model = []
    for model, dataset in zip(models, worker_datasets, strict=True):
        key_prefix = f"{versions} {device} {data_hash} {samples.name!r} {compute_model_hash(model)}"
        jobs = [FoldJob(compute_fold_key(key_prefix, split), dataset, model, split) for split in splits]
        if external is not None and model.training_fraction is None:
            jobs.append(FoldJob(compute_fold_key(key_prefix + external_hash, None), dataset, model, None))
        jobs_by_model.append(jobs)
    return DatasetPlan(
        samples=samples,
        splits=splits,
        external=external,
        warnings=warnings,
        data_hash=data_hash,
        versions=versions,
        jobs_by_model=jobs_by_model,
    )


def _build_learning_curve_models(model: ModelSpec) -> list[ModelSpec]:
    return [
        replace(model, name=f"{model.name} on {fraction:.0%}", training_fraction=fraction)
        for fraction in LEARNING_CURVE_FRACTIONS
    ]


def _build_worker_datasets(
    samples: Samples, external: Samples | None, models: Sequence[ModelSpec], device: str
) -> list[WorkerDataset]:
    """Return the data of each model. Models that use the same features share one object."""
    datasets_by_view: dict[str, WorkerDataset] = {}
    datasets = []
    for model in models:
        view_key = f"{model.image_settings} {model.modality} {model.features}"
        if view_key not in datasets_by_view:
            external_features = None if external is None else select_model_features(external, model).features
            model_samples = select_model_features(samples, model)
            datasets_by_view[view_key] = WorkerDataset.from_samples(model_samples, external_features, device)
        datasets.append(datasets_by_view[view_key])
    return datasets
