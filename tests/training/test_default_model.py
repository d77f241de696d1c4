"""The stacked default model and its distillation: leakage, extrapolation, thresholds and ``partial_fit``."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.tree import DecisionTreeRegressor

import elmtorch
from elmtorch import ELMClassifier, ELMRegressor, InputError, KernelELMClassifier, Recipe
from elmtorch.functional.calibration import fit_softmax_calibration
from elmtorch.networks import NETWORKS, RVFL
from elmtorch.outcomes import Regression
from elmtorch.rows import Rows
from elmtorch.training import Training, fit
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies import trees
from elmtorch.training.strategies.candidate_layers import TREE_IMPORTANCE_LAYER, create_importance_layers

pytestmark = pytest.mark.filterwarnings("ignore:Column .* gives the label away")


def make_classification(row_count, column_count=6, seed=0, prevalence=0.5, separation=1.0):
    """Return Gaussian features whose first three columns are shifted in the positive rows, and the labels."""
    labels = (np.arange(row_count) < row_count * prevalence).astype(int)
    features = np.random.default_rng(seed).normal(size=(row_count, column_count))
    features[:, :3] += separation * labels[:, None]
    return features, labels


def make_nonlinear_regression(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(500, 12))
    signal = features[:, 2] + 2 * np.tanh(2 * features[:, 0]) + np.abs(features[:, 1])
    return features, signal + 0.3 * generator.normal(size=500)


def make_threshold_xor(seed):
    features = np.random.default_rng(seed).normal(size=(400, 40))
    return features, (features[:, 0] > 0.3) ^ (features[:, 1] > 0.8)


def make_preprocessed_data(features, labels, groups=None):
    targets = torch.tensor(labels, dtype=torch.float64)[:, None]
    return PreprocessedData(torch.tensor(features), targets, groups, outcome=Regression(), labels=targets)


@pytest.fixture
def float64_default_dtype():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_forest_leaves_equal_scikit_learn():
    features, labels = make_classification(200)
    test_features, _ = make_classification(300, seed=1)
    regressors = [
        DecisionTreeRegressor(max_depth=depth, random_state=0).fit(features, labels) for depth in (2, 7)
    ]
    data = make_preprocessed_data(features, labels)
    forest = trees._convert_to_forest([regressor.tree_ for regressor in regressors], data)
    expected = np.column_stack([regressor.apply(test_features) for regressor in regressors])
    np.testing.assert_array_equal(forest.find_leaves(torch.tensor(test_features)) - forest.roots, expected)


def test_group_labels_do_not_leak_into_its_held_out_trees_or_importances():
    features, labels = make_classification(150)
    groups = torch.arange(150) // 3
    flipped_labels = labels.copy()
    flipped_labels[:3] = 1 - labels[:3]
    original = trees.fit_forest(make_preprocessed_data(features, labels, groups), seed=0)
    flipped = trees.fit_forest(make_preprocessed_data(features, flipped_labels, groups), seed=0)
    fold = original.folds[0]
    assert original.importances[fold].equal(flipped.importances[fold])
    assert not original.importances.equal(flipped.importances)
    # Only the overall mean, which the scores are centered on, depends on the group's labels.
    assert (original.held_out_scores[:3] - flipped.held_out_scores[:3]).abs().max() <= 3 / 150
    layers = create_importance_layers(
        Recipe(), make_preprocessed_data(features, labels), original.importances, TREE_IMPORTANCE_LAYER
    )
    assert set(layers[fold].columns[:3].tolist()) == {0, 1, 2}


def test_held_out_scores_on_noise_are_at_chance_level():
    aucs = []
    for seed in range(8):
        features, labels = make_classification(120, 30, seed, separation=0)
        training = Training(Recipe(), Rows(torch.tensor(features), torch.tensor(labels)))
        held_out = training._compute_held_out_scores()
        aucs.append(roc_auc_score(held_out.labels, held_out.features[:, 1]))
    assert np.mean(aucs) < 0.56


def test_default_model_learns_thresholds_on_few_of_many_columns():
    training_data = make_threshold_xor(seed=0)
    test_features, test_labels = make_threshold_xor(seed=1)

    def compute_auc(model):
        return roc_auc_score(test_labels, model.fit(*training_data).predict_proba(test_features)[:, 1])

    default_auc = compute_auc(ELMClassifier())
    assert default_auc > 0.96
    assert default_auc > compute_auc(ELMClassifier(activation="sine")) + 0.05


def test_calibration_slopes_of_three_classes_equal_scipy():
    generator = np.random.default_rng(0)
    scores = generator.normal(size=(6000, 3))
    labels = (scores * [0.5, 1, 3] + generator.gumbel(size=(6000, 3))).argmax(axis=1)
    targets = np.eye(3)[labels]

    def compute_log_loss(parameters):
        logits = scores * parameters[:3] + parameters[3:]
        return -(targets * log_softmax(logits, axis=1)).sum(axis=1).mean()

    expected_slopes = minimize(compute_log_loss, np.ones(6)).x[:3]
    slopes, _ = fit_softmax_calibration(scores, targets, np.full(6000, 1 / 6000), 6000, with_offsets=True)
    assert slopes == pytest.approx(expected_slopes, rel=0.05)


def test_distillation_of_nonlinear_target_adds_nodes_and_beats_random_search():
    features, targets = make_nonlinear_regression(seed=0)
    model = ELMRegressor(swarm="ssa").fit(features, targets)
    random_search_model = ELMRegressor(swarm="random").fit(features, targets)
    assert isinstance(model.model_.network, RVFL)
    assert 2 <= len(model.model_.network.weight) <= 10
    assert model.score(*make_nonlinear_regression(seed=1)) > 0.93
    assert model.history_[-1] < 0.8 * random_search_model.history_[-1]
    assert len(model.history_) == 101


def test_distillation_of_linear_target_adds_no_nodes():
    features, _ = make_nonlinear_regression(seed=0)
    model = ELMRegressor(swarm="ssa").fit(features, features @ np.arange(12))
    assert not isinstance(model.model_.network, RVFL)


@pytest.mark.parametrize("hidden", [1, 15])
def test_distillation_with_hidden_adds_exactly_that_many_nodes(hidden):
    model = ELMRegressor(swarm="pso", hidden=hidden, iterations=9).fit(*make_nonlinear_regression(seed=0))
    assert len(model.model_.network.weight) == hidden


def test_distillation_fitness_equals_least_squares_residual_fraction():
    features, targets = make_nonlinear_regression(seed=0)
    rows = Rows(torch.tensor(features), torch.tensor(targets))
    training = Training(Recipe(swarm="ssa", hidden=3, iterations=11), rows)
    network = training.run().network
    student_data = training._strategy._student_data
    design_matrix = np.column_stack([network.basis(student_data.features), np.ones(500)])
    teacher_scores = student_data.targets[:, 0].numpy()
    (residual_sum_of_squares,) = np.linalg.lstsq(design_matrix, teacher_scores)[1]
    expected = residual_sum_of_squares / 500 / teacher_scores.var()
    assert training.history[-1] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("network", NETWORKS)
def test_monotonic_risk_stays_monotonic_beyond_training_range(network):
    generator = np.random.default_rng(3)
    features = generator.normal([120, 28, 50], [30, 5, 15], (400, 3))
    labels = generator.random(400) < expit((features[:, 0] - 130) / 12)
    model = fit(Recipe(network=network), Rows(torch.tensor(features), torch.tensor(labels).long()))
    test_features = torch.tensor([[glucose, 28.0, 50] for glucose in (-500, 0, 230, 300, 600, 1200, 1e9)])
    risks = model(test_features)[:, 1]
    assert (risks.diff() >= 0).all()
    assert risks[1] < 0.05
    assert risks[3] > 0.95


@pytest.mark.parametrize("settings", [{}, {"swarm": "ssa"}], ids=str)
def test_linear_target_is_extrapolated_with_warning_for_distant_rows(settings):
    generator = np.random.default_rng(0)
    features = generator.uniform(0, 10, (400, 3))
    model = ELMRegressor(**settings).fit(features, 3 * features[:, 0] + generator.normal(size=400))
    with warnings.catch_warnings(action="error"):
        assert model.predict([[15, 5, 5]]) == pytest.approx(45, abs=1.5)
    with pytest.warns(UserWarning, match="100 in 'column 1' is far"):
        assert model.predict([[100, 5, 5], [-20, 5, 5]]) == pytest.approx([300, -60], rel=0.03)


def test_extreme_value_without_reliable_trend_is_clamped_to_training_range():
    features, labels = make_classification(60, 40)
    model = ELMClassifier().fit(features, labels).model_
    test_features = torch.tensor(features[[0, 0]])
    test_features[:, 20] = torch.tensor([10, 1e7])
    probabilities = model(test_features)
    torch.testing.assert_close(probabilities[0], probabilities[1])


@pytest.mark.parametrize(
    "model", [ELMClassifier(), ELMClassifier(pca=0.9, hidden=100), KernelELMClassifier(scale=0.5)], ids=repr
)
@pytest.mark.slow
def test_threshold_on_wide_table_reaches_requested_sensitivity(model):
    model.set_params(sensitivity=0.9)
    sensitivities = []
    for seed in range(10):
        model.fit(*make_classification(60, 100, seed))
        positive_features, _ = make_classification(300, 100, seed=50 + seed, prevalence=1)
        sensitivities.append(model.predict(positive_features).mean())
    assert 0.86 < np.mean(sensitivities) < 0.98


def test_sensitivity_with_too_few_positive_patients_raises():
    features, labels = make_classification(200, prevalence=0.2)
    ELMClassifier(sensitivity=0.95).fit(features, labels)
    with pytest.raises(InputError, match=r"at least 19 positive patients .* there are 10, .* at most 0\.9\."):
        ELMClassifier(sensitivity=0.95).fit(features, labels, groups=np.arange(200) // 4)


def test_feature_selection_on_noise_is_not_overconfident():
    test_features, test_labels = make_classification(500, 200, seed=99, separation=0)
    losses = []
    for seed in range(5):
        model = ELMClassifier(select_features=True, iterations=5, hidden=30)
        model.fit(*make_classification(60, 200, seed, separation=0))
        losses.append(log_loss(test_labels, model.predict_proba(test_features)))
    assert np.mean(losses) < 0.72


def test_partial_fit_with_single_class_batches_stays_calibrated():
    model = ELMClassifier(sensitivity=0.9).fit(*make_classification(600, separation=1.5))
    for seed in range(1, 7):
        model = pickle.loads(pickle.dumps(model))
        model.partial_fit(*make_classification(1000, seed=seed, prevalence=0))

    test_features, test_labels = make_classification(3000, seed=9, separation=1.5)
    predictions = model.predict(test_features)
    assert 0.86 < predictions[test_labels == 1].mean() < 0.94
    assert predictions[test_labels == 0].mean() < 0.16

    prevalence = 300 / 6600  # of all training rows
    population_features, _ = make_classification(3000, seed=10, prevalence=prevalence, separation=1.5)
    assert model.predict_proba(population_features)[:, 1].mean() == pytest.approx(prevalence, abs=0.01)


def test_partial_fit_with_known_groups_does_not_become_overconfident():
    features, labels = make_classification(80, separation=0.5)
    test_features, test_labels = make_classification(2000, seed=1, separation=0.5)
    patient_ids = np.array([f"P{index}" for index in range(80)])
    model = ELMClassifier().fit(features, labels, groups=patient_ids)
    initial_loss = log_loss(test_labels, model.predict_proba(test_features))
    generator = np.random.default_rng(0)
    for _ in range(8):
        indices = generator.permutation(80)[:60]
        follow_up_features = features[indices] + generator.normal(0, 0.05, (60, 6))
        model.partial_fit(follow_up_features, labels[indices], groups=patient_ids[indices])
    assert log_loss(test_labels, model.predict_proba(test_features)) < initial_loss + 0.02


def test_partial_fit_after_fit_in_inference_mode_succeeds():
    with torch.inference_mode():
        model = ELMClassifier().fit(*make_classification(60))
    model.partial_fit(*make_classification(60, seed=1))
    assert model.score(*make_classification(200, seed=2)) > 0.7


def test_pickled_estimator_contains_no_training_rows():
    features, labels = make_classification(100)
    update_features = features[::2] + 1
    model = ELMClassifier(scaling="none").fit(features, labels).partial_fit(update_features, labels[::2])
    payload = pickle.dumps(model)
    training_values = np.concatenate([features[:, 0], update_features[:, 0]])
    assert sum(value.tobytes() in payload for value in training_values) <= 2  # the minimum and the maximum


@pytest.mark.usefixtures("float64_default_dtype")
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("swarm", [None, pytest.param("ssa", marks=pytest.mark.slow)])
def test_fit_with_float64_default_in_inference_mode_succeeds(network, swarm):
    features, labels = make_classification(60, separation=2)
    settings = {
        "network": network,
        "swarm": swarm,
        "population": 10,
        "iterations": 10,
        "select_features": swarm is None,
    }
    if not NETWORKS[network].solves_readout:
        settings["epochs"] = 30
    with torch.inference_mode():
        results = elmtorch.cross_validate(features, labels, model=settings, folds=2, repeats=1, jobs=1)
    model_results = next(iter(results.models.values()))
    assert model_results.scores["auc"] > 0.7
