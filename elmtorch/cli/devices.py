"""Mapping of ``trainer.accelerator`` to a torch device."""

import torch

from elmtorch.utils.errors import InputError, validate_choice

ACCELERATORS = ("cpu", "gpu", "cuda", "mps", "auto")


def resolve_device(accelerator: str, for_images: bool = False) -> str:
    """Return the torch device for a Lightning accelerator.

    Args:
        accelerator: One of ``ACCELERATORS``.
        for_images: Select the device for image feature extraction. Only that can run on MPS, because training
            requires float64.
    """
    validate_choice("accelerator", accelerator, ACCELERATORS)
    if accelerator in ("gpu", "cuda", "auto") and torch.cuda.is_available():
        return "cuda"
    if accelerator in ("gpu", "mps", "auto") and torch.backends.mps.is_available():
        return "mps" if for_images else "cpu"
    if accelerator not in ("cpu", "auto"):
        raise InputError(
            f"trainer.accelerator is {accelerator!r}, but this machine has no {accelerator} that torch can "
            f"use. Set it to cpu."
        )
    return "cpu"
