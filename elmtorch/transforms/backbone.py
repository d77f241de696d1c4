"""Frozen pretrained networks as feature extractors."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from elmtorch.transforms.local_weights import load_local_weights
from elmtorch.transforms.pixels import Grey, Resize, validate_channels, validate_pixel_range
from elmtorch.transforms.scattering import SCATTERING
from elmtorch.utils.errors import InputError, format_setting
from elmtorch.utils.process_state import preserve_random_state

DINOV2 = "dinov2"
DINOV2_TIMM_NAME = "vit_small_patch14_dinov2.lvd142m"
# The hub commit of the default weights, pinned so that an upstream change cannot alter the features.
DINOV2_REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
DINOV2_BLOCK_INDICES = 5, 8, 11  # the earlier blocks retain texture that the last one discards
MAX_CAUSE_LENGTH = 120  # characters of a library's error message to quote

# The constructor arguments that torchvision overrides when it loads these models' pretrained weights.
TORCHVISION_PRETRAINED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
    "vit_h_14": {"image_size": 518},
}


class HeadlessModel(NamedTuple):
    """A network without its classification layer, and the preprocessing that it was trained with."""

    network: nn.Module
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str = "bilinear"


class Backbone(nn.Module):
    """A frozen network that maps greyscale or RGB ``[..., channels, H, W]`` in [0, 1] to ``[..., features]``.

    It stays in evaluation mode, whatever the mode of its parent.

    Args:
        network: The name of a torchvision or timm model, which determines the normalization and
            interpolation; or your own module that outputs features, which is copied.
        size: The side length to which images are resized.
        mean: For your own module, the value to subtract from each channel. A single value converts the input
            to greyscale.
        std: For your own module, the value to divide each channel by.
        pretrained: If false, build a named model offline, with random weights.
        weights: A file of a named model's weights, to use instead of downloading them.
    """

    mean: Tensor
    std: Tensor
    normalizes_input = False  # the default for instances that were pickled before format 4

    def __init__(
        self,
        network: str | nn.Module,
        size: int = 224,
        mean: Sequence[float] = (0.0, 0.0, 0.0),
        std: Sequence[float] = (1.0,),
        pretrained: bool = True,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(network, str):
            model = _load_named_model(network, size, pretrained, weights)
        else:
            model = HeadlessModel(deepcopy(network), mean, std)
        self.resize = Resize(size, "bicubic" if model.interpolation == "bicubic" else "bilinear")
        # A user's module with no mean or std may be given pixels that are already normalized.
        self.normalizes_input = any(model.mean) or set(model.std) != {1}
        self.channels = Grey() if len(model.mean) == 1 else nn.Identity()
        self.network = model.network.requires_grad_(False)
        self.register_buffer("mean", torch.tensor(model.mean, dtype=torch.float32).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(model.std, dtype=torch.float32).reshape(-1, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        validate_channels(images)
        if self.normalizes_input:
            validate_pixel_range(images)
        batch = images.reshape(-1, *images.shape[-3:])
        batch = self.resize(self.channels(batch)).to(self.mean.dtype)
        batch = (batch - self.mean) / self.std  # broadcasts greyscale to RGB
        features = self.network(batch).flatten(1)
        return features.reshape(*images.shape[:-3], features.shape[1])

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class ClassAndPatchTokens(nn.Module):
    """The class token and mean patch token of a DINO transformer, as in its authors' linear evaluation.

    Args:
        transformer: A timm vision transformer.
    """

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer: Any = transformer

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.transformer.forward_features(images)
        class_token = tokens[:, 0]
        patch_tokens = tokens[:, self.transformer.num_prefix_tokens :]
        return torch.cat([class_token, patch_tokens.mean(dim=1)], dim=1)


class InFloat32(nn.Module):
    """A wrapper that runs a layer with autocast disabled.

    Args:
        layer: The layer to wrap.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return self.layer(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x)


class TokensAtDepths(nn.Module):
    """The class token, and the mean, maximum and standard deviation of the patch tokens, of several blocks.

    The maximum and standard deviation respond to a small lesion, which barely changes the mean.

    Args:
        transformer: A timm vision transformer.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        # Rounding the pixels would cause a third of the total bfloat16 error.
        transformer.patch_embed.proj = InFloat32(transformer.patch_embed.proj)

    def forward(self, images: Tensor) -> Tensor:
        block_outputs = self.transformer.forward_intermediates(
            images,
            indices=list(DINOV2_BLOCK_INDICES),
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        features = []
        for patch_tokens, prefix_tokens in block_outputs:
            class_token = prefix_tokens.float()[:, 0]
            patches = patch_tokens.float()
            features += [class_token, patches.mean(dim=1), patches.amax(dim=1), patches.std(dim=1)]
        return torch.cat(features, dim=1)


def _load_named_model(name: str, size: int, pretrained: bool, weights: str | None) -> HeadlessModel:
    """Load a torchvision or timm model. Every failure raises an ``InputError`` that names its cause."""
    models = _import_library("torchvision.models", name)
    torchvision_names = models.list_models(models)
    weights_path = Path(weights).expanduser() if weights and pretrained else None
    if weights_path and not weights_path.is_file():
        raise InputError(f"There is no weights file {weights}.")
    try:
        with preserve_random_state():  # layer initialization draws from the global generator
            if name in torchvision_names:
                return _build_torchvision_model(name, pretrained, weights_path)
            timm_name = name.removeprefix("timm/")
            config = _get_timm_config(timm_name, torchvision_names)
            if pretrained and not weights_path:
                weights_path = _find_cached_weights(config)
            return _build_timm_model(timm_name, config, size, pretrained, weights_path)
    except InputError:
        raise
    except ImportError as error:
        raise _make_import_error(error.name or "a dependency", name, error) from error
    except Exception as error:  # each hub and file format raises its own exception types
        cause = shorten(str(error), MAX_CAUSE_LENGTH)
        if weights_path:
            raise InputError(f"{weights_path} does not hold weights for {name!r}: {cause}") from error
        if not pretrained:
            raise InputError(f"Could not build the backbone {name!r} with size={size}: {cause}") from error
        raise InputError(
            f"Could not download the backbone {name!r} ({cause}). Give a "
            f"local file with {format_setting('images.weights')}, "
            f"or use {format_setting('images.backbone', SCATTERING)}, which needs no download."
        ) from error


def _import_library(module_name: str, backbone_name: str) -> ModuleType:
    try:
        return import_module(module_name)
    except Exception as error:  # a build for another torch version raises RuntimeError or AttributeError
        raise _make_import_error(module_name, backbone_name, error) from error


def _make_import_error(module_name: str, backbone_name: str, cause: Exception) -> InputError:
    return InputError(
        f"Could not import {module_name}, which the backbone {backbone_name!r} requires "
        f"({type(cause).__name__}: {cause}). Install or upgrade it; torch is {torch.__version__}."
    )


def _build_torchvision_model(name: str, pretrained: bool, weights_path: Path | None) -> HeadlessModel:
    from torchvision import models

    default_weights = models.get_model_weights(name)["DEFAULT"]
    if pretrained and not weights_path:
        network = models.get_model(name, weights=default_weights, progress=False)
    else:
        network = models.get_model(name, **TORCHVISION_PRETRAINED_ARGUMENTS.get(name, {}))
    linear_names = [
        layer_name for layer_name, layer in network.named_modules() if isinstance(layer, nn.Linear)
    ]
    if linear_names:
        network.set_submodule(linear_names[-1], nn.Identity())
    else:  # SqueezeNet's classification layer is a convolution
        network.classifier = nn.AdaptiveAvgPool2d(1)
    if weights_path:
        head_name = linear_names[-1].partition(".")[0] if linear_names else "classifier"
        load_local_weights(network, weights_path, name, head_name)
    preprocessing = default_weights.transforms()
    return HeadlessModel(network, preprocessing.mean, preprocessing.std, preprocessing.interpolation.value)


def _get_timm_config(name: str, torchvision_names: list[str]) -> Any:
    """Return timm's ``PretrainedCfg``. The default backbone's ``hf_hub_id`` ends in ``@revision``."""
    timm = _import_library("timm", name)
    if name == DINOV2:
        config = timm.get_pretrained_cfg(DINOV2_TIMM_NAME)
        return replace(config, hf_hub_id=f"{config.hf_hub_id}@{DINOV2_REVISION}")
    # Accept only registered names: one read from a model file must not select a repository or a directory.
    timm_names = [*timm.list_models(), *timm.list_pretrained()]
    if name not in timm_names:
        suggestions = get_close_matches(name, [DINOV2, SCATTERING, *torchvision_names, *timm_names], n=1)
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        raise InputError(f"Unknown backbone {name!r}.{hint} Give the name of a torchvision or timm model.")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def _find_cached_weights(config: Any) -> Path | None:
    """Return the weights file in the hub's local cache. timm's own lookup sends a request first."""
    from huggingface_hub import try_to_load_from_cache

    if not config.hf_hub_id:
        return None
    repository, _, revision = config.hf_hub_id.partition("@")
    filename = config.hf_hub_filename or "pytorch_model.bin"
    # timm downloads the safetensors copy of a .bin file if the repository has one.
    safetensors_filename = filename.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
    for candidate in safetensors_filename, filename:
        path = try_to_load_from_cache(repository, candidate, revision=revision or None)
        if isinstance(path, str):  # a sentinel object records that the file does not exist upstream
            return Path(path)
    return None


def _build_timm_model(
    name: str, config: Any, size: int, pretrained: bool, weights_path: Path | None
) -> HeadlessModel:
    import timm

    is_default = name == DINOV2
    config_overrides: dict[str, Any] = {"hf_hub_id": config.hf_hub_id}
    if weights_path:
        config_overrides["file"] = str(weights_path)
        # timm's custom loader reads only .npz files.
        config_overrides["custom_load"] = config.custom_load and weights_path.suffix == ".npz"
    elif pretrained and config.hf_hub_id:
        repository = config.hf_hub_id.partition("@")[0]
        details = " (88 MB, Apache 2.0)" if is_default else ""
        print(f"Downloading the backbone's weights, once: {repository}{details}.", file=sys.stderr)
    size_arguments: dict[str, Any] = {"img_size": size} if config.fixed_input_size else {}
    network = timm.create_model(
        DINOV2_TIMM_NAME if is_default else name,
        pretrained=pretrained,
        pretrained_cfg_overlay=config_overrides,
        num_classes=0,
        **size_arguments,
    )
    preprocessing = timm.data.resolve_model_data_config(network)
    if is_default:
        network = TokensAtDepths(network)
    elif name.startswith("vit_") and "dino" in name:
        network = ClassAndPatchTokens(network)
    return HeadlessModel(network, preprocessing["mean"], preprocessing["std"], preprocessing["interpolation"])
