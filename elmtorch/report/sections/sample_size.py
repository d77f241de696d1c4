"""The section "Sample size": Riley's criteria, for developing a model and for validating one."""

from collections.abc import Callable
from functools import partial
from math import ceil, expm1, isfinite
from typing import NamedTuple

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.associations import count_parameters, select_candidate_columns
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import sample_size
from elmtorch.functional.cox import PartialLikelihood
from elmtorch.metrics.survival import EVENT
from elmtorch.outcomes import Regression, Survival
from elmtorch.report.blocks import TextBlock
from elmtorch.report.formatting import format_count, format_integer, format_score
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MIN_R2_FRACTION = 0.01  # of the maximum; as R² approaches 0, the required size grows without bound
_MAX_R2_FRACTION = 0.99  # the criteria are undefined for a perfect model
# Customary widths of 95% intervals, in calculations of the size of a validation.
_TARGET_WIDTHS = {
    "auc": 0.1,
    "c_index": 0.1,
    "horizon_auc": 0.1,
    "r2": 0.1,
    "calibration_slope": 0.3,
    "observed_expected_ratio": 0.2,
}


class _Criteria(NamedTuple):
    """Riley's criteria for one data set.

    Attributes:
        compute_sizes: Maps an anticipated R² to the size that each criterion requires.
        max_r2: The R² of a perfect model.
        held_out_r2: The R² of the best model's test predictions.
        assumptions: A phrase for the other inputs.
    """

    compute_sizes: Callable[[float], dict[str, int]]
    max_r2: float
    held_out_r2: float
    assumptions: str


def build_sample_size_section(results: Results) -> OptionalBlocks:
    """Build the section. For development it needs a table, and a binary, continuous or survival outcome.

    Args:
        results: The results on one data set.
    """
    if results.development is not None:
        return _build_validation_blocks(results.by_patient or results, results.ranked_names[0])
    if results.samples.schema.images is not None:  # image features are not a regression's parameters
        return []
    parameter_count = count_parameters(select_candidate_columns(results))
    best_model = results.models[results.ranked_names[0]]
    criteria = _create_criteria(best_model, parameter_count) if parameter_count else None
    return [] if criteria is None else _build_development_blocks(best_model, criteria, parameter_count)


def _build_development_blocks(
    model: ModelResults, criteria: _Criteria, parameter_count: int
) -> OptionalBlocks:
    r2_by_title = {"Default": sample_size.DEFAULT_R2_FRACTION * criteria.max_r2}
    if _MIN_R2_FRACTION <= criteria.held_out_r2 / criteria.max_r2 <= _MAX_R2_FRACTION:
        r2_by_title["Held-out"] = criteria.held_out_r2
    patient_count = _count_patients(model.samples)
    sentences = [f"There are {patient_count:,} patients for {format_count(parameter_count, 'parameter')}."]
    sources = {
        "Default": "the default R² for planning",
        "Held-out": f"the R² of the test predictions of {model.name}",
    }
    size_columns = []
    for title, r2 in r2_by_title.items():
        sizes = criteria.compute_sizes(r2)
        required_count = max(sizes.values())
        conclusion = "met" if patient_count >= required_count else "not met"
        sentences.append(
            f"At {sources[title]} ({format_score(r2)}), Riley's criteria require {required_count:,} "
            f"patients, "
            f"and are {conclusion}."
        )
        size_columns.append(
            ReportColumn(f"Patients at {title.lower()} R²", [*sizes.values(), required_count], format_integer)
        )
    caption = (
        f"After Riley et al. (2019, 2020), for {criteria.assumptions}. The default R² is "
        f"{sample_size.DEFAULT_R2_FRACTION:.0%} of the maximum. A held-out R² is known only afterwards, so "
        f"it "
        "checks a study and does not justify its design. The criteria are for an unpenalized regression with "
        "one parameter for each numeric column or further category; a more flexible model may need many more "
        "patients."
    )
    columns = [ReportColumn("Criterion", [*sizes, "All criteria"]), *size_columns]
    return [
        TextBlock("prose", "", [" ".join(sentences)]),
        ReportTable("sample_size", "Patients needed to develop a model", columns, caption),
    ]


def _create_criteria(model: ModelResults, parameter_count: int) -> _Criteria | None:
    samples = model.samples
    labels = samples.labels
    if isinstance(samples.outcome, Regression):
        variation = float(labels.std(ddof=1) / labels.mean()) if labels.min() >= 0 < labels.max() else None
        compute_sizes = partial(
            sample_size.compute_continuous_sample_sizes, parameter_count, variation_coefficient=variation
        )
        assumptions = f"a mean of {labels.mean():.4g} and a standard deviation of {labels.std(ddof=1):.4g}"
        return _Criteria(compute_sizes, 1, model.scores["r2"], assumptions)
    if isinstance(samples.outcome, Survival):
        event_fraction = float(np.mean(labels[:, 1] == EVENT))
        mean_follow_up = float(labels[:, 0].mean())
        horizon = samples.outcome.horizon or mean_follow_up
        compute_sizes = partial(
            sample_size.compute_survival_sample_sizes,
            parameter_count,
            event_fraction=event_fraction,
            mean_follow_up=mean_follow_up,
            horizon=horizon,
        )
        max_r2 = sample_size.compute_survival_max_r2(event_fraction)
        assumptions = (
            f"events in {event_fraction:.1%} of the samples, a mean follow-up of {mean_follow_up:,.5g} and "
            f"the risk at {horizon:,.5g}. R² is Cox and Snell's, with a maximum of {format_score(max_r2)}"
        )
        return _Criteria(compute_sizes, max_r2, _compute_survival_r2(model), assumptions)
    if samples.schema.positive is None:
        return None
    prevalence = float(np.mean(labels == samples.schema.positive))
    compute_sizes = partial(sample_size.compute_binary_sample_sizes, parameter_count, prevalence=prevalence)
    max_r2 = sample_size.compute_binary_max_r2(prevalence)
    # 1 - max_r2 is exp(-2 x the log loss of predicting the prevalence).
    held_out_r2 = 1 - (1 - max_r2) * np.exp(2 * model.scores["log_loss"])
    assumptions = (
        f"a prevalence of {prevalence:.1%}. R² is Cox and Snell's, with a maximum of {format_score(max_r2)}"
    )
    return _Criteria(compute_sizes, max_r2, float(held_out_r2), assumptions)


def _compute_survival_r2(model: ModelResults) -> float:
    """Return the Cox-Snell R² of the test predictions, from a partial likelihood within each split."""
    log_likelihood_ratio = 0.0
    for split, fold in zip(model.splits, model.folds, strict=True):
        times, statuses = model.samples.labels[split.test].T
        likelihood = PartialLikelihood(times, (statuses == EVENT).astype(float), np.ones(len(times)))
        null_loss, _ = likelihood.evaluate(np.zeros(len(times)))
        log_likelihood_ratio += null_loss - likelihood.evaluate(fold.predictions["risk"].astype(float))[0]
    row_count = sum(len(split.test) for split in model.splits)
    return -expm1(-2 * max(log_likelihood_ratio, 0) / row_count)


def _build_validation_blocks(results: Results, model_name: str) -> OptionalBlocks:
    patient_count = _count_patients(results.samples)
    rows = []
    for name, target_width in _TARGET_WIDTHS.items():
        if name in results.metrics:
            _, low, high = results.interval(model_name, name)
            if isfinite(width := high - low) and width > 0:
                required_count = ceil(patient_count * (width / target_width) ** 2)
                rows.append((results.metrics[name].title, width, target_width, required_count))
    if not rows:
        return []
    titles, widths, target_widths, required_counts = zip(*rows, strict=True)
    conclusion = "met" if patient_count >= max(required_counts) else "not met"
    sentence = (
        f"There are {patient_count:,} test patients. The precision targets require about "
        f"{max(required_counts):,}, and are {conclusion}."
    )
    columns = [
        ReportColumn("Measure", titles),
        ReportColumn("Interval width", widths, format_score),
        ReportColumn("Target width", target_widths, "{:g}".format),
        ReportColumn("Patients", required_counts, format_integer),
    ]
    caption = (
        f"A validation is large enough if its 95% intervals are narrow (Riley et al., 2021). The widths are "
        f"those of {model_name}, and are extrapolated with the inverse square root of the number of "
        f"patients. "
        "The targets are customary; a clinical question may need others."
    )
    return [
        TextBlock("prose", "", [sentence]),
        ReportTable("sample_size", "Patients needed to validate a model", columns, caption),
    ]


def _count_patients(samples: Samples) -> int:
    """Count the groups, unless they were declared: such a group may hold many patients."""
    if samples.declared_groups is None:
        return len(np.unique(samples.groups))
    return len(set(samples.patients)) if samples.patients else len(samples)
