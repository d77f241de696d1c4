"""The interface for the parts of the report that depend on the outcome."""

from math import nan

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.report.blocks import Block

OptionalBlocks = list[Block | None]  # None is a block that does not apply, and is omitted from the page


class Sections:
    """The outcome-specific content of a report. With these defaults it has only scores and the verdict.

    Attributes:
        variance_method: The method that estimates the variance of the primary metric on one test set.
        methods_text: Sentences for the methods section, on how predictions were made and scored.
        test_loss_note: A sentence for captions, on what ``compute_test_loss`` measures.
        secondary_metrics_title: The title of the table of ``Outcome.secondary_metrics``.
        secondary_metrics_note: Sentences for its caption, on how to read them.
    """

    variance_method = "the infinitesimal jackknife"
    methods_text = ""
    test_loss_note = ""
    secondary_metrics_title = "Predictive values and calibration"
    secondary_metrics_note = (
        "PPV and NPV hold at this data's prevalence. A calibration slope below 1 means overconfidence, and "
        "an "
        "intercept above 0 that risks are too low."
    )

    def get_plotted_metrics(self, samples: Samples) -> list[str]:
        """Return the names of the metrics to plot with their intervals, for the data set ``samples``."""
        return list(samples.outcome.metrics)[:3]

    def get_compared_metrics(self, samples: Samples) -> list[str]:
        """Return the names of the metrics whose relative improvement is tabulated for ``samples``."""
        return [samples.outcome.primary_metric_name]

    def get_stratum_names(self, samples: Samples) -> list[str]:
        """Return the names of the strata of ``samples``, which head the table of characteristics."""
        return samples.outcome.class_names

    def describe_task(self, samples: Samples) -> str:
        """Return a phrase about ``samples`` for the subtitle, such as "2 classes"."""
        return samples.outcome.name

    def summarize_labels(self, samples: Samples) -> str:
        """Return a phrase about the labels of ``samples`` for the methods text."""
        return samples.outcome.name

    def describe_methods(self, samples: Samples) -> str:
        """Return ``methods_text``, with any sentences that depend on the data set ``samples``."""
        return self.methods_text

    def build_label_blocks(self, samples: Samples) -> OptionalBlocks:
        """Build the blocks on the label distribution, for the section "Data".

        Args:
            samples: The data set.
        """
        return []

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        """Build the section "Curves".

        Args:
            models: The models, best first.
        """
        return []

    def build_threshold_blocks(self, models: list[ModelResults], thresholds: list[float]) -> OptionalBlocks:
        """Build the blocks that depend on decision thresholds, which end the section "Curves".

        Args:
            models: The models, best first.
            thresholds: The risks at which the user would act, if any were declared.
        """
        return []

    def build_network_blocks(self, models_by_network: dict[str, list[ModelResults]]) -> OptionalBlocks:
        """Build the charts of the section "Networks".

        Args:
            models_by_network: The models of each network, by panel title.
        """
        return []

    def build_error_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        """Build the section "Errors".

        Args:
            models: The models, best first.
        """
        return []

    def build_image_blocks(self, model: ModelResults) -> OptionalBlocks:
        """Build the blocks that show test images, for the section "Images".

        Args:
            model: The best model.
        """
        return []

    def compute_test_loss(self, model: ModelResults) -> float:
        """Compute, on the test folds, the built-in loss that a model's swarm minimized. NaN if unknown.

        Args:
            model: A model that was tuned by a swarm.
        """
        return nan
