"""The ``elmtorch validate`` and ``elmtorch test`` commands."""

from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from elmtorch import io
from elmtorch.cli.checkpoints import find_model_path, read_data_settings
from elmtorch.cli.console import print_data_summary, print_note, print_scores
from elmtorch.cli.lightning_cli import LightningCommand, suppress_lightning_logs
from elmtorch.cli.paths import list_input_paths
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.model_validation import (
    SAVED_MODEL_ANALYSES,
    UNCHECKED_OVERLAP_WARNING,
    is_other_dataset,
    list_overlap_warnings,
    open_validation_output,
    validate_model,
    write_validation,
)
from elmtorch.evaluation.saved_models import RECORD_KEY, read_training_record
from elmtorch.io.model_file import find_checkpoint
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.lightning.dataloaders import FoldLoader
from elmtorch.report.console import print_results
from elmtorch.utils.errors import InputError


def run_validate(arguments: list[str]) -> None:
    """Score a fitted model on its validation rows, given the command-line ``arguments``."""
    with suppress_lightning_logs():
        EvaluateCommand("validate", arguments).run("val")


def run_test(arguments: list[str]) -> None:
    """Score a fitted model on its test fold or on new data, given the command-line ``arguments``."""
    with suppress_lightning_logs():
        TestCommand("test", arguments).run("test")


class EvaluateCommand(LightningCommand):
    """A command that scores a checkpoint on samples that it was not trained on."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.parser.add_setting(
            "ckpt_path",
            str | None,
            "A checkpoint, or the output directory or model file of a fit. By default the fit's data is "
            "read.",
        )
        self.parser.add_setting(
            "assume_unseen",
            bool,
            "Score a model file without the record of its training samples, which is private to its authors.",
            False,
        )
        # The checkpoint holds the settings and the weights, but not the code of a custom module.
        parameter_names = ["extractor"] if self.module_class is ClassifierModule else None
        self.parser.add_class("model", self.module_class, parameter_names)

    def read_checkpoint_settings(self) -> dict[str, Any]:
        self.model_path = find_model_path(self.config.ckpt_path)
        self.checkpoint_path = find_checkpoint(self.model_path)
        self.record = read_training_record(self.model_path)
        if self.config.assume_unseen and self.record and not self.record.can_load_fingerprints():
            self.record = None
            self.checkpoint_path = None
        if self.checkpoint_path is None and self.record is None and not self.config.assume_unseen:
            raise InputError(
                f"{self.model_path} has no record of its training rows, so the data cannot be checked for "
                f"data "
                "leakage. Set --ckpt_path to the checkpoint of its fit or, if none of these patients was "
                "trained on, add --assume_unseen true."
            )
        if self.data_class is not FoldDataModule:
            return {}
        data_path = self.config.data.path if "data.path" in self.parser.explicit_names else None
        return {"data": read_data_settings(self.checkpoint_path, data_path)}

    def run(self, stage: Literal["val", "test"]) -> None:
        """Run the validation or test loop, as selected by ``stage``, and print the scores."""
        results, loader = self._run_loop(stage)
        classifier = self.model.classifier
        if self.record is None and self.checkpoint_path is not None:
            print("Warning: this model was fitted on a stream, so it has no record of its training rows.")
        elif self.record is None or not self.record.is_complete:
            print(f"Warning: {UNCHECKED_OVERLAP_WARNING}")
        subject = f"{self.data_class.__name__}.{stage}_dataloader"
        if isinstance(loader, FoldLoader):
            if message := classifier.check_inputs(loader.rows.features).describe_shifts():
                print(f"Warning: {message}")
            subject = f"{len(loader.indices)} of {len(loader.samples)} samples"
            if self.record is not None and self.record.is_complete:
                is_external = is_other_dataset(loader.samples, classifier, self.record)
                samples = loader.samples.select_rows(loader.indices)
                if warnings := list_overlap_warnings(samples, classifier, self.record, is_external):
                    print("Warning:", *warnings)
                else:
                    subject += ", none of them trained on"
        for index, metrics in enumerate(results):
            suffix = f"/dataloader_idx_{index}" if len(results) > 1 else ""
            scores = {name: metrics[f"{stage}_{name}{suffix}"] for name in classifier.outcome.fold_metrics}
            print_scores(f"Score on {subject}{suffix}:", scores, classifier.outcome)

    def _run_loop(self, stage: Literal["val", "test"]) -> tuple[Any, Any]:
        """Return the metrics of each loader, and the loaders."""
        logger = self.config_init.trainer.logger or False
        self.trainer = self.build_trainer(self.list_trainer_objects("callbacks"), logger=logger, devices=1)
        if self.checkpoint_path is None:
            self._load_model_file()
        run_loop = self.trainer.validate if stage == "val" else self.trainer.test
        try:
            results = run_loop(
                self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint_path, verbose=False
            )
        except MisconfigurationException as error:  # such as a data module without this loader
            raise InputError(str(error)) from error
        loader = self.trainer.val_dataloaders if stage == "val" else self.trainer.test_dataloaders
        if isinstance(loader, FoldLoader):
            print_data_summary(loader.samples)
        return results, loader

    def _load_model_file(self) -> None:
        """Give the module a model that has no checkpoint, in the form of a checkpoint's state."""
        packed_model = io.extract_packed_model(io.read_archive(self.model_path), self.model_path)
        record_state = None if self.record is None else self.record.state_dict()
        self.model.load_state_dict({"_extra_state": {"model": packed_model, RECORD_KEY: record_state}})


class TestCommand(EvaluateCommand):
    """``elmtorch test``, which with ``--out`` writes the report of an external validation."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        self.parser.add_output("A directory for the report and the results. By default nothing is written.")
        self.parser.add_fields(Analysis, only=SAVED_MODEL_ANALYSES)

    def run(self, stage: Literal["val", "test"]) -> None:
        # In a config file that fit also reads, out names the fit's directory.
        if "out" not in self.parser.flag_names or not self.config.out:
            if flags := sorted(self.parser.flag_names.intersection(SAVED_MODEL_ANALYSES)):
                print_note(f"--{flags[0]} is not used without --out.")
            super().run(stage)
            return
        directory = Path(self.config.out).expanduser()
        input_paths = [self.model_path, *list_input_paths(self.parser, self.config)]
        with open_validation_output(directory, self.config.overwrite, input_paths):
            _, loader = self._run_loop(stage)
            if not isinstance(loader, FoldLoader):
                raise InputError(
                    f"--out needs the patients and sample IDs of a FoldDataModule; got "
                    f"{self.data_class.__name__}."
                )
            classifier = self.model.classifier
            analysis = Analysis(**{name: self.config[name] for name in SAVED_MODEL_ANALYSES})
            is_external = is_other_dataset(loader.samples, classifier, self.record)
            samples = loader.samples.select_rows(loader.indices)
            results = validate_model(classifier, samples, self.record, analysis, is_external)
            print_results(results)
            print(f"Report: {write_validation(results, directory)}")
