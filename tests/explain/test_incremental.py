"""Incremental evaluation of perturbed rows, against the model's outputs for the full copies."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch.explain import column_importance, contributions
from elmtorch.explain.incremental import compute_perturbed_outputs
from elmtorch.explain.perturbations import Perturbations
from elmtorch.networks import ELM
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.schema import Column, Schema
from elmtorch.training import Recipe, fit

COLUMN_COUNT = 110
SEARCH_SETTINGS = {"swarm": "ssa", "population": 4, "iterations": 2}


def fit_model(row_count=45, column_count=COLUMN_COUNT, **recipe_settings):
    """Return a model, and new rows with labels. The rows have categories, missing values and outliers."""
    generator = np.random.default_rng(0)
    features = generator.normal(size=(row_count + 6, column_count))
    features[:, 3] = generator.integers(3, size=len(features))
    labels = np.digitize(features[:, 0] + np.abs(features[:, 1]) + (features[:, 3] == 1), [0.7, 1.6])
    features[::4, 2:4] = np.nan
    features[0, 0] = 40
    features[1] = np.nan
    columns = [Column(f"gene {index}", list("abc") if index == 3 else None) for index in range(column_count)]
    schema = Schema(outcome=Classes(classes=["low", "medium", "high"]), columns=columns)
    rows = Rows(torch.tensor(features[6:]), torch.tensor(labels[6:]))
    return fit(Recipe(**recipe_settings), rows, schema), torch.tensor(features[:6]), labels[:6]


@pytest.fixture(scope="module")
def default_case():
    return fit_model()


def build_copies(original, replacement, step_columns, is_cumulative):
    copies = [original]
    for column in step_columns:
        copies.append(copies[-1 if is_cumulative else 0].clone())
        copies[-1][:, column] = replacement[:, column]
    return torch.stack(copies)


def assert_matches_full_copies(classifier, features):
    step_columns = torch.tensor(np.random.default_rng(1).permutation(features.shape[1] - 2))
    for is_cumulative in (False, True):
        arguments = (features, features.roll(1, dims=0), step_columns, is_cumulative)
        expected = classifier.from_features(build_copies(*arguments).flatten(0, 1))
        actual = compute_perturbed_outputs(classifier, *arguments)
        torch.testing.assert_close(actual.flatten(0, 1), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "recipe_settings",
    [
        {},
        {"hidden": 20},
        {"ridge": 0.0, "hidden": 8},
        {"pca": 0.9, "hidden": 8},
        SEARCH_SETTINGS,
        {"row_count": 120, "network": "rvfl"},
        {"row_count": 120, "network": "deep_elm", "hidden": 6},
        {"row_count": 120, "network": "kernel_elm"},
        {"row_count": 120, "network": "rbfn", "iterations": 2},
        {"row_count": 120, "network": "flann", "iterations": 2},
        {"row_count": 120, "network": "bpnn", "iterations": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_perturbed_outputs_match_full_copies(recipe_settings, monkeypatch):
    classifier, features, _ = fit_model(**recipe_settings)
    monkeypatch.setattr("elmtorch.explain.perturbations.INFERENCE_BATCH_SIZE", 100)
    monkeypatch.setattr("elmtorch.explain.incremental.INFERENCE_BATCH_SIZE", 4)
    assert_matches_full_copies(classifier, features)


def test_network_subclass_is_evaluated_with_its_own_basis():
    class SquaredELM(ELM, stored_name="SquaredELM"):
        def basis_with(self, x, weight, bias):
            return super().basis_with(x.square(), weight, bias)

    classifier, features, _ = fit_model(ridge=0.0, hidden=8)
    classifier.network.__class__ = SquaredELM
    assert_matches_full_copies(classifier, features)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(steps=st.lists(st.integers(0, 5), min_size=8, max_size=8), is_cumulative=st.booleans())
def test_selection_and_projection_match_full_copies(steps, is_cumulative):
    generator = torch.Generator().manual_seed(0)
    original, replacement = torch.randn(2, 3, 8, generator=generator, dtype=torch.float64)
    term_steps = torch.tensor(steps)
    replacement = torch.where(term_steps > 0, replacement, original)
    inputs = Perturbations(original, replacement, term_steps, torch.arange(8) % 5, 5, 6, is_cumulative)
    copies = inputs.evaluate(torch.clone)
    matrix = torch.randn(5, 2, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(inputs.project(matrix), copies @ matrix)
    selection, copy_indices = inputs.select_inputs(torch.tensor([4, 0]))
    torch.testing.assert_close(selection.evaluate(torch.clone)[copy_indices], copies[..., [4, 0]])


def test_importance_matches_permuting_each_column(default_case):
    classifier, features, labels = default_case

    def compute_log_loss(table):
        return classifier.outcome.losses(labels, classifier.answer_arrays(table)).mean()

    generator = np.random.default_rng(0)
    permutations = [generator.permutation(len(features)) for _ in range(2)]
    actual = column_importance(classifier, features, labels, repeats=2).set_index("column")["importance"]
    for index in (0, 1, 2, 3, COLUMN_COUNT - 1):
        tables = [build_copies(features, features[order], [index], False)[1] for order in permutations]
        expected = np.mean([compute_log_loss(table) for table in tables]) - compute_log_loss(features)
        assert actual[f"gene {index}"] == pytest.approx(expected, abs=1e-9)


def test_contributions_of_thousands_of_columns_sum_to_the_log_odds():
    classifier, features, _ = fit_model(row_count=30, column_count=2100)
    shapley_values, reference_values = contributions(classifier, features)
    expected = classifier.from_features(features).amax(dim=1).logit()
    torch.testing.assert_close(shapley_values.sum(dim=1) + reference_values, expected, atol=1e-9, rtol=0)
