"""Saving and loading model files, and predicting with a loaded model."""

import errno
import os
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import elmtorch
from elmtorch import InputError
from elmtorch.data import as_samples
from elmtorch.io import load_model, save_model
from elmtorch.training import Recipe, fit
from elmtorch.transforms import ImageSettings


class DirectoryCreator:
    """An object that creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def fit_classifier(samples, **recipe_settings):
    rows = samples.training_rows(np.arange(len(samples)))
    return fit(Recipe(**recipe_settings), rows, samples.schema, samples.extractor)


def build_custom_extractor():
    return nn.Sequential(nn.Conv2d(1, 2, 8, 8), nn.Flatten())


@pytest.fixture(scope="module")
def frame():
    """A table whose outcome depends only on age."""
    rng = np.random.default_rng(0)
    age = rng.normal(60, 10, 80)
    ward = rng.choice(["east", "west", "north"], 80)
    outcome = np.where(age + rng.normal(0, 4, 80) > 60, "sick", "well")
    return pd.DataFrame({"age": age, "ward": ward, "crp": rng.lognormal(size=80), "outcome": outcome})


@pytest.fixture(scope="module")
def samples(frame):
    return as_samples(frame, "outcome")


@pytest.fixture(scope="module")
def model_path(samples, tmp_path_factory):
    return save_model(fit_classifier(samples, hidden=20), tmp_path_factory.mktemp("model") / "model.pt")


@pytest.mark.parametrize(
    "recipe_settings",
    [
        {},
        {"ridge": 0.0, "pca": 0.9, "hidden": 9},
        {"members": 3, "sensitivity": 0.95},
        {"network": "flann", "epochs": 10},
        {"network": "rbfn", "epochs": 10},
        {"network": "bpnn", "epochs": 10},
        {"swarm": "ssa", "iterations": 2, "population": 6, "select_features": True},
    ],
    ids=str,
)
def test_model_file_round_trips_and_stores_no_training_row(samples, recipe_settings, tmp_path):
    classifier = fit_classifier(samples, **recipe_settings)
    path = save_model(classifier, tmp_path / "model.pt")
    loaded = load_model(path)
    probabilities = classifier(samples.features)
    assert loaded(samples.features).equal(probabilities)
    assert loaded.decide(probabilities).equal(classifier.decide(probabilities))
    assert loaded.schema == classifier.schema
    assert loaded.settings == classifier.settings

    contents = torch.load(path, weights_only=True)
    assert contents["format_version"] == 5
    assert all(len(samples) not in tensor.shape for tensor in contents["weights"].values())
    file_bytes = path.read_bytes()
    stored_ages = [age for age in samples.features[:, 0].double().numpy() if age.tobytes() in file_bytes]
    assert len(stored_ages) <= 1  # the median may be one patient's value


def test_save_kernel_elm_warns_about_training_rows(samples, tmp_path):
    with pytest.warns(UserWarning, match="training rows"):
        save_model(fit_classifier(samples, network="kernel_elm"), tmp_path / "model.pt")


def test_save_to_existing_file_raises(model_path):
    with pytest.raises(InputError, match="exists"):
        save_model(load_model(model_path), model_path)


def test_save_to_full_disk_preserves_existing_file(model_path, tmp_path, monkeypatch):
    output_path = tmp_path / "model.pt"
    output_path.write_bytes(b"earlier")

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        save_model(load_model(model_path), output_path, overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(relative_offset=st.floats(0, 1, exclude_max=True), is_truncated=st.booleans())
def test_load_damaged_file_raises_or_predicts_identically(
    model_path, samples, tmp_path, relative_offset, is_truncated
):
    file_bytes = bytearray(model_path.read_bytes())
    offset = int(relative_offset * len(file_bytes))
    file_bytes[offset] ^= 0x10
    damaged_path = tmp_path / "damaged.pt"
    damaged_path.write_bytes(file_bytes[:offset] if is_truncated else file_bytes)
    try:
        loaded = load_model(damaged_path)
    except InputError as error:
        assert "damaged.pt" in str(error)
    else:
        assert not is_truncated
        assert loaded(samples.features).equal(load_model(model_path)(samples.features))


def test_load_other_file_types_raises_without_running_code(tmp_path):
    marker_directory = tmp_path / "unpickled"
    torch.save(DirectoryCreator(marker_directory), tmp_path / "pickled.pt")
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "weights.pt")
    torch.save(torch.zeros(3), tmp_path / "tensor.pt")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match="not an elmtorch model"):
            elmtorch.load(path)
    assert not marker_directory.exists()


def test_load_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        elmtorch.load(tmp_path / "absent.pt")


def test_load_newer_format_asks_for_upgrade(tmp_path):
    torch.save({"format": "elmtorch model", "format_version": 99}, tmp_path / "new.pt")
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        elmtorch.load(tmp_path / "new.pt")


def test_predict_matches_columns_by_name(model_path, frame):
    model = elmtorch.load(model_path)
    predictions = model.predict(frame)
    assert list(predictions.columns) == ["predicted", "probability_sick", "probability_well", "flag"]
    assert (predictions["predicted"].to_numpy() == frame["outcome"].to_numpy()).mean() > 0.8
    pd.testing.assert_frame_equal(model.predict(frame[["crp", "ward", "age"]]), predictions)
    with pytest.raises(InputError, match="age"):
        model.predict(frame.drop(columns="age"))


def test_predict_single_row_equals_batch_prediction(model_path, frame):
    model = elmtorch.load(model_path)
    probabilities = model.predict_proba(frame.iloc[7].to_dict())
    assert list(probabilities.columns) == model.classes == ["sick", "well"]
    np.testing.assert_allclose(probabilities.iloc[0], model.predict_proba(frame).iloc[7], atol=1e-12)


def test_predict_flags_unseen_category_and_skips_empty_row(model_path):
    valid_row = {"age": 80, "ward": "east", "crp": 1}
    rows = [valid_row, valid_row | {"ward": "moon"}, dict.fromkeys(valid_row)]
    predictions = elmtorch.load(model_path).predict(rows)
    assert predictions["flag"].iloc[0] == ""
    assert "moon" in predictions["flag"].iloc[1]
    assert predictions["predicted"].iloc[1] == "sick"
    assert predictions["flag"].iloc[2]
    assert predictions.drop(columns="flag").iloc[2].isna().all()


def test_predict_skips_row_whose_selected_columns_are_missing(samples, tmp_path):
    classifier = fit_classifier(samples, hidden=5)
    classifier.support[1:] = False
    model = elmtorch.load(save_model(classifier, tmp_path / "model.pt"))
    predictions = model.predict({"age": None, "ward": "east", "crp": 2})
    assert predictions["predicted"].isna().all()
    assert "no value" in predictions["flag"].iloc[0]


def test_predict_flags_values_outside_training_distribution(frame, model_path):
    rows = frame[:4].assign(age=[999, -99, 85, np.nan], ward=["east", "moon", "east", "east"])
    assert elmtorch.load(model_path).predict(rows)["flag"].tolist() == [
        "999 in 'age' is far from the training values",
        "unseen category 'moon' in 'ward'; -99 in 'age' is far from the training values",
        "",
        "no value in 'age', which was complete in training",
    ]


def test_saved_classifier_estimator_predicts_identically(frame, tmp_path):
    features = frame[["ward", "crp"]]
    estimator = elmtorch.ELMClassifier(hidden=9).fit(features, frame["outcome"])
    loaded = elmtorch.load(estimator.save(tmp_path / "model.pt"))
    np.testing.assert_allclose(loaded.predict_proba(features), estimator.predict_proba(features))
    assert loaded.predict(features)["predicted"].tolist() == estimator.predict(features).tolist()


def test_saved_regressor_estimator_predicts_identically(frame, tmp_path):
    features = frame[["ward", "crp"]]
    estimator = elmtorch.ELMRegressor(hidden=9).fit(features, frame["age"])
    loaded = elmtorch.load(estimator.save(tmp_path / "model.pt"))
    np.testing.assert_allclose(loaded.predict(features)["predicted"], estimator.predict(features))


def test_importance_of_loaded_model_ranks_predictive_column_first(model_path, frame):
    assert elmtorch.load(model_path).importance(frame, "outcome")["column"][0] == "age"


def test_load_with_custom_extractor_restores_its_weights(tmp_path):
    pixel_bytes = (
        torch.rand(12, 1, 32, 32, generator=torch.Generator().manual_seed(0)).mul(255).round().byte()
    )
    pixels = pixel_bytes / 255
    image_samples = as_samples(
        pixels, ["a", "b"] * 6, extractor=build_custom_extractor(), settings=ImageSettings(cache=False)
    )
    classifier = fit_classifier(image_samples)
    path = save_model(classifier, tmp_path / "model.pt")
    with pytest.raises(InputError, match="extractor="):
        elmtorch.load(path)

    model = elmtorch.load(path, extractor=build_custom_extractor())
    Image.fromarray(pixel_bytes[3, 0].numpy()).save(tmp_path / "scan.png")
    probabilities = model.predict_proba([tmp_path / "scan.png"])
    assert probabilities.index[0].endswith("scan.png")
    np.testing.assert_allclose(probabilities.iloc[0], classifier(pixels)[3].detach(), atol=1e-5)
