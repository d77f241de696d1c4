"""Image settings, and the feature extractor that they describe."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from math import isfinite
from numbers import Integral
from typing import Any, Literal

from torch import nn

from elmtorch.transforms.backbone import DINOV2, Backbone
from elmtorch.transforms.clahe import CLAHE, LEVEL_COUNT
from elmtorch.transforms.dwt import DWT, Bands
from elmtorch.transforms.pixels import Grey, Resize
from elmtorch.transforms.scattering import DEFAULT_SCATTERING_IMAGE_SIZE, SCATTERING, Scattering
from elmtorch.utils.errors import InputError, validate_choice

DEFAULT_BACKBONE: str | None = DINOV2
NO_BACKBONE = "none"
CUSTOM_BACKBONE = "own module"  # the stored value of ``backbone`` for a user's extractor, which has no name
# The fields of ImageSettings that configure the extractor. The others configure how files are read.
EXTRACTOR_SETTINGS = "size", "clahe", "wavelet", "level", "bands", "backbone", "weights", "bfloat16"

DEFAULT_BACKBONE_IMAGE_SIZE = 224  # the usual ImageNet input size
DEFAULT_WAVELET_IMAGE_SIZE = 256
DEFAULT_WAVELET = "haar"
DEFAULT_WAVELET_LEVEL = 3  # reduces 256 x 256 pixels to 32 x 32 coefficients
DEFAULT_BANDS: Bands = "approximation"
DEFAULT_CLIP_LIMIT = 2.0
MAX_CLIP_LIMIT = LEVEL_COUNT  # at this limit one bin may hold a whole tile, so nothing is clipped
MAX_SLICE_INDEX = 100_000  # far above the slice count of any scan


@dataclass(kw_only=True)
class ImageSettings:
    """The settings for reading images and extracting their features.

    Args:
        size: Side length to which every image is resized. By default 224, or 128 for scattering and 256
            for the wavelet transform.
        clahe: Clip limit of the contrast equalization; 0 disables it. By default 2, or 0 with a backbone.
        wavelet: PyWavelets name of a discrete wavelet. By default haar.
        level: Number of levels of the wavelet transform. By default 3.
        bands: Wavelet bands to keep: the approximation (the default), the four coarsest, or all.
        backbone: Name of a pretrained torchvision or timm model; scattering, which needs no download; or
            none for the papers' wavelet transform. By default dinov2, unless clahe, wavelet, level or bands
            is set.
        weights: Local file of the backbone's weights, to use instead of downloading them.
        bfloat16: Run dinov2 in bfloat16. By default true if the device has fast bfloat16 arithmetic.
        slices: Slices of a volume or series to use: spread (16 evenly spaced), middle, all, or 0-based
            indices.
        plane: Slice a volume or series in its acquisition plane, or axially.
        pool: Treat a volume or series as one sample. Otherwise each slice is a sample.
        files: Use only the files whose paths end in this pattern, such as "*_T1w.nii.gz".
        series: Use only the DICOM series whose descriptions contain this text or pattern.
        crop: Crop each image to its mask, with a margin.
        window: Centre and width of the intensity window, for DICOM, NIfTI and images of more than 8 bits.
        ct_window: Intensity window for CT images only. By default it is inferred from the training set.
        bits: Bit depth of greyscale images of more than 8 bits. By default it is inferred from the
            training set.
        augment: Number of augmented copies of each image to add when training.
        seed: Seed of the augmentation.
        cache: Cache a backbone's features on disk for later runs.
        device: Device on which features are computed, such as cpu or cuda.
        scaling: How intensities are scaled if no window is set. robust uses one range per volume, without
            outliers and padding. minmax uses each DICOM image's own window, or the minimum and maximum.
        reorient: Arrange DICOM frames by their positions and orientations, and TIFF pages by their declared
            axes. Otherwise they are read as stored.
        for_processing: Also read DICOM images that are marked FOR PROCESSING, such as raw mammograms.
    """

    size: int | None = None
    clahe: float | None = None
    wavelet: str | None = None
    level: int | None = None
    bands: Bands | None = None
    backbone: str | None = None
    weights: str | None = None
    bfloat16: bool | None = None
    slices: Literal["spread", "middle", "all"] | int | list[int] = "spread"
    plane: Literal["acquired", "axial"] = "acquired"
    pool: bool = True
    files: str | None = None
    series: str | None = None
    crop: bool = False
    window: list[float] | None = None
    ct_window: list[float] | None = None
    bits: int | None = None
    augment: int = 0
    seed: int = 0
    cache: bool = True
    device: str = "cpu"
    scaling: Literal["robust", "minmax"] = "robust"
    reorient: bool = True
    for_processing: bool = False

    def __post_init__(self) -> None:
        if self.size is not None:
            self.size = _validate_integer("size", self.size, minimum=16, maximum=2048)
        if self.bits is not None:
            self.bits = _validate_integer("bits", self.bits, minimum=8, maximum=16)
        if self.level is not None:
            self.level = _validate_integer("level", self.level, minimum=1, maximum=10)
        self.augment = _validate_integer("augment", self.augment, minimum=0, maximum=100)
        self.seed = _validate_integer("seed", self.seed, minimum=0, maximum=2**32 - 1)
        if isinstance(self.slices, str):
            validate_choice("slices", self.slices, ["spread", "middle", "all"])
        else:
            self.slices = _validate_slice_indices(self.slices)
        validate_choice("plane", self.plane, ["acquired", "axial"])
        validate_choice("scaling", self.scaling, ["robust", "minmax"])
        if self.clahe is not None and (self.clahe is True or not 0 <= self.clahe <= MAX_CLIP_LIMIT):
            raise InputError(
                f"clahe must be a clip limit from 0 (off) to {MAX_CLIP_LIMIT}, usually 2; got {self.clahe}."
            )
        self.window = _validate_window("window", self.window)
        self.ct_window = _validate_window("ct_window", self.ct_window)

    @property
    def backbone_name(self) -> str | None:
        """The name of the backbone in use, or None for the wavelet transform."""
        if self.backbone is not None:
            return None if self.backbone.lower() == NO_BACKBONE else self.backbone
        wavelet_settings = self.clahe, self.wavelet, self.level, self.bands
        return DEFAULT_BACKBONE if all(value is None for value in wavelet_settings) else None

    @property
    def resolved_size(self) -> int:
        """``size``, or its default."""
        default_sizes = {None: DEFAULT_WAVELET_IMAGE_SIZE, SCATTERING: DEFAULT_SCATTERING_IMAGE_SIZE}
        return self.size or default_sizes.get(self.backbone_name, DEFAULT_BACKBONE_IMAGE_SIZE)

    @property
    def clip_limit(self) -> float:
        """``clahe``, or its default."""
        if self.clahe is not None:
            return self.clahe
        return 0.0 if self.backbone_name else DEFAULT_CLIP_LIMIT

    def resolve_defaults(self) -> ImageSettings:
        """Return the settings for a model to store: an explicit extractor, and no local path or device."""
        settings = replace(self, backbone=self.backbone_name, weights=None, device="cpu")
        if self.backbone_name:
            return settings
        return replace(
            settings,
            wavelet=self.wavelet or DEFAULT_WAVELET,
            level=self.level or DEFAULT_WAVELET_LEVEL,
            bands=self.bands or DEFAULT_BANDS,
        )


def build_extractor(settings: ImageSettings, pretrained: bool = True) -> nn.Module:
    """Return the module that maps pixels ``[batch, channels, H, W]`` in [0, 1] to ``[batch, features]``.

    None of its steps is fitted, so all folds can share its features.

    Args:
        settings: The image settings.
        pretrained: If false, build a backbone offline with random weights, ready for ``load_state_dict``.
    """
    if settings.backbone == CUSTOM_BACKBONE:
        raise InputError("These features come from your own module. Pass it again as extractor=.")
    if settings.weights and settings.backbone_name in (None, SCATTERING):
        raise InputError(
            f"weights={settings.weights!r} is set, but the {settings.backbone_name or 'wavelet'} transform "
            "has no weights. Set backbone to the network that they belong to."
        )
    if settings.backbone_name:
        steps = _build_backbone_steps(settings.backbone_name, settings, pretrained)
    else:
        steps = _build_wavelet_steps(settings)
    return nn.Sequential(steps).eval()


def _build_backbone_steps(
    name: str, settings: ImageSettings, pretrained: bool
) -> OrderedDict[str, nn.Module]:
    backbone: Backbone | Scattering
    if name == SCATTERING:
        backbone = Scattering(settings.resolved_size)
    else:
        backbone = Backbone(name, settings.resolved_size, pretrained=pretrained, weights=settings.weights)
    steps: OrderedDict[str, nn.Module] = OrderedDict()
    if settings.clip_limit:
        steps["grey"] = Grey()
    steps["resize"] = Resize(settings.resolved_size, backbone.resize.mode)
    if settings.clip_limit:
        steps["clahe"] = CLAHE(settings.clip_limit)
    steps["backbone"] = backbone
    return steps


def _build_wavelet_steps(settings: ImageSettings) -> OrderedDict[str, nn.Module]:
    steps: OrderedDict[str, nn.Module] = OrderedDict(grey=Grey(), resize=Resize(settings.resolved_size))
    if settings.clip_limit:
        steps["clahe"] = CLAHE(settings.clip_limit)
    resolved: Any = settings.resolve_defaults()
    steps["dwt"] = DWT(resolved.wavelet, resolved.level, resolved.bands)
    steps["flatten"] = nn.Flatten(-3)
    return steps


def _validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return ``value`` as a builtin ``int``, which a model file can store."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum}; got {value!r}.")
    return int(value)


def _validate_slice_indices(slices: int | list[int]) -> list[int]:
    """Return the distinct indices in ascending order."""
    values = [slices] if isinstance(slices, int | Integral) else slices
    indices = {_validate_integer("slices", value, minimum=0, maximum=MAX_SLICE_INDEX) for value in values}
    if not indices:
        raise InputError("slices is empty. Give spread, middle, all, or indices such as [40, 50].")
    return sorted(indices)


def _validate_window(name: str, window: list[float] | None) -> list[float] | None:
    """Return ``window`` as a list of builtin floats, or None."""
    if window is None:
        return None
    if len(window) != 2 or window[1] <= 0 or not isfinite(sum(window)):
        raise InputError(f"{name} is a centre and a positive width, such as [40, 80]; got {window}.")
    return [float(value) for value in window]
