"""The interface of ``Network``: accepted settings, subclassing and ensembles."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from sklearn.datasets import load_iris

import elmtorch
from elmtorch import BPNN, ELM, ELMEnsemble, InputError, KernelELM, Recipe
from elmtorch.evaluation.comparison import Comparison
from elmtorch.io import read_archive, save_model, write_archive
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.networks import NETWORKS, Ensemble, Network
from elmtorch.rows import Rows
from elmtorch.training import fit

FEATURES, LABELS = map(torch.tensor, load_iris(return_X_y=True))
NON_DEFAULT_SETTINGS = {
    "hidden": 5,
    "activation": "relu",
    "ridge": 5.0,
    "scale": 1.0,
    "members": 2,
    "epochs": 5,
    "terms": 3,
}
ACCEPTED_SETTINGS = {
    "elm": {"hidden", "activation", "ridge", "scale", "members"},
    "kernel_elm": {"ridge", "scale"},
    "flann": {"epochs", "terms"},
    "rbfn": {"hidden", "epochs"},
    "bpnn": {"hidden", "activation", "epochs"},
}


@pytest.mark.parametrize("network", ACCEPTED_SETTINGS)
def test_setting_changes_predictions_or_is_rejected(network):
    rows = Rows(FEATURES[::3], LABELS[::3])
    base_settings = {"network": network}
    if "epochs" in ACCEPTED_SETTINGS[network]:
        base_settings["epochs"] = 20
    base_predictions = fit(Recipe(**base_settings), rows)(FEATURES)
    for name, value in NON_DEFAULT_SETTINGS.items():
        settings = base_settings | {name: value}
        if name in ACCEPTED_SETTINGS[network]:
            assert not fit(Recipe(**settings), rows)(FEATURES).equal(base_predictions), name
        else:
            with pytest.raises(InputError, match=f"{name} does not apply"):
                Recipe(**settings)


def test_shared_setting_applies_only_to_networks_that_accept_it():
    models = Comparison(networks=["elm", "bpnn"], shared={"ridge": 2.0}, baselines=False).build_model_specs()
    assert [model.learner.ridge for model in models] == [2.0, None]
    with pytest.raises(InputError, match="any of the networks"):
        Comparison(networks=["bpnn"], shared={"ridge": 2.0}).build_model_specs()


def test_named_subclass_can_be_trained_saved_and_loaded(tmp_path, request):
    request.addfinalizer(lambda: NETWORKS.pop("linear"))

    class Linear(Network, name="linear"):
        title = "a linear model"
        has_fixed_basis = True

        def __init__(self, in_features, out_features):
            super().__init__(in_features, out_features, in_features)

        @classmethod
        def build(cls, data):
            network = cls(data.inputs, data.outputs)
            return network, network.readout_boxes(data, 1.0)

        def basis_with(self, x):
            return x

    for swarm in None, "pso":
        model = fit(Recipe(network="linear", swarm=swarm), Rows(FEATURES, LABELS))
        accuracy = (model(FEATURES).argmax(1) == LABELS).double().mean()
        assert accuracy > 0.75
        assert model.describe()["network"] == "Linear"
        loaded = elmtorch.load(save_model(model, tmp_path / f"{swarm}.pt")).classifier
        np.testing.assert_allclose(loaded(FEATURES), model(FEATURES))


def test_ensemble_of_mixed_networks_equals_their_mean_after_rebuilding():
    elms = [ELM(4, 3, 8, activation).fit(FEATURES, LABELS) for activation in ("sigmoid", "relu")]
    kernel_elm = fit(Recipe(network="kernel_elm"), Rows(FEATURES, LABELS)).network
    for members in elms, [*elms, kernel_elm, BPNN(4, 3).double()]:
        expected = torch.stack([member(FEATURES) for member in members]).mean(0)
        for network_class in ELMEnsemble, KernelELM:
            ensemble = network_class.create_ensemble(members)
            rebuilt = Ensemble(**ensemble.arguments)
            rebuilt.load_state_dict(ensemble.state_dict())
            torch.testing.assert_close(rebuilt(FEATURES), expected)


def test_checkpoint_with_inapplicable_setting_loads(tmp_path):
    module = ClassifierModule(network="bpnn", epochs=5)
    trainer = Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=tmp_path, max_epochs=-1
    )
    trainer.fit(module, FoldDataModule(FEATURES, LABELS))
    checkpoint_path = trainer.checkpoint_callback.best_model_path
    checkpoint = read_archive(checkpoint_path)
    checkpoint["hyper_parameters"]["ridge"] = 5.0
    write_archive(checkpoint, checkpoint_path)
    assert ClassifierModule.load_from_checkpoint(checkpoint_path)(FEATURES).equal(module(FEATURES))
