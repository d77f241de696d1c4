"""Resuming, duplicate and grouped rows, calibration, fitness and streaming."""

import io

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.nn.functional import one_hot

from elmtorch import InputError, Recipe
from elmtorch.functional.calibration import fit_softmax_calibration
from elmtorch.functional.solvers import solve_pinv
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.training import Training, fit, fit_stream, sampling, trainer
from elmtorch.training.config import filter_applicable_settings
from elmtorch.training.fitness import ReadoutFitness
from elmtorch.training.fitness_problem import FitnessProblem
from elmtorch.training.preprocessed_data import PreprocessedData

SMALL_BUDGET = {"population": 8, "iterations": 6}


def compute_true_probabilities(features):
    return expit(2 * features[:, 0] - features[:, 1] - 1)


def make_logistic_rows(row_count, seed=0):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, 4))
    labels = generator.random(row_count) < compute_true_probabilities(features)
    return Rows(torch.tensor(features), torch.tensor(labels).long())


def make_short_recipe(**settings):
    """Return a recipe with few generations and, if it uses gradient descent, few epochs."""
    return Recipe(**filter_applicable_settings({"epochs": 20, **SMALL_BUDGET, **settings}))


def assert_same_predictions(model, expected_model, atol):
    features = make_logistic_rows(50, seed=99).features
    torch.testing.assert_close(model(features), expected_model(features), atol=atol, rtol=0)


def set_max_sample_rows(monkeypatch, row_count):
    for module in (sampling, trainer):
        monkeypatch.setattr(module, "MAX_SAMPLE_ROWS", row_count)


@pytest.mark.parametrize("network", ["elm", "kernel_elm", "flann", "rbfn", "bpnn"])
@pytest.mark.parametrize("swarm", [None, "pso"])
def test_training_resumed_from_state_equals_uninterrupted_training(network, swarm):
    recipe = make_short_recipe(network=network, swarm=swarm)
    rows = make_logistic_rows(60)
    interrupted = Training(recipe, rows)
    for _ in range(min(3, interrupted.steps)):
        interrupted.step()
    with torch.inference_mode():  # as in Lightning's test loop
        interrupted.classifier()
    checkpoint = io.BytesIO()
    torch.save(interrupted.state_dict(), checkpoint)
    checkpoint.seek(0)

    resumed = Training(recipe, rows)
    resumed.load_state_dict(torch.load(checkpoint, weights_only=True))
    assert_same_predictions(resumed.run(), fit(recipe, rows), atol=0)


def test_fit_preserves_global_random_state():
    initial_state = torch.get_rng_state()
    for network in ("elm", "kernel_elm", "rbfn", "bpnn"):
        fit(make_short_recipe(network=network), make_logistic_rows(40))
    assert torch.equal(torch.get_rng_state(), initial_state)


@pytest.mark.parametrize("settings", [{}, {"swarm": "ssa", "validation": 0.3}, {"network": "rbfn"}])
def test_fit_with_shuffled_and_repeated_rows_gives_same_model(settings):
    recipe = make_short_recipe(**settings)
    rows = make_logistic_rows(80)
    repeated_rows = rows[np.random.default_rng(0).permutation(np.arange(80).repeat(3))]
    assert_same_predictions(fit(recipe, repeated_rows), fit(recipe, rows), atol=1e-4)


def test_fit_with_groups_lowers_confidence_on_unseen_groups():
    generator = np.random.default_rng(0)
    groups = np.arange(60).repeat(6)
    features = generator.normal(size=(60, 10))[groups] + 0.05 * generator.normal(size=(360, 10))
    rows = Rows(torch.tensor(features), torch.tensor(groups % 2))
    unseen_features = torch.tensor(generator.normal(size=(300, 10)))
    assert fit(Recipe(), rows)(unseen_features).amax(dim=1).mean() > 0.75
    rows.groups = torch.tensor(groups)
    assert fit(Recipe(), rows)(unseen_features).amax(dim=1).mean() < 0.6


@pytest.mark.parametrize("row_count", [400, 12_000])
def test_fit_with_few_distinct_rows_learns_xor(row_count):
    features = torch.tensor(np.random.default_rng(0).integers(2, size=(row_count, 2))).double()
    labels = (features[:, 0] != features[:, 1]).long()
    probabilities = fit(Recipe(), Rows(features, labels))(features)
    assert probabilities.gather(1, labels[:, None]).min() > 0.9


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("features", (12, 3), torch.inf, r"features must be .*; got inf at index \[12, 3\]"),
        ("targets", 5, torch.nan, r"targets must be finite; got nan at index \[5\]"),
        ("weights", 7, -2, r"weights must be .*; got -2 at index \[7\]"),
    ],
)
def test_fit_with_invalid_value_names_value_and_index(field, index, value, message):
    rows = Rows(make_logistic_rows(20).features, torch.arange(20.0), weights=torch.ones(20))
    getattr(rows, field)[index] = value
    with pytest.raises(InputError, match=message):
        fit(Recipe(), rows)


def test_fit_kernel_elm_with_too_many_rows_raises():
    with pytest.raises(InputError, match="kernel ELM on 20,000 rows"):
        fit(Recipe(network="kernel_elm"), make_logistic_rows(20_000))


@pytest.mark.parametrize(
    "settings", [{}, {"network": "kernel_elm"}, {"network": "bpnn"}, {"swarm": "ssa", "iterations": 30}]
)
def test_calibrated_log_loss_is_close_to_optimal(settings):
    test_rows = make_logistic_rows(4000, seed=1)
    optimal_loss = log_loss(test_rows.targets, compute_true_probabilities(test_rows.features.numpy()))
    probabilities = fit(Recipe(**settings), make_logistic_rows(500))(test_rows.features)
    assert log_loss(test_rows.targets, probabilities) < 1.08 * optimal_loss


def test_calibration_equals_logistic_regression_on_scores():
    rows = make_logistic_rows(20_000)
    labels = rows.targets.numpy()
    margins = rows.features[:, :1].numpy()
    scores = np.hstack([np.zeros_like(margins), margins])
    weights = np.full(len(rows), 1 / len(rows))
    slope, offsets = fit_softmax_calibration(scores, np.eye(2)[labels], weights, len(rows), with_offsets=True)
    reference = LogisticRegression(alpha=1e-9).fit(margins, labels)
    assert slope == pytest.approx(reference.coef_.item(), abs=0.01)
    assert offsets[1] - offsets[0] == pytest.approx(reference.intercept_.item(), abs=0.01)


def test_threshold_reaches_requested_sensitivity_on_new_rows():
    test_rows = make_logistic_rows(5000, seed=99)
    positive_features = test_rows.features[test_rows.targets == 1]
    sensitivities = []
    for seed in range(6):
        model = fit(Recipe(sensitivity=0.95), make_logistic_rows(400, seed))
        sensitivities.append(model.decide(model(positive_features)).double().mean())
    assert np.mean(sensitivities) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.parametrize("validation", ["train", "loo"])
def test_readout_fitness_equals_refitting_each_candidate(ridge, validation):
    rows = make_logistic_rows(24)
    generator = np.random.default_rng(0)
    targets = one_hot(rows.targets).double()
    weights = torch.tensor(generator.uniform(0.5, 2, 24))
    bases = torch.tensor(generator.normal(size=(3, 24, 4)))
    groups = torch.arange(24) // 3

    expected_errors = torch.zeros(3, dtype=torch.float64)
    for row_index in range(24):
        training_weights = weights.clone()
        if validation == "loo":
            training_weights[groups == groups[row_index]] = 0
        # Only a regularized readout has an intercept, which centering fits.
        centering_weights = training_weights / training_weights.sum() if ridge else torch.zeros_like(weights)
        target_mean = centering_weights @ targets
        centered_bases = bases - (centering_weights @ bases)[:, None]
        sqrt_weights = training_weights.sqrt()[:, None]
        readouts = solve_pinv(centered_bases * sqrt_weights, (targets - target_mean) * sqrt_weights, ridge)
        residuals = (centered_bases @ readouts + target_mean - targets)[:, row_index]
        expected_errors += weights[row_index] / weights.sum() * residuals.square().mean(dim=1)

    outcome = Classes(classes=["a", "b"])
    data = PreprocessedData(rows.features, targets, groups, weights, outcome=outcome, labels=rows.targets)
    problem = FitnessProblem.from_recipe(Recipe(validation=validation, ridge=ridge), data)
    fitness = ReadoutFitness(problem, torch.float64)
    torch.testing.assert_close(fitness(bases), expected_errors)


@pytest.mark.parametrize("network", ["elm", "flann", "rbfn", "bpnn"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_best_fitness_equals_error_rate_of_final_model(network, class_count):
    rows = make_logistic_rows(90)
    rows.targets[:20] = class_count - 1
    settings = {"fitness": "error", "validation": "train", "calibration": "none", **SMALL_BUDGET}
    if network == "elm":
        settings["ridge"] = 0.0  # otherwise the final readout selects another ridge than the search used
    training = Training(Recipe(network=network, swarm="de", **settings), rows)
    predictions = training.run()(rows.features).argmax(dim=1)
    error_rate = (predictions != rows.targets).double().mean().item()
    assert training.history[-1] == pytest.approx(error_rate, abs=1e-6)


@pytest.mark.parametrize("row_count", [150, 900])
@pytest.mark.parametrize(
    "settings", [{}, {"ridge": 0.0, "hidden": 20, "pca": 0.99}, {"members": 2, "class_weight": "balanced"}]
)
def test_fit_stream_equals_fit(monkeypatch, settings, row_count):
    set_max_sample_rows(monkeypatch, 300)
    recipe = Recipe(**settings)
    rows = make_logistic_rows(row_count)
    reversed_batches = list(rows.iter_batches(70))[::-1]
    assert_same_predictions(fit_stream(recipe, reversed_batches), fit(recipe, rows), atol=1e-6)


def test_fit_stream_with_swarm_raises():
    with pytest.raises(InputError, match="ELM-SSA needs all its rows"):
        fit_stream(Recipe(swarm="ssa"), [make_logistic_rows(20)])


def test_fit_stream_with_generator_raises():
    with pytest.raises(InputError, match="not a generator"):
        fit_stream(Recipe(), make_logistic_rows(20).iter_batches(5))


def test_sampled_fit_solves_readout_on_all_rows(monkeypatch):
    set_max_sample_rows(monkeypatch, 100)
    rows = make_logistic_rows(500)
    model = fit(Recipe(ridge=0.0, hidden=10), rows)
    basis = model.network.basis(model.preprocessing(rows.features))
    expected = torch.linalg.pinv(basis) @ one_hot(rows.targets).double()
    torch.testing.assert_close(model.network.readout.weight.T, expected, atol=1e-6, rtol=0)


def test_row_sampler_keeps_rare_class_and_its_prevalence(monkeypatch):
    set_max_sample_rows(monkeypatch, 200)
    labels = (torch.arange(4000) % 200 == 0).long()
    rows = Rows(make_logistic_rows(4000).features, labels)
    sample = sampling.RowSampler(rows.iter_batches(300)).get_sample()
    prevalence = sample.weights @ sample.targets.double() / sample.weights.sum()
    assert sample.targets.sum() == 20
    assert prevalence == pytest.approx(20 / 4000)
