"""The image transforms, against OpenCV, PyWavelets and Pillow."""

import cv2
import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from elmtorch import InputError
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.transforms import CLAHE, DWT, Backbone, Grey, ImageSettings, Resize, build_extractor


def generate_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def convert_to_tensor(image):
    """Convert a uint8 ``[H, W]`` array to ``[1, H, W]`` floats in [0, 1]."""
    return torch.from_numpy(image)[None] / 255


@given(
    height=st.integers(20, 256),
    width=st.integers(20, 256),
    clip_limit=st.sampled_from([0.5, 2.0, 40.0]),
    tiles=st.integers(2, 8),
)
def test_clahe_matches_opencv_within_one_level(height, width, clip_limit, tiles):
    image = cv2.resize(generate_phantom(height), (width, height))
    actual = CLAHE(clip_limit, tiles)(convert_to_tensor(image))[0].numpy() * 255
    expected = cv2.createCLAHE(clip_limit, (tiles, tiles)).apply(image)
    assert np.abs(actual - expected).max() <= 1.01


def test_clahe_is_invariant_to_rounding_error():
    image = Resize(64)(convert_to_tensor(generate_phantom(0)))
    assert torch.equal(CLAHE()(image + 1e-6), CLAHE()(image - 1e-6))


@given(
    wavelet=st.sampled_from(["haar", "db3", "sym4", "bior2.2"]),
    level=st.integers(1, 3),
    width=st.integers(64, 90),
    bands=st.sampled_from(["approximation", "coarsest", "all"]),
)
def test_dwt_matches_pywavelets(wavelet, level, width, bands):
    image = generate_noise(1, 67, width).double()
    coefficients = pywt.wavedec2(image[0].numpy(), wavelet, level=level)
    stop = {"approximation": 1, "coarsest": 2, "all": None}[bands]
    expected, _ = pywt.coeffs_to_array(coefficients[:stop])
    np.testing.assert_allclose(DWT(wavelet, level, bands)(image)[0], expected, atol=1e-10)


def test_grey_and_resize_match_pillow():
    rgb = (generate_noise(3, 90, 70) * 255).byte()
    expected = Image.fromarray(rgb.permute(1, 2, 0).numpy()).convert("L").resize((32, 32), Image.BILINEAR)
    actual = Resize(32)(Grey()(rgb / 255))[0] * 255
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1.5)


@pytest.mark.parametrize(
    "transform",
    [Grey(), Resize(20), CLAHE(), DWT(), Backbone(nn.Conv2d(3, 2, 8, 8), 16)],
    ids=lambda transform: type(transform).__name__,
)
def test_transform_is_batch_invariant_preserves_input_and_rejects_uint8(transform):
    images = generate_noise(2, 2, 3, 33, 40)
    original_images = images.clone()
    torch.testing.assert_close(transform(images)[1, 0], transform(images[1, 0]))
    assert torch.equal(images, original_images)
    with pytest.raises(InputError, match="float images"):
        transform(images.byte())


def test_torchvision_compose_matches_wavelet_extractor():
    image = generate_phantom(1)
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), Grey(), Resize(256), CLAHE(), DWT()]
    actual = v2.Compose(steps)(Image.fromarray(image))
    expected = build_extractor(ImageSettings())(convert_to_tensor(image)[None])
    assert expected.shape == (1, 1024)
    torch.testing.assert_close(actual.flatten(), expected[0], atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_extractor",
    [
        lambda: build_extractor(ImageSettings(size=100, wavelet="db2", bands="coarsest")),
        lambda: Backbone(nn.Conv2d(3, 2, 8, 8), 32),
    ],
    ids=["wavelet", "backbone"],
)
@pytest.mark.slow
def test_exported_extractor_accepts_any_batch_size(create_extractor, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    extractor = create_extractor()
    images = torch.stack(
        [convert_to_tensor(generate_phantom(seed)[:, 4:-4]).expand(3, -1, -1) for seed in range(5)]
    )
    program = torch.export.export(extractor, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in images[:1], images:
        expected = extractor(batch)
        torch.testing.assert_close(program.module()(batch), expected)
        (onnx_features,) = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        np.testing.assert_allclose(onnx_features, expected, atol=0.02)
        assert np.abs(onnx_features - expected.numpy()).mean() < 1e-4


@pytest.mark.parametrize(
    ("name", "feature_count"), [("squeezenet1_1", 512), ("mobilenet_v3_small", 1024), ("test_vit", 64)]
)
def test_named_backbone_rebuilds_offline_and_stays_frozen(name, feature_count):
    settings = ImageSettings(backbone=name, size=64)
    rng_state = torch.get_rng_state()
    original = build_extractor(settings, pretrained=False)
    rebuilt = build_extractor(settings, pretrained=False)
    assert torch.equal(torch.get_rng_state(), rng_state)

    rebuilt.load_state_dict(original.state_dict())
    rebuilt.train()
    grey_images = generate_noise(2, 1, 50, 40)
    expected = original(grey_images)
    assert expected.shape == (2, feature_count)
    torch.testing.assert_close(rebuilt(grey_images.expand(-1, 3, -1, -1)), expected)
    assert not any(parameter.requires_grad for parameter in rebuilt.parameters())
    assert not any(module.training for module in rebuilt.backbone.modules())


def test_backbone_normalises_input_and_leaves_custom_module_unchanged():
    module = nn.Sequential(nn.BatchNorm2d(1, eps=1e-9), nn.AdaptiveAvgPool2d(1))
    features = Backbone(module, 16, mean=[0.5], std=[0.25])(torch.ones(3, 20, 20))
    assert features.item() == pytest.approx((1 - 0.5) / 0.25)
    assert module.training
    assert module[0].weight.requires_grad


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wavelet": "har"}, "Did you mean 'haar'"),
        ({"backbone": "resnet_18"}, "Did you mean 'resnet18'"),
        ({"size": 0}, "size must be"),
        ({"slices": "centre"}, "Unknown slices"),
        ({"window": [40]}, "^window is"),
        ({"ct_window": [40, 0]}, "^ct_window is"),
        ({"clahe": -1}, "clip limit"),
    ],
)
def test_invalid_image_setting_is_named_in_error(settings, message):
    with pytest.raises(InputError, match=message):
        build_extractor(ImageSettings(**settings))
