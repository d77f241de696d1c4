"""Train an ELM on a LightningDataModule of your own, with torchvision transforms.

Replace the synthetic phantoms with a directory of class directories. The command line takes the class too:
elmtorch fit --data.class_path examples.custom_datamodule.ScanDataModule --data.root scans
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from elmtorch.data.images import write_phantoms
from elmtorch.lightning import ClassifierModule
from elmtorch.transforms import DWT


class ScanDataModule(LightningDataModule):
    """Wavelet coefficients of scans. The split is by image, so each patient must have only one."""

    def __init__(self, root: str, batch_size: int = 16) -> None:
        super().__init__()
        self.root = root
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        transform = v2.Compose(
            [
                v2.ToImage(),
                v2.Grayscale(),
                v2.Resize((64, 64)),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(mean=[0.5], std=[0.25]),
                DWT("haar", 2),
            ]
        )
        generator = torch.Generator().manual_seed(0)
        self.train_set, self.test_set = random_split(
            ImageFolder(self.root, transform), [0.75, 0.25], generator
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, self.batch_size)


def main(image_count: int = 200) -> dict[str, float]:
    """Fit an ELM on the coefficients of ``image_count`` phantoms, and return its test metrics."""
    with TemporaryDirectory() as directory:
        datamodule = ScanDataModule(str(write_phantoms(Path(directory), image_count)))
        module = ClassifierModule()  # without an extractor, the coefficients are only flattened
        trainer = Trainer(
            accelerator="cpu", devices=1, max_epochs=-1, logger=False, enable_checkpointing=False
        )
        trainer.fit(module, datamodule)
        (metrics,) = trainer.test(module, datamodule)
    return dict(metrics)


if __name__ == "__main__":
    main()
