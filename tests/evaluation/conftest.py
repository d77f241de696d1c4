import numpy as np
import pytest
import torch

from elmtorch.data.samples import Samples
from elmtorch.outcomes import Classes
from elmtorch.schema import Column, Schema


@pytest.fixture(scope="session")
def make_samples():
    def make_samples(row_count=60, classes=("no", "yes"), signal=2.0, seed=0, **overrides):
        """Return samples with four normal columns. The first is shifted by ``signal`` for each class."""
        labels = overrides.pop("labels", np.arange(row_count) % len(classes))
        features = np.random.default_rng(seed).normal(size=(len(labels), 4))
        features[:, 0] += signal * labels
        outcome = Classes(classes=list(classes), positive=1 if len(classes) == 2 else None)
        defaults = {
            "name": "synthetic",
            "features": torch.tensor(features),
            "ids": [f"s{index}" for index in range(len(labels))],
            "schema": Schema(outcome=outcome, columns=[Column(name) for name in "abcd"]),
            "groups": np.arange(len(labels)),
            "unit": "row",
        }
        return Samples(labels=labels, **defaults | overrides)

    return make_samples


@pytest.fixture
def skip_report(monkeypatch):
    """Drawing the report takes longer than a small study."""
    monkeypatch.setattr("elmtorch.report.write_report", lambda *_: None)
