"""Influence values, against the numerical derivative of each metric by the weight of a row."""

import numpy as np
import pytest
from scipy.special import softmax

from elmtorch.outcomes import Classes, Regression

ROW_COUNT = 40
COPY_COUNT = 100  # one more or one fewer of this many copies changes a row's weight by 1%


def make_class_predictions(class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=ROW_COUNT)
    logits = (np.eye(class_count)[labels] + rng.normal(size=(ROW_COUNT, class_count))).round(1)  # with ties
    return labels, {"probabilities": softmax(logits, axis=1), "predicted": logits.argmax(axis=1)}


def make_regression_predictions():
    predicted, noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    return predicted + noise, {"predicted": predicted, "low": predicted - 1, "high": predicted + 1}


@pytest.mark.parametrize(
    ("outcome", "labels", "predictions"),
    [
        (Classes(classes=["a", "b"], positive=0), *make_class_predictions(2)),
        (Classes(classes=["a", "b", "c"]), *make_class_predictions(3)),
        (Regression(), *make_regression_predictions()),
    ],
)
def test_influence_is_the_derivative_by_the_weight_of_a_row(outcome, labels, predictions):
    def compute_scores(row_index, extra_copy_count):
        copy_counts = COPY_COUNT + extra_copy_count * (np.arange(ROW_COUNT) == row_index)
        copied_labels = labels.repeat(copy_counts)
        copied = {name: values.repeat(copy_counts, axis=0) for name, values in predictions.items()}
        secondary = outcome.compute_secondary_metrics(copied_labels, copied)
        scores = outcome.compute_metrics(copied_labels, copied)
        return scores | {name: score for name, (score, _) in secondary.items()}

    influences = outcome.compute_influences(labels, predictions)
    influences |= outcome.compute_secondary_influences(labels, predictions)
    influences[outcome.primary_metric_name] = outcome.lead_terms(labels, predictions)[1]

    for row_index in range(4):
        higher_scores = compute_scores(row_index, 1)
        lower_scores = compute_scores(row_index, -1)
        for name, higher_score in higher_scores.items():
            derivative = (higher_score - lower_scores[name]) * COPY_COUNT / 2
            assert influences[name][row_index] == pytest.approx(derivative, rel=1e-3, abs=1e-7), name
