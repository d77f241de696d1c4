"""A LightningDataModule for one fold of a data set."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import rank_zero_info
from torch import nn
from torch.utils.data import DataLoader

from elmtorch.data import Source, as_samples, load_samples
from elmtorch.data.diagnostics import format_questions
from elmtorch.data.samples import Inputs, Samples
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.lightning.callbacks import list_monitored_metrics
from elmtorch.lightning.cli_compatibility import restore_parser_methods
from elmtorch.lightning.dataloaders import FoldLoader
from elmtorch.lightning.folds import (
    NO_INDICES,
    PREDICT_ALL_HINT,
    select_prediction_indices,
    select_test_indices,
    select_train_indices,
    select_unseen_indices,
    uses_published_split,
)
from elmtorch.lightning.minibatches import FoldDataset, SampleInputs, create_sample_inputs
from elmtorch.lightning.module import ClassifierModule
from elmtorch.lightning.settings import DataSettings, build_settings
from elmtorch.predictor import Predictor
from elmtorch.schema import Schema
from elmtorch.splits import make_holdout_mask
from elmtorch.utils.errors import InputError
from elmtorch.utils.serialization import to_builtin_types
from elmtorch.utils.signatures import expand_settings

DEFAULT_VALIDATION_FRACTION = 0.2  # applies to mini-batches, or if a callback monitors a validation metric
PATH_SETTINGS = ("path", "dictionary", "join")


class FoldDataModule(LightningDataModule):
    """One fold of a data set, with each patient and each cluster of near-duplicates in a single subset.

    Args:
        data: Tensors, an array, a DataFrame, a Dataset, ``Samples`` or a path. By default, the ``path``
            setting is read.
        labels: The labels, unless ``data`` contains them.
        groups: The patient IDs, unless ``data`` contains them.
        extractor: A custom module that maps pixels to features.
        batch_size: Give a custom module DataLoaders of ``(images or rows, labels)`` with this batch size,
            and by default a validation set. A ``ClassifierModule`` gets the same subsets, as features.
        num_workers: The number of worker processes of each DataLoader.
        transform: Applied to each input of a mini-batch. An image is a ``[channels, H, W]`` tensor in [0, 1].
        augmentation: Applied to each training input of a mini-batch, before ``transform``.
        predict_all: Predict every row of the fit's data set, and not only its test set.
        settings: Fields of ``DataSettings``, which include those of ``Source`` and ``Splitting``. For data
            in memory, ``time`` may be an array of follow-up times.
    """

    @expand_settings(DataSettings)
    def __init__(
        self,
        data: Any = None,
        labels: Any = None,
        groups: Any = None,
        extractor: nn.Module | None = None,
        *,
        batch_size: int | None = None,
        num_workers: int = 0,
        transform: Callable | None = None,
        augmentation: Callable | None = None,
        predict_all: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1; got {batch_size}.")
        if num_workers < 0:
            raise InputError(f"num_workers must be at least 0; got {num_workers}.")
        if batch_size is None and (num_workers or transform is not None or augmentation is not None):
            raise InputError("num_workers, transform and augmentation require a batch_size; got None.")
        if isinstance(data, Source):
            settings = vars(data) | settings
            data = None
        elif isinstance(data, str | Path) and labels is None and groups is None:
            settings["path"] = data
            data = None
        is_time_column = isinstance(settings.get("time"), str | int | None)
        self.follow_up_times = None if is_time_column else settings.pop("time")
        self.settings = build_settings(DataSettings, to_builtin_types(settings))
        self.data = data
        self.labels = labels
        self.groups = groups
        self.extractor = extractor
        self._module_extractor: nn.Module | None = None
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.transform = transform
        self.augmentation = augmentation
        self.predict_all = predict_all
        self.train_indices = NO_INDICES
        self.validation_indices = NO_INDICES
        self.test_indices = NO_INDICES
        self._samples: Samples | None = None

    def get_samples(self, reference_schema: Schema | None = None) -> Samples:
        """Return the whole data set, which is read on the first call.

        Args:
            reference_schema: A fitted model's schema, to encode the columns and labels with. The data is
                read again if the cached samples are encoded differently.
        """
        if self._samples is None:
            self._samples = self._read_samples(reference_schema)
        if reference_schema is None or _has_same_encoding(reference_schema, self._samples.schema):
            return self._samples
        return self._read_samples(reference_schema)

    def use_module_extractor(self, extractor: nn.Module | None) -> None:
        """Compute the features with the ``extractor`` of a ``ClassifierModule``, if it has one."""
        if extractor is not None and self.extractor not in (None, extractor):
            raise InputError("Pass extractor to ClassifierModule or to FoldDataModule; got one for each.")
        if extractor is not self._module_extractor:
            self._module_extractor = extractor
            self._samples = None

    def split_samples(self, require_validation: bool = False) -> None:
        """Set ``train_indices``, ``validation_indices`` and ``test_indices``.

        Args:
            require_validation: Hold out validation samples even if ``val_share`` is not set.
        """
        samples = self.get_samples()
        self.test_indices = select_test_indices(samples, self.settings)
        self.train_indices = select_train_indices(samples, self.test_indices)
        self.validation_indices = NO_INDICES
        is_validation = samples.validation_mask if uses_published_split(samples, self.settings) else None
        if is_validation is not None and self.settings.val_share is None:
            self.validation_indices = np.flatnonzero(is_validation)
            self.train_indices = np.setdiff1d(self.train_indices, self.validation_indices)
        if len(np.unique(samples.labels[self.train_indices], axis=0)) < 2:
            raise InputError(
                "The training set has fewer than two distinct labels after excluding the test patients and "
                "their near-duplicates."
            )
        if len(self.validation_indices):
            return
        validation_fraction = self.settings.val_share
        if validation_fraction is None and self.batch_size is not None and self.settings.fold != "all":
            validation_fraction = DEFAULT_VALIDATION_FRACTION
        if require_validation and validation_fraction == 0:
            raise InputError("val_share cannot be 0, because a callback monitors a val_ metric.")
        if require_validation or validation_fraction:
            self._split_validation_samples(samples, validation_fraction or DEFAULT_VALIDATION_FRACTION)

    def create_unseen_loader(
        self, schema: Schema, record: TrainingRecord | None, for_validation: bool = False
    ) -> FoldLoader:
        """Return a loader of the samples that a fitted model can be scored on without data leakage.

        Args:
            schema: The model's schema.
            record: The samples that the model was trained on, or None if they are unknown.
            for_validation: Compute a validation score, which may use the fit's validation samples.
        """
        samples = self.get_samples(schema)
        indices = select_unseen_indices(samples, self.settings, schema, record, for_validation)
        return FoldLoader(samples, indices)

    def setup(self, stage: str | None = None) -> None:
        """Split the data. To score a ``ClassifierModule``, the loaders select samples from its checkpoint."""
        trainer = self.trainer
        if trainer is not None:
            module = self._get_classifier_module()
            self.use_module_extractor(module.extractor if module else None)
        monitored_metrics = list_monitored_metrics(trainer) if trainer else []
        if trainer is None or trainer.state.stopped:
            self.split_samples()
        elif stage == "fit" or self._get_classifier_module() is None:
            self.split_samples(require_validation=any(name.startswith("val_") for name in monitored_metrics))
        if stage != "fit":
            return
        samples = self.get_samples()
        if self._get_classifier_module() is not None:  # a custom module logs metrics of its own
            for name in monitored_metrics:
                samples.outcome.validate_monitored_metric(name.removeprefix("val_"))
            if self.transform is not None or self.augmentation is not None:
                rank_zero_info(
                    "A ClassifierModule does not use transform or augmentation. Its extractor and the images "
                    "settings prepare its images."
                )
        if samples.questions:
            warnings.warn(format_questions(samples.questions), stacklevel=2)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self._get_classifier_module() is not None:
            return batch  # the module moves its rows once, to a device that supports float64
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def train_dataloader(self) -> FoldLoader | DataLoader:
        if self._yields_minibatches():
            return self._create_minibatch_loader(self.train_indices, is_training=True)
        return FoldLoader(self.get_samples(), self.train_indices, self.validation_indices)

    def val_dataloader(self) -> FoldLoader | DataLoader | list[FoldLoader]:
        if module := self._get_evaluated_module():
            schema = module.classifier.schema
            return self.create_unseen_loader(schema, module.training_record, for_validation=True)
        # Lightning warns about a loader without batches, so a ClassifierModule gets one empty batch.
        if len(self.validation_indices) or self._get_classifier_module() is not None:
            return self._create_evaluation_loader(self.validation_indices)
        return []

    def test_dataloader(self) -> FoldLoader | DataLoader:
        if module := self._get_evaluated_module():
            return self.create_unseen_loader(module.classifier.schema, module.training_record)
        return self._create_evaluation_loader(self.test_indices)

    def predict_dataloader(self) -> Iterator[Inputs] | DataLoader:
        """Return the test set in order, or every row if ``predict_all`` is true.

        A ``ClassifierModule`` also gets every row of any data set but that of its fit, and needs no labels.
        """
        if module := self._get_evaluated_module():
            return iter([self._read_prediction_inputs(module)])
        samples = self.get_samples()
        indices = np.arange(len(samples)) if self.predict_all else self.test_indices
        if not len(indices):
            raise InputError(f"There is no test set with fold={self.settings.fold!r}. {PREDICT_ALL_HINT}")
        if self._yields_minibatches():
            return self._create_minibatch_loader(indices)
        return iter([samples.select_rows(indices)])

    def state_dict(self) -> dict[str, Any]:
        """Return the settings with absolute paths, so that the CLI can reload the data from a checkpoint."""
        if self.data is not None:
            return {}
        settings = asdict(self.settings)
        for name in PATH_SETTINGS:
            if isinstance(settings[name], str) and Path(settings[name]).exists():
                settings[name] = Path(settings[name]).resolve()
        return to_builtin_types(settings)

    @cached_property
    def _sample_inputs(self) -> SampleInputs:
        return create_sample_inputs(self.get_samples(), self.data)

    def _yields_minibatches(self) -> bool:
        return self.batch_size is not None and self._get_classifier_module() is None

    def _create_minibatch_loader(self, indices: np.ndarray, is_training: bool = False) -> DataLoader:
        inputs = self._sample_inputs
        optional_transforms = [
            self.augmentation if is_training else None,
            inputs.default_transform if self.transform is None else self.transform,
        ]
        transforms = [transform for transform in optional_transforms if transform is not None]
        return DataLoader(
            FoldDataset(inputs.read_input, self.get_samples().labels, indices, transforms),
            batch_size=self.batch_size,
            shuffle=is_training,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
        )

    def _create_evaluation_loader(self, indices: np.ndarray) -> FoldLoader | DataLoader:
        if self._yields_minibatches():
            return self._create_minibatch_loader(indices)
        return FoldLoader(self.get_samples(), indices)

    def _read_prediction_inputs(self, module: ClassifierModule) -> Inputs:
        schema = module.classifier.schema
        record = module.training_record
        samples = None
        if record is not None and not self.predict_all:
            with suppress(InputError):  # data without valid labels is not the data set of the fit
                samples = self.get_samples(schema)
        if record is not None and samples is not None and record.matches_dataset(samples, schema):
            return samples.select_rows(select_prediction_indices(samples, self.settings, schema, record))
        return Predictor(module.classifier).read(
            self.settings.to_source() if self.data is None else self.data
        )

    def _read_samples(self, reference_schema: Schema | None) -> Samples:
        source = self.settings.to_source()
        extractor = self.extractor if self._module_extractor is None else self._module_extractor
        if (
            self._module_extractor is not None
            and (module := self._get_evaluated_module())
            and reference_schema
        ):
            extractor = module.classifier.extractor  # the user may have trained the original since the fit
        if self.data is None:
            return load_samples(source, reference_schema, extractor)
        if isinstance(self.data, Samples):
            if reference_schema is not None and not reference_schema.is_compatible_with(self.data.schema):
                raise InputError(
                    "data has different columns or classes than the model. Load the samples with like= set "
                    "to the model's schema."
                )
            return self.data
        options = {name: value for name, value in vars(source).items() if name != "path"}
        if self.follow_up_times is not None:
            options["time"] = self.follow_up_times
        return as_samples(
            self.data, self.labels, self.groups, like=reference_schema, extractor=extractor, **options
        )

    def _split_validation_samples(self, samples: Samples, fraction: float) -> None:
        """Move ``fraction`` of the training samples to the validation set, in whole groups."""
        if not 0 < fraction < 1:
            raise InputError(f"val_share must be at least 0 and less than 1; got {fraction}.")
        rng = np.random.default_rng(abs(self.settings.seed))
        indices = self.train_indices
        is_validation = make_holdout_mask(samples.strata[indices], samples.groups[indices], fraction, rng)
        self.train_indices = indices[~is_validation]
        self.validation_indices = indices[is_validation]

    def _get_classifier_module(self) -> ClassifierModule | None:
        """Return the Trainer's module, or None if there is no Trainer or it runs a custom module."""
        module = self.trainer.lightning_module if self.trainer else None
        return module if isinstance(module, ClassifierModule) else None

    def _get_evaluated_module(self) -> ClassifierModule | None:
        """Return the ``ClassifierModule`` that the Trainer validates, tests or predicts with."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            return None
        return self._get_classifier_module()


def _has_same_encoding(model_schema: Schema, data_schema: Schema) -> bool:
    """Return whether the schemas are equal, apart from the rare categories that the model pools."""
    return (
        model_schema.is_compatible_with(data_schema)
        and replace(model_schema, columns=data_schema.columns) == data_schema
    )


restore_parser_methods()  # so that an unmodified LightningCLI can build this class
