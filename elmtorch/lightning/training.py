"""Creation of a ``Training`` from a data loader: in memory, streamed, or sharded across processes."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from elmtorch.data.labels import MAX_CLASSES, MAX_GRADES
from elmtorch.data.positive_class import select_positive_class
from elmtorch.lightning.dataloaders import FoldLoader, collect_batches, iterate_batches, list_loaders
from elmtorch.outcomes import Classes, Outcome, Regression
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.training import Recipe, Training, check_streamable
from elmtorch.training.streaming import StreamedTraining
from elmtorch.utils.errors import InputError

SHARD_BATCH_SIZE = 4096  # bounds the number of rows that are on the device at a time


@dataclass
class _RestartableIterable:
    """An iterable that creates a new iterator for each pass of a streamed fit."""

    create_iterator: Callable[[], Iterator[Rows]]

    def __iter__(self) -> Iterator[Rows]:
        return self.create_iterator()


def validate_device_count(recipe: Recipe, device_count: int) -> None:
    """Raise ``InputError`` if each device would train a different model on its own shard.

    Args:
        recipe: The model settings.
        device_count: The number of training processes.
    """
    if device_count <= 1:
        return
    try:
        check_streamable(recipe)
    except InputError as error:
        raise InputError(
            f"This model cannot train on {device_count} devices; set devices to 1. {error}"
        ) from None


def create_training(
    recipe: Recipe,
    loader: Any,
    device: torch.device,
    rank: int,
    world_size: int,
    extractor: nn.Module | None = None,
) -> tuple[Training, FoldLoader | None]:
    """Create the training of a model on the rows of a data loader.

    Args:
        recipe: The model settings.
        loader: A ``FoldLoader``, or one or several data loaders with batches that ``unpack_batch`` accepts.
        device: The device to train on.
        rank: The index of this process.
        world_size: The number of training processes.
        extractor: The user's module that maps inputs to features.

    Returns:
        The training, and a loader of its samples. The loader is None for a stream, which is not stored.
    """
    loaders = list_loaders(loader)
    if any(isinstance(member, Iterator) for member in loaders):
        raise InputError(
            "The batches are read more than once, so train_dataloader must be a DataLoader, not an iterator."
        )
    if not isinstance(loader, FoldLoader):
        has_stream = any(isinstance(getattr(member, "dataset", None), IterableDataset) for member in loaders)
        if world_size > 1 or has_stream:
            if extractor is not None:
                raise InputError(
                    "extractor is not supported for an IterableDataset, or a DataLoader on several devices. "
                    "Pass the data set to FoldDataModule."
                )
            return _create_streamed_training(recipe, loaders, device), None
        loader = collect_batches(loaders, extractor)
    samples = loader.samples
    if extractor is not None and samples.extractor is None:
        raise InputError("extractor requires images or volumes; got rows of a table.")
    if world_size == 1:
        return Training(recipe, loader.rows.to(device), samples.schema, samples.extractor), loader
    shard = _RestartableIterable(partial(_iterate_shard, loader.rows, rank, world_size, device))
    return StreamedTraining(recipe, shard, samples.schema, samples.extractor), loader


def _iterate_shard(rows: Rows, rank: int, world_size: int, device: torch.device) -> Iterator[Rows]:
    """Yield the rows of the groups that are assigned to ``rank``, in batches."""
    assert rows.groups is not None
    _, group_indices = rows.groups.unique(return_inverse=True)
    (shard_indices,) = torch.where(group_indices % world_size == rank)
    for batch_indices in shard_indices.split(SHARD_BATCH_SIZE):
        yield rows[batch_indices].to(device)


def _create_streamed_training(recipe: Recipe, loaders: list[Any], device: torch.device) -> StreamedTraining:
    check_streamable(recipe)
    classes = _infer_classes(loaders)
    batches = _RestartableIterable(partial(_iterate_stream, loaders, classes, device))
    return StreamedTraining(recipe, batches, Schema(outcome=_create_outcome(classes)))


def _iterate_stream(loaders: list[Any], classes: list[int], device: torch.device) -> Iterator[Rows]:
    class_values = torch.tensor(classes)
    for features, labels, *_ in chain.from_iterable(map(iterate_batches, loaders)):
        if features.ndim != 2:
            raise InputError(
                f"The inputs of a stream must have shape [batch, columns]; got {list(features.shape)}."
            )
        targets = torch.searchsorted(class_values, labels.flatten().long()) if classes else labels.double()
        yield Rows(features, targets).to(device)


def _create_outcome(classes: list[int]) -> Outcome:
    if not classes:
        return Regression()
    class_names = [str(label) for label in classes]
    positive, is_guess = select_positive_class(class_names, np.arange(len(class_names)), None)
    return Classes(classes=class_names, positive=positive, positive_is_guess=is_guess)


def _infer_classes(loaders: list[Any]) -> list[int]:
    """Return the sorted class labels of a stream, or an empty list if it has regression targets."""
    labels = sorted(_gather_distinct_labels(loaders))
    if len(labels) < 2:
        raise InputError(f"The labels of a stream must have at least two distinct values; got {labels}.")
    if len(labels) > MAX_CLASSES or any(label != int(label) for label in labels):
        return []
    if len(labels) > MAX_GRADES and labels != list(range(len(labels))):
        warnings.warn(
            f"The stream's {len(labels)} distinct integer labels are treated as classes. For regression, use "
            "fit_stream.",
            stacklevel=2,
        )
    return [int(label) for label in labels]


def _gather_distinct_labels(loaders: list[Any]) -> set[float]:
    """Return the labels that occur on any rank. A rank stops reading once it exceeds ``MAX_CLASSES``."""
    local_labels: set[float] = set()
    for _, labels, *_ in chain.from_iterable(map(iterate_batches, loaders)):
        local_labels.update(labels.unique().tolist())
        if len(local_labels) > MAX_CLASSES:
            break
    labels_by_rank: list[Any] = [local_labels]
    if dist.is_available() and dist.is_initialized():
        labels_by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(labels_by_rank, local_labels)
    if not all(labels_by_rank):
        raise InputError("train_dataloader yielded no batches. Every device needs at least one.")
    return set().union(*labels_by_rank)
