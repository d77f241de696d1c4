"""The base class that lets an image transform take a whole sample, as those of torchvision's v2 do."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from elmtorch.utils.errors import InputError

MIN_IMAGE_DIMENSIONS = 3  # a tensor with fewer dimensions is a label or an ID, or a batch of them


class ImageTransform(nn.Module):
    """A transform of an image tensor, or of the images in a sample such as ``(image, label)`` or a dict.

    A sample's images are its ``tv_tensors.Image`` and ``Video`` values or, if it has none, its first plain
    tensor with at least three dimensions. The result has the structure of the sample.
    """

    def forward(self, images: Any, *targets: Any) -> Any:
        if not targets and _is_plain_tensor(images):
            return self.transform_images(images)
        return self._transform_sample((images, *targets) if targets else images)

    def transform_images(self, images: Tensor) -> Tensor:
        """Return the transformed images.

        Args:
            images: ``[..., channels, H, W]`` float pixels.
        """
        raise NotImplementedError

    def transform_annotation(self, annotation: Tensor) -> Tensor:
        """Return an annotation of the transformed image. By default it is unchanged.

        Args:
            annotation: A ``Mask``, ``BoundingBoxes`` or ``KeyPoints`` of ``torchvision.tv_tensors``.
        """
        return annotation

    def _transform_sample(self, sample: Any) -> Any:
        from torchvision import tv_tensors  # slow to import, and a plain tensor does not need it

        values, structure = tree_flatten(sample)
        image_types = (tv_tensors.Image, tv_tensors.Video)
        image_indices = [index for index, value in enumerate(values) if isinstance(value, image_types)]
        image_indices = image_indices or [_find_plain_image_index(values)]
        outputs = list(values)
        for index, value in enumerate(values):
            if isinstance(value, image_types):
                pixels = self.transform_images(value.as_subclass(Tensor))
                outputs[index] = pixels.as_subclass(type(value))
            elif index in image_indices:
                outputs[index] = self.transform_images(value)
            elif isinstance(value, tv_tensors.TVTensor):
                outputs[index] = self.transform_annotation(value)
        return tree_unflatten(outputs, structure)


def _is_plain_tensor(value: Any) -> bool:
    """Return whether ``value`` is a tensor but not a ``TVTensor``, without importing torchvision."""
    return isinstance(value, Tensor) and not type(value).__module__.startswith("torchvision.")


def _find_plain_image_index(values: list[Any]) -> int:
    for index, value in enumerate(values):
        if _is_plain_tensor(value) and value.ndim >= MIN_IMAGE_DIMENSIONS:
            return index
    type_names = [type(value).__name__ for value in values]
    raise InputError(
        f"The sample must contain a tensor [..., channels, height, width]; got values of type {type_names}. "
        "Convert images with torchvision's v2.ToImage() and v2.ToDtype(torch.float32, scale=True)."
    )
