"""Tests of FoldDataModule's mini-batches, and of the rows that it predicts."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn

from elmtorch import ClassifierModule, FoldDataModule, InputError

pytestmark = pytest.mark.filterwarnings("ignore")

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.rand(40, 1, 16, 16, generator=GENERATOR)
ROWS = torch.randn(40, 3, generator=GENERATOR)
PATIENT_IDS = torch.arange(40) // 2
LABELS = PATIENT_IDS % 2


def create_trainer(**options):
    return Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def concatenate_batches(loader):
    return [torch.cat(values) for values in zip(*loader, strict=True)]


class LinearModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.linear(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_custom", self.training_step(batch))

    def predict_step(self, batch):
        return batch[0]


@pytest.mark.parametrize(
    "data", [IMAGES, torch.utils.data.StackDataset(image=IMAGES)], ids=["tensor", "dict"]
)
def test_loaders_partition_the_patients_and_augment_only_the_training_images(data):
    original_images = IMAGES.clone()
    datamodule = FoldDataModule(
        data,
        LABELS,
        PATIENT_IDS,
        nn.Flatten(),
        batch_size=5,
        augmentation=torch.Tensor.neg_,
        transform=lambda image: image + 1,
    )
    datamodule.setup("fit")
    patients = []
    for loader, sign in [
        (datamodule.train_dataloader(), -1),
        (datamodule.val_dataloader(), 1),
        (datamodule.test_dataloader(), 1),
    ]:
        assert len(next(iter(loader))[0]) == 5
        images, labels = concatenate_batches(loader)
        indices = torch.cdist(images.flatten(1), sign * IMAGES.flatten(1) + 1).argmin(dim=1)
        assert images.equal(sign * IMAGES[indices] + 1) and labels.equal(LABELS[indices])
        assert indices.equal(indices.sort().values) == (sign == 1)  # only training is shuffled
        patients += PATIENT_IDS[indices].unique().tolist()
    assert sorted(patients) == list(range(20))
    assert IMAGES.equal(original_images)


def test_files_of_different_sizes_and_modes_form_one_batch(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        directory = tmp_path / "ab"[index % 2]
        directory.mkdir(exist_ok=True)
        shape = (16, 16) if index < 6 else (20, 24, 3)
        Image.fromarray(rng.integers(0, 256, shape, dtype=np.uint8)).save(directory / f"{index}.png")
    datamodule = FoldDataModule(tmp_path, images={"size": 16, "level": 1}, batch_size=12, predict_all=True)
    datamodule.setup("predict")
    dataset = pickle.loads(pickle.dumps(datamodule.predict_dataloader().dataset))  # as for a worker
    assert {image.shape for image, _ in dataset} == {(3, 16, 16)}
    image, label = dataset[datamodule.get_samples().ids.index("b/1.png")]
    expected = torch.tensor(np.array(Image.open(tmp_path / "b" / "1.png"))) / 255
    assert image.equal(expected.expand(3, -1, -1)) and label == 1


def test_custom_module_and_classifier_module_get_equal_subsets():
    datamodule = FoldDataModule(ROWS, LABELS, PATIENT_IDS, batch_size=8)
    trainer = create_trainer(callbacks=[EarlyStopping("val_custom")])
    trainer.fit(LinearModule(), datamodule)
    train_indices = trainer.train_dataloader.dataset.indices
    assert trainer.global_step == -(-len(train_indices) // 8)
    assert torch.cat(trainer.predict(LinearModule(), datamodule)).equal(ROWS[datamodule.test_indices])

    module = ClassifierModule(hidden=4)
    create_trainer().fit(module, datamodule)
    assert module.training_record.train_indices.tolist() == train_indices.tolist()


def test_regression_labels_are_float32():
    datamodule = FoldDataModule(ROWS, ROWS[:, 0].double() + torch.arange(40), batch_size=40, fold="all")
    datamodule.setup("fit")
    rows, labels = next(iter(datamodule.train_dataloader()))
    assert rows.shape == (40, 3) and labels.dtype == torch.float32
    with pytest.raises(InputError, match="predict_all"):
        datamodule.predict_dataloader()


def test_predict_returns_training_rows_only_on_request():
    module = ClassifierModule(hidden=4)
    trainer = create_trainer()
    datamodule = FoldDataModule(ROWS, LABELS, PATIENT_IDS, fold=1)
    trainer.fit(module, datamodule)
    for data, expected_rows in [
        (FoldDataModule(ROWS, LABELS, PATIENT_IDS), ROWS[datamodule.test_indices]),
        (FoldDataModule(ROWS, LABELS, PATIENT_IDS, predict_all=True), ROWS),
        (FoldDataModule(ROWS / 2), ROWS / 2),
        (FoldDataModule(ROWS / 2, LABELS), ROWS / 2),
    ]:
        torch.testing.assert_close(
            torch.cat(trainer.predict(module, data)).float(), module(expected_rows).float()
        )
    with pytest.raises(InputError, match="predict_all"):
        trainer.predict(module, FoldDataModule(ROWS, LABELS, PATIENT_IDS, fold=0))


@pytest.mark.parametrize("arguments", [{"batch_size": 0}, {"num_workers": -1}, {"transform": abs}])
def test_invalid_loader_argument_raises(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        FoldDataModule(ROWS, LABELS, **arguments)
