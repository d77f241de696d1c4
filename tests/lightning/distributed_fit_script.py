"""Fit on two processes and on one, and save the predictions. Forking the ranks needs a fresh interpreter."""

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from elmtorch.lightning import ClassifierModule, FoldDataModule

torch.set_num_threads(1)
torch.manual_seed(0)
X = torch.randn(121, 4, dtype=torch.float64)
Y = (X[:, 0] + torch.randn(121) > 0).long()
PATIENT_IDS = torch.arange(121).clamp(min=20)  # the first patient has 21 rows


class UnevenlyShardedDataset(IterableDataset):
    def __iter__(self):
        rows = slice(None)
        if torch.distributed.is_initialized():
            rows = slice(100) if torch.distributed.get_rank() == 0 else slice(100, None)
        return zip(X[rows], Y[rows], strict=True)


def fit_and_predict(data, device_count, **settings):
    module = ClassifierModule(hidden=12, **settings)
    strategy = "ddp_fork" if device_count > 1 else "auto"
    trainer = Trainer(accelerator="cpu", devices=device_count, strategy=strategy, max_epochs=-1, logger=False)
    trainer.fit(module, data)
    return module(X)


data_sources = {
    "datamodule": FoldDataModule(X, Y, PATIENT_IDS),
    "dataloader": DataLoader(TensorDataset(X, Y), batch_size=20),  # Lightning pads the shorter shard
    "stream": DataLoader(UnevenlyShardedDataset(), batch_size=16),
}
results = {}
for name, data in data_sources.items():
    results[name] = [fit_and_predict(data, device_count=2), fit_and_predict(data, device_count=1)]
try:
    fit_and_predict(data_sources["datamodule"], device_count=2, swarm="ssa")
except Exception as error:
    results["swarm_error"] = str(error)
torch.save(results, "results.pt")
