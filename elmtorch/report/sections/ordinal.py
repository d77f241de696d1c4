"""The report's content for ordered grades."""

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.metrics.ordinal import binarize_grades
from elmtorch.report.sections.base import OptionalBlocks, Sections
from elmtorch.report.sections.classes import ClassificationSections
from elmtorch.report.sections.probability_curves import create_indicator_charts


class OrdinalSections(ClassificationSections):
    """Grade counts, curves for each threshold, confusion matrices and the most confident errors."""

    variance_method = Sections.variance_method
    methods_text = (
        "Each network predicted one score, which a proportional odds model, fitted on held-out scores, "
        "converted to cumulative probabilities. The predicted grade was their median. Predictive values, "
        "calibration and the Brier score are means over the thresholds between grades."
    )
    test_loss_note = "Held-out errors are of the expected grade, standardized."

    def get_plotted_metrics(self, samples: Samples) -> list[str]:
        return ["c_index", "weighted_kappa", "log_loss"]

    def get_compared_metrics(self, samples: Samples) -> list[str]:
        return ["c_index", "mae"]

    def describe_task(self, samples: Samples) -> str:
        return f"{len(samples.schema.classes)} ordered grades"

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        samples = models[0].samples
        indicators = binarize_grades(samples.labels, len(samples.schema.classes))
        return [*create_indicator_charts(models[0], indicators, "cumulative")]

    def build_network_blocks(self, models_by_network: dict[str, list[ModelResults]]) -> OptionalBlocks:
        return []

    def compute_test_loss(self, model: ModelResults) -> float:
        test_indices, predictions = model.concatenate_predictions()
        grades = model.samples.labels
        residuals = (predictions["cumulative"].sum(axis=1) - grades[test_indices]) / grades.std()
        losses = np.abs(residuals) if model.settings["fitness"] == "mae" else np.square(residuals)
        return float(losses.mean())
