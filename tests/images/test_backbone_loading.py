"""Loading named backbones, against a temporary hub cache and a mocked hub client."""

import sys

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from timm.models import _hub
from torchvision import models

from elmtorch import InputError
from elmtorch.transforms import Backbone
from elmtorch.transforms.backbone import DINOV2_REVISION

DINOV2_REPOSITORY = "timm/vit_small_patch14_dinov2.lvd142m"


@pytest.fixture(autouse=True)
def download_requests(tmp_path, monkeypatch):
    """The arguments of each attempted download, all of which fail."""
    requests = []

    def fail_download(*_, **arguments):
        requests.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(_hub, "hf_hub_download", fail_download)
    return requests


def make_cache_path(cache_directory, repository, revision):
    """Return the path of a weights file in the hub's cache layout, with ``main`` at ``revision``."""
    repository_directory = cache_directory / f"models--{repository.replace('/', '--')}"
    (repository_directory / "snapshots" / revision).mkdir(parents=True)
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs" / "main").write_text(revision)
    return repository_directory / "snapshots" / revision / "model.safetensors"


@pytest.mark.parametrize(
    ("name", "repository", "revision"),
    [
        ("dinov2", DINOV2_REPOSITORY, DINOV2_REVISION),
        ("test_resnet", "timm/test_resnet.r160_in1k", "a" * 40),
        # Its default loader reads only .npz files.
        ("vit_tiny_patch16_224", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "b" * 40),
    ],
)
def test_cached_weights_load_without_download(name, repository, revision, tmp_path, download_requests):
    pretrained_model = timm.create_model(repository.removeprefix("timm/"))
    save_file(pretrained_model.state_dict(), make_cache_path(tmp_path, repository, revision))
    parameters = list(Backbone(name, size=112).parameters())
    # The first parameters may be resized, and the last two belong to the discarded classification layer.
    expected = max(list(pretrained_model.parameters())[2:-2], key=torch.numel)
    assert any(torch.equal(parameter, expected) for parameter in parameters)
    assert not download_requests


def test_default_backbone_requests_the_pinned_revision(tmp_path, download_requests):
    make_cache_path(tmp_path, DINOV2_REPOSITORY, "c" * 40).write_text("another revision")
    with pytest.raises(
        InputError, match=r"Could not download .* images\.weights=, or .*backbone='scattering'"
    ):
        Backbone("dinov2", size=28)
    assert download_requests[0]["repo_id"] == DINOV2_REPOSITORY
    assert download_requests[0]["revision"] == DINOV2_REVISION


def test_corrupt_cache_file_is_named_in_the_error(tmp_path):
    make_cache_path(tmp_path, "timm/test_resnet.r160_in1k", "a" * 40).write_text("truncated")
    with pytest.raises(InputError, match=r"model\.safetensors does not hold weights"):
        Backbone("test_resnet")


@pytest.mark.parametrize("error_class", [ImportError, AttributeError])
def test_import_failure_is_not_reported_as_a_download_failure(error_class, tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text(f"raise {error_class.__name__}('incompatible torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm")
    with pytest.raises(InputError, match=r"Could not import timm.*incompatible torch"):
        Backbone("dinov2")


@pytest.fixture(scope="module")
def fine_tuned_network():
    network = models.shufflenet_v2_x0_5()
    network.fc = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1024, 3))
    return network


@pytest.mark.parametrize(
    ("file_name", "prefix", "container"),
    [
        ("weights.safetensors", "module.", None),
        ("lightning.ckpt", "backbone._orig_mod.", "state_dict"),
        ("epoch.pth", "", "model_state_dict"),
    ],
)
def test_torchvision_weights_load_at_any_prefix_with_another_head(
    fine_tuned_network, tmp_path, file_name, prefix, container
):
    state = fine_tuned_network.state_dict(prefix=prefix)
    if container is None:
        save_file(state, tmp_path / file_name)
    else:
        torch.save({"epoch": 3, container: state, "optimizer": {"state": {}}}, tmp_path / file_name)
    loaded = Backbone("shufflenet_v2_x0_5", weights=str(tmp_path / file_name)).network.state_dict()
    expected = fine_tuned_network.state_dict()
    assert set(expected) - set(loaded) == {"fc.1.weight", "fc.1.bias"}
    assert all(tensor.equal(expected[key]) for key, tensor in loaded.items())


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"conv5.0.weight": None}, "lacks 1 tensor.*conv5.0.weight"),
        ({"stage2.9.branch2.0.weight": torch.zeros(1)}, "also has 1 tensor.*stage2.9"),
        ({"conv1.0.weight": torch.zeros(24, 1, 3, 3)}, r"shape \[24, 3, 3, 3\]; got \[24, 1, 3, 3\]"),
    ],
)
def test_weights_of_another_architecture_raise(fine_tuned_network, tmp_path, changes, expected_message):
    torch.save(fine_tuned_network.state_dict() | changes, tmp_path / "weights.pt")
    with pytest.raises(InputError, match=expected_message):
        Backbone("shufflenet_v2_x0_5", weights=str(tmp_path / "weights.pt"))
