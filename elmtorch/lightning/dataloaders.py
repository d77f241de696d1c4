"""The full-batch loader of a fold, and reading of the user's own data loaders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from elmtorch.data import Samples, as_samples
from elmtorch.data.grouping.name_hints import is_patient_name
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.lightning.folds import NO_INDICES
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.utils.batch_keys import GROUP_KEYS, INPUT_KEYS, LABEL_KEYS, get_batch_value
from elmtorch.utils.errors import InputError


class Batch(NamedTuple):
    """The only batch of a ``FoldLoader``.

    Attributes:
        features: ``[rows, columns]``, without scaling or imputation. A missing value is NaN.
        labels: The encoded label of each row.
    """

    features: Tensor
    labels: Tensor


class FoldLoader:
    """A data loader that yields a subset of the samples as one ``Batch``, for full-batch training.

    Args:
        samples: The whole data set.
        indices: The indices of the subset.
        validation_indices: For a training subset, the indices of its validation samples, which may be empty.
            None for any other subset. Only a training subset includes augmented copies.
    """

    def __init__(
        self, samples: Samples, indices: np.ndarray, validation_indices: np.ndarray | None = None
    ) -> None:
        self.samples = samples
        self.indices = indices
        self.validation_indices = validation_indices

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Batch]:
        yield Batch(self.rows.features, self.rows.targets)

    @cached_property
    def rows(self) -> Rows:
        """The rows of the subset."""
        is_training_subset = self.validation_indices is not None
        samples = self.samples if is_training_subset else replace(self.samples, augmented=None)
        return samples.training_rows(self.indices)

    def create_training_record(self, schema: Schema) -> TrainingRecord:
        """Return the record of a model with ``schema`` that is trained on this subset."""
        validation_indices = NO_INDICES if self.validation_indices is None else self.validation_indices
        return TrainingRecord.from_samples(self.samples, schema, self.indices, validation_indices)


def collect_batches(loaders: Any, extractor: nn.Module | None = None) -> FoldLoader:
    """Read every batch into memory, and return them as one training subset.

    Args:
        loaders: A data loader, or a list or dict of them, whose rows are concatenated.
        extractor: The module that maps inputs to features. By default floats are only flattened, since they
            may have been transformed already, and integers are read as the pixels of an image file.
    """
    batches = [
        batch for loader in list_loaders(loaders) for batch in iterate_batches(_disable_shuffling(loader))
    ]
    if not batches:
        raise InputError("train_dataloader yielded no batches.")
    if len({len(batch) for batch in batches}) > 1:
        raise InputError("Either every batch of train_dataloader must have patient IDs, or none.")
    inputs, *annotations = map(_concatenate_chunks, zip(*batches, strict=True))
    if extractor is None and inputs.ndim > 2 and torch.as_tensor(inputs).is_floating_point():
        extractor = nn.Flatten()
    try:
        samples = as_samples(inputs, *annotations, extractor=extractor)
    except InputError as error:
        raise InputError(
            f"{error} To declare the outcome, use FoldDataModule(dataset, outcome=...), with time= for "
            "survival."
        ) from None
    return FoldLoader(samples, np.arange(len(samples)), NO_INDICES)


def list_loaders(loaders: Any) -> list[Any]:
    """Return the data loaders in ``loaders``, which is one loader, or nested lists and dicts of them."""
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for member in loaders for loader in list_loaders(member)]
    return [loaders]


def iterate_batches(loader: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield the batches of ``loader``, without the padding rows that a ``DistributedSampler`` repeats."""
    remaining_row_count = _count_unpadded_rows(loader)
    for batch in map(unpack_batch, loader):
        if remaining_row_count is None:
            yield batch
        elif remaining_row_count > 0:
            yield [values[:remaining_row_count] for values in batch]
            remaining_row_count -= len(batch[0])


def unpack_batch(batch: Any) -> list[Any]:
    """Return the inputs, the labels and any patient IDs of ``batch``, which is a tuple, a list or a dict."""
    if isinstance(batch, Mapping):
        fields = [_get_required_value(batch, INPUT_KEYS), _get_required_value(batch, LABEL_KEYS)]
        patients = get_batch_value(batch, [*filter(is_patient_name, map(str, batch)), *GROUP_KEYS])
        batch = fields if patients is None else [*fields, patients]
    _validate_batch(batch)
    return list(batch)


def get_batch_inputs(batch: Any) -> Any:
    """Return the inputs of ``batch``, which needs no labels."""
    if isinstance(batch, Mapping):
        return _get_required_value(batch, INPUT_KEYS)
    return batch[0] if isinstance(batch, list | tuple) else batch


def _get_required_value(batch: Mapping[str, Any], keys: Sequence[str]) -> Any:
    value = get_batch_value(batch, keys)
    if value is None:
        raise InputError(f"A dict batch must have one of the keys {list(keys)}; got {list(batch)}.")
    return value


def _disable_shuffling(loader: Any) -> Any:
    """Return ``loader`` without shuffling, because a resumed fit needs the same rows in the same order."""
    if not isinstance(getattr(loader, "sampler", None), RandomSampler):
        return loader
    return DataLoader(
        loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, num_workers=loader.num_workers
    )


def _count_unpadded_rows(loader: Iterable[Any]) -> int | None:
    """Return the number of rows in this rank's shard, or None if ``loader`` is not distributed."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.sampler, DistributedSampler):
        return None
    sampler = loader.sampler
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def _validate_batch(batch: Any) -> None:
    requirement = "Each batch must be (inputs, labels) or (inputs, labels, patients), or a dict"
    if not isinstance(batch, list | tuple):
        raise InputError(f"{requirement}; got a {type(batch).__name__}.")
    if len(batch) not in (2, 3):
        raise InputError(f"{requirement}; got {len(batch)} item(s).")
    if len(batch) == 3 and torch.is_tensor(batch[2]) and batch[2].is_floating_point():
        raise InputError(
            f"The third item of a batch is the patient ID, so it cannot be a float; got {batch[2].dtype}."
        )


def _concatenate_chunks(chunks: Sequence[Any]) -> Tensor | np.ndarray:
    if len(shapes := {np.shape(chunk)[1:] for chunk in chunks}) > 1:
        raise InputError(f"The samples of all batches must have one shape; got {sorted(map(list, shapes))}.")
    return torch.cat(list(chunks)) if isinstance(chunks[0], Tensor) else np.concatenate(chunks)
