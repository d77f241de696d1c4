"""The training loop, from rows to a calibrated model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from torch import nn

from elmtorch.classifier import Classifier
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.training.batching import StrategyRun, advance_runs
from elmtorch.training.calibration import CrossFitting, calibrate_classifier
from elmtorch.training.config import Recipe
from elmtorch.training.plan import resolve_plan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.preprocessing import Preprocessor
from elmtorch.training.sampling import MAX_SAMPLE_ROWS, RowSampler, merge_duplicate_rows
from elmtorch.training.strategies.base import TrainingStrategy
from elmtorch.training.strategies.closed_form import ClosedForm
from elmtorch.training.strategies.factory import create_strategy
from elmtorch.training.strategies.gradient_descent import OptimizerTrace
from elmtorch.training.strategies.incremental import IncrementalLearner
from elmtorch.training.validation import validate_rows
from elmtorch.utils.devices import enter_fit_mode, record_duration
from elmtorch.utils.errors import InputError

SearchStatus = Literal["improved", "not_improved", "minimum_at_start", "minimum_reached"]
# Each completes the sentence "The search ...". The normal status, "improved", is not reported.
SEARCH_STATUS_DESCRIPTIONS = {
    "not_improved": "spent its whole budget without improving on its first generation",
    "minimum_at_start": "stopped after its first generation, which left nothing to improve",
    "minimum_reached": "stopped on reaching the minimum of its fitness",
}


class Training:
    """A fit that can be stepped, stopped and resumed. It runs on the device of ``rows``.

    Args:
        recipe: The network and its training settings.
        rows: The training rows.
        schema: The columns and the outcome. Without it, integer targets are classes and floating-point
            targets are regression targets.
        extractor: The frozen module that computed the features from images. It becomes part of the model.
        describes_inputs: Whether the model stores what it needs to flag unusual inputs and to explain a
            prediction. A fold of a study does neither.

    Attributes:
        history: The fitness or loss after each step.
        seconds: Time spent on each stage.
        optimizer_trace: Set by a caller that takes the steps of gradient descent with its own optimizer.
    """

    @enter_fit_mode()
    def __init__(
        self,
        recipe: Recipe,
        rows: Rows,
        schema: Schema | None = None,
        extractor: nn.Module | None = None,
        *,
        describes_inputs: bool = True,
    ) -> None:
        self.recipe = recipe
        self.plan = resolve_plan(recipe)
        self.history: list[float] = []
        self.seconds: dict[str, float] = {}
        self.optimizer_trace: OptimizerTrace | None = None
        self._incremental_learner: IncrementalLearner | None = None
        self._cross_fitting: CrossFitting | None = None
        with record_duration(self.seconds, "preprocessing"):
            self._rows = validate_rows(rows)
            if not len(self._rows):
                raise InputError("There are no rows to train on, or every sample weight is zero.")
            # A closed-form ELM selects its hyperparameters on a sample. Only its readout uses every row.
            is_streamable = self.plan.supports_streaming and (schema is None or schema.outcome.is_additive)
            self._is_sampled = is_streamable and len(self._rows) > MAX_SAMPLE_ROWS
            sample = RowSampler([self._rows]).get_sample() if self._is_sampled else self._rows
            self._sample = merge_duplicate_rows(sample)
            _raise_for_single_group(self._sample)
            self._preprocessor = Preprocessor(self.plan, self._sample, schema, extractor, describes_inputs)
            self._data = self._preprocessor.transform(self._sample)
        with record_duration(self.seconds, "training"):
            self._strategy = create_strategy(self.plan, self._data)

    @property
    def schema(self) -> Schema:
        """The model's schema: that of the data, with rare categories pooled."""
        return self._preprocessor.schema

    @property
    def strategy(self) -> TrainingStrategy:
        """The algorithm that ``step`` advances."""
        return self._strategy

    @property
    def steps(self) -> int:
        """Number of steps in the whole run. A search that has reached its minimum takes no more."""
        return self.steps_taken if self._strategy.is_at_minimum else self._strategy.max_steps

    @property
    def steps_taken(self) -> int:
        return len(self.history)

    @property
    def done(self) -> bool:
        return self.steps_taken >= self.steps

    @property
    def evaluations(self) -> int:
        """Number of fitness evaluations so far."""
        return self._strategy.count_evaluations(self.steps_taken)

    @property
    def search_status(self) -> SearchStatus | None:
        """The result of the swarm search so far, or None without a swarm or before the first step."""
        if not (self.recipe.swarm and self.history):
            return None
        has_improved = self._strategy.has_improved(self.history)
        if self._strategy.is_at_minimum:
            return "minimum_reached" if has_improved else "minimum_at_start"
        return "improved" if has_improved else "not_improved"

    @enter_fit_mode()
    def step(self) -> float:
        """Run one generation, epoch or solve, and return the fitness or loss."""
        with record_duration(self.seconds, "training"):
            self.history.append(self._strategy.step().item())
        return self.history[-1]

    def run(self) -> Classifier:
        """Take the remaining steps, and return the calibrated model."""
        (classifier,) = self.run_batch([self])
        return classifier

    @staticmethod
    @enter_fit_mode()
    def run_batch(trainings: Sequence[Training]) -> list[Classifier]:
        """Run independent fits as ``run`` does, with their searches and calibration fits in shared batches.

        Up to rounding, each model is the one that its fit gives alone.

        Args:
            trainings: The fits, such as the folds of a study.
        """
        runs = [StrategyRun(training._strategy, training.history) for training in trainings]
        advance_runs(runs)
        for training, run in zip(trainings, runs, strict=True):
            training.seconds["training"] += run.seconds

        # Calibration fits form batches of their own, so that a single fit rounds as one taken step by step.
        inner_runs: dict[Training, list[StrategyRun]] = {}
        for training in trainings:
            if training.plan.calibration_source == "cross_fitting" and training._cross_fitting is None:
                with record_duration(training.seconds, "calibration"):
                    inner_runs[training] = training._get_cross_fitting().runs
        advance_runs([run for runs in inner_runs.values() for run in runs])
        for training, runs in inner_runs.items():
            training.seconds["calibration"] += sum(run.seconds for run in runs)
        return [training.classifier() for training in trainings]

    @enter_fit_mode()
    def classifier(self, calibrate: bool = True) -> Classifier:
        """Return the best model so far. It shares only the extractor with this object.

        Args:
            calibrate: Whether to calibrate the model, which can require fits on inner folds.
        """
        with record_duration(self.seconds, "training"):
            if self._is_sampled:
                return self.online().classifier()
            classifier = self._preprocessor.build_classifier(self._strategy.get_best_network())
        held_out = self._compute_held_out_scores() if calibrate else None
        if held_out is not None:
            with record_duration(self.seconds, "calibration"):
                calibrate_classifier(classifier, self.recipe, held_out)
        return classifier

    def untrained(self) -> Classifier:
        """Return the model in its initial state, without an extractor."""
        classifier = self._preprocessor.build_classifier(self._strategy.get_initial_network())
        classifier.extractor = None
        return classifier

    @enter_fit_mode()
    def online(
        self, batches: Callable[[], Iterable[Rows]] | None = None, pool: Callable | None = None
    ) -> IncrementalLearner:
        """Return this closed-form ELM as a learner that can be updated with more rows.

        Args:
            batches: Returns the rows to solve the readout on, each time it is called. By default the
                training rows.
            pool: Merges this process's sufficient statistics with those of other processes.
        """
        assert isinstance(self._strategy, ClosedForm)
        if self._incremental_learner is None:
            self._incremental_learner = IncrementalLearner(
                self._preprocessor,
                self._strategy.solution,
                sample=self._data,
                held_out=self._compute_held_out_scores(),
                get_batches=batches or (lambda: [self._rows]),
                all_reduce=pool or (lambda statistics: statistics),
            )
            if self._is_sampled or batches is not None:
                self._incremental_learner.refit_on_all_rows()
        return self._incremental_learner

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume the run. It contains no training rows."""
        return {"history": list(self.history), "method": self._strategy.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a run with the same recipe and rows.

        Args:
            state: A result of ``state_dict``.
        """
        self.history = list(state["history"])
        self._cross_fitting = None
        self._strategy.load_state_dict(state["method"])

    def _compute_held_out_scores(self) -> PreprocessedData | None:
        """Return the data with held-out scores as features, or None if the model is not calibrated."""
        source = self.plan.calibration_source
        if source == "none":
            return None
        with record_duration(self.seconds, "calibration"):
            if source != "cross_fitting" and not self._preprocessor.biases_leave_one_out:
                return self._strategy.get_held_out_scores()
            # An inner fit may need the whole budget even though this one has stopped early.
            step_count = self._strategy.max_steps if self._strategy.is_at_minimum else self.steps_taken
            return self._get_cross_fitting().compute_held_out_scores(step_count)

    def _get_cross_fitting(self) -> CrossFitting:
        if self._cross_fitting is None:
            self._cross_fitting = CrossFitting(
                self._preprocessor, self._sample, self._data, self.optimizer_trace
            )
        return self._cross_fitting


def fit(
    recipe: Recipe, rows: Rows, schema: Schema | None = None, extractor: nn.Module | None = None
) -> Classifier:
    """Train and calibrate a model.

    Args:
        recipe: The network and its training settings.
        rows: The training rows.
        schema: The columns and the outcome. Without it, integer targets are classes and floating-point
            targets are regression targets.
        extractor: The frozen module that computed the features from images. It becomes part of the model.
    """
    return Training(recipe, rows, schema, extractor).run()


def _raise_for_single_group(rows: Rows) -> None:
    if len(rows) < 2 or (rows.groups is not None and (rows.groups == rows.groups[0]).all()):
        raise InputError(
            "Training requires at least two independent samples; all rows are copies of 1 sample or belong "
            "to one patient."
        )
