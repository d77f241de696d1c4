"""Float32 is used only where its results agree with float64."""

import numpy as np
import pytest
import scipy.linalg
import torch

from elmtorch import ELM
from elmtorch.functional.incremental import BasisBatch, GramAccumulator
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.training import Recipe, fit
from elmtorch.training.fitness import build_network_fitness
from elmtorch.training.fitness_problem import FitnessProblem
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.utils.parallel import limit_intraop_threads

SCALES_AND_OFFSETS = {
    "standardized": (1, 0),
    "saturated": (60, 0),
    "nearly linear": (0.01, 0),
    "large offset": (1, 1e6),
}


def make_dataset(row_count, column_count, scenario="standardized"):
    x = np.random.default_rng(0).normal(size=(row_count, column_count))
    labels = torch.tensor(x[:, 0] > x[:, 1] ** 2).long()
    scale, offset = SCALES_AND_OFFSETS[scenario]
    return torch.tensor(x * scale + offset), labels


def make_elm(input_count, node_count, activation):
    return ELM(input_count, 2, node_count, activation, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("activation", ["sigmoid", "sine"])
@pytest.mark.parametrize("scenario", SCALES_AND_OFFSETS)
def test_search_fitness_matches_float64_pinv(scenario, activation):
    x, labels = make_dataset(150, 6, scenario)
    targets = torch.eye(2).double()[labels]
    elm = make_elm(6, 12, activation)
    population = torch.tensor(np.random.default_rng(1).uniform(-1, 1, (9, 12, 7))).float()
    population[1, 1] = population[1, 0]  # duplicate nodes
    population[2] /= 30  # nearly linear nodes
    population[3] = population[3].sign()  # weights at the bounds
    parameters = {"weight": population[..., 1:], "bias": population[..., 0]}
    data = PreprocessedData(x, targets, outcome=Classes(classes=["a", "b"]), labels=labels)
    recipe = Recipe(ridge=0.0, fitness="mse", validation="train")
    with limit_intraop_threads():
        fitness = build_network_fitness(FitnessProblem.from_recipe(recipe, data), elm)(parameters)
    bases = elm.basis_with(x, **{name: value.double() for name, value in parameters.items()})
    residuals = bases @ (torch.linalg.pinv(bases) @ targets) - targets
    np.testing.assert_allclose(fitness, residuals.square().mean(dim=(1, 2)), rtol=1e-3)


@pytest.mark.parametrize("activation", ["sigmoid", "sine"])
@pytest.mark.parametrize("scenario", SCALES_AND_OFFSETS)
def test_fit_on_many_rows_matches_scipy_lstsq(scenario, activation):
    x, labels = make_dataset(10_000, 12, scenario)
    elm = make_elm(12, 30, activation).fit(x, labels)
    basis = elm.basis(x).numpy()
    readout = scipy.linalg.lstsq(basis, np.eye(2)[labels], cond=len(x) * np.finfo(float).eps)[0]
    np.testing.assert_allclose(elm(x).detach(), basis @ readout, atol=1e-4)


def test_well_conditioned_gram_sums_use_float32_and_sample_weights():
    x, labels = make_dataset(10_000, 12)
    elm = make_elm(12, 30, "sigmoid")
    row_dtypes = []

    def compute_bases(rows):
        row_dtypes.extend([rows.dtype] * len(rows))
        return elm.member_bases(rows)

    targets = labels.double()[:, None]
    weights = x[:, 2].exp()
    readout = GramAccumulator([BasisBatch(compute_bases, x, targets, weights)]).solve(0.1)[0]
    assert row_dtypes.count(torch.float64) < 200
    basis = elm.basis(x)
    weighted_transpose = basis.T * weights
    expected = torch.linalg.solve(
        weighted_transpose @ basis + 0.1 * torch.eye(30), weighted_transpose @ targets
    )
    torch.testing.assert_close(readout, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"ridge": 0.0, "hidden": 150}])
def test_bulk_predictions_with_outlier_match_small_batches(settings):
    x, labels = make_dataset(4000, 4)
    x[3001] *= 1e5
    model = fit(Recipe(**settings), Rows(x[:200], labels[:200]))
    expected = torch.cat([model(batch) for batch in x.split(500)])
    torch.testing.assert_close(model(x), expected, atol=1e-5, rtol=0)


def test_fit_on_many_rows_with_hidden_and_ridge_gives_one_layer_of_that_width():
    model = fit(Recipe(hidden=200, ridge=1e-3), Rows(*make_dataset(6000, 4)))
    assert model.network.readout.in_features == 200
