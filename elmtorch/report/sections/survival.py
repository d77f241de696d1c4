"""The report's content for survival analysis."""

import numpy as np
import torch
from scipy.stats import rankdata

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.metrics.base import format_number
from elmtorch.metrics.survival import (
    CENSORED,
    COMPETING,
    EVENT,
    estimate_cumulative_incidence,
    estimate_kaplan_meier,
    find_median_time,
)
from elmtorch.outcomes import Survival
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.survival import RISK_GROUP_NAMES, RiskGroup, plot_risk_groups
from elmtorch.report.formatting import format_count, format_integer, format_percent
from elmtorch.report.sections.base import OptionalBlocks, Sections
from elmtorch.report.sections.horizon import MAX_PLOTTED_MODELS, build_horizon_blocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_TABULATED_TIMES = 5  # as in the usual table of numbers at risk
_COMPETING_METHODS_TEXT = (
    "The event and the competing event each had a cause-specific hazard, fitted in that way, and the two "
    "were "
    "combined into the event's cumulative incidence. The Brier score is of that incidence. Concordance "
    "was adapted: it compares the incidence at the last prediction time, and counts a patient with a "
    "competing event as event-free "
    "forever (Wolbers et al., 2009)."
)
_HORIZON_METHODS_TEXT = (
    "The AUC at {horizon:,.12g} is cumulative/dynamic, weighted by the inverse probability of censoring (Uno "
    "et al., 2007); its controls were the patients who were event-free at that time{controls}. Observed "
    "risks "
    "are {estimator} estimates, and the expected risk is the mean prediction. Net benefit follows Vickers et "
    "al. (2008). The calibration plot and the decision curves use each sample's first test prediction, and "
    "infinitesimal jackknife variances summed by patient, with Wilson's form for observed risks."
)


class SurvivalSections(Sections):
    """The follow-up table, observed curves by predicted risk, and the analyses at a horizon."""

    methods_text = (
        "Closed-form ridge readouts maximized Cox's penalized partial likelihood, with Efron's handling of "
        "ties; other networks were fitted to martingale residuals or to such a readout's scores. Each "
        "model's slope and baseline hazard were fitted to held-out risks within the training set. "
        "Concordance is Harrell's, and the Brier score was weighted by the test set's Kaplan-Meier estimate "
        "of censoring and averaged over the times that its follow-up reached."
    )
    test_loss_note = "Squared errors are of the risk, against the scaled martingale residual."
    secondary_metrics_title = "Calibration at the horizon"
    secondary_metrics_note = (
        "The expected risk is the mean prediction. A ratio below 1 means that predicted risks are too high."
    )

    def get_stratum_names(self, samples: Samples) -> list[str]:
        return ["Censored or competing" if _get_outcome(samples).competing else "Censored", "Event"]

    def describe_task(self, samples: Samples) -> str:
        _, statuses = samples.labels.T
        description = format_count(int((statuses == EVENT).sum()), "event")
        if _get_outcome(samples).competing:
            description += f" and {format_count(int((statuses == COMPETING).sum()), 'competing event')}"
        return description

    def describe_methods(self, samples: Samples) -> str:
        outcome = _get_outcome(samples)
        sentences = [self.methods_text]
        if outcome.competing:
            sentences.append(_COMPETING_METHODS_TEXT)
        if outcome.horizon is not None:
            sentences.append(
                _HORIZON_METHODS_TEXT.format(
                    horizon=outcome.horizon,
                    controls=", or with an earlier competing event" if outcome.competing else "",
                    estimator=_get_estimator_name(outcome),
                )
            )
        return " ".join(sentences)

    def summarize_labels(self, samples: Samples) -> str:
        times, _ = samples.labels.T
        return f"{self.describe_task(samples)}, followed for up to {format_number(times.max())}"

    def build_label_blocks(self, samples: Samples) -> OptionalBlocks:
        times, statuses = samples.labels.T
        columns = [
            ReportColumn("Events", [int((statuses == EVENT).sum())], format_integer),
            ReportColumn("Censored", [int((statuses == CENSORED).sum())], format_integer),
        ]
        if _get_outcome(samples).competing:  # the event's incidence may never reach one half
            columns.insert(1, ReportColumn("Competing", [int((statuses == COMPETING).sum())], format_integer))
            method = "reverse Kaplan-Meier"
        else:
            median_survival = find_median_time(*estimate_kaplan_meier(times, statuses))
            columns.append(ReportColumn("Median survival", [median_survival], format_number))
            method = "Kaplan-Meier and reverse Kaplan-Meier"
        median_follow_up = find_median_time(*estimate_kaplan_meier(times, statuses, for_censoring=True))
        columns.append(ReportColumn("Median follow-up", [median_follow_up], format_number))
        caption = f"By {method}. A dash means that the median was not reached."
        return [ReportTable("follow_up", "Follow-up", columns, caption)]

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        best_model = models[0]
        outcome = _get_outcome(best_model.samples)
        groups_by_model = {model.name: _split_by_risk(model) for model in models[:MAX_PLOTTED_MODELS]}
        estimator_name = _get_estimator_name(outcome)
        quantity = "cumulative incidence" if outcome.competing else "survival"
        caption = (
            f"Lines: {estimator_name} curves of held-out samples, each from the first split that tested it. "
            f"Markers: their mean predicted {quantity}, which lies on the line if the model is calibrated."
        )
        figure = plot_risk_groups(groups_by_model, outcome.times, is_incidence=bool(outcome.competing))
        chart_name = "cumulative_incidence" if outcome.competing else "kaplan_meier"
        return [
            Chart(chart_name, f"{quantity.capitalize()} by predicted risk", figure, caption),
            _create_at_risk_table(best_model.name, groups_by_model[best_model.name], outcome),
        ]

    def build_threshold_blocks(self, models: list[ModelResults], thresholds: list[float]) -> OptionalBlocks:
        outcome = _get_outcome(models[0].samples)
        if outcome.horizon is None:
            return []
        return build_horizon_blocks(models, _get_estimator_name(outcome), thresholds)

    def compute_test_loss(self, model: ModelResults) -> float:
        outcome = _get_outcome(model.samples)
        if outcome.competing:  # the loss includes the competing event's output, which is not a prediction
            return np.nan
        labels = torch.tensor(model.samples.labels)
        targets = outcome.compute_targets(labels, labels.new_ones(len(labels)))[:, 0]
        test_indices, predictions = model.concatenate_predictions()
        return float(np.mean((predictions["risk"] - targets[test_indices]) ** 2))


def _get_outcome(samples: Samples) -> Survival:
    assert isinstance(samples.outcome, Survival)
    return samples.outcome


def _get_estimator_name(outcome: Survival) -> str:
    return "Aalen-Johansen" if outcome.competing else "Kaplan-Meier"


def _split_by_risk(model: ModelResults) -> list[RiskGroup]:
    """Assign each sample to a tertile of the risks in the first split that tested it. Omit empty tertiles."""
    outcome = _get_outcome(model.samples)
    test_indices, predictions = model.concatenate_predictions()
    _, first_occurrences = np.unique(test_indices, return_index=True)
    risk_quantiles = np.concatenate(
        [_compute_quantiles(outcome.get_ranking(fold.predictions)) for fold in model.folds]
    )
    tertiles = (len(RISK_GROUP_NAMES) * risk_quantiles[first_occurrences]).astype(int)
    predicted = predictions["incidence" if outcome.competing else "survival"]
    estimate_curve = estimate_cumulative_incidence if outcome.competing else estimate_kaplan_meier
    initial_value = 0 if outcome.competing else 1
    groups = []
    for tertile, name in enumerate(RISK_GROUP_NAMES):
        rows = first_occurrences[tertiles == tertile]
        if len(rows):
            times, statuses = model.samples.labels[test_indices[rows]].T
            step_times, observed = estimate_curve(times, statuses)
            is_defined_later = (statuses[times == times.max()] != CENSORED).all()
            groups.append(
                RiskGroup(
                    name=name,
                    follow_up_times=times,
                    step_times=np.r_[0, step_times],
                    observed=np.r_[initial_value, observed],
                    predicted=predicted[rows].mean(axis=0),
                    ends_in_censoring=not is_defined_later,
                )
            )
    return groups


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the midrank of each value, scaled to lie between 0 and 1."""
    return (rankdata(values) - 0.5) / len(values)


def _create_at_risk_table(model_name: str, groups: list[RiskGroup], outcome: Survival) -> ReportTable:
    time_indices = np.unique(np.linspace(0, len(outcome.times) - 1, _MAX_TABULATED_TIMES).astype(int))
    rows = []
    for group in groups:
        initial_value = float(group.observed[0])
        rows.append((group.name, 0.0, len(group.follow_up_times), initial_value, initial_value))
        for time_index in time_indices:
            time = outcome.times[time_index]
            at_risk_count = int((group.follow_up_times >= time).sum())
            observed = float(group.observed[group.step_times.searchsorted(time, "right") - 1])
            if at_risk_count == 0 and group.ends_in_censoring:
                observed = np.nan
            rows.append((group.name, time, at_risk_count, observed, group.predicted[time_index]))
    names, row_times, at_risk_counts, observed_values, predicted_values = zip(*rows, strict=True)
    columns = [
        ReportColumn("Group", names),
        ReportColumn("Time", row_times, format_number),
        ReportColumn("At risk", at_risk_counts, format_integer),
        ReportColumn("Observed", observed_values, format_percent),
        ReportColumn("Predicted", predicted_values, format_percent),
    ]
    caption = "The values of the first panel's curves."
    return ReportTable("at_risk", f"Numbers at risk under {model_name}", columns, caption, is_collapsed=True)
