"""``fit_head``: replacing a network's last layer by an ELM."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from elmtorch import InputError, fit_head

INPUTS = torch.randn(61, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()


class TensorWithoutNumpy(torch.Tensor):
    """A tensor subclass that breaks the solvers, as MONAI's does."""

    def numpy(self, **_):
        raise TypeError


def make_logistic_data(row_count):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(row_count, 4))
    labels = generator.random(row_count) < expit(2 * inputs[:, 0] - inputs[:, 1] - 1)
    return torch.tensor(inputs).float(), torch.tensor(labels).long()


def fit_small_head(network, labels=LABELS, **settings):
    # The last batch has one row, where a squeezed output has no batch axis.
    batches = list(zip(INPUTS.split(20), labels.split(20), strict=True))
    return fit_head(network, batches, hidden=8, **settings)


@pytest.fixture(scope="module")
def two_logit_probabilities():
    return fit_small_head(nn.Sequential(nn.Linear(4, 2)))(INPUTS).softmax(dim=1)[:, 1]


def test_fit_head_replaces_only_last_layer():
    torch.manual_seed(0)
    inputs, labels = make_logistic_data(300)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1000))
    loader = DataLoader(TensorDataset(inputs, labels, torch.arange(300) // 2), batch_size=64)
    logits = fit_head(model, loader)(inputs)
    assert logits.shape == (300, 2)
    assert (logits.argmax(dim=1) == labels).float().mean() > 0.75
    assert model[1].num_batches_tracked == 0
    assert fit_head(model, loader)(inputs).equal(logits)


@pytest.mark.parametrize("has_softmax", [False, True], ids=["headless", "softmax"])
def test_fit_head_with_dict_batches_finds_output_layer(has_softmax):
    inputs, labels = make_logistic_data(100)
    output_layers = [nn.Linear(8, 5), nn.Softmax(1)] if has_softmax else [nn.Identity()]
    model = nn.Sequential(nn.Linear(4, 8), nn.Identity(), nn.Tanh(), *output_layers)
    batch = {"image": inputs.as_subclass(TensorWithoutNumpy), "label": labels}
    outputs = fit_head(model, [batch])(inputs)
    probabilities = outputs if has_softmax else outputs.exp()
    assert isinstance(model[0], nn.Linear)
    assert outputs.shape == (100, 2)
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(100))


def test_fit_head_without_output_layer_asks_for_layer_name():
    with pytest.raises(InputError, match="layer="):
        fit_head(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), [(INPUTS, LABELS)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hiden": 5}, "Did you mean 'hidden'"),
        ({"sensitivity": 0.9}, "no threshold"),
        ({"layer": "fc"}, "Unknown layer"),
        ({"loader": [(torch.rand(4, 2), torch.tensor([1, 2, 1, 2]))]}, "count from 0"),
        ({"loader": TensorDataset(torch.rand(4, 2), torch.arange(4))}, "DataLoader"),
        ({"loader": [{"image": 0, "label": 1}]}, "DataLoader"),
    ],
)
def test_fit_head_with_invalid_argument_names_it(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_head(nn.Sequential(nn.Linear(2, 2)), **{"loader": [], **arguments})


@pytest.mark.parametrize("label", [0.7, torch.nan])
def test_fit_head_with_non_integer_label_raises(label):
    labels = LABELS.float().masked_fill(LABELS == 1, label)
    with pytest.raises(InputError, match=f"integers.*got {label}"):
        fit_small_head(nn.Sequential(nn.Linear(4, 1)), labels)


@pytest.mark.parametrize("has_sigmoid", [False, True])
@pytest.mark.parametrize("is_squeezed", [False, True])
@pytest.mark.parametrize("layer", [None, "0"])
def test_single_logit_head_equals_two_logit_head(two_logit_probabilities, has_sigmoid, is_squeezed, layer):
    block = nn.Sequential(nn.Linear(4, 1))
    if has_sigmoid:
        block.append(nn.Sigmoid())
    if is_squeezed:
        block.append(nn.Flatten(0))
    network = nn.Sequential(block)
    fit_small_head(network, 1 - LABELS, layer=layer)  # so that the next call replaces a head
    outputs = fit_small_head(network, LABELS.float()[:, None], layer=layer)(INPUTS)
    probabilities = outputs if has_sigmoid else outputs.sigmoid()
    assert outputs.shape == ((61,) if is_squeezed else (61, 1))
    torch.testing.assert_close(probabilities.flatten(), two_logit_probabilities)


def test_single_logit_with_three_classes_is_widened():
    network = fit_small_head(nn.Sequential(nn.Linear(4, 1)), torch.arange(61) % 3)
    assert network(INPUTS).shape == (61, 3)


def test_single_logit_before_sigmoid_with_three_classes_raises():
    with pytest.raises(InputError, match="got 3 classes"):
        fit_small_head(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), torch.arange(61) % 3)
