"""Models, exports and checkpoints must not disclose patient data."""

import pickle
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from pytorch_lightning import Trainer
from sklearn.metrics import roc_auc_score

import elmtorch
from elmtorch import ELMClassifier, InputError
from elmtorch.data import as_samples
from elmtorch.data.grouping.overlap import hash_bytes
from elmtorch.lightning import ClassifierModule, FoldDataModule

GENERATOR = np.random.default_rng(0)
RARE_CATEGORIES = ["lives at the mill", "harbour pilot"]
FRAME = pd.DataFrame(
    {
        "MRN": np.arange(120) // 6 + 500,
        "marker": GENERATOR.normal(size=120),
        "job": [RARE_CATEGORIES[0]] * 6 + [RARE_CATEGORIES[1]] * 12 + ["clerk", "nurse", "farmer"] * 34,
        "label": np.arange(120) // 6 % 2,
    }
)


def create_trainer(directory):
    return Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=directory, max_epochs=-1
    )


@pytest.mark.parametrize("name", ["name_last", "Vorname", "phone", "Contact phone no", "e-mail", "Rufnummer"])
def test_personal_data_columns_are_not_features(name):
    values = GENERATOR.integers(2 * 10**9, 9 * 10**9, 120) if name == "Rufnummer" else list("abcdefgh") * 15
    samples = as_samples(FRAME.assign(**{name: values}), "label")
    assert [column.name for column in samples.schema.columns] == ["marker", "job"]
    assert len(set(samples.groups)) == 20


def test_rare_category_is_pooled_and_its_name_is_not_stored(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        estimator = ELMClassifier().fit(FRAME.drop(columns="label"), FRAME.label)
    model = elmtorch.load(estimator.save(tmp_path / "model.pt"))
    model.export(tmp_path / "model.pt2")
    create_trainer(tmp_path).fit(ClassifierModule(), FoldDataModule(FRAME, "label", fold="all"))
    file_contents = [file.read_bytes() for file in tmp_path.rglob("*.*")]
    assert len(file_contents) == 4
    for contents in [*file_contents, pickle.dumps(estimator)]:
        assert not any(category.encode() in contents for category in RARE_CATEGORIES)
    predictions = model.predict([{"marker": 0.3, "job": job} for job in [*RARE_CATEGORIES, "poet", "clerk"]])
    probabilities = predictions.probability_1.round(9).tolist()
    assert probabilities.count(probabilities[0]) == 3
    assert predictions.flag.str.contains("rare or unseen").tolist() == [True, True, True, False]


def test_checkpoint_with_pooled_categories_restores_predictions_and_test_fold(tmp_path):
    datamodule = FoldDataModule(FRAME, "label")
    module = ClassifierModule()
    fit_trainer = create_trainer(tmp_path)
    fit_trainer.fit(module, datamodule)
    expected = module.classifier(datamodule.get_samples().features)[:, 1]
    path = fit_trainer.checkpoint_callback.best_model_path
    np.testing.assert_allclose(elmtorch.load(path).predict(FRAME).probability_1, expected)
    test_trainer = create_trainer(tmp_path)
    test_trainer.test(ClassifierModule(), FoldDataModule(FRAME, "label"), ckpt_path=path, verbose=False)
    assert test_trainer.test_dataloaders.indices.tolist() == datamodule.test_indices.tolist()


def test_id_hashes_are_stored_in_the_training_record_and_not_in_the_checkpoint(tmp_path):
    fit_trainer = create_trainer(tmp_path / "first")
    fit_trainer.fit(ClassifierModule(), FoldDataModule(FRAME, "label"))
    new_directory = shutil.move(tmp_path / "first" / "checkpoints", tmp_path / "moved")
    (checkpoint,) = new_directory.glob("*.ckpt")
    (record,) = new_directory.glob("seen-*.npz")
    hashes = [np.int64(hash_bytes(str(number).encode())).tobytes() for number in range(500, 520)]
    assert sum(id_hash in record.read_bytes() for id_hash in hashes) == 16
    assert not any(id_hash in checkpoint.read_bytes() for id_hash in hashes)

    def run_test_stage(frame):
        create_trainer(tmp_path).test(
            ClassifierModule(), FoldDataModule(frame, "label"), ckpt_path=checkpoint, verbose=False
        )

    later_visits = FRAME.assign(marker=GENERATOR.normal(size=120))
    with pytest.raises(InputError, match="trained on 96"):
        run_test_stage(later_visits)
    record.unlink()
    run_test_stage(FRAME)
    with pytest.raises(InputError, match="missing or damaged"):
        run_test_stage(later_visits)


@pytest.fixture(scope="module")
def wide_data():
    rows = GENERATOR.normal(size=(240, 700))
    labels = np.arange(240) % 2
    rows[:, :60] += 0.7 * labels[:, None]
    return rows, labels


def test_model_of_wide_data_does_not_span_its_training_rows(wide_data, tmp_path):
    rows, labels = wide_data
    with warnings.catch_warnings(action="error"):
        model = elmtorch.load(ELMClassifier().fit(rows[:60], labels[:60]).save(tmp_path / "a.pt"))
    # No matrix with an axis of 700 features or 60 rows has enough rank to span the training rows.
    assert all(
        min(tensor.shape) <= 3
        for tensor in model.classifier.state_dict().values()
        if tensor.ndim == 2 and {60, 700} & set(tensor.shape)
    )
    assert roc_auc_score(labels[60:], model.predict_proba(rows[60:])["1"]) > 0.97
    assert model.export(tmp_path / "a.onnx") < 1e-6


def test_saving_a_model_that_spans_its_training_rows_warns(wide_data, tmp_path):
    rows, labels = wide_data
    with pytest.warns(UserWarning, match="span its training rows"):
        ELMClassifier(pca=1.0).fit(rows[:30], labels[:30]).save(tmp_path / "a.pt")
