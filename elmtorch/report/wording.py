"""The phrases that depend on the outcome, shared by the command line and the HTML report."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from elmtorch.metrics.base import Predictions, format_number
from elmtorch.outcomes import Classes, Multilabel, Ordinal, Outcome, Regression, Survival
from elmtorch.outcomes.regression import INTERVAL_COVERAGE
from elmtorch.utils.errors import format_setting


@dataclass
class Wording[OutcomeT: Outcome]:
    """Generic phrases, which a subclass specializes for one outcome.

    Attributes:
        outcome: The outcome to describe.
        loss_name: The name of the loss that ``Outcome.losses`` computes.
        evidence_unit: The unit of ``Outcome.compute_evidence``, which labels a heat map.
        pooling_reason: Why a fold may not define every metric. It completes "Some folds ...".
    """

    outcome: OutcomeT

    loss_name: ClassVar[str] = "loss"
    evidence_unit: ClassVar[str] = "units of the output"
    pooling_reason: ClassVar[str] = "do not define every metric"

    def describe_metrics(self) -> str:
        """Return the note that is needed to interpret a table of metrics."""
        return ""

    def describe_prediction(self, predictions: Predictions) -> str:
        """Return the first row's prediction as a short phrase.

        Args:
            predictions: ``[rows, ...]`` named predictions.
        """
        return ", ".join(f"{name} {values[0]}" for name, values in self.outcome.columns(predictions).items())


class ClassificationWording(Wording[Classes]):
    loss_name = "log loss"
    evidence_unit = "log-odds"
    pooling_reason = "lack a class"

    def describe_metrics(self) -> str:
        outcome = self.outcome
        if outcome.positive is None:
            return "Sensitivity, specificity, F1 and AUC average each class against the rest."
        positive_name = outcome.positive_name
        if not outcome.positive_is_guess:
            return f"Sensitivity, specificity and F1 take {positive_name!r} as the positive class."
        negative_name = outcome.classes[1 - outcome.positive]
        return (
            f"The positive class {positive_name!r} is a guess; set it with {format_setting('positive')}. "
            f"Sensitivity is the recall of {positive_name!r}, and specificity the recall of "
            f"{negative_name!r}."
        )

    def describe_prediction(self, predictions: Predictions) -> str:
        class_index = predictions["predicted"][0]
        probability = predictions["probabilities"][0, class_index]
        return f"{self.outcome.classes[class_index]} (probability {probability:.2f})"


class OrdinalWording(ClassificationWording):
    evidence_unit = "log-odds of a higher grade"
    pooling_reason = "lack a grade"

    def describe_metrics(self) -> str:
        return (
            "Concordance is the fraction of pairs of different grades that are ranked correctly. Kappa has "
            "quadratic weights, and MAE is in grades."
        )


class MultilabelWording(Wording[Multilabel]):
    loss_name = "log loss"
    evidence_unit = "log-odds"
    pooling_reason = "lack a label"

    def describe_metrics(self) -> str:
        return (
            "Each score is a mean over the labels. Sensitivity, specificity and F1 are at a probability of "
            "one "
            "half."
        )

    def describe_prediction(self, predictions: Predictions) -> str:
        """Name the most probable label, which is the one that is explained."""
        probabilities = predictions["probabilities"][0]
        return f"{self.outcome.labels[probabilities.argmax()]} (probability {probabilities.max():.2f})"


class RegressionWording(Wording[Regression]):
    loss_name = "squared error"
    evidence_unit = "standard deviations of the label"
    pooling_reason = "have a constant label"

    def describe_metrics(self) -> str:
        return (
            "RMSE and MAE are in the label's unit. Coverage is the fraction of labels that lie within their "
            f"{INTERVAL_COVERAGE:.0%} prediction interval."
        )

    def describe_prediction(self, predictions: Predictions) -> str:
        predicted = format_number(predictions["predicted"].flat[0])
        low = format_number(predictions["low"].flat[0])
        high = format_number(predictions["high"].flat[0])
        return f"{predicted} ({low} to {high})"


class SurvivalWording(Wording[Survival]):
    loss_name = "integrated Brier score"
    evidence_unit = "log hazard ratio"
    pooling_reason = "lack an event"

    def describe_metrics(self) -> str:
        first_time = format_number(self.outcome.times[0])
        last_time = format_number(self.outcome.times[-1])
        concordance = "Wolbers's, for competing risks" if self.outcome.competing else "Harrell's"
        return (
            f"Concordance is {concordance}. The Brier score is averaged from time {first_time} to "
            f"{last_time}, "
            "or to the end of follow-up in the test fold; lower is better."
        )

    def describe_prediction(self, predictions: Predictions) -> str:
        prefix = "cause-specific " if self.outcome.competing else ""
        return f"{prefix}hazard ratio {format_number(np.exp(predictions['risk'][0]))}"


def get_wording(outcome: Outcome) -> Wording:
    """Return the phrases for an outcome. A subclass of a built-in outcome gets those of its parent.

    Args:
        outcome: The outcome to describe.
    """
    match outcome:
        case Ordinal():
            return OrdinalWording(outcome)
        case Classes():
            return ClassificationWording(outcome)
        case Multilabel():
            return MultilabelWording(outcome)
        case Regression():
            return RegressionWording(outcome)
        case Survival():
            return SurvivalWording(outcome)
    return Wording(outcome)
