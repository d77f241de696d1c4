"""Detection of tables that list images."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from elmtorch import InputError
from elmtorch.data import Source, as_samples, load_inputs, load_samples

FILES = [f"{'ill' if index < 4 else 'well'}/{index:03d}.png" for index in range(8)]
PATIENTS = ["a", "a", "b", "b", "c", "c", "d", "d"]


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    generator = np.random.default_rng(0)
    for file in FILES:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32), dtype=np.uint8)).save(tmp_path / file)


@pytest.mark.parametrize("loads_directory", [False, True])
@pytest.mark.parametrize("file_column", [{"file": FILES}, {"id": range(8)}])
def test_manifest_lists_images_by_path_or_id(write_file, tmp_path, file_column, loads_directory):
    frame = pd.DataFrame(file_column | {"subject": PATIENTS, "bleed": [0, 1] * 4, "split": "train"})[::-1]
    path = write_file(frame)
    write_file("Some notes\non the scans", "README.txt")
    samples = load_samples(Source(path=str(tmp_path if loads_directory else path)))
    assert [file for file, _ in samples.files] == [str(tmp_path / file) for file in FILES[::-1]]
    assert samples.labels.tolist() == [1, 0] * 4
    assert samples.patients == PATIENTS[::-1]
    assert len(set(samples.groups)) == 4
    assert "subject" in samples.unit
    inputs = load_inputs(write_file(frame.iloc[:1, :1]), samples.schema, samples.extractor)
    np.testing.assert_allclose(inputs.features, samples.features[:1], atol=1e-5)


def test_manifest_without_labels_takes_classes_from_directories(write_file, tmp_path):
    write_file(pd.DataFrame({"file": FILES, "patient": PATIENTS}))
    samples = load_samples(Source(path=str(tmp_path)))
    assert samples.schema.classes == ["ill", "well"]
    assert samples.patients == PATIENTS


def test_table_of_measurements_next_to_images_is_not_a_manifest(load_table, clinic, tmp_path):
    samples = load_table(clinic[:8].assign(id=range(8)))
    assert samples.schema.images is None
    with pytest.raises(InputError, match="takes rows of a table"):
        load_inputs(tmp_path, samples.schema)


def test_pixel_array_is_loaded_as_images():
    pixels = np.random.default_rng(0).integers(256, size=(4, 1, 32, 32), dtype=np.uint8)
    samples = as_samples(pixels, [0, 1, 0, 1])
    np.testing.assert_allclose(load_inputs(pixels, samples.schema).features, samples.features, atol=1e-5)


def test_group_column_without_a_manifest_raises(tmp_path):
    with pytest.raises(InputError, match="no table"):
        load_samples(Source(path=str(tmp_path), group="subject"))
