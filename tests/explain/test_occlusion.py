import numpy as np
import pytest
import torch
from torch import nn

from elmtorch import ELMClassifier, InputError
from elmtorch.explain import column_importance, heat_map
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.training import Recipe, fit
from elmtorch.transforms import Backbone, ImageSettings, build_extractor

IMAGE_SIZE = 64


def generate_scans(lesion_centers, generator):
    """Generate noisy discs, each with a bright lesion unless its center is None."""
    y, x = torch.meshgrid(torch.arange(IMAGE_SIZE), torch.arange(IMAGE_SIZE), indexing="ij")
    is_inside_disc = (y - 32) ** 2 + (x - 32) ** 2 < 900
    noise = torch.rand(len(lesion_centers), 1, IMAGE_SIZE, IMAGE_SIZE, generator=generator)
    images = torch.where(is_inside_disc, 0.4 + 0.1 * noise, 0)
    for image, center in zip(images, lesion_centers, strict=True):
        if center is not None:
            image[0, (y - center[0]) ** 2 + (x - center[1]) ** 2 < 25] = 0.95
    return images


def create_default_extractor():
    return build_extractor(ImageSettings(size=IMAGE_SIZE))


def create_small_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Backbone(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)), size=32)


@pytest.fixture(scope="module", params=[create_default_extractor, create_small_backbone])
def classifier(request):
    generator = torch.Generator().manual_seed(0)
    extractor = request.param()
    labels = torch.arange(200) % 2
    centers = [torch.randint(16, 48, [2], generator=generator) if label else None for label in labels]
    rows = Rows(extractor(generate_scans(centers, generator)), labels)
    return fit(Recipe(), rows, Schema(outcome=Classes(classes=["normal", "lesion"], positive=1)), extractor)


def test_heat_map_peaks_at_the_lesion_and_is_negated_for_the_other_class(classifier):
    generator = torch.Generator().manual_seed(1)
    for center in [(20, 42), (40, 24)]:
        image = generate_scans([center], generator)[0]
        heat = heat_map(classifier, image)
        assert heat.shape == (IMAGE_SIZE, IMAGE_SIZE)
        peak = divmod(int(heat.argmax()), IMAGE_SIZE)
        assert np.hypot(*np.subtract(peak, center)) <= 5
    torch.testing.assert_close(heat_map(classifier, image, "normal"), -heat)


def test_heat_map_with_a_misspelled_class_suggests_the_nearest(classifier):
    with pytest.raises(InputError, match="Did you mean 'lesion'"):
        heat_map(classifier, torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE), "lesoin")


def test_column_importance_rejects_an_image_model(classifier):
    with pytest.raises(InputError, match="heat map"):
        column_importance(classifier, torch.zeros(4, len(classifier.support)), torch.arange(4) % 2)


def test_heat_map_rejects_a_tabular_model():
    features = np.random.default_rng(0).normal(size=(30, 3))
    model = ELMClassifier(hidden=4, ridge=0.0).fit(features, np.arange(30) % 2)
    with pytest.raises(InputError, match="takes a table"):
        heat_map(model.model_, torch.zeros(1, 32, 32))
