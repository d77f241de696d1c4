"""The readout of one layer with a specified ridge, on many rows."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from elmtorch.functional.incremental import BATCH_ROW_COUNT
from elmtorch.networks import ELM
from elmtorch.outcomes import Regression
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.readouts import fit_ridge_readout
from elmtorch.utils.devices import enter_fit_mode

ROW_COUNT = BATCH_ROW_COUNT + 100


@pytest.mark.parametrize(
    ("group_size", "is_weighted", "ridge"), [(1, False, 0.5), (3, True, 0.5), (1, False, 1e-7)]
)
def test_readout_and_held_out_scores_equal_scikit_learn(group_size, is_weighted, ridge):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(ROW_COUNT, 3, generator=generator, dtype=torch.float64)
    targets = features[:, :2].square() + torch.randn(ROW_COUNT, 2, generator=generator)
    weights = 1.0 + is_weighted * torch.rand(ROW_COUNT, generator=generator, dtype=torch.float64)
    groups = torch.arange(ROW_COUNT) // group_size
    data = PreprocessedData(
        features, targets, groups, weights if is_weighted else None, outcome=Regression(), labels=targets
    )
    layer = ELM(3, 2, hidden=8, activation="sine", generator=generator)
    layer.weight[0] = 0  # a constant node, so that the smallest ridge is ill-conditioned
    basis = layer.basis(features).numpy()

    with enter_fit_mode(), torch.no_grad():
        _, scores = fit_ridge_readout(layer, data, ridge)
        fitted_values = layer(features)

    expected = Ridge(ridge, solver="svd").fit(basis, targets, weights).predict(basis)
    np.testing.assert_allclose(fitted_values, expected, atol=1e-6)
    for row_index in 0, ROW_COUNT - 1:
        is_training = groups != groups[row_index]
        training_targets = targets[is_training].numpy()
        training_weights = weights[is_training].numpy()
        model = Ridge(ridge, solver="svd").fit(basis[is_training], training_targets, training_weights)
        target_mean = np.average(training_targets, axis=0, weights=training_weights)
        np.testing.assert_allclose(
            scores[row_index], model.predict(basis)[row_index] - target_mean, atol=1e-6
        )
