"""Swarm search on more columns than rows, and early stopping at the minimum of the fitness."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from sklearn.linear_model import RidgeCV
from torch.utils.data import DataLoader, TensorDataset

from elmtorch import ELMClassifier, ELMRegressor, Recipe
from elmtorch.data import as_samples
from elmtorch.evaluation import evaluate
from elmtorch.lightning import ClassifierModule
from elmtorch.networks import RVFL, DirectLinks
from elmtorch.outcomes import Regression
from elmtorch.rows import Rows
from elmtorch.training import Training
from elmtorch.training.preprocessed_data import FeatureLayout, PreprocessedData
from elmtorch.training.strategies.swarm_search import SwarmSearch
from elmtorch.training.strategies.wide_distillation import (
    ProjectedData,
    SyntheticRows,
    estimate_out_of_span_fraction,
)
from elmtorch.transforms import Narrow

UNREGULARIZED_ELM = {
    "ridge": 0.0,
    "fitness": "error",
    "validation": "train",
    "population": 6,
    "iterations": 12,
}


def make_wide_data(row_count, column_count=120, seed=0):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, column_count))
    return features, features[:, 0] + 2 * np.abs(features[:, 1]) + 0.2 * generator.normal(size=row_count)


def make_preprocessed_data(features, sketch_width=0):
    targets = torch.zeros(len(features), 1, dtype=torch.float64)
    layout = FeatureLayout(sketch_width=sketch_width)
    return PreprocessedData(features, targets, labels=targets, outcome=Regression(), layout=layout)


def make_gaussian_matrix(row_count, column_count, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=(row_count, column_count)))


def make_noise_rows(row_count):
    features = torch.randn(row_count, 5, generator=torch.Generator().manual_seed(0))
    return Rows(features, torch.arange(row_count) % 2)


def test_wide_search_beats_random_search_and_a_linear_model():
    features, targets = make_wide_data(100)
    test_data = make_wide_data(500, seed=1)
    model = ELMRegressor(swarm="pso").fit(features, targets)
    random_search_model = ELMRegressor(swarm="random").fit(features, targets)
    linear_model = RidgeCV(np.logspace(-1, 4, 11)).fit(features, targets)
    assert model.search_status_ == "improved"
    assert model.history_[-1] < 0.9 * random_search_model.history_[-1]
    assert model.score(*test_data) > linear_model.score(*test_data) + 0.1


def test_wide_search_resumes_from_current_and_format_3_states():
    rows = Rows(*map(torch.tensor, make_wide_data(16, column_count=40)))
    recipe = Recipe(swarm="ssa", hidden=2, population=6, iterations=5)
    training = Training(recipe, rows)
    for _ in range(4):
        training.step()
    state = training.state_dict()
    expected = training.run()(rows.features)
    format_3_state = deepcopy(state)
    format_3_state["method"]["search"]["best"] = torch.zeros(41)  # a weight for each column, and a bias
    for saved_state in (state, format_3_state):
        resumed = Training(recipe, rows)
        resumed.load_state_dict(saved_state)
        torch.testing.assert_close(resumed.run()(rows.features), expected)


@settings(max_examples=10)
@given(column_count=st.integers(9, 30), sketch_width=st.integers(1, 8), skipped_count=st.integers(0, 3))
def test_synthetic_rows_keep_the_sketch_of_their_columns(column_count, sketch_width, skipped_count):
    columns = make_gaussian_matrix(8, column_count)
    narrow = Narrow(sketch_width, skip=skipped_count).fit(columns)
    rows = SyntheticRows(
        make_preprocessed_data(narrow(columns), sketch_width), torch.Generator().manual_seed(0)
    )
    features = rows.get_features(slice(None), slice(None))
    torch.testing.assert_close(features, narrow(features[:, sketch_width:] + narrow.mean))


def test_synthetic_rows_of_collinear_data_stay_in_its_span():
    factors = make_gaussian_matrix(20, 3)
    loadings = make_gaussian_matrix(3, 50, seed=1)
    rows = SyntheticRows(make_preprocessed_data(factors @ loadings), torch.Generator().manual_seed(0))
    assert torch.linalg.matrix_rank(rows.get_features(slice(None), slice(None)), rtol=1e-5) == 3


def test_out_of_span_fraction_of_independent_columns_matches_the_dimension_ratio():
    data = make_preprocessed_data(make_gaussian_matrix(80, 200))
    assert estimate_out_of_span_fraction(data) == pytest.approx(1 - 59 / 200, abs=0.04)  # 60 fitted rows


@pytest.mark.parametrize("network", [DirectLinks(3, 1), RVFL(3, 1, 2, "tanh")], ids=["links", "rvfl"])
def test_expanded_network_equals_the_network_on_the_projections(network):
    columns = make_gaussian_matrix(5, 9)
    projection = make_gaussian_matrix(9, 3, seed=1)
    network.set_readout(torch.arange(1.0, 1 + network.readout.in_features)[:, None], torch.ones(1))
    expanded = ProjectedData(make_preprocessed_data(columns @ projection), projection).expand_network(network)
    torch.testing.assert_close(expanded(columns), network(columns @ projection))


@pytest.mark.parametrize("members", [1, 2])
def test_search_stops_when_the_first_generation_has_no_error(members):
    training = Training(Recipe(swarm="ssa", members=members, **UNREGULARIZED_ELM), make_noise_rows(30))
    training.run()
    assert training.history == [0]
    assert training.evaluations == 6 * members
    assert training.search_status == "minimum_at_start"


def test_early_stopping_leaves_the_model_unchanged(monkeypatch):
    rows = make_noise_rows(20)
    recipe = Recipe(swarm="pso", hidden=15, **UNREGULARIZED_ELM | {"fitness": "balanced_error"})
    training = Training(recipe, rows)
    probabilities = training.run()(rows.features)
    assert training.search_status == "minimum_reached"
    assert 6 < training.evaluations == 6 * len(training.history) < 6 * 13
    monkeypatch.setattr(SwarmSearch, "is_at_minimum", False)
    assert torch.equal(Training(recipe, rows).run()(rows.features), probabilities)


def compute_constant_fitness(scores, targets, sample_weights):
    return torch.zeros(len(scores))


def test_search_with_a_custom_fitness_spends_its_budget_and_reports_no_improvement():
    rows = make_noise_rows(30)
    model = ELMClassifier(
        swarm="ssa", calibration="none", **UNREGULARIZED_ELM | {"fitness": compute_constant_fitness}
    )
    model.fit(rows.features.numpy(), rows.targets.numpy())
    assert len(model.history_) == 13
    assert model.search_status_ == "not_improved"


def test_distillation_stops_when_the_links_explain_the_scores():
    features, _ = make_wide_data(60, column_count=3)
    model = ELMRegressor(swarm="ssa", scaling="standard").fit(features, features @ [1, 2, 3])
    assert len(model.history_) == 1
    assert model.search_status_ == "minimum_at_start"


def test_lightning_fit_stops_when_the_search_stops():
    rows = make_noise_rows(30)
    trainer = Trainer(max_epochs=-1, barebones=True, accelerator="cpu")
    loader = DataLoader(TensorDataset(rows.features, rows.targets), batch_size=30)
    trainer.fit(ClassifierModule(swarm="ssa", **UNREGULARIZED_ELM), loader)
    assert trainer.global_step == 1


def test_early_stopping_does_not_warn_of_unequal_budgets():
    rows = make_noise_rows(60)
    models = {"large": {"hidden": 50}, "small": {"hidden": 2}}
    shared = UNREGULARIZED_ELM | {"swarm": "pso"}
    (results,) = evaluate(
        as_samples(rows.features, rows.targets),
        models=models,
        shared=shared,
        baselines=False,
        folds=2,
        repeats=1,
    )
    assert [model.folds[0].evaluations for model in results.models.values()] == [6, 78]
    assert results.warnings[0].startswith("The search of large stopped")
    assert not any("not equal" in warning for warning in results.warnings)
