"""Pixels outside [0, 1] raise an error, or give NaN in a graph, which cannot raise."""

import numpy as np
import pytest
import torch
from torch import nn

from elmtorch import InputError, Recipe
from elmtorch.data import as_samples
from elmtorch.io.export import ExportWrapper
from elmtorch.predictor import Predictor
from elmtorch.training import fit
from elmtorch.transforms import CLAHE, Backbone, ImageSettings

PIXELS = torch.rand(20, 3, 24, 24, generator=torch.Generator().manual_seed(0))
INVALID_PIXELS = {
    "0 to 255": PIXELS * 255,
    "normalised": (PIXELS - 0.5) / 0.5,
    "uint8": (PIXELS * 255).byte(),
    "NaN": PIXELS.where(PIXELS < 0.99, torch.nan),
}


def fit_image_model(pixels, extractor=None, **image_settings):
    settings = ImageSettings(cache=False, **image_settings)
    samples = as_samples(pixels, ["a", "b"] * 10, extractor=extractor, settings=settings)
    rows = samples.training_rows(np.arange(len(pixels)))
    return fit(Recipe(hidden=4), rows, samples.schema, samples.extractor)


@pytest.fixture(scope="module")
def classifier():
    return fit_image_model(PIXELS, size=32, clahe=0)


@pytest.mark.parametrize("case_name", INVALID_PIXELS)
def test_invalid_pixels_raise(classifier, case_name):
    pixels = INVALID_PIXELS[case_name]
    for function in classifier, classifier.features, CLAHE(), Backbone(nn.Identity(), 8, mean=[0.5]):
        with pytest.raises(InputError, match=r"\[0, 1\]"):
            function(pixels)
    with pytest.raises(InputError):
        Predictor(classifier).heat_map(pixels[0])


def test_range_check_accepts_bicubic_overshoot_under_vmap(classifier):
    resized = nn.functional.interpolate(PIXELS[:2].round(), scale_factor=2, mode="bicubic")
    assert resized.max() > 1.1
    torch.testing.assert_close(torch.vmap(classifier)(resized[None])[0], classifier(resized))


def test_exported_graph_returns_nan_for_invalid_image_only(classifier):
    batch = torch.stack([PIXELS[0], PIXELS[1] * 255])
    exported_wrapper = torch.export.export(ExportWrapper(classifier), (batch,)).module()
    exported_classifier = torch.export.export(classifier, (batch,)).module()
    wrapper_probabilities, predicted, is_outlier = exported_wrapper(batch)
    assert predicted[1] == -1
    assert is_outlier[1]
    for probabilities in wrapper_probabilities, exported_classifier(batch):
        torch.testing.assert_close(probabilities[:1], classifier(batch[:1]))
        assert probabilities[1].isnan().all()


def test_custom_extractor_accepts_normalised_floats_and_rejects_uint8():
    pixels = INVALID_PIXELS["normalised"]
    model = fit_image_model(pixels, Backbone(nn.MaxPool2d(8), 24))
    assert model(pixels).isfinite().all()
    with pytest.raises(InputError, match="uint8"):
        model(INVALID_PIXELS["uint8"])
