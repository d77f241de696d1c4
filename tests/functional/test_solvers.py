"""The least-squares solvers, compared with SciPy, scikit-learn and explicit refitting, on both backends."""

from contextlib import nullcontext

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from elmtorch.functional.activations import ACTIVATIONS, compute_hidden_layer
from elmtorch.functional.incremental import (
    BATCH_ROW_COUNT,
    BasisBatch,
    GramAccumulator,
    QRAccumulator,
    accumulate_batches,
    solve_batch,
)
from elmtorch.functional.leave_one_out import compute_held_out_residuals, make_group_blocks
from elmtorch.functional.ridge import ReadoutProblem, RidgePath, apply_sample_weights
from elmtorch.functional.solvers import (
    compute_hat_factor,
    compute_interpolating_hat_factor,
    solve_cholesky,
    solve_pinv,
)
from elmtorch.utils.parallel import limit_intraop_threads

SEEDS = st.integers(0, 10**6)
STACK_SIZE = 6
INPUT_SCALES = {"saturated": 60, "nearly linear": 0.01}
UNSCALED_SCENARIOS = ["well conditioned", "duplicate nodes", "weights at bounds", "more nodes than rows"]


@pytest.fixture(
    autouse=True, params=[nullcontext, limit_intraop_threads], ids=["torch", "numpy"], scope="module"
)
def select_backend(request):
    with request.param():
        yield


def draw_normal(seed, *shape):
    return torch.tensor(np.random.default_rng([seed, *shape]).normal(size=shape))


def make_weighted_problem(seed, row_count, node_count):
    """Return a basis, two target columns and positive sample weights."""
    basis = draw_normal(seed, row_count, node_count)
    targets = draw_normal(seed, row_count, 2)
    weights = draw_normal(seed, row_count).exp()
    return basis, targets, weights


def make_basis_stack(seed, activation, scenario, row_count=60, input_count=4, node_count=12):
    """Return a stack of hidden-layer outputs whose conditioning depends on ``scenario``, and targets."""
    if scenario == "more nodes than rows":
        row_count = 8
    x = draw_normal(seed, row_count, input_count) * INPUT_SCALES.get(scenario, 1)
    weight = draw_normal(seed, STACK_SIZE, node_count, input_count).tanh()
    bias = draw_normal(seed, STACK_SIZE, node_count).tanh()
    if scenario == "duplicate nodes":
        weight[::2, 1] = weight[::2, 0]
        bias[::2, 1] = bias[::2, 0]
    if scenario == "weights at bounds":
        weight = weight.sign()
        bias = bias.sign()
    return compute_hidden_layer(x, weight, bias, activation), draw_normal(seed, row_count, 2)


def fit_reference_ridge(ridge, basis, targets, weights, fit_intercept=True):
    return Ridge(ridge, fit_intercept=fit_intercept).fit(basis.numpy(), targets.numpy(), weights.numpy())


def test_hidden_layer_stack_matches_einsum():
    x = draw_normal(0, 9, 4)
    weights = draw_normal(0, 3, 5, 4)
    biases = draw_normal(0, 3, 5)
    expected = np.tanh(np.einsum("ri,sni->srn", x, weights) + biases.numpy()[:, None])
    np.testing.assert_allclose(compute_hidden_layer(x, weights, biases, "tanh"), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scenario", [*UNSCALED_SCENARIOS, *INPUT_SCALES])
def test_solve_cholesky_matches_pinv(activation, scenario):
    for seed in range(8):
        bases, targets = make_basis_stack(seed, activation, scenario)
        expected = torch.linalg.pinv(bases) @ targets
        errors = solve_cholesky(bases, targets) - expected
        assert (errors.norm(dim=(1, 2)) <= 1e-5 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize("scenario", UNSCALED_SCENARIOS)
def test_hat_factor_gives_fitted_values(scenario):
    bases, targets = make_basis_stack(0, "sigmoid", scenario)
    hat_factor = compute_hat_factor(bases)
    expected = bases @ solve_pinv(bases, targets)
    torch.testing.assert_close(hat_factor @ hat_factor.mT @ targets, expected, atol=1e-6, rtol=0)


@given(SEEDS, st.integers(1, 30), st.integers(1, 12), st.sampled_from([0.0, 0.01, 5.0]))
def test_solvers_match_scipy_lstsq(seed, row_count, node_count, ridge):
    basis = draw_normal(seed, row_count, node_count)
    targets = draw_normal(seed + 1, row_count, 2)
    augmented_basis = np.vstack([basis, np.sqrt(ridge) * np.eye(node_count)])
    augmented_targets = np.vstack([targets, np.zeros((node_count, 2))])
    expected = scipy.linalg.lstsq(augmented_basis, augmented_targets, cond=1e-12)[0]
    np.testing.assert_allclose(solve_pinv(basis, targets, ridge), expected, atol=1e-7)
    np.testing.assert_allclose(solve_cholesky(basis[None], targets, ridge)[0], expected, atol=1e-6)


def test_nan_in_one_basis_does_not_affect_the_others():
    bases, targets = make_basis_stack(0, "sigmoid", "duplicate nodes")
    bases[1, 0, 0] = torch.nan
    expected = [index == 1 for index in range(STACK_SIZE)]
    assert solve_cholesky(bases, targets).isnan().any(dim=(1, 2)).tolist() == expected
    assert compute_hat_factor(bases).isnan().any(dim=(1, 2)).tolist() == expected


@given(SEEDS, st.sampled_from([3, 40]), st.sampled_from([None, 3, 9]))
def test_ridge_path_matches_refitting_without_each_group(seed, node_count, group_count):
    basis, targets, weights = make_weighted_problem(seed, 24, node_count)
    groups = torch.arange(24) if group_count is None else (torch.arange(24) ** 2 // 7) % group_count
    ridges = torch.tensor([0.1, 10.0], dtype=torch.float64)
    path = RidgePath(basis, targets, weights)

    predictions = path.predict_held_out(ridges, make_group_blocks(groups))
    for ridge, ridge_predictions in zip(ridges.tolist(), predictions, strict=True):
        for group in groups.unique()[:4]:
            is_train = groups != group
            reference = fit_reference_ridge(ridge, basis[is_train], targets[is_train], weights[is_train])
            expected = reference.predict(basis[~is_train].numpy())
            np.testing.assert_allclose(ridge_predictions[~is_train], expected, atol=1e-5)

    reference = fit_reference_ridge(10.0, basis, targets, weights)
    readout, intercept = path.solve_readout(ridges, torch.tensor([0.0, 1.0], dtype=torch.float64))
    np.testing.assert_allclose(readout, reference.coef_.T, atol=1e-9)
    np.testing.assert_allclose(intercept, reference.intercept_, atol=1e-9)


def test_ridge_path_on_kernel_matches_kernel_ridge_with_intercept():
    x, targets, weights = make_weighted_problem(0, 30, 3)
    kernel = (-torch.cdist(x, x).square() / 3).exp()
    ridges = torch.tensor([0.5], dtype=torch.float64)
    path = RidgePath(kernel, targets, weights, is_kernel=True)
    readout, intercept = path.solve_readout(ridges, torch.ones_like(ridges))
    shifted_kernel = kernel.numpy() + 1e6  # a large constant acts as an unpenalized intercept
    reference = KernelRidge(0.5, kernel="precomputed").fit(shifted_kernel, targets.numpy(), weights.numpy())
    np.testing.assert_allclose(kernel @ readout + intercept, reference.predict(shifted_kernel), atol=1e-5)


def test_held_out_residuals_of_stack_match_refitting():
    bases = draw_normal(0, 2, 30, 4)
    targets = draw_normal(0, 30, 2)
    groups = torch.tensor([0] * 9 + [1, 1, 2] * 2 + list(range(3, 18)))
    hat_factor = compute_hat_factor(bases)
    residuals = targets - hat_factor @ hat_factor.mT @ targets
    held_out_residuals = compute_held_out_residuals(residuals, hat_factor, make_group_blocks(groups))
    for group in range(5):
        is_train = groups != group
        readouts = solve_pinv(bases[:, is_train], targets[is_train])
        expected = targets[~is_train] - bases[:, ~is_train] @ readouts
        torch.testing.assert_close(held_out_residuals[:, ~is_train], expected)


@given(SEEDS, st.booleans())
def test_readout_problem_held_out_predictions_match_refitting(seed, has_intercept):
    basis, targets, weights = make_weighted_problem(seed, 24, 4)
    problem = ReadoutProblem(targets, weights, has_intercept)
    centered_basis = basis - problem.normalized_weights @ basis if has_intercept else basis
    hat_factor = compute_hat_factor(apply_sample_weights(centered_basis, weights)[None], 0.5)
    predictions = problem.predict_held_out(hat_factor, make_group_blocks(torch.arange(24) // 3))[0]
    reference = fit_reference_ridge(0.5, basis[3:], targets[3:], weights[3:], has_intercept)
    np.testing.assert_allclose(predictions[:3], reference.predict(basis[:3].numpy()), atol=1e-5)


@pytest.mark.parametrize("node_count", [24, 60])
@pytest.mark.parametrize("group_size", [1, 3])
def test_interpolating_fit_held_out_predictions_match_refitting(node_count, group_size):
    basis = draw_normal(0, 24, node_count)
    targets = draw_normal(1, 24, 2)
    blocks = make_group_blocks(torch.arange(24) // group_size)
    problem = ReadoutProblem(targets, None, has_intercept=False)
    predictions = problem.predict_held_out(compute_interpolating_hat_factor(basis[None]), blocks)[0]
    readout = np.linalg.lstsq(basis[group_size:].numpy(), targets[group_size:].numpy())[0]
    expected = basis[:group_size].numpy() @ readout
    np.testing.assert_allclose(predictions[:group_size], expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("scenario", "expected_class"),
    [("well conditioned", GramAccumulator), ("duplicate nodes", QRAccumulator)],
)
def test_accumulated_batches_match_pinv_on_all_rows(scenario, expected_class):
    bases, targets = make_basis_stack(0, "sine", scenario, row_count=700, input_count=40, node_count=150)
    batch = BasisBatch(lambda rows: rows.transpose(0, 1), bases.transpose(0, 1), targets)
    accumulator = accumulate_batches(lambda: batch.iter_batches(300))
    assert isinstance(accumulator, expected_class)
    torch.testing.assert_close(accumulator.solve(), solve_pinv(bases, targets))


@pytest.mark.parametrize("row_count", [50, BATCH_ROW_COUNT + 50])
def test_solve_batch_with_weights_matches_scikit_learn(row_count):
    basis = draw_normal(0, row_count, 6)
    targets = draw_normal(1, row_count, 2)
    weights = draw_normal(2, row_count).exp()
    readouts = solve_batch(BasisBatch(lambda x: x[None], basis, targets, weights), ridge=2.0)
    reference = fit_reference_ridge(2.0, basis, targets, weights, fit_intercept=False)
    np.testing.assert_allclose(readouts[0], reference.coef_.T, atol=1e-9)
