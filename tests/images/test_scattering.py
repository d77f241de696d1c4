"""The scattering extractor, against SciPy and its invariances, and in a saved or exported model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import elmtorch
from elmtorch import InputError
from elmtorch.data import Source, load_samples
from elmtorch.data.images import write_phantoms
from elmtorch.io import save_model
from elmtorch.training import fit
from elmtorch.transforms import ImageSettings, Scattering, build_extractor

# Offsets in the feature vector.
QUANTILES = slice(32, 64)
FINEST_STATISTICS = slice(272, 284)  # mean, maximum and standard deviation of each of 4 orientations
FINEST_GRIDS = slice(284, 348)
LUMA_FEATURE_COUNT = 1292


def generate_noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def generate_grating(angle_degrees, wavelength, size=64):
    rows, columns = np.mgrid[:size, :size]
    angle = np.radians(angle_degrees)
    phases = 2 * np.pi * (columns * np.cos(angle) + rows * np.sin(angle)) / wavelength
    return torch.tensor(0.5 + 0.4 * np.cos(phases), dtype=torch.float32)[None]


def test_first_order_equals_scipy_correlation_with_morlet_wavelet():
    image = generate_noise(1, 32, 32)
    rows, columns = np.mgrid[-3:4, -3:4]
    envelope = np.exp(-(columns**2 + (rows / 1.4) ** 2) / (2 * 1.5**2))
    wave = np.exp(0.5j * np.pi * columns)
    wavelet = envelope / envelope.sum() * (wave - np.average(wave, weights=envelope))
    modulus = np.abs(ndimage.correlate(image[0].double().numpy(), wavelet, mode="nearest"))[1::2, 1::2]

    amplitudes = Scattering(32)(image).exp() - 1e-3
    expected_statistics = [modulus.mean(), modulus.max(), modulus.std()]
    np.testing.assert_allclose(amplitudes[FINEST_STATISTICS][:3], expected_statistics, atol=1e-5)
    expected_grid = modulus.reshape(4, 4, 4, 4).mean(axis=(1, 3)).ravel()
    np.testing.assert_allclose(amplitudes[FINEST_GRIDS][:16], expected_grid, atol=1e-5)


def test_quantiles_of_a_ramp_are_evenly_spaced():
    ramp = torch.linspace(0, 1, 128).expand(1, 128, 128)
    np.testing.assert_allclose(Scattering()(ramp)[QUANTILES], (np.arange(32) + 0.5) / 32, atol=0.015)


@pytest.mark.parametrize("orientation_index", range(4))
def test_grating_excites_the_filter_of_its_orientation(orientation_index):
    features = Scattering(64)(generate_grating(45 * orientation_index, wavelength=4))
    assert features[FINEST_STATISTICS][::3].argmax() == orientation_index


def test_shifted_texture_is_nearer_than_rotated_texture():
    texture = generate_grating(0, wavelength=8, size=68)
    views = [texture[:, :64, :64], texture[:, :64, 4:], texture[:, :64, :64].mT]
    original, shifted, rotated = Scattering(64)(torch.stack(views))
    assert (shifted - original).norm() < 0.25 * (rotated - original).norm()


def test_colour_changes_only_the_chroma_features():
    grey = 0.25 + generate_noise(1, 40, 40) / 2
    tint = torch.tensor([0.114, 0, -0.299])[:, None, None] * generate_noise(1, 40, 40, seed=1) / 2
    scattering = Scattering()
    assert scattering(grey).equal(scattering(grey.expand(3, -1, -1)))
    differences = (scattering(grey + tint) - scattering(grey)).abs()
    assert differences[:LUMA_FEATURE_COUNT].max() < 1e-2 < differences[LUMA_FEATURE_COUNT:].mean()


@settings(max_examples=8)
@given(st.integers(16, 70), st.integers(1, 50), st.sampled_from([1, 3]), st.integers(1, 3))
def test_features_are_finite_and_independent_of_the_batch(size, height, channel_count, orientations):
    volumes = generate_noise(2, 2, channel_count, height, 23)
    volumes[0, 0] = 0
    scattering = Scattering(size, orientations)
    features = scattering(volumes)
    assert features.isfinite().all()
    torch.testing.assert_close(features[1, 0], scattering(volumes[1, 0]), atol=1e-4, rtol=0)


def test_gradient_is_finite_in_blank_regions():
    image = torch.zeros(3, 32, 32)
    image[:, 4:8, 4:8] = 1
    image.requires_grad_()
    Scattering(32)(image).sum().backward()
    assert image.grad.isfinite().all() and image.grad.any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: Scattering(8), "size must be at least 16; got 8"),
        (lambda: Scattering(orientations=0), "orientations must be at least 1; got 0"),
        (lambda: Scattering()(255 * generate_noise(1, 8, 8)), r"Pixel values must be in \[0, 1\]"),
        (lambda: Scattering()(generate_noise(4, 8, 8)), "Expected 1 or 3 channels"),
        (lambda: build_extractor(ImageSettings(backbone="scattering", weights="a.pt")), "has no weights"),
        (lambda: build_extractor(ImageSettings(backbone="scatering")), "Did you mean 'scattering'"),
    ],
)
def test_invalid_argument_is_rejected(function, message):
    with pytest.raises(InputError, match=message):
        function()


@pytest.mark.parametrize(
    "suffix", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("pt2", "onnx"))]
)
def test_saved_or_exported_model_predicts_from_pixels(suffix, tmp_path):
    write_phantoms(tmp_path / "scans", 16)
    images = ImageSettings(backbone="scattering", size=36)
    samples = load_samples(Source(path=str(tmp_path / "scans"), images=images))
    rows = samples.training_rows(np.arange(len(samples)))
    classifier = fit(elmtorch.Recipe(), rows, samples.schema, samples.extractor)
    model = elmtorch.load(save_model(classifier, tmp_path / "model.pt"))
    probabilities = model.predict_proba(samples.files[0][0]).to_numpy()
    np.testing.assert_allclose(probabilities, classifier.from_features(samples.features[:1]), atol=1e-4)
    if suffix == "onnx":
        pytest.importorskip("onnxruntime")
    if suffix:
        assert model.export(tmp_path / f"model.{suffix}") < 1e-3
