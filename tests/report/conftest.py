from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy.special import softmax

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.outcomes import Classes
from elmtorch.schema import Column, Schema
from elmtorch.splits import Splitting
from elmtorch.training.config import Recipe


def create_samples(name="study", classes=("well", "ill"), columns=("age", "dose"), row_count=120, **fields):
    outcome = Classes(classes=list(classes), positive=1 if len(classes) == 2 else None)
    default_fields = {
        "name": name,
        "schema": Schema(outcome=outcome, columns=[Column(column) for column in columns]),
        "features": torch.zeros(row_count, len(columns)),
        "ids": [f"{name}{row}" for row in range(row_count)],
        "labels": np.arange(row_count) % len(classes),
        "groups": np.arange(row_count),
        "unit": "row",
    }
    return Samples(**(default_fields | fields))


def create_results(signal_by_model, samples=None, splitting=None, external=None, with_search=False):
    """Simulate models whose logits are unit noise, plus the model's signal for the true class."""
    samples = samples or create_samples()
    splitting = splitting or Splitting(repeats=2)
    splits = splitting.make_splits(samples.labels, samples.groups, samples.schema.classes)
    class_count = len(samples.schema.classes)
    recipe = Recipe(swarm="ssa", fitness="error", pca=0.95) if with_search else Recipe()
    rng = np.random.default_rng(0)

    def simulate_fold(labels, signal):
        logits = signal * np.eye(class_count)[labels] + rng.normal(size=(len(labels), class_count))
        probabilities = softmax(logits, axis=1)
        predictions = {"probabilities": probabilities, "predicted": probabilities.argmax(axis=1)}
        fold = FoldResult(predictions=predictions, seconds={"fit": 1 + signal})
        if with_search:
            fold.history = [0.4, 0.2, 0.1]
            fold.support = np.arange(samples.features.shape[1]) == 0
            fold.explained_variance = np.array([0.7, 0.28, 0.02])
        return fold

    models = {}
    for name, signal in signal_by_model.items():
        folds = [simulate_fold(samples.labels[split.test], signal) for split in splits]
        model = ModelResults(name=name, settings=asdict(recipe), samples=samples, splits=splits, folds=folds)
        if external:
            model.external = simulate_fold(external.labels, signal)
            predictions = model.external.predictions
            model.external_scores = external.outcome.compute_metrics(external.labels, predictions)
        models[name] = model
    return Results(
        samples=samples,
        splitting=splitting,
        splits=splits,
        models=models,
        external=external,
        data_hash="f00d",
    )


@pytest.fixture(scope="session")
def make_samples():
    return create_samples


@pytest.fixture(scope="session")
def make_results():
    return create_results
