"""Train a small CNN and an ELM on the same folds, and print each one's test accuracy.

The images are the embedded synthetic phantoms. For your own, pass their directory as ``path``.
"""

from statistics import mean

import torch
from pytorch_lightning import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torchvision.transforms import v2

from elmtorch import ClassifierModule, FoldDataModule, Grey


class SmallCNN(LightningModule):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, kernel_size=3),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, kernel_size=3),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(16, class_count),
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_accuracy", self.compute_accuracy(*batch))

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_accuracy", self.compute_accuracy(*batch))

    def compute_accuracy(self, images: Tensor, labels: Tensor) -> Tensor:
        return (self.layers(images).argmax(dim=1) == labels).float().mean()


def fit_and_test(model: LightningModule, data: FoldDataModule, max_epochs: int) -> float:
    trainer = Trainer(
        max_epochs=max_epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data)
    return trainer.test(model, data, verbose=False)[0]["test_accuracy"]


def main(path: str = "phantoms", fold_count: int = 3, epoch_count: int = 15) -> dict[str, list[float]]:
    seed_everything(0, verbose=False)
    accuracies: dict[str, list[float]] = {"CNN": [], "ELM": []}
    for fold in range(fold_count):
        data = FoldDataModule(
            path=path,
            folds=fold_count,
            fold=fold,
            images={"backbone": "none"},  # the ELM's features: wavelet coefficients, which need no download
            batch_size=16,
            transform=v2.Compose([Grey(), v2.Resize((32, 32))]),  # the CNN's input
            augmentation=v2.RandomHorizontalFlip(),
        )
        class_count = len(data.get_samples().schema.classes)
        accuracies["CNN"].append(fit_and_test(SmallCNN(class_count), data, max_epochs=epoch_count))
        accuracies["ELM"].append(fit_and_test(ClassifierModule(), data, max_epochs=-1))
    for name, values in accuracies.items():
        print(f"{name}: mean accuracy {mean(values):.3f} over {fold_count} folds")
    return accuracies


if __name__ == "__main__":
    main()
