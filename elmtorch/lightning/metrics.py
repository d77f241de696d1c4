"""Metrics over all batches of a validation or test epoch."""

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from elmtorch.classifier import Classifier


class EpochMetrics(Metric):
    """An accumulator of a model's outputs, because AUC and concordance cannot be averaged over batches.

    Args:
        classifier: The model to score.
    """

    outputs: list[Tensor]
    labels: list[Tensor]

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(sync_on_compute=False)  # every rank scores all rows
        self.classifier = classifier
        self.add_state("outputs", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Add one batch.

        Args:
            features: ``[rows, columns]``.
            labels: The encoded label of each row.
        """
        device = self.classifier.support.device
        self.outputs.append(self.classifier.from_features(features.to(device)))
        self.labels.append(labels)

    def compute(self) -> dict[str, float]:
        """Return the outcome's metrics and the mean ``loss``, by name."""
        outcome = self.classifier.outcome
        labels = dim_zero_cat(self.labels).numpy(force=True)
        tensors = outcome.answer(dim_zero_cat(self.outputs), self.classifier.calibration)
        predictions = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        mean_loss = float(outcome.losses(labels, predictions).mean())
        return outcome.compute_metrics(labels, predictions) | {"loss": mean_loss}
