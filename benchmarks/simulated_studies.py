"""Studies of simulated patients, with NumPy learners that are fast enough for a thousand seeds.

The splits, metrics, intervals and verdicts are elmtorch's. Only the learners replace its models.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, softmax

from elmtorch.data.context import Context
from elmtorch.data.samples import Samples
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.outcomes import Classes, Regression, Survival
from elmtorch.schema import Schema
from elmtorch.splits import Split, Splitting

SIGNAL_COLUMN_COUNT = 8  # they are exchangeable; any further column is noise
HIDDEN_NODE_COUNT = 16
NEWTON_STEP_COUNT = 5
RIDGE_PENALTY = 2.0
MIN_CLASS_SIZE = 5  # a smaller class cannot be divided into five folds
SITE_COUNT = 4
SUBGROUP_FRACTION = 0.3
TARGET_PREVALENCE = 0.01
OUTCOMES = {
    "binary": Classes(classes=["negative", "positive"], positive=1),
    "three classes": Classes(classes=["a", "b", "c"]),
    "regression": Regression(),
    "survival": Survival(times=[0.25, 0.5, 0.75, 1.0], horizon=0.75),
}


class Learner(NamedTuple):
    """A penalized linear model of ``columns``, or of a random hidden layer that each fit draws anew."""

    columns: slice = slice(None)
    has_hidden_layer: bool = False


LINEAR = Learner()
RANDOM_LAYER = Learner(has_hidden_layer=True)
# These two have the same true score, but make different errors.
LEFT_HALF = Learner(slice(0, SIGNAL_COLUMN_COUNT // 2))
RIGHT_HALF = Learner(slice(SIGNAL_COLUMN_COUNT // 2, SIGNAL_COLUMN_COUNT))


@dataclass(frozen=True)
class Design:
    """A population of patients, and how a study of it is split.

    Attributes:
        patient_count: The number of tested patients.
        signal: The standard deviation of the true log-odds, log hazard or target, whose noise has 1.
        repeat_count: The number of repeats of five folds.
        outcome_name: A key of ``OUTCOMES``.
        intercept: The mean log-odds or log hazard.
        mean_row_count: The mean number of rows of a patient, which share a label and have similar features.
        column_count: The number of features.
        protocol: "folds", "sites", or "external" for models that are fitted on 200 other patients.
    """

    patient_count: int
    signal: float
    repeat_count: int = 5
    outcome_name: str = "binary"
    intercept: float = 0.0
    mean_row_count: int = 1
    column_count: int = SIGNAL_COLUMN_COUNT
    protocol: str = "folds"

    @property
    def outcome(self):
        return OUTCOMES[self.outcome_name]

    def draw_patients(self, generator, patient_count):
        """Return features, labels and groups."""
        centers = generator.normal(size=(patient_count, self.column_count))
        scores = self.signal * centers[:, :SIGNAL_COLUMN_COUNT].sum(axis=1) / SIGNAL_COLUMN_COUNT**0.5
        labels = self._draw_labels(generator, self.intercept + scores)
        if (
            np.bincount(self.outcome.get_strata(labels), minlength=len(self.outcome.class_names)).min()
            < MIN_CLASS_SIZE
        ):
            return self.draw_patients(generator, patient_count)
        if self.mean_row_count == 1:
            return centers, labels, np.arange(patient_count)
        groups = np.arange(patient_count).repeat(
            generator.integers(1, 2 * self.mean_row_count, patient_count)
        )
        noise = generator.normal(0, 0.3, (len(groups), self.column_count))
        return centers[groups] + noise, labels[groups], groups

    def _draw_labels(self, generator, scores):
        if self.outcome_name == "regression":
            return scores + generator.normal(size=len(scores))
        if self.outcome_name == "survival":
            event_times = generator.exponential(np.exp(-scores))
            censoring_times = generator.uniform(0, 3, len(scores))
            return np.column_stack([np.minimum(event_times, censoring_times), event_times < censoring_times])
        cutoffs = [0] if self.outcome_name == "binary" else [-1, 1.5]
        return np.digitize(scores + generator.logistic(size=len(scores)), cutoffs)


def fit_coefficients(basis, targets, get_mean_and_variance, step_count=NEWTON_STEP_COUNT):
    """Fit a generalized linear model by Newton's method. The first column of ``basis`` is not penalized."""
    penalty = np.diag(np.r_[0, np.full(basis.shape[1] - 1, RIDGE_PENALTY)])
    coefficients = np.zeros(basis.shape[1])
    for _ in range(step_count):
        means, variances = get_mean_and_variance(basis @ coefficients)
        gradient = (targets - means) @ basis - penalty @ coefficients
        coefficients += np.linalg.solve(basis.T * variances @ basis + penalty, gradient).clip(-1, 1)
    return coefficients


def get_bernoulli_moments(logits):
    probabilities = expit(logits)
    return probabilities, probabilities * (1 - probabilities)


def fit_model(learner, outcome, features, labels, generator):
    """Return a function from features to the outcome's named predictions."""
    input_count = features[:, learner.columns].shape[1]
    weights = generator.normal(size=(input_count, HIDDEN_NODE_COUNT)) / input_count**0.5

    def expand_features(rows):
        inputs = rows[:, learner.columns]
        return np.column_stack(
            [np.ones(len(rows)), np.tanh(inputs @ weights) if learner.has_hidden_layer else inputs]
        )

    basis = expand_features(features)
    if isinstance(outcome, Regression):
        coefficients = fit_coefficients(basis, labels, lambda means: (means, 1.0), step_count=2)
        margin = np.quantile(np.abs(labels - basis @ coefficients), 0.9)
    elif isinstance(outcome, Survival):
        times, events = labels.T
        coefficients = fit_coefficients(basis, events, lambda risks: (times * np.exp(risks),) * 2)
    else:
        classes = [1] if outcome.positive else range(len(outcome.classes))
        coefficients = np.transpose(
            [fit_coefficients(basis, labels == label, get_bernoulli_moments) for label in classes]
        )

    def predict_rows(rows):
        scores = expand_features(rows) @ coefficients
        if isinstance(outcome, Regression):
            return {"predicted": scores, "low": scores - margin, "high": scores + margin}
        if isinstance(outcome, Survival):
            survival = np.exp(-np.outer(np.exp(scores), outcome.times))
            incidence = 1 - survival[:, outcome.times.index(outcome.horizon)]
            return {"risk": scores, "survival": survival, "horizon_incidence": incidence}
        probabilities = (
            expit(scores * [-1, 1]) if outcome.positive else softmax(-np.logaddexp(0, -scores), axis=1)
        )
        return {"probabilities": probabilities, "predicted": probabilities.argmax(axis=1)}

    return predict_rows


def simulate_study(design, learners, generator):
    """Return the ``Results`` of one study, and each learner's fitted model of each split, by name."""
    features, labels, groups = design.draw_patients(generator, design.patient_count)
    is_in_subgroup = generator.random(design.patient_count)[groups] < SUBGROUP_FRACTION
    samples = Samples(
        features=torch.from_numpy(features),
        ids=[""] * len(labels),
        name="simulation",
        schema=Schema(outcome=design.outcome),
        labels=labels,
        groups=groups,
        unit="patient",
        context=Context(
            sites=(groups % SITE_COUNT).astype(str) if design.protocol == "sites" else None,
            subgroups={"subgroup": is_in_subgroup.astype(str)},
        ),
    )
    splitting = Splitting(repeats=design.repeat_count, seed=int(generator.integers(2**31)))
    if design.protocol == "external":
        all_indices = np.arange(len(labels))
        splits = [Split(0, 0, all_indices, all_indices)]
        training_sets = [design.draw_patients(generator, 200)[:2]]
    else:
        splits = samples.splits(splitting)
        training_sets = [(features[split.train], labels[split.train]) for split in splits]

    fitted_models = {}
    models = {}
    for name, learner in learners.items():
        fitted_models[name] = [fit_model(learner, design.outcome, *rows, generator) for rows in training_sets]
        folds = [
            FoldResult(predictions=predict_rows(features[split.test]))
            for predict_rows, split in zip(fitted_models[name], splits, strict=True)
        ]
        models[name] = ModelResults(name=name, settings={}, samples=samples, splits=splits, folds=folds)
    analysis = Analysis(prevalence=TARGET_PREVALENCE)
    return Results(
        samples=samples, splitting=splitting, splits=splits, models=models, analysis=analysis
    ), fitted_models
