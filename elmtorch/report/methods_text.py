"""The methods section of a paper, generated from the settings that a study used."""

from dataclasses import fields
from typing import Any

from elmtorch import __version__
from elmtorch.data.samples import Samples
from elmtorch.evaluation.inner_splits import INNER_FOLD_COUNT
from elmtorch.evaluation.protocol import count_excluded_samples, describe_protocol
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.search_summary import describe_search_statuses
from elmtorch.evaluation.statistics.verdict import format_name_list
from elmtorch.functional.losses import LOSSES, resolve_loss_name
from elmtorch.networks import NETWORKS
from elmtorch.report.formatting import TIMES_SIGN, format_count, format_settings
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.statistics_text import describe_inference
from elmtorch.report.wording import get_wording
from elmtorch.swarms import SWARMS
from elmtorch.training.config import Recipe
from elmtorch.training.plan import TrainingPlan, resolve_plan
from elmtorch.utils.references import Reference

DISTILLATION_FITNESS_TITLE = "Squared gap to the default ELM"

_MAX_LISTED_COLUMNS = 30  # the data dictionary lists all of them
# A reader would take these baselines for the unpenalized models of the same name.
_COX_CLAUSE = (
    ", a ridge-penalized Cox model with Efron's handling of ties, whose penalty was chosen by the "
    "cross-validated partial likelihood in inner folds, and in which an excess of d standard deviations "
    "over a column's training range counted as log(1 + d)"
)
_PENALTY_CLAUSES = {
    "elmtorch.evaluation.cox.CoxRegression": _COX_CLAUSE,
    "elmtorch.evaluation.cox.ScoreCoxRegression": f"{_COX_CLAUSE}, with no covariate in any competing hazard",
    "sklearn.linear_model.LogisticRegressionCV": ", with a penalty that was chosen in inner folds",
}
_RECIPE_DEFAULTS = {field.name: field.default for field in fields(Recipe)}
# These settings are not listed as "name = value", because other phrases or the model's name convey them.
_UNLISTED_SETTINGS = {
    "only",
    "features",
    "network",
    "swarm",
    "population",
    "iterations",
    "fitness",
    "validation",
    "tune",
}


def create_methods_paragraphs(results: Results) -> list[str]:
    """Return three paragraphs: on the data and its splits, on the models, and on the statistics.

    Args:
        results: The results on one data set.
    """
    paragraphs = [_describe_data(results), _describe_models(results), _describe_statistics(results)]
    return [" ".join(sentences) for sentences in paragraphs]


def get_fitness_title(settings: dict[str, Any]) -> str:
    """Return the name of the quantity that a model's swarm minimizes.

    Args:
        settings: ``ModelResults.settings`` of a network.
    """
    if _resolve_training_plan(settings).strategy == "distillation":
        return DISTILLATION_FITNESS_TITLE
    loss_name = resolve_loss_name(settings["fitness"])
    return LOSSES[loss_name].title if loss_name in LOSSES else f"Function {loss_name}"


def describe_fitness_rows(settings: dict[str, Any]) -> str:
    """Return a phrase for the rows on which a model's swarm evaluates its fitness.

    Args:
        settings: ``ModelResults.settings`` of a network.
    """
    plan = _resolve_training_plan(settings)
    validation = plan.recipe.validation
    if not isinstance(validation, str):
        return f"an inner hold-out of {validation:.0%}"
    if validation == "train" or plan.readout == "iterative" or plan.strategy == "distillation":
        return "the training rows"
    return "the training rows, by leave-one-out"


def _resolve_training_plan(settings: dict[str, Any]) -> TrainingPlan:
    recipe_fields = {name: value for name, value in settings.items() if name in _RECIPE_DEFAULTS}
    swarm = recipe_fields.get("swarm")
    # A Reference is not validated, so a user-defined swarm class need not be importable.
    recipe_fields["swarm"] = Reference(swarm) if swarm else None
    return resolve_plan(Recipe(**recipe_fields))


def _format_full_list(names: list[str]) -> str:
    return format_name_list(names, max_count=len(names))


# The paragraph on the data


def _describe_data(results: Results) -> list[str]:
    samples = results.samples
    label_summary = get_outcome_sections(results.outcome).summarize_labels(samples)
    sentences = [f"The data set {samples.name} contained {len(samples):,} samples ({label_summary})."]
    sentences += _describe_inputs(samples)
    excluded_counts = count_excluded_samples(results)
    if excluded_counts:
        exclusions = [f"{reason.lower()}, n = {count:,}" for reason, count in excluded_counts.items()]
        sentences.append(f"Excluded: {'; '.join(exclusions)}.")
    if results.development is not None:
        return [
            *sentences,
            f"Each model was fitted on {results.development.description}, and tested once on these samples, "
            "with no change to its imputation, scaling, calibration or decision threshold.",
        ]
    protocol = describe_protocol(results)
    has_random_splits = samples.context.sites is None and samples.context.dates is None
    if has_random_splits and not samples.has_fixed_split:
        protocol += f" (seed {results.splitting.seed})"
    sentences.append(f"Models were tested by {protocol}, split by {samples.unit}.")
    sentences.append("Imputation, scaling, calibration and all tuning used only each split's training set.")
    return sentences


def _describe_inputs(samples: Samples) -> list[str]:
    schema = samples.schema
    input_count = samples.features.shape[1]
    if schema.images is None:
        sentences = [f"Each had {format_count(input_count, 'input column')}."]
    else:
        image_features = format_count(input_count - len(schema.columns), "feature")
        sentences = [f"{_describe_image_pipeline(schema.images)}, giving {image_features}."]
    if schema.is_fused:
        column_list = format_name_list(schema.sources, max_count=_MAX_LISTED_COLUMNS)
        sentences.append(f"These were concatenated with the columns {column_list}.")
    if schema.dictionary.pools_slices:
        sentences.append("The features of a volume or series were averaged over its selected slices.")
    if samples.augmented is not None:
        copy_count = samples.augmented.shape[1]
        sentences.append(f"Augmented copies of the training images were added ({copy_count} of each).")
    return sentences


def _describe_image_pipeline(image_fields: dict[str, Any]) -> str:
    # Imported here, because a study on a table does not need the image libraries.
    from elmtorch.transforms.extractor import CUSTOM_BACKBONE, DINOV2, SCATTERING, ImageSettings

    settings = ImageSettings(**image_fields)
    if settings.backbone == CUSTOM_BACKBONE:
        return "Images were passed through a frozen network"
    preprocessing = f"resized to {settings.resolved_size} {TIMES_SIGN} {settings.resolved_size} pixels"
    if settings.clip_limit:
        preprocessing += f", equalized by CLAHE (clip limit {settings.clip_limit:g})"
    if settings.backbone == DINOV2:
        extraction = (
            "passed through the frozen, pretrained DINOv2-small, taking the class token and the mean, "
            "maximum and standard deviation of the patch tokens from blocks 6, 9 and 12"
        )
    elif settings.backbone == SCATTERING:
        extraction = (
            "described by a second-order wavelet scattering transform with fixed Morlet filters (Bruna and "
            "Mallat, 2013), and by their intensity and color distributions"
        )
    elif settings.backbone_name:
        extraction = f"passed through the frozen, pretrained network {settings.backbone}"
    else:
        wavelet = f"{settings.level}-level {settings.wavelet} wavelet"
        extraction = f"decomposed by a {wavelet} (bands: {settings.bands})"
    return f"Images were {preprocessing} and {extraction}"


# The paragraph on the models


def _describe_models(results: Results) -> list[str]:
    models = list(results.compared_models.values())
    network_models = [model for model in models if "estimator" not in model.settings]
    shared_settings = _find_shared_settings(network_models)
    sentences = [
        *_merge_predicates({model.name: _describe_learner(model, shared_settings) for model in models}),
        *_merge_predicates({model.name: _describe_columns(model) for model in models}),
        *_merge_predicates({model.name: _describe_search(model) for model in models}),
        *_merge_predicates({model.name: _describe_tuning(model) for model in models}),
    ]
    if shared_settings:
        sentences.append(f"Every network had {format_settings(shared_settings)}.")
    if len(network_models) < len(models):
        sentences.append(
            "For the other estimators, numeric columns were imputed by the median and standardized, and "
            "categorical columns were one-hot encoded."
        )
    outcome_methods = get_outcome_sections(results.outcome).describe_methods(results.samples)
    if outcome_methods:
        sentences.append(outcome_methods)
    return sentences


def _merge_predicates(predicate_by_model: dict[str, str | None]) -> list[str]:
    """Return one sentence for each distinct predicate, with all the models that share it as its subject."""
    models_by_predicate: dict[str, list[str]] = {}
    for model_name, predicate in predicate_by_model.items():
        if predicate is not None:
            models_by_predicate.setdefault(predicate, []).append(model_name)
    return [f"{_format_full_list(names)} {predicate}." for predicate, names in models_by_predicate.items()]


def _get_fixed_settings(model: ModelResults) -> dict[str, Any]:
    """Return the settings that were not tuned in inner folds."""
    tuning_grid = model.settings.get("tune", {})
    return {name: value for name, value in model.settings.items() if name not in tuning_grid}


def _get_non_default_settings(model: ModelResults) -> dict[str, Any]:
    return {
        name: value
        for name, value in _get_fixed_settings(model).items()
        if name not in _UNLISTED_SETTINGS and value != _RECIPE_DEFAULTS.get(name)
    }


def _find_shared_settings(models: list[ModelResults]) -> dict[str, Any]:
    """Return the non-default settings that all models have in common, if there are at least two models."""
    if len(models) < 2:
        return {}
    first_settings, *other_settings = map(_get_non_default_settings, models)
    return {
        name: value
        for name, value in first_settings.items()
        if all(settings.get(name) == value for settings in other_settings)
    }


def _describe_learner(model: ModelResults, shared_settings: dict[str, Any]) -> str:
    if "estimator" in model.settings:
        estimator_path = model.settings["estimator"]
        return f"used {estimator_path}{_PENALTY_CLAUSES.get(estimator_path, '')}"
    network_class = NETWORKS.get(_get_fixed_settings(model).get("network", ""))
    predicate = f"used {getattr(network_class, 'title', 'a network')}"
    specific_settings = {
        name: value for name, value in _get_non_default_settings(model).items() if name not in shared_settings
    }
    if specific_settings:
        predicate += f" ({format_settings(specific_settings)})"
    return predicate + _describe_plan(_resolve_training_plan(model.settings))


def _describe_columns(model: ModelResults) -> str | None:
    if "score" in model.settings:
        return (
            "had only an existing clinical score as input, as log-odds if it was a probability, so that its "
            "direction and its calibration were fitted on the training set"
        )
    features = model.settings.get("features")
    excluded_names = [name for name in model.samples.schema.sources if features and name not in features]
    if not features or not excluded_names:
        return None
    if len(excluded_names) < len(features):
        return f"had every column as input except {format_name_list(excluded_names, _MAX_LISTED_COLUMNS)}"
    return f"had as input only {format_name_list(features, _MAX_LISTED_COLUMNS)}"


def _describe_plan(plan: TrainingPlan) -> str:
    """Return the clause that follows the network's name, with its leading punctuation."""
    if plan.strategy == "stacking":
        return (
            ": direct links, layers of random sine nodes and, given 20 patients and at most 32 classes, "
            "regression trees, stacked by non-negative least squares on held-out scores within the "
            "training set"
        )
    if plan.strategy == "distillation":
        return " with direct links, to which nodes were added one at a time"
    if plan.strategy == "gradient_descent":
        return ", trained by gradient descent with momentum"
    if plan.readout == "ridge" and plan.recipe.ridge is None:
        return ", with ridge penalties weighted by their leave-one-out squared error"
    return ""


def _describe_search(model: ModelResults) -> str | None:
    settings = _get_fixed_settings(model)
    swarm = settings.get("swarm")
    if not swarm:
        return None
    # vars() ignores an inherited title, which would name the parent of a user-defined swarm.
    swarm_title = vars(SWARMS[swarm]).get("title", swarm) if swarm in SWARMS else swarm
    budget: dict[str, Any] = {
        name: settings[name] for name in ("population", "iterations") if name in settings
    }
    predicate = f"had weights tuned by {swarm_title} ({format_settings(budget)})"
    if {"fitness", "validation", "network"} <= settings.keys():
        fitness_title = get_fitness_title(settings)
        inline_title = fitness_title[0].lower() + fitness_title[1:]
        predicate += f", minimizing the {inline_title} on {describe_fitness_rows(settings)}"
        if fitness_title == DISTILLATION_FITNESS_TITLE:
            predicate += " (with synthetic rows if the inputs outnumbered them)"
    statuses = describe_search_statuses(model.folds)
    if statuses:
        predicate += f"; the search {'; it '.join(statuses.values())}"
    return predicate


def _describe_tuning(model: ModelResults) -> str | None:
    tuned_names = list(model.settings.get("tune", {}))
    if not tuned_names:
        return None
    loss_name = get_wording(model.samples.outcome).loss_name
    return f"had {_format_full_list(tuned_names)} chosen by {loss_name} in {INNER_FOLD_COUNT} inner folds"


# The paragraph on the statistics


def _describe_statistics(results: Results) -> list[str]:
    sentences = describe_inference(results)
    sentences.append("Tests were two-sided, at the 5% level.")
    if results.reference_comparison is not None:
        sentences.append(
            f"{results.reference_comparison.reference} was also tested against each other model, with Holm's "
            "correction over those tests."
        )
    if results.analysis.prevalence is not None:
        sentences.append(
            f"Operating points give PPV and NPV at a prevalence of {results.analysis.prevalence:g}, with the "
            "adjusted logit interval of Mercaldo, Lau and Zhou (2007) at the effective sample sizes, "
            "extended to their standard logit interval on the side of the estimate."
        )
    if results.external is not None:
        sentences.append(
            f"Each model was then fitted on all samples, and validated on the external set "
            f"{results.external.name} "
            f"({len(results.external):,} samples)."
        )
    if results.by_patient is not None:
        sentences.append("Each patient's prediction was the mean over their images, and was scored once.")
    sentences.append(
        f"Other settings were the defaults of elmtorch {__version__}, or are in the table of settings."
    )
    return sentences
