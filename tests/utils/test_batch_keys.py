"""``as_samples`` and ``fit_head`` read mappings by the same keys."""

from itertools import cycle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from elmtorch import fit_head
from elmtorch.data import as_samples
from elmtorch.utils.batch_keys import GROUP_KEYS, INPUT_KEYS, LABEL_KEYS


@pytest.mark.parametrize("keys", list(zip(cycle(INPUT_KEYS), cycle(LABEL_KEYS), GROUP_KEYS)))
def test_as_samples_and_fit_head_accept_the_same_keys(keys):
    inputs = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    patients = torch.arange(24) // 2
    dataset = StackDataset(**dict(zip(keys, [inputs, patients % 2, patients], strict=True)))
    samples = as_samples(dataset)
    assert samples.labels.tolist() == (patients % 2).tolist()
    assert len(set(samples.groups)) == 12
    network = fit_head(nn.Sequential(nn.Linear(3, 2)), DataLoader(dataset, batch_size=8), hidden=4)
    assert network(inputs).shape == (24, 2)
