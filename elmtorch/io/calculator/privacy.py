"""Which models a calculator can hold. The page is made to be passed on, and anyone can read its weights."""

import torch

from elmtorch.classifier import Classifier
from elmtorch.networks import RBFN
from elmtorch.rows import compute_clamp_bounds
from elmtorch.shift import Profile
from elmtorch.transforms import Narrow, UnitRange
from elmtorch.utils.errors import InputError


def validate_calculator_model(classifier: Classifier) -> None:
    """Raise ``InputError`` unless the model takes only named columns, and stores no training row.

    Args:
        classifier: The model.
    """
    if classifier.extractor is not None or classifier.schema.images is not None:
        raise InputError(
            "A calculator takes the columns of a table, but this model takes images or has a feature "
            "extractor. Export it as a .pt2 or .onnx file instead."
        )
    if not classifier.schema.columns:
        raise InputError("A calculator needs named columns, but this model's schema has none.")
    risk = classifier.describe_privacy_risk()
    if any(isinstance(step, Narrow) and step.directions.ndim > 1 for step in classifier.preprocessing):
        risk = "This model of format 2 stores a projection that spans its training rows"
    if risk:
        raise InputError(
            f"{risk}, and a calculator must hold no patient data. Fit the default ELM instead, with "
            "pca unset."
        )


def describe_disclosures(classifier: Classifier) -> list[str]:
    """Return a sentence for each way in which the weights may reveal the values of individual patients.

    Args:
        classifier: A model that ``validate_calculator_model`` accepts.
    """
    disclosures = []
    if any(isinstance(module, RBFN) for module in classifier.network.modules()):
        disclosures.append("An RBFN's center can lie close to the row of one unusual training patient.")
    if _has_exact_extremes(classifier):
        disclosures.append("The weights imply each column's exact minimum and maximum in the training data.")
    if _predates_profile(classifier) and any(column.categories for column in classifier.schema.columns):
        disclosures.append(
            "The model is of an earlier format, and may name a category that few patients had."
        )
    return disclosures


def _predates_profile(classifier: Classifier) -> bool:
    """Return whether the model is of formats 1 to 3, which store no rounded ranges."""
    return Profile.from_buffers(classifier.calibration) is None


def _has_exact_extremes(classifier: Classifier) -> bool:
    """Return whether the page would hold more precise extremes than the rounded ones of the profile."""
    profile = classifier.profile
    if profile is None or _predates_profile(classifier):
        return True
    if any(isinstance(step, UnitRange) for step in classifier.preprocessing):
        return True
    if len(classifier.trend) == 0:  # the graph then does not read the span
        return False
    rounded_ranges = torch.stack([torch.tensor(profile.minimum), torch.tensor(profile.maximum)])
    rounded_span = compute_clamp_bounds(rounded_ranges, classifier.span[0].isfinite())
    return not torch.allclose(classifier.span, rounded_span, rtol=1e-12, atol=0)
