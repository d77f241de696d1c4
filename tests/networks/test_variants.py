"""Training of RVFL, the deep ELM and pruned ELMs."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import elmtorch
from elmtorch import ELM
from elmtorch.io.export import export_model
from elmtorch.outcomes import Regression
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.pruning import prune_nodes

RNG = np.random.default_rng(0)
FEATURES = RNG.uniform(-1.7, 1.7, (160, 3))
RISKS = FEATURES[:, 0] + FEATURES[:, 1] ** 2 + RNG.normal(0, 0.2, 160)
NOISY_TARGETS = FEATURES[:30, 0] + RNG.normal(size=30)
LABELS_BY_ESTIMATOR_TYPE = {
    "Classifier": RISKS > 0.8,
    "Regressor": RISKS,
    "Survival": np.column_stack([np.arange(160) % 5 > 0, np.exp(-RISKS)]),
}
VARIANTS = [("RVFL", {}), ("DeepELM", {"hidden": 10}), ("ELM", {"prune": True}), ("RVFL", {"prune": True})]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_type", LABELS_BY_ESTIMATOR_TYPE)
@pytest.mark.parametrize("swarm", [None, "gwo"])
@pytest.mark.parametrize(("network", "settings"), VARIANTS)
def test_variant_fits_each_outcome_and_round_trips(network, settings, swarm, estimator_type, tmp_path):
    labels = LABELS_BY_ESTIMATOR_TYPE[estimator_type]
    estimator_class = getattr(elmtorch, network + estimator_type)
    estimator = estimator_class(swarm=swarm, population=5, iterations=2, **settings)
    estimator.fit(FEATURES[:110], labels[:110])
    assert estimator.score(FEATURES[110:], labels[110:]) > 0.72
    loaded = elmtorch.load(estimator.save(tmp_path / "model.pt")).classifier
    features = torch.tensor(FEATURES)
    torch.testing.assert_close(loaded(features), estimator.model_(features))


@pytest.mark.parametrize("estimator_class", [elmtorch.RVFLRegressor, elmtorch.DeepELMRegressor])
def test_variant_after_partial_fit_equals_least_squares_and_exports(estimator_class, tmp_path):
    estimator = estimator_class(ridge=0.0, hidden=6, members=2, scaling="none")
    estimator.fit(FEATURES[:80], RISKS[:80])
    estimator.partial_fit(FEATURES[80:], RISKS[80:])
    first_batch_mean = RISKS[:80].mean()
    bases = [member.basis(torch.tensor(FEATURES)).numpy() for member in estimator.model_.network.members]
    member_predictions = [basis @ np.linalg.lstsq(basis, RISKS - first_batch_mean)[0] for basis in bases]
    expected = np.mean(member_predictions, axis=0)
    np.testing.assert_allclose(estimator.predict(FEATURES) - first_batch_mean, expected, atol=1e-6)
    assert export_model(estimator.model_, tmp_path / "model.pt2") < 1e-9


def test_pruning_equals_forward_selection_with_least_leave_one_out_error():
    node_count = 7
    features = torch.tensor(FEATURES[:30])
    elm = ELM(3, 1, node_count, generator=torch.Generator().manual_seed(0))
    basis = elm.basis(features).numpy()

    def compute_training_r2(nodes):
        return LinearRegression().fit(basis[:, nodes], NOISY_TARGETS).score(basis[:, nodes], NOISY_TARGETS)

    selected_nodes = []
    errors = []
    for _ in range(node_count):
        candidates = set(range(node_count)) - set(selected_nodes)
        selected_nodes.append(max(candidates, key=lambda node: compute_training_r2([*selected_nodes, node])))
        predictions = cross_val_predict(
            LinearRegression(), basis[:, selected_nodes], NOISY_TARGETS, cv=LeaveOneOut()
        )
        errors.append(np.square(predictions - NOISY_TARGETS).sum())
    expected_nodes = selected_nodes[: np.argmin(errors) + 1]

    targets = torch.tensor(NOISY_TARGETS)[:, None]
    data = PreprocessedData(features, targets, outcome=Regression(), labels=targets)
    pruned = prune_nodes(elm, data, has_intercept=True)
    assert 0 < len(pruned.weight) < node_count
    assert torch.equal(pruned.weight, elm.weight[expected_nodes])
