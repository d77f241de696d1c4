"""Calibration on held-out scores, and the cross-fitting that computes them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.outcomes import HeldOutScores
from elmtorch.rows import Rows
from elmtorch.splits import assign_folds
from elmtorch.training.batching import StrategyRun, advance_runs
from elmtorch.training.config import Recipe
from elmtorch.training.plan import resolve_plan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.preprocessing import Preprocessor
from elmtorch.training.strategies.factory import create_strategy
from elmtorch.training.strategies.gradient_descent import GradientDescent, OptimizerTrace

CALIBRATION_FOLD_COUNT = 3  # enough for a slope and offsets, and each fold costs a fit
# A threshold depends on the tail of the scores, so the inner fits must be close to the final one.
THRESHOLD_FOLD_COUNT = 10


class _InnerFit(NamedTuple):
    run: StrategyRun
    is_held_out: np.ndarray
    held_out_features: Tensor


class CrossFitting:
    """One fit of the whole pipeline, including preprocessing, for each inner fold.

    Args:
        preprocessor: The preprocessor of the outer fit.
        rows: The training rows of the outer fit.
        data: The same rows after preprocessing.
        optimizer_trace: How the outer fit was trained, if a caller's optimizer took its steps.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        rows: Rows,
        data: PreprocessedData,
        optimizer_trace: OptimizerTrace | None = None,
    ) -> None:
        plan = preprocessor.plan
        if plan.calibration_source == "untuned_network":
            plan = resolve_plan(replace(plan.recipe, swarm=None, swarm_options=None))
        is_threshold_fit = plan.recipe.sensitivity is not None and plan.readout == "ridge"
        fold_count = THRESHOLD_FOLD_COUNT if is_threshold_fit else CALIBRATION_FOLD_COUNT
        generator = np.random.default_rng(plan.recipe.random_state)
        folds = assign_folds(data.get_strata(), data.get_group_ids(), fold_count, generator)
        self._data = data
        self._inner_fits: list[_InnerFit] = []
        for fold in np.unique(folds):
            is_held_out = folds == fold
            training_rows = rows[~is_held_out]
            fold_preprocessor = preprocessor.refit(training_rows)
            strategy = create_strategy(plan, fold_preprocessor.transform(training_rows))
            if optimizer_trace is not None:
                assert isinstance(strategy, GradientDescent)
                strategy.replay(optimizer_trace)
            held_out_features = fold_preprocessor.transforms(rows.features[is_held_out].double())
            self._inner_fits.append(_InnerFit(StrategyRun(strategy), is_held_out, held_out_features))

    @property
    def runs(self) -> list[StrategyRun]:
        """The inner fits, which a caller may advance in a batch with others."""
        return [inner_fit.run for inner_fit in self._inner_fits]

    def compute_held_out_scores(self, step_count: int) -> PreprocessedData:
        """Return the data with each row's ``[outputs]`` out-of-fold scores as its features.

        Args:
            step_count: Total number of steps for each inner fit. The fits resume from the previous call.
        """
        advance_runs(self.runs, step_count)
        scores = torch.empty_like(self._data.targets)
        for run, is_held_out, features in self._inner_fits:
            with torch.no_grad():
                scores[is_held_out] = run.strategy.get_best_network()(features)
        return replace(self._data, features=scores)


def calibrate_classifier(classifier: Classifier, recipe: Recipe, held_out: PreprocessedData) -> None:
    """Fit a model's calibration in place.

    Args:
        classifier: The model.
        recipe: Its settings.
        held_out: Data with ``[rows, outputs]`` held-out scores as features.
    """
    groups = torch.as_tensor(held_out.get_group_ids(), device=held_out.features.device)
    scores = HeldOutScores(
        held_out.features, held_out.targets, held_out.labels, held_out.normalized_weights, groups
    )
    classifier.set_calibration(classifier.outcome.calibrate(scores, classifier.calibration, vars(recipe)))
