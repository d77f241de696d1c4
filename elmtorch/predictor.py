"""Prediction and explanation with a saved model, from raw tables and images."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from elmtorch import explain
from elmtorch.classifier import Classifier
from elmtorch.data import Source, as_samples, load_inputs
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.text import TEXT_DTYPE
from elmtorch.io import load_model, resolve_model_path
from elmtorch.io.model_file import validate_output_path
from elmtorch.networks.elm import INFERENCE_BATCH_SIZE
from elmtorch.outcomes import Outcome, Survival
from elmtorch.shift import InputCheck, ShiftError
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.outputs import find_input_paths

if TYPE_CHECKING:
    from elmtorch.evaluation.results import Results
    from elmtorch.evaluation.training_record import TrainingRecord

MAX_BATCH_ROW_COUNT = 32 * INFERENCE_BATCH_SIZE  # bounds memory, and lets the model use several threads
EMPTY_ROW_FLAG = "no value in any column that the model uses"


class Predictor:
    """Predicts from raw input with a fitted model, and returns labelled tables.

    In every method, ``data`` is a path (of a table, an image or a directory), a list of image paths, a
    DataFrame, a dict or a list of dicts, an array or a tensor. Columns are matched by name.

    The ``predict`` methods compare ``data`` with the training distribution. A column that is empty or
    shifted raises a ``ShiftError`` that names it, unless ``allow_shift`` is true. An outlying row gets a flag
    or, if the result has no ``flag`` column, a warning.

    Attributes:
        classifier: The model as an ``nn.Module``.
        path: The file that it was loaded from, if any.
        recalibration_results: For a result of ``recalibrate``, the models "Original" and "Recalibrated" in a
            cross-validation on the local cohort. None otherwise, or if the cohort is too small.
    """

    def __init__(self, classifier: Classifier, path: Path | None = None) -> None:
        self.classifier = classifier
        self.path = path
        self.recalibration_results: Results | None = None

    def __repr__(self) -> str:
        takes_images = self.classifier.extractor is not None
        inputs = "images" if takes_images else f"{len(self.classifier.support)} columns"
        return f"Predictor({inputs} -> {self.classes or self.classifier.outcome.name})"

    @property
    def classes(self) -> list[str]:
        """The class names. Empty for regression and survival."""
        return list(self.classifier.schema.classes)

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have. Empty for a model of images."""
        return self.classifier.schema.sources

    @cached_property
    def training_record(self) -> TrainingRecord | None:
        """The record of the samples that the model was fitted on, or None if it has none."""
        from elmtorch.evaluation.saved_models import read_training_record

        return None if self.path is None else read_training_record(self.path)

    def predict(
        self,
        data: Any,
        times: Sequence[float] | None = None,
        by_patient: bool = False,
        allow_shift: bool = False,
    ) -> pd.DataFrame:
        """Return a table with the prediction for each sample, and a ``flag`` that names any problem with it.

        The columns are ``predicted`` and a ``probability_<class>`` for each class; ``predicted``, ``low`` and
        ``high`` for regression; or ``risk`` and a ``survival_<time>`` for each time, and with a competing
        event an ``incidence_<time>``. Images whose patients are known also get ``patient``. A row without any
        value gets no prediction. ``attrs["notes"]`` lists the input that was skipped or converted.

        Args:
            data: The samples.
            times: For survival, the times at which to predict. The default is the model's own.
            by_patient: Whether to return one row for each patient, with the mean of their predictions.
            allow_shift: Whether to predict even if a column is empty or shifted.
        """
        outcome = self.classifier.outcome if times is None else self.classifier.at(times)
        inputs = self.read(data)
        check = self._check_inputs(inputs, allow_shift)
        tensors = self._predict_in_batches(inputs.features, outcome)
        predictions = {name: values.numpy() for name, values in tensors.items()}
        flags = self._create_flags(inputs, check)
        if by_patient:
            patient_indices, patient_ids = pd.factorize(pd.Series(inputs.patients or inputs.ids))
            threshold = self.classifier.threshold.item()
            predictions = outcome.average_by_patient(predictions, patient_indices, threshold)
            flags = pd.Series(flags).groupby(patient_indices).agg(_join_distinct_flags).to_numpy()
            index = patient_ids.rename("patient")
        else:
            index = _create_sample_index(inputs)

        columns = outcome.columns(predictions) | {"flag": flags}
        if inputs.patients and not by_patient:
            columns["patient"] = inputs.patients
        table = pd.DataFrame(columns, index=index)
        table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), TEXT_DTYPE))
        table.attrs["notes"] = inputs.summary + inputs.warnings + check.describe_shifts().splitlines()
        return table

    def predict_survival(self, data: Any, times: Sequence[float], allow_shift: bool = False) -> pd.DataFrame:
        """Return the probability of neither the event nor a competing one, with a column for each time.

        Args:
            data: The samples.
            times: The times at which to predict.
            allow_shift: Whether to predict even if a column is empty or shifted.
        """
        outcome = self.classifier.at(times)
        inputs = self.read(data)
        self._warn_about_flags(inputs, allow_shift)
        survival = self._predict_in_batches(inputs.features, outcome)["survival"]
        return _tabulate_by_time(survival, inputs, times)

    def predict_incidence(self, data: Any, times: Sequence[float], allow_shift: bool = False) -> pd.DataFrame:
        """Return the probability that the event has occurred, with a column for each time.

        This cumulative incidence is one minus the survival probability, unless there is a competing event.

        Args:
            data: The samples.
            times: The times at which to predict.
            allow_shift: Whether to predict even if a column is empty or shifted.
        """
        outcome = self.classifier.at(times)
        assert isinstance(outcome, Survival)
        inputs = self.read(data)
        self._warn_about_flags(inputs, allow_shift)
        incidence = outcome.get_incidence(self._predict_in_batches(inputs.features, outcome))
        return _tabulate_by_time(incidence, inputs, times)

    def predict_proba(self, data: Any, allow_shift: bool = False) -> pd.DataFrame:
        """Return the class probabilities, with a column for each class.

        Args:
            data: The samples.
            allow_shift: Whether to predict even if a column is empty or shifted.
        """
        if not self.classes:
            raise InputError(
                f"A {self.classifier.outcome.name} model has no class probabilities. Use predict instead."
            )
        inputs = self.read(data)
        self._warn_about_flags(inputs, allow_shift)
        probabilities = self.answer(inputs.features)[0]
        return pd.DataFrame(probabilities.numpy(), index=_create_sample_index(inputs), columns=self.classes)

    def validate(
        self,
        data: Any,
        labels: Any = None,
        groups: Any = None,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Results:
        """Score the model on labelled samples, and return the ``Results`` of an external validation.

        Samples that the model was fitted on are excluded, and listed in a warning of the results.

        Args:
            data: The samples, as for ``cross_validate``.
            labels: Their labels, if ``data`` does not contain them under the training data's column name.
            groups: Their patient IDs, or the patient column's name.
            out: A directory for the report, the results and the predictions.
            overwrite: Replace an earlier report in ``out``.
            options: Analyses such as ``thresholds``, and fields of ``Source`` such as ``subgroups``.
        """
        from elmtorch.evaluation import model_validation  # prediction alone does not need the statistics
        from elmtorch.evaluation.config import Analysis

        analysis_names = [name for name in model_validation.SAVED_MODEL_ANALYSES if name in options]
        analysis = Analysis(**{name: options.pop(name) for name in analysis_names})
        with ExitStack() as stack:
            if out is not None:
                sources = [self.path, data if isinstance(data, str | PathLike | Source) else None]
                input_paths = [
                    *find_input_paths(sources, include_directories=True),
                    *find_input_paths(options),
                ]
                stack.enter_context(model_validation.open_validation_output(out, overwrite, input_paths))
            cohort = self._read_samples(data, labels, groups, options)
            record = self._get_usable_record()
            is_external = model_validation.is_other_dataset(cohort, self.classifier, record)
            samples = model_validation.exclude_seen_samples(cohort, self.classifier, record)
            results = model_validation.validate_model(self.classifier, samples, record, analysis, is_external)
            if out is not None:
                model_validation.write_validation(results, out)
        return results

    def recalibrate(
        self, data: Any, labels: Any = None, groups: Any = None, *, allow_shift: bool = False, **options: Any
    ) -> Predictor:
        """Return a new model whose calibration is fitted on a local cohort. This one is not modified.

        Samples that the model was fitted on are excluded, with a warning.

        Args:
            data: The cohort, as for ``cross_validate``.
            labels: Its labels, if ``data`` does not contain them under the training data's column name.
            groups: Its patient IDs, or the patient column's name.
            allow_shift: Whether to recalibrate even if a column is empty or shifted.
            options: Fields of ``Source``.
        """
        from elmtorch.evaluation import model_validation, recalibration

        cohort = self._read_samples(data, labels, groups, options)
        record = self._get_usable_record()
        is_external = model_validation.is_other_dataset(cohort, self.classifier, record)
        samples = model_validation.exclude_seen_samples(cohort, self.classifier, record)
        overlap_warnings = model_validation.list_overlap_warnings(
            samples, self.classifier, record, is_external
        )
        for warning in samples.warnings[len(cohort.warnings) :] + overlap_warnings:
            warnings.warn(warning, stacklevel=2)
        self._check_inputs(samples, allow_shift)
        samples = recalibration.select_recalibration_samples(self.classifier, samples)
        predictor = Predictor(recalibration.recalibrate_model(self.classifier, samples))
        predictor.training_record = recalibration.extend_training_record(
            record, self.classifier, cohort, samples
        )
        with suppress(InputError):  # a fold may have too few cases for a decision threshold
            predictor.recalibration_results = recalibration.cross_validate_recalibration(
                self.classifier, samples
            )
        return predictor

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write the model file, and return its path.

        If the model has a training record, ``seen-*.npz`` is written next to it. That file is as private as
        the data.

        Args:
            path: The file to write.
            overwrite: Replace an existing file.
        """
        from elmtorch.evaluation.saved_models import save_model_with_record

        path = Path(path).expanduser()
        validate_output_path(path, overwrite)
        save_model_with_record(self.classifier, self._get_usable_record(), path)
        return path

    def importance(self, data: Any, labels: Any = None) -> pd.DataFrame:
        """Return the permutation importance of each column.

        Args:
            data: Labelled rows that the model was not trained on.
            labels: Their labels, if ``data`` does not contain them.
        """
        samples = as_samples(data, labels, like=self.classifier.schema)
        return explain.column_importance(self.classifier, samples.features, samples.labels)

    def contributions(self, data: Any) -> pd.DataFrame:
        """Return each column's Shapley value for each row, after the value of a ``typical patient``.

        A row sums to its log-odds (of the positive class, or else of the most probable class), its predicted
        target or its risk.

        Args:
            data: The rows to explain.
        """
        inputs = self.read(data)
        shapley_values, reference_values = explain.contributions(self.classifier, inputs.features)
        names = [column.name for column in self.classifier.schema.columns] or range(shapley_values.shape[1])
        values = torch.cat([reference_values[:, None], shapley_values], dim=1).numpy()
        return pd.DataFrame(values, index=_create_sample_index(inputs), columns=["typical patient", *names])

    def effect(self, data: Any, column: str) -> pd.DataFrame:
        """Return the partial dependence on a column: the mean prediction at each of a grid of its values.

        Args:
            data: The rows over which the prediction is averaged.
            column: Name of the column.
        """
        columns = self.classifier.schema.columns
        names = [feature.name for feature in columns]
        validate_choice("column", column, names)
        column_index = names.index(column)
        grid, outputs = explain.effect(self.classifier, self.read(data).features, column_index)
        categories = columns[column_index].categories
        values = [categories[int(code)] for code in grid] if categories else grid.tolist()
        output_names = [f"probability_{name}" for name in self.classes] or ["answer"] * outputs.shape[1]
        if isinstance(outcome := self.classifier.outcome, Survival) and outcome.competing:
            output_names = ["risk", "competing_risk"]
        return pd.DataFrame(outputs.numpy(), index=pd.Index(values, name=column), columns=output_names)

    def formula(self) -> str:
        """Return Python code that computes the prediction of a small model, such as a swarm-tuned ELM."""
        return explain.generate_formula(self.classifier)

    def heat_map(self, image: str | Path | Tensor, target: str | None = None) -> Tensor:
        """Return an ``[H, W]`` map of how much each region of an image raises the prediction.

        Args:
            image: An image file, or ``[channels, H, W]`` pixels in [0, 1].
            target: Name of the class to explain. The default is the predicted class.
        """
        pixels = image if isinstance(image, Tensor) else self.pixels(image)
        return explain.heat_map(self.classifier, pixels, target)

    def export(self, path: str | Path, overwrite: bool = False, example: Tensor | None = None) -> float:
        """Export the model, and return the largest difference between the file's outputs and the model's.

        Args:
            path: A ``.onnx`` or ``.pt2`` file, or an ``.html`` file for a calculator.
            overwrite: Whether to replace an existing file.
            example: Raw inputs on which to verify the file. For images, it fixes their shape.
        """
        from elmtorch.io.export import export_model

        return export_model(self.classifier, path, overwrite, example)

    def read(self, data: Any) -> Inputs:
        """Read raw input, and encode it as the model's features.

        Args:
            data: The samples.
        """
        return load_inputs(data, self.classifier.schema, self.classifier.extractor)

    def pixels(self, file: str | Path | tuple[str, int | None]) -> Tensor:
        """Read an image as the model receives it: ``[channels, H, W]`` pixels in [0, 1].

        Args:
            file: An image file, or the file of a volume and the index of a slice.
        """
        from elmtorch.data.images import load_pixels
        from elmtorch.transforms import ImageSettings

        if self.classifier.schema.images is None:
            raise InputError("This model takes a table, not images.")
        return load_pixels(file, ImageSettings(**self.classifier.schema.images))

    def answer(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of an exported model, on the CPU: for classes, probabilities and class indices.

        Args:
            features: ``[rows, columns]`` encoded features, as in the result of ``read``.
        """
        return tuple(self._predict_in_batches(features, self.classifier.outcome).values())

    def _read_samples(self, data: Any, labels: Any, groups: Any, options: dict[str, Any]) -> Samples:
        schema = self.classifier.schema
        samples = as_samples(
            data, labels, groups, like=schema, extractor=self.classifier.extractor, **options
        )
        if not schema.is_compatible_with(samples.schema):
            raise InputError(
                "data has different columns or classes than the model. Load the samples with like= set to "
                "the "
                "model's schema."
            )
        return samples

    def _get_usable_record(self) -> TrainingRecord | None:
        record = self.training_record
        return record if record is not None and record.can_load_fingerprints() else None

    def _check_inputs(self, inputs: Inputs, allow_shift: bool) -> InputCheck:
        check = self.classifier.check_inputs(inputs.features)
        if check.shifts and not allow_shift:
            raise ShiftError(check.describe_shifts())
        return check

    def _create_flags(self, inputs: Inputs, check: InputCheck) -> np.ndarray:
        """Return each row's flag, which is empty if reading and checking the row found no problem."""
        flags = np.array(inputs.flags or [""] * len(inputs), dtype=object)
        is_empty = inputs.features.isnan()[:, self.classifier.support.cpu()].all(dim=1).numpy()
        flags[is_empty & (flags == "")] = EMPTY_ROW_FLAG
        return np.array(check.format_flags(flags.tolist()), dtype=object)

    def _warn_about_flags(self, inputs: Inputs, allow_shift: bool) -> None:
        """Check the inputs, and report flagged rows in a warning, for a result without a flag column."""
        check = self._check_inputs(inputs, allow_shift)
        flags = check.format_flags(inputs.flags or [""] * len(inputs))
        flagged_rows = [(sample_id, flag) for sample_id, flag in zip(inputs.ids, flags, strict=True) if flag]
        if flagged_rows:
            sample_id, flag = flagged_rows[0]
            summary = f"{len(flagged_rows)} of {len(inputs)} row(s) are flagged."
            message = check.describe_shifts() or f"{summary} The first is {sample_id}: {flag}."
            warnings.warn(message, stacklevel=3)

    @torch.no_grad()
    def _predict_in_batches(self, features: Tensor, outcome: Outcome) -> dict[str, Tensor]:
        device = self.classifier.support.device
        batches = features.split(MAX_BATCH_ROW_COUNT)
        results = [self.classifier.answer_known(batch.to(device), outcome) for batch in batches]
        return {name: torch.cat([result[name] for result in results]).cpu() for name in results[0]}


def load(path: str | Path, extractor: nn.Module | None = None, device: str = "cpu") -> Predictor:
    """Load a model file or a Lightning checkpoint, without executing any code in it.

    Args:
        path: The file, or the directory that contains it.
        extractor: For a model that was fitted with a custom feature extractor, a module of that architecture.
        device: The device on which to predict.
    """
    return Predictor(load_model(path, extractor).to(device), resolve_model_path(path).absolute())


def _create_sample_index(inputs: Inputs) -> pd.Index:
    return pd.Index(inputs.ids, name="sample")


def _tabulate_by_time(probabilities: Tensor, inputs: Inputs, times: Sequence[float]) -> pd.DataFrame:
    return pd.DataFrame(
        probabilities.numpy(), index=_create_sample_index(inputs), columns=np.atleast_1d(times)
    )


def _join_distinct_flags(flags: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(flag for flag in flags if flag))
