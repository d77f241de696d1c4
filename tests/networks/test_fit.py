"""Tests of the ``fit`` method of each bare network."""

from copy import deepcopy

import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from elmtorch import BPNN, ELM, FLANN, RBFN, DeepELM, InputError, KernelELM

X = torch.rand(120, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 - 1
Y = (X[:, 0] + X[:, 1] > 0).long()
ONE_HOT = torch.eye(2, dtype=torch.float64)[Y]


def create_network(network_class):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return KernelELM(3, 2, rows=80) if network_class is KernelELM else network_class(3, 2)


@pytest.mark.parametrize("network_class", [BPNN, RBFN, FLANN, DeepELM, KernelELM])
def test_fit_returns_network_that_classifies_unseen_rows(network_class):
    network = create_network(network_class)
    settings = {"ridge": 0.1} if network.solves_readout else {"epochs": 60}
    with torch.inference_mode():
        assert network.fit(X[:80].clone(), Y[:80], **settings) is network
    assert (network(X[80:]).argmax(dim=1) == Y[80:]).float().mean() >= 0.85


def test_descent_converges_to_least_squares_solution():
    network = FLANN(3, 2, terms=1, expansion="legendre").double().fit(X, Y)
    basis = network.basis(X)
    expected = Ridge(alpha=1e-9).fit(basis, ONE_HOT).predict(basis)
    assert network(X).detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_kernel_elm_fit_equals_mean_of_kernel_ridge_regressions():
    network = KernelELM(3, 2, rows=80, members=2).fit(X[:80], Y[:80], ridge=0.3, scale=[1, 2])
    oracles = [KernelRidge(alpha=0.3, kernel="rbf", gamma=scale**2 / 6) for scale in (1, 2)]
    expected = sum(oracle.fit(X[:80], ONE_HOT[:80]).predict(X[80:]) for oracle in oracles) / 2
    assert network(X[80:]).detach().numpy() == pytest.approx(expected, abs=1e-8)


def test_diverging_fit_restores_weights():
    network = create_network(BPNN)
    initial_state = deepcopy(network.state_dict())
    with pytest.raises(InputError, match="diverged with learning_rate=500"):
        network.fit(X, Y, learning_rate=500)
    torch.testing.assert_close(network.state_dict(), initial_state)


@pytest.mark.parametrize("network_class", [ELM, BPNN, KernelELM])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y[:5], "got 120 and 5"),
        (X[:, :2], Y, r"shape \[rows, 3\]"),
        (X, Y + 1, "from 0 to 1; got values from 1 to 2"),
        (X, Y.float(), r"targets of shape \[120, 2\]"),
        (X, ONE_HOT / 0, "y must be finite"),
    ],
)
def test_fit_rejects_invalid_data(network_class, x, y, message):
    with pytest.raises(InputError, match=message):
        create_network(network_class).fit(x, y)
