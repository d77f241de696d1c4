"""The default model on inputs with more columns than rows."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV

import elmtorch
from elmtorch.io import load_model, save_model
from elmtorch.networks import OnProjections
from elmtorch.outcomes import Regression
from elmtorch.rows import Rows
from elmtorch.training import Recipe, fit
from elmtorch.training.plan import resolve_plan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.closed_form import ClosedForm
from elmtorch.training.strategies.wide_inputs import compute_principal_axes, estimate_relevances
from elmtorch.transforms import Tame

ROW_COUNT = 150
COLUMN_COUNT = 300


def make_regression_data(features, targets, weights=None):
    targets = torch.tensor(targets)[:, None]
    return PreprocessedData(
        torch.tensor(features), targets, weights=weights, labels=targets, outcome=Regression()
    )


def generate_sparse_problem(generator, row_count):
    features = generator.normal(size=(row_count, COLUMN_COUNT))
    return features, features[:, 3] + 2 * np.abs(features[:, 70]) + features[:, 200].clip(min=0)


def generate_latent_problem(generator, row_count):
    factors = generator.normal(size=(row_count, 4))
    noise = 3 * generator.normal(size=(row_count, COLUMN_COUNT))
    return factors @ generator.normal(size=(4, COLUMN_COUNT)) + noise, factors[:, 0] * factors[:, 1]


@pytest.mark.parametrize("generate_problem", [generate_sparse_problem, generate_latent_problem])
def test_default_model_learns_what_a_linear_model_cannot(generate_problem):
    features, targets = generate_problem(np.random.default_rng(0), 4 * ROW_COUNT)
    elm_r2, ridge_r2 = (
        model.fit(features[:ROW_COUNT], targets[:ROW_COUNT]).score(features[ROW_COUNT:], targets[ROW_COUNT:])
        for model in (elmtorch.ELMRegressor(), RidgeCV(np.logspace(-1, 5, 7)))
    )
    assert elm_r2 > 0.6 and ridge_r2 < 0.2


def test_held_out_scores_do_not_predict_noise():
    generator = np.random.default_rng(0)
    data = make_regression_data(generator.normal(size=(120, 1000)), generator.normal(size=120))
    scores = ClosedForm([resolve_plan(Recipe())], data).solution.held_out_scores
    # Relevances from all rows would give a correlation above 0.6.
    assert np.corrcoef(scores[:, 0], data.targets[:, 0])[0, 1] < 0.3


def test_saved_model_predicts_equally_and_spans_no_training_row(tmp_path):
    features, targets = map(torch.tensor, generate_latent_problem(np.random.default_rng(0), 80))
    classifier = fit(Recipe(), Rows(features, targets))
    loaded = load_model(save_model(classifier, tmp_path / "model.pt"))
    assert loaded(features).equal(classifier(features))

    [layer] = [module for module in loaded.modules() if isinstance(module, OnProjections)]
    rows = loaded.preprocessing(features)
    residuals = rows - rows @ layer.projection @ layer.projection.pinverse()
    assert (residuals.norm(dim=1) > 0.3 * rows.norm(dim=1)).all()


def test_principal_axes_equal_those_of_scikit_learn():
    features, _ = generate_latent_problem(np.random.default_rng(0), 40)
    axes = compute_principal_axes(torch.tensor(features), group_count=40, max_components=48)
    np.testing.assert_allclose(axes.flip(1).T, PCA(5, svd_solver="full").fit(features).components_, atol=1e-9)


def test_principal_axes_without_variance_are_zero():
    features = torch.outer(torch.arange(40.0), torch.arange(50.0)).double()
    assert compute_principal_axes(features, 40, 3).norm(dim=0).tolist() == pytest.approx([0, 0, 1])


@pytest.mark.parametrize("factor_count", [0, 2])
def test_principal_axes_without_noise_are_the_true_factors(factor_count):
    generator = np.random.default_rng(0)
    signal = generator.normal(size=(80, factor_count)) @ generator.normal(size=(factor_count, 400))
    features = torch.tensor(signal + generator.normal(size=(80, 400)))
    assert compute_principal_axes(features, 80, 48, omits_noise=True).shape == (400, factor_count)


def test_relevances_find_linear_u_shaped_and_threshold_effects():
    data = make_regression_data(*generate_sparse_problem(np.random.default_rng(1), ROW_COUNT))
    assert set(estimate_relevances(data).topk(3).indices.tolist()) == {3, 70, 200}


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 40))
def test_relevances_do_not_depend_on_the_units_of_targets_and_weights(seed, column_count):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(12, column_count))
    targets = generator.normal(size=12)
    weighted = make_regression_data(features, targets, torch.tensor([2.0, 1.0] * 6).double())
    rescaled = make_regression_data(features, 5 * targets + 1, 3 * weighted.weights)
    torch.testing.assert_close(estimate_relevances(weighted), estimate_relevances(rescaled))


@pytest.mark.parametrize("is_constant_target", [False, True])
def test_inputs_without_signal_predict_the_mean(is_constant_target):
    features = np.zeros((30, 40))
    features[:, 0] = np.arange(30) if is_constant_target else np.arange(30) // 29
    targets = np.full(30, 2.0) if is_constant_target else 1 + 2 * (np.arange(30) % 2.0)
    predictions = elmtorch.ELMRegressor().fit(features, targets).predict(features[:1])
    assert predictions == pytest.approx(2, abs=0.3)


def test_image_scaling_ignores_rounding_error_and_compresses_outliers():
    features = torch.zeros(100, 2)
    features[:, 0] = 1 - 2**-24 * (torch.arange(100) % 2)
    features[0, 1] = 1  # 9.95 standard deviations above the mean
    scaled = Tame(use_moments=True).fit(features)(features)
    assert not scaled[:, 0].any()
    assert scaled[0, 1] == pytest.approx(np.arcsinh(99**0.5 / 1.28))
