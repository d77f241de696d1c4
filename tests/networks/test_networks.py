"""Each network's output, against its formula."""

import numpy as np
import pytest
import scipy.special
import torch
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn

from elmtorch import BPNN, ELM, FLANN, RBFN, DeepELM, ELMEnsemble, InputError

FEATURES = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (80, 3)))
LABELS = (FEATURES[:, 0] * FEATURES[:, 1] > 0).long()
ACTIVATION_FORMULAS = {
    "sigmoid": scipy.special.expit,
    "sine": np.sin,
    "tribas": lambda z: np.maximum(1 - np.abs(z), 0),
    "radbas": lambda z: np.exp(-(z**2)),
    "hardlim": lambda z: np.heaviside(z, 1),
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
}


def evaluate_trigonometric_term(order, x):
    """Return term ``order`` of the series x, sin(pi x), cos(pi x), sin(2 pi x), ..."""
    if order == 1:
        return x
    function = np.cos if order % 2 else np.sin
    return function(order // 2 * np.pi * x)


@pytest.mark.parametrize("activation", ACTIVATION_FORMULAS)
def test_elm_fit_equals_pseudo_inverse_solution(activation):
    torch.manual_seed(0)
    elm = ELM(3, 2, hidden=12, activation=activation).fit(FEATURES, LABELS)
    hidden = ACTIVATION_FORMULAS[activation](FEATURES.numpy() @ elm.weight.numpy().T + elm.bias.numpy())
    expected = hidden @ np.linalg.pinv(hidden, rcond=1e-13) @ np.eye(2)[LABELS]
    np.testing.assert_allclose(elm(FEATURES).detach(), expected, atol=1e-7)


def test_elm_fit_on_many_rows_equals_pseudo_inverse_solution():
    torch.manual_seed(0)
    features = torch.randn(5000, 6)
    targets = features[:, 0].sin()
    elm = ELM(6, 1, hidden=30).fit(features, targets)
    expected = torch.linalg.pinv(elm.basis(features.double())) @ targets[:, None].double()
    torch.testing.assert_close(elm.readout.weight.T, expected, atol=1e-6, rtol=0)


def test_elm_ensemble_equals_mean_of_separately_fitted_members():
    members = [ELM(3, 2, hidden=8).fit(FEATURES, LABELS, ridge=0.1) for _ in range(3)]
    expected = torch.stack([member(FEATURES) for member in members]).mean(0)
    ensemble = ELMEnsemble.create_ensemble(members)
    torch.testing.assert_close(ensemble(FEATURES), expected)
    ensemble.fit(FEATURES, LABELS, ridge=0.1)
    torch.testing.assert_close(ensemble(FEATURES), expected)


def test_deep_elm_layer_receives_inputs_and_previous_layer():
    network = DeepELM(3, 1, hidden=4, layers=3, activation="tanh")
    layer_outputs = []
    for layer in range(3):
        preactivation = FEATURES.numpy() @ network.weight[layer].numpy().T + network.bias[layer].numpy()
        if layer > 0:
            preactivation += layer_outputs[-1] @ network.between[layer - 1].numpy().T
        layer_outputs.append(np.tanh(preactivation))
    np.testing.assert_allclose(network.basis(FEATURES), np.hstack([*layer_outputs, FEATURES]))


@pytest.mark.parametrize(
    ("expansion", "evaluate_term"),
    [
        ("chebyshev", scipy.special.eval_chebyt),
        ("legendre", scipy.special.eval_legendre),
        ("trigonometric", evaluate_trigonometric_term),
    ],
)
def test_flann_basis_equals_expansion_formula(expansion, evaluate_term):
    expected = np.hstack([evaluate_term(order, FEATURES.numpy()) for order in range(1, 9)])
    np.testing.assert_allclose(FLANN(3, 2, expansion=expansion).basis(FEATURES), expected, atol=1e-12)


def test_rbfn_basis_equals_sklearn_rbf_kernel():
    rbfn = RBFN(3, 2).double().requires_grad_(False)
    expected = rbf_kernel(FEATURES, rbfn.centres, gamma=1 / 3)
    np.testing.assert_allclose(rbfn.basis(FEATURES), expected, atol=1e-6)


@pytest.mark.parametrize("network_class", [ELM, FLANN, RBFN, BPNN])
def test_network_as_layer_supports_batch_dimensions_and_gradients(network_class):
    model = nn.Sequential(nn.Linear(3, 4), network_class(4, 2))
    nn.init.normal_(model[1].readout.weight)
    scores = model(FEATURES.float().view(8, 10, 3))
    scores.sum().backward()
    assert scores.shape == (8, 10, 2)
    assert scores.dtype == torch.float32
    assert model[0].weight.grad.abs().sum() > 0
    torch.testing.assert_close(model(FEATURES[0].float()), scores[0, 0])


def test_elm_with_misspelled_activation_suggests_correction():
    with pytest.raises(InputError, match="Did you mean 'sigmoid'"):
        ELM(3, 2, activation="sigmod")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FEATURES * torch.nan, LABELS), "x must be finite; got 240 NaN"),
        ((FEATURES, LABELS[:5]), "number of rows; got 80 and 5"),
        ((FEATURES, LABELS, -1), "ridge must be at least 0; got -1"),
    ],
)
def test_elm_fit_with_invalid_argument_names_it(arguments, message):
    with pytest.raises(InputError, match=message):
        ELM(3, 2).fit(*arguments)
