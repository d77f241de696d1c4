"""Feature extraction from a stream of decoded images, with only one batch in memory at a time."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import batched, chain, groupby

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.data.grouping.thumbnails import make_thumbnail
from elmtorch.data.images.augmentation import (
    Augmentation,
    create_default_augmentation,
    generate_augmented_copies,
)
from elmtorch.data.images.cache import FeatureCache
from elmtorch.data.images.readers import DecodedImage
from elmtorch.data.images.readers.stacks import Stack
from elmtorch.transforms import Backbone, Grey, ImageSettings, Resize
from elmtorch.transforms.backbone import TokensAtDepths
from elmtorch.utils.devices import has_fast_bfloat16, validate_device
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads

BATCH_SIZE = 8  # small enough that the activations of a batch fit in the CPU cache
MIN_CONTRAST = 8 / 255  # an image with a smaller intensity range is flagged as blank

# An image with the index and the display name of its file.
NamedImage = tuple[int, str, DecodedImage]


@dataclass(slots=True)
class EncodedImage:
    """The features and metadata of an image, a slice or a pooled scan.

    The arrays are NumPy copies. A retained tensor per image fragments the heap, at about 130 kB each.

    Attributes:
        file_index: The index of its file among the input files.
        name: The display name of its file.
        slice_index: The index of the slice, or None if the file holds one image.
        patient_id: The DICOM patient ID, or "".
        study_id: The DICOM study ID, or "".
        bit_depth: The inferred bit depth, if the file declares none.
        size: The width and height before resizing.
        contrast: The intensity range after resizing.
        thumbnail: ``[side, side]`` thumbnail for the detection of near-duplicates. None in prediction.
        features: ``[1 + augmented copies, features]`` extractor outputs.
        is_ct: Whether the stored values were Hounsfield units.
        pooled_slices: For a pooled scan, the index of each slice in it.
        stack: The frames of a DICOM scan.
    """

    file_index: int
    name: str
    slice_index: int | None
    patient_id: str
    study_id: str
    bit_depth: int | None
    size: tuple[int, int]
    contrast: float
    thumbnail: np.ndarray | None
    features: np.ndarray
    is_ct: bool = False
    pooled_slices: list[int | None] = field(default_factory=list)
    stack: Stack | None = None

    @property
    def is_unpooled_slice(self) -> bool:
        return self.slice_index is not None and not self.pooled_slices

    @property
    def sample_id(self) -> str:
        return f"{self.name}[{self.slice_index}]" if self.is_unpooled_slice else self.name

    @property
    def is_blank(self) -> bool:
        return self.contrast < MIN_CONTRAST


class ImageEncoder:
    """Applies an extractor: the steps up to its ``Resize`` to each image, and the others to batches.

    Both stages are the extractor's own modules, so a file yields the same features as its pixels do when
    they are passed to the whole model.

    Args:
        extractor: The module that maps pixels to features.
        settings: The device, precision, cache and augmentation settings.
        is_training: Whether to compute thumbnails and augmented copies, and to use the feature cache.
        augmentation: A transform to use instead of the default augmentation.
    """

    def __init__(
        self,
        extractor: nn.Module,
        settings: ImageSettings,
        is_training: bool = False,
        augmentation: Augmentation | None = None,
    ) -> None:
        steps = list(extractor) if type(extractor) is nn.Sequential else [extractor]
        if isinstance(steps[0], Backbone):
            steps.insert(0, steps[0].resize)
        split_index = next((index + 1 for index, step in enumerate(steps) if isinstance(step, Resize)), 0)
        self.image_steps = nn.Sequential(*steps[:split_index])
        self.batch_steps = nn.Sequential(*steps[split_index:])
        self.converts_to_grey = isinstance(steps[0], Grey)
        self.starts_with_resize = isinstance(steps[0], Resize)

        tensors = chain(self.batch_steps.parameters(), self.batch_steps.buffers())
        self.device = next(tensors, torch.empty(0)).device
        if settings.device != "cpu":
            self.device = validate_device(settings.device, torch.float32)
            self.batch_steps = deepcopy(self.batch_steps).to(self.device)
        allows_bfloat16 = has_fast_bfloat16(self.device) if settings.bfloat16 is None else settings.bfloat16
        is_transformer = any(isinstance(module, TokensAtDepths) for module in self.batch_steps.modules())
        self.uses_bfloat16 = allows_bfloat16 and is_transformer

        self.is_training = is_training
        self.seed = settings.seed
        self.copy_count = settings.augment if is_training else 0
        self.augmentation = augmentation or (create_default_augmentation() if self.copy_count else None)
        has_backbone = any(isinstance(step, Backbone) for step in steps)
        self.cache = self._create_cache() if is_training and settings.cache and has_backbone else None

    def encode_images(self, images: Iterable[NamedImage]) -> list[EncodedImage]:
        """Return one record per image, in order. This method is thread-safe.

        Args:
            images: Each image's file index, display name and pixels. They are consumed lazily.
        """
        records = []
        prepared_images = (self._prepare_image(*named_image) for named_image in images)
        for batch in batched(prepared_images, BATCH_SIZE, strict=False):
            features = self._load_or_compute_features([view for _, views in batch for view in views])
            features_by_image = np.split(features.numpy(), len(batch))
            for (record, _), image_features in zip(batch, features_by_image, strict=True):
                record.features = image_features.copy()
                records.append(record)
        return records

    def _create_cache(self) -> FeatureCache:
        with limit_intraop_threads():  # the probe's rounding, and so the key, must not depend on threading
            probe = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
            return FeatureCache(self.batch_steps, self._compute_features([self.image_steps(probe)]))

    @torch.no_grad()
    def _prepare_image(
        self, file_index: int, name: str, image: DecodedImage
    ) -> tuple[EncodedImage, list[Tensor]]:
        """Return a record without features, and the resized image followed by its augmented copies."""
        channels = image.pixels
        if (self.converts_to_grey or self.starts_with_resize) and _is_grey_rgb(channels):
            channels = channels[:1]  # most RGB scans are grey, and one channel takes a third of the time
        pixels = to_float_tensor(channels)
        resized = self.image_steps(pixels)
        if self.starts_with_resize and len(channels) < len(image.pixels):
            resized = torch.cat([resized] * len(image.pixels))
        views = [resized]
        if self.augmentation is not None and self.copy_count:
            views += generate_augmented_copies(resized, self.augmentation, self.copy_count, self.seed)
        record = EncodedImage(
            file_index=file_index,
            name=name,
            slice_index=image.slice_index,
            patient_id=image.patient_id,
            study_id=image.study_id,
            bit_depth=image.bit_depth,
            size=(channels.shape[-1], channels.shape[-2]),
            contrast=float(np.ptp(resized.numpy())),
            # The thumbnail uses the original pixels, so that the groups do not depend on the extractor.
            # That of a volume is the mean of its slices.
            thumbnail=make_thumbnail(pixels.flatten(0, -3)).numpy().copy() if self.is_training else None,
            features=np.empty(0),
            is_ct=image.is_ct,
        )
        return record, views

    def _load_or_compute_features(self, views: list[Tensor]) -> Tensor:
        if self.cache is None:
            return self._compute_features(views)
        entry_paths = [self.cache.get_entry_path(view) for view in views]
        features_by_path = {}
        uncached_views = {}
        for path, view in zip(entry_paths, views, strict=True):
            if (features := self.cache.load_features(path)) is None:
                uncached_views[path] = view
            else:
                features_by_path[path] = features
        if uncached_views:
            new_features = self._compute_features(list(uncached_views.values()))
            for path, features in zip(uncached_views, new_features, strict=True):
                self.cache.store_features(path, features)
                features_by_path[path] = features
        return torch.stack([features_by_path[path] for path in entry_paths])

    @torch.no_grad()
    def _compute_features(self, views: list[Tensor]) -> Tensor:
        # Without a Resize step the views can differ in shape, and only equal shapes can be stacked.
        stacks = (torch.stack(list(run)) for _, run in groupby(views, key=lambda view: view.shape))
        batches = (batch.to(self.device) for stack in stacks for batch in stack.split(BATCH_SIZE))
        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
                return torch.cat([self.batch_steps(batch).flatten(1).float().cpu() for batch in batches])
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"The extractor failed on images of shape {list(views[0].shape)}: {error} "
                "Check the image size. Backbone(module, size) resizes images and converts them to RGB for a "
                "custom module."
            ) from error


def pool_slices(slices: list[EncodedImage]) -> EncodedImage:
    """Combine a scan's non-blank slices into one record, with their mean features.

    Args:
        slices: The slices of one volume or series, in order. The middle one provides the metadata.
    """
    if len(slices) == 1 and slices[0].slice_index is None:
        return slices[0]
    selected_slices = [record for record in slices if not record.is_blank] or slices
    return replace(
        selected_slices[len(selected_slices) // 2],
        features=np.mean([record.features for record in selected_slices], axis=0),
        pooled_slices=[record.slice_index for record in selected_slices],
    )


def to_float_tensor(pixels: np.ndarray) -> Tensor:
    """Return the pixels as a float32 tensor with values in [0, 1].

    Args:
        pixels: uint8 values, or float32 values in [0, 1].
    """
    if pixels.dtype == np.uint8:
        pixels = np.divide(pixels, 255, dtype=np.float32)
    return torch.from_numpy(pixels)


def _is_grey_rgb(channels: np.ndarray) -> bool:
    return len(channels) == 3 and all(np.array_equal(channels[0], channel) for channel in channels[1:])
