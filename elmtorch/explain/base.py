"""Limits and checks that the explanation methods share."""

from elmtorch.classifier import Classifier
from elmtorch.utils.errors import InputError

MAX_BATCH_VALUE_COUNT = 2**21  # elements in one batch of perturbed inputs: 16 MiB in float64


def validate_tabular_model(classifier: Classifier) -> None:
    """Raise an ``InputError`` if ``classifier`` takes images."""
    if classifier.extractor is not None:
        raise InputError("This model takes images, not a table. Explain it with a heat map.")
