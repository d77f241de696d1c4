"""Label tables in the layouts of public image data sets."""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from elmtorch import InputError
from elmtorch.data import Source, load_inputs, load_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.transforms import ImageSettings

SETTINGS = ImageSettings(backbone="none", size=32, clahe=0)
NAMES = [f"IM{number}" for number in (17, 203, 31, 940, 55, 612, 78, 864, 129, 407, 386, 721)]
LABELS = [0, 1] * 6


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_pixels(name):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(32, 32), dtype=np.uint8)


def write_images(paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_pixels(path.as_posix())).save(path)
    return paths


def write_table(path, columns, header=True):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, header=header)


def load_images(path=".", **options):
    return load_samples(Source(path=path, images=SETTINGS, **options))


def list_files(samples, mask=slice(None)):
    return np.array([Path(file).relative_to(Path.cwd()).as_posix() for file, _ in samples.files])[
        mask
    ].tolist()


def test_train_and_test_tables_are_one_data_set_although_their_file_names_repeat():
    for subset, count in ("train", 8), ("test", 4):
        write_images([f"{subset}_images/{number}.png" for number in range(count)])
        write_table(f"labels/{subset}.csv", {"id": range(count), "label": LABELS[:count]})
    samples = load_images()
    assert samples.has_fixed_split
    assert list_files(samples, samples.test_folder) == [f"test_images/{number}.png" for number in range(4)]
    assert samples.labels.tolist() == LABELS


def test_unlabelled_test_table_and_sample_submission_give_no_samples():
    train_files = write_images([f"train_images/{name}.png" for name in NAMES[:8]])
    write_images([f"test_images/{name}.png" for name in NAMES[8:]])
    write_table("train.csv", {"id_code": NAMES[:8], "diagnosis": LABELS[:8]})
    write_table("test.csv", {"id_code": NAMES[8:]})
    write_table("sample_submission.csv", {"id_code": NAMES[8:], "diagnosis": 0})
    samples = load_images()
    assert list_files(samples) == train_files
    assert samples.test_folder is None


@pytest.mark.parametrize("path", [".", "entries.csv"])
def test_lists_of_file_names_give_the_split(path):
    files = write_images([f"images_001/images/{name}.png" for name in NAMES])
    names = [f"{name}.png" for name in NAMES]
    findings = ["No Finding", "Mass", "Effusion", "Effusion|Mass"] * 3
    write_table(
        "entries.csv", {"Image Index": names, "Finding Labels": findings, "Spacing[x": 0.143, "y]": 0.143}
    )
    write_table("boxes.csv", {"Image Index": names[:1], "Finding Label": "Mass", "width": 20})
    Path("train_val_list.txt").write_text("\n".join(names[4:]))
    Path("test_list.txt").write_text("\n".join(names[:4]))
    samples = load_images(path)
    assert list_files(samples, samples.test_folder) == files[:4]
    assert samples.labels.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]] * 3


def test_headerless_rows_of_study_directories_label_their_images():
    for subset, numbers in ("train", range(6)), ("valid", range(6, 10)):
        studies = [f"{subset}/HAND/patient{number // 2:05}/study{number % 2}/" for number in numbers]
        files = write_images([f"{study}image{view}.png" for study in studies for view in (1, 2)])
        paths = [f"SET-v1.1/{study}" for study in studies]
        write_table(f"{subset}_labeled_studies.csv", {"a": paths, "b": LABELS[: len(paths)]}, header=False)
        write_table(f"{subset}_image_paths.csv", {"a": files}, header=False)
    samples = load_images()
    assert samples.labels.tolist() == [0, 0, 1, 1] * 5
    assert pd.factorize(samples.groups)[0].tolist() == np.arange(5).repeat(4).tolist()
    assert list_files(samples, samples.test_folder) == files


def test_each_path_column_gives_samples_that_share_their_row_group():
    left = write_images([f"images/{zlib.crc32(name.encode())}.png" for name in NAMES])
    right = write_images([f"images/{zlib.adler32(name.encode())}.png" for name in NAMES[:-1]])
    masks = write_images([f"outlines/{name}.png" for name in NAMES])
    columns = {"ROI mask": masks, "Left-Fundus": left, "Right-Fundus": [*right, ""], "copy": left}
    write_table("eyes.csv", columns | {"glaucoma": LABELS})
    samples = load_images("eyes.csv")
    assert list_files(samples) == [*np.column_stack([left[:-1], right]).ravel(), left[-1]]
    assert samples.labels.tolist() == np.repeat(LABELS, 2)[:-1].tolist()
    assert pd.factorize(samples.groups)[0].tolist() == np.arange(12).repeat(2)[:-1].tolist()
    inputs = load_inputs("eyes.csv", samples.schema)
    assert len(inputs) == 23
    assert len(set(inputs.patients)) == 12

    left_samples = load_images("eyes.csv", drop=["Right-Fundus"])
    assert list_files(left_samples) == left
    assert len(load_inputs("eyes.csv", left_samples.schema)) == 12


def test_dicom_headers_of_several_path_columns_give_the_patient():
    pydicom = pytest.importorskip("pydicom")
    columns = {
        view: [f"{zlib.crc32((view + name).encode())}.dcm" for name in NAMES] for view in ("cc", "mlo")
    }
    for paths in columns.values():
        for row, path in enumerate(paths):
            dataset = pydicom.Dataset()
            dataset.set_pixel_data(generate_pixels(path), "MONOCHROME2", 8)
            dataset.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
            dataset.PatientID = f"P{row // 2}"
            dataset.save_as(path, enforce_file_format=True)
    write_table("breasts.csv", columns | {"pathology": LABELS})
    samples = load_images("breasts.csv")
    assert pd.factorize(samples.groups)[0].tolist() == np.arange(6).repeat(4).tolist()
    assert load_inputs("breasts.csv", samples.schema).patients == [f"P{row // 4}" for row in range(24)]


@pytest.mark.parametrize(("pattern", "present_count"), [("{}.png", 4), ("{}/scan.png", 4), ("{}.png", 10)])
def test_absent_files_raise_unless_skipped_and_counted(pattern, present_count):
    files = write_images([pattern.format(name) for name in NAMES[:present_count]])
    write_table("labels.csv", {"id": NAMES, "label": LABELS})
    with pytest.raises(InputError, match=f"{12 - present_count} listed image.*skip_absent"):
        load_images()
    samples = load_images(skip_absent=True)
    assert dict(zip(list_files(samples), samples.labels, strict=True)) == dict(
        zip(files, LABELS, strict=False)
    )
    assert samples.excluded_row_counts["Image file absent"] == 12 - present_count
    assert len(load_inputs(Source(path="labels.csv", skip_absent=True), samples.schema)) == present_count


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_header_that_equals_a_class_name_is_a_header(suffix):
    write_images([f"{name}.png" for name in NAMES])
    write_table("labels.csv", {"picture": [name + suffix for name in NAMES], "covid": ["covid", "other"] * 6})
    assert [entry.name for entry in load_images().schema.dictionary.columns] == ["picture", "covid"]


def test_directory_of_plain_train_and_test_tables_is_one_data_set(clinic):
    clinic[:30].to_csv("train.csv", index=False)
    clinic[30:].rename(columns=str.upper).iloc[:, ::-1].to_csv("test.csv", index=False)
    samples = load_samples(Source(path="."))
    assert np.flatnonzero(samples.test_folder).tolist() == list(range(30, 40))
    assert samples.features[:, 0].tolist() == clinic["age"].tolist()


def test_x_or_blank_classes_are_the_target_among_other_marked_columns():
    files = write_images([f"{name}/{name}_Dermoscopic_Image/{name}.bmp" for name in NAMES])
    write_images([f"{name}/{name}_roi/{name}_R1_Label4.bmp" for name in NAMES])
    marks = np.where(np.eye(3)[np.arange(12) % 3], "X", "")
    classes = dict(zip(["Atypical Nevus", "Common Nevus", "Melanoma"], marks.T, strict=True))
    colors = {"White": ["X", ""] * 6, "Red": ["X", "X", ""] * 4}
    write_table("lesions.csv", {"Image Name": NAMES} | classes | {"Asymmetry": [0, 1, 2, 2] * 3} | colors)
    samples = load_images("lesions.csv")
    assert list_files(samples) == files
    assert samples.schema.classes == list(classes)
    assert samples.labels.tolist() == [0, 1, 2] * 4


def test_exclusive_columns_with_unmarked_rows_may_be_classes_or_findings():
    write_images([f"{name}.png" for name in NAMES])
    write_table("truth.csv", {"image_id": NAMES, "keratosis": [1, 0, 0] * 4, "melanoma": [0, 1, 0] * 4})
    with pytest.raises(AmbiguousDataError) as error:
        load_images()
    as_classes, as_findings, _ = error.value.questions[0].resolutions
    assert load_images(**as_classes.settings).schema.classes == ["keratosis", "melanoma", "none"]
    assert load_images(**as_findings.settings).labels.tolist() == [[1, 0], [0, 1], [0, 0]] * 4


def test_last_metadata_column_is_not_assumed_to_be_the_target():
    write_images([f"{name}.png" for name in NAMES])
    columns = {"image_id": NAMES, "dx": ["mel", "nv", "bkl"] * 4, "sex": ["male", "female"] * 6}
    write_table("metadata.csv", columns)
    assert load_images().schema.classes == ["bkl", "mel", "nv"]
    write_table("metadata.csv", columns | {"localization": ["back", "face"] * 6})
    with pytest.raises(AmbiguousDataError, match="target='dx'"):
        load_images()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"outcome": "multilabel"}, [[0, 1, 0], [0, 0, UNKNOWN], [0, UNKNOWN, 1], [1, 0, 0]]),
        ({"outcome": "multilabel", "positive": 1}, [[0, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0]]),
        ({"target": "Edema"}, [1, 0, 0]),
        ({"target": "No Finding"}, [0, 0, 0, 1]),
    ],
)
def test_unmentioned_findings_are_absent_and_uncertain_ones_unknown(options, expected):
    findings = {"No Finding": [None, None, None, 1], "Edema": [1, 0, -1, None], "Mass": [0, -1, 1, None]}
    paths = write_images([f"images/{name}.png" for name in NAMES])
    write_table("labels.csv", {"Path": paths} | {name: values * 3 for name, values in findings.items()})
    samples = load_images(**options)
    assert samples.labels.tolist() == expected * 3
    assert any("not mentioned" in warning for warning in samples.warnings)


def test_rows_of_one_image_raise_a_question_and_merge_into_its_findings():
    paths = write_images([f"images/{name}.png" for name in NAMES])
    findings = ["Mass", "No finding"] * 6 + ["Edema", "Edema", "Mass"]
    write_table("labels.csv", {"image": [*paths, paths[0], paths[0], paths[2]], "class_name": findings})
    with pytest.raises(AmbiguousDataError, match=r"1 image.* several rows"):
        load_images()
    samples = load_images(outcome="multilabel")
    assert samples.outcome.labels == ["Edema", "Mass"]
    assert list_files(samples) == paths
    assert samples.labels.tolist() == [[1, 1], [0, 0]] + [[0, 1], [0, 0]] * 5
