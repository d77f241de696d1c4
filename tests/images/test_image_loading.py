"""Loading of images from class directories, manifests and torch data sets."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from elmtorch.data import Source, load_samples
from elmtorch.data.grouping.grouping import GroupingOptions
from elmtorch.data.images import (
    compute_stage_images,
    folder_samples,
    load_phantom_samples,
    load_pixels,
    read_images,
    write_phantoms,
)
from elmtorch.data.images.builder import ImageSamplesBuilder
from elmtorch.data.images.file_matching import FileMatcher
from elmtorch.data.images.loading import load_image_samples
from elmtorch.data.images.readers import DecodedImage
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.data.labels import RawLabels, encode_labels
from elmtorch.data.subsets import find_subset_directories
from elmtorch.data.torch_datasets import load_dataset_inputs, load_dataset_samples
from elmtorch.splits import Splitting
from elmtorch.transforms import Backbone, ImageSettings
from elmtorch.utils.errors import InputError

SETTINGS = ImageSettings(size=64)
PIXELS = torch.from_numpy(np.stack([generate_phantom(index) for index in range(12)]))[:, None]
LABELS = torch.arange(12) % 2


def write_images(root, relative_paths, sizes=None):
    """Write a different phantom to each path."""
    for index, relative_path in enumerate(relative_paths):
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(generate_phantom(index))
        if sizes is not None:
            image = image.resize((sizes[index], sizes[index]))
        image.save(path)


@pytest.mark.parametrize(
    ("pattern", "expected_group_count"),
    [
        ("{label}/{index}.png", 12),
        ("unzipped/{label}/images/{index}.png", 12),
        ("{label}/p{patient}/{index}.png", 6),
        ("p{patient}/{label}/{index}.png", 6),
        ("{label}/patient_{patient}_slice{index}.png", 6),
    ],
)
def test_directory_layout_determines_classes_and_patients(pattern, expected_group_count, tmp_path):
    labels = ["no"] * 6 + ["yes"] * 6
    paths = [pattern.format(label=labels[index], patient=index // 2, index=index) for index in range(12)]
    write_images(tmp_path, [*paths, ".ipynb_checkpoints/0.png", "__MACOSX/no/0.png", "preview.png"])
    for file_name in ".DS_Store", "._0.png", "Thumbs.db", "notes.txt":
        (tmp_path / paths[0]).with_name(file_name).write_text("metadata")
    samples = folder_samples(tmp_path, SETTINGS)
    assert samples.schema.classes == ["no", "yes"]
    assert samples.labels.tolist() == [0] * 6 + [1] * 6
    assert len(set(samples.groups)) == expected_group_count
    assert "preview.png" in samples.warnings[0]


def test_test_directory_stays_whole_and_its_duplicates_are_not_trained_on(tmp_path):
    paths = [f"{label}/{index}.png" for label in "ab" for index in range(2)]
    write_images(tmp_path, [f"{split}/{path}" for split in ("Training", "test") for path in paths])
    (tmp_path / "Training/a/copy.png").write_bytes((tmp_path / "test/a/0.png").read_bytes())
    samples = folder_samples(tmp_path, SETTINGS, split="folder")
    ids = np.array(samples.ids)
    (split,) = samples.splits(Splitting())
    assert samples.schema.classes == ["a", "b"]
    assert ids[split.test].tolist() == [f"test/{path}" for path in paths]
    assert ids[split.train].tolist() == [f"Training/{path}" for path in paths]
    assert "Training/a/copy.png" in samples.warnings[-1]


@pytest.mark.parametrize(
    ("training", "held_out", "expected_test"),
    [
        ("train", ["dev", "test"], ["test"]),
        ("train", ["eval"], ["eval"]),
        ("Training Set", ["Test Set (external)", "test1"], ["Test Set (external)", "test1"]),
        ("trainA", ["testA", "val_2020"], ["testA"]),
    ],
)
def test_siblings_of_a_training_directory_are_held_out(tmp_path, training, held_out, expected_test):
    write_images(tmp_path, [f"{name}/{label}/0.png" for name in (training, *held_out) for label in "ab"])
    samples = folder_samples(tmp_path, SETTINGS, split="folder", find_patients=False)
    directories = np.array([sample_id.split("/")[0] for sample_id in samples.ids])
    (split,) = samples.splits(Splitting())
    assert samples.schema.classes == ["a", "b"]
    assert set(directories[split.train]) == {training}
    assert set(directories[split.test]) == set(expected_test)


def test_patient_directories_named_like_subsets_remain_patients():
    names = ["train_001", "train_002", "test_001"]
    assert find_subset_directories([("a", name, "T1") for name in names]) == {}


def test_near_duplicates_share_a_group_and_label_conflicts_warn(tmp_path):
    write_phantoms(tmp_path, 24)
    original = Image.fromarray(generate_phantom(0))
    original.resize((300, 220)).save(tmp_path / "normal/resized.jpg", quality=60)
    original.point(lambda level: level * 0.8 + 20).save(tmp_path / "lesion/faded.png")
    samples = folder_samples(tmp_path, SETTINGS)
    group_by_id = dict(zip(samples.ids, samples.groups, strict=True))
    assert group_by_id["normal/resized.jpg"] == group_by_id["normal/phantom-000.png"]
    assert group_by_id["lesion/faded.png"] == group_by_id["normal/phantom-000.png"]
    assert len(set(samples.groups)) == 24
    assert "conflicting labels" in samples.warnings[0]


def test_uniformly_similar_images_do_not_form_one_group():
    pixels = torch.rand(40, 1, 64, 64, generator=torch.Generator().manual_seed(0)) * 0.1
    pixels[:20, :, 10:30, 10:30] += 0.8
    pixels[20:, :, :, ::8] += 0.8
    groups = load_dataset_samples(pixels, torch.arange(40) // 20, settings=SETTINGS).groups
    assert len(set(groups[:20])) == 20
    # The striped images are near-duplicates, but there are too many of them for one patient.
    assert np.bincount(groups).max() <= 8


@pytest.mark.parametrize(
    ("sizes", "expects_warning"), [(90 + np.arange(30), True), (90 + np.arange(30) % 5, False)]
)
def test_image_size_warns_only_if_it_predicts_the_class(sizes, expects_warning, tmp_path):
    write_images(tmp_path, [f"{index // 15}/{index}.png" for index in range(30)], sizes)
    warnings = folder_samples(tmp_path, SETTINGS).warnings
    assert any("size alone" in warning for warning in warnings) == expects_warning


def test_match_files_accepts_ids_and_foreign_paths(tmp_path):
    paths = ["scans/007.png", "scans/a/x.JPG", "scans/b/x.JPG"]
    write_images(tmp_path, paths)
    names = ["7", "007.png", "C:\\study\\scans\\a\\x.jpg", " b/x "]
    matcher = FileMatcher(tmp_path)
    assert matcher.match_files(names) == [tmp_path / paths[index] for index in (0, 0, 1, 2)]
    with pytest.raises(InputError, match="8, 9"):
        matcher.match_files(["7", "8", "9"])
    with pytest.raises(InputError, match="several"):
        matcher.match_files(["x"])


def test_features_are_equal_across_thread_counts_and_in_prediction(tmp_path, request):
    write_phantoms(tmp_path, 20)
    original_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_thread_count))

    def load_with_threads(thread_count):
        torch.set_num_threads(thread_count)
        samples = folder_samples(tmp_path, replace(SETTINGS, augment=2))
        assert torch.get_num_threads() == thread_count
        return samples

    serial = load_with_threads(1)
    parallel = load_with_threads(3)
    torch.testing.assert_close(parallel.features, serial.features)
    torch.testing.assert_close(parallel.augmented, serial.augmented)
    path, _ = serial.files[3]
    inputs = read_images(path, ImageSettings(**serial.schema.images))
    torch.testing.assert_close(inputs.features[0], serial.features[3])


def test_augmentation_depends_on_the_seed_and_preserves_the_global_generator():
    rng_state = torch.get_rng_state()
    first = load_dataset_samples(PIXELS, LABELS, settings=replace(SETTINGS, augment=2, seed=0))
    second = load_dataset_samples(PIXELS, LABELS, settings=replace(SETTINGS, augment=2, seed=1))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(first.features, second.features)
    assert not torch.allclose(first.augmented, second.augmented)
    assert not torch.allclose(first.augmented[:, 0], first.augmented[:, 1])


def test_custom_augmentation_replaces_the_default():
    settings = replace(SETTINGS, augment=1, clahe=0)
    samples = load_dataset_samples(PIXELS, LABELS, settings=settings, augmentation=v2.RandomHorizontalFlip(1))
    torch.testing.assert_close(samples.augmented.reshape(12, 8, 8).flip(2).flatten(1), samples.features)


def test_feature_cache_is_keyed_by_content_and_repairs_corrupt_entries(cache_directory):
    backbone = Backbone(nn.Conv2d(3, 2, 8, 8), 16)
    batch_sizes = []
    backbone.network.register_forward_hook(lambda module, args, output: batch_sizes.append(len(output)))

    def load_and_count_misses(pixels):
        batch_sizes.clear()
        features = load_dataset_samples(pixels, LABELS, extractor=backbone).features
        return features, sum(batch_sizes) - 1  # one image is the probe for the cache key

    expected, miss_count = load_and_count_misses(PIXELS)
    assert miss_count == 12
    _, miss_count = load_and_count_misses(PIXELS.flip(0))
    assert miss_count == 0

    entry_path = next(cache_directory.glob("features/*/*"))
    entry_path.write_bytes(entry_path.read_bytes()[:-4] + b"junk")
    features, miss_count = load_and_count_misses(PIXELS)
    assert miss_count == 1
    torch.testing.assert_close(features, expected)

    backbone.network.bias += 1
    features, _ = load_and_count_misses(PIXELS)
    torch.testing.assert_close(features, expected + 1)


def test_datasets_tensors_and_files_yield_equal_features(tmp_path):
    file_samples = folder_samples(write_phantoms(tmp_path, 12), SETTINGS)
    dataset_samples = load_dataset_samples(ImageFolder(tmp_path), settings=SETTINGS)
    assert dataset_samples.schema.classes == ["lesion", "normal"]
    torch.testing.assert_close(dataset_samples.features, file_samples.features)
    phantom_order = np.argsort([sample_id.split("/")[1] for sample_id in file_samples.ids])
    expected = file_samples.features[phantom_order]
    for data in PIXELS, PIXELS[:, 0].numpy(), PIXELS.permute(0, 2, 3, 1), TensorDataset(PIXELS / 255, LABELS):
        torch.testing.assert_close(load_dataset_inputs(data, SETTINGS).features, expected)


def test_patient_key_of_dict_items_determines_groups():
    items = [{"image": PIXELS[index], "label": LABELS[index], "patient": index // 3} for index in range(12)]
    samples = load_dataset_samples(items, settings=SETTINGS)
    assert samples.groups.tolist() == [index // 3 for index in range(12)]


def test_normalized_pixels_raise():
    with pytest.raises(InputError, match="Normalize"):
        load_dataset_samples(PIXELS / 128 - 1, LABELS)


def test_dataset_of_rows_is_loaded_as_a_table():
    rows = torch.arange(36.0).reshape(12, 3)
    samples = load_dataset_samples(TensorDataset(rows, LABELS))
    assert torch.equal(samples.features, rows.double())
    assert samples.schema.images is None


def test_samples_are_frozen():
    samples = load_dataset_samples(PIXELS, LABELS, settings=SETTINGS)
    with pytest.raises(FrozenInstanceError):
        samples.groups = np.zeros(12)


def test_phantoms_are_marked_synthetic_and_are_learnable_but_not_trivial():
    samples = load_phantom_samples(Source(images=ImageSettings(size=128)))
    assert "synthetic" in samples.name
    assert len(set(samples.groups)) == 200
    assert 0.65 < cross_val_score(RidgeClassifier(30), samples.features, samples.labels).mean() < 0.97
    stages = compute_stage_images(load_pixels(samples.files[1]), samples.extractor)
    assert list(stages) == ["Original", "Resized", "CLAHE", "Wavelet"]


def test_known_duplicates_in_head_ct_share_groups(real_data):
    table = pd.read_csv(real_data / "head-ct/labels.csv", dtype=str)
    files = FileMatcher(real_data / "head-ct").match_files(table["id"].tolist())
    labels = encode_labels(RawLabels(table.iloc[:, 1]), Source(), None)
    groups = load_image_samples(files, labels, ImageSettings(), GroupingOptions(), name="head-ct").groups
    for first, second in (188, 189), (198, 199), (11, 61), (105, 187), (10, 66):
        assert groups[first] == groups[second]
    assert groups[167] == groups[170]  # two slices of one head
    assert len(set(groups)) >= 160


def test_encoded_image_holds_no_view_of_a_tensor():
    # Retained tensors fragment the heap: 30,000 images then take 4 GB.
    image = DecodedImage(generate_phantom(0)[None])
    (record,) = ImageSamplesBuilder(SETTINGS).encoder.encode_images([(0, "scan", image)])
    assert record.features.base is None
    assert record.thumbnail.base is None


def test_dark_image_is_scaled_by_the_bit_depth_of_its_data_set(tmp_path):
    gains = [3, 16, 16, 16]  # the first image fits in 10 bits, and the others need 12
    scans = [generate_phantom(index).astype(np.uint16) * gain for index, gain in enumerate(gains)]
    for index, scan in enumerate(scans):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(scan).save(tmp_path / f"{index % 2}/{index}.png")
    samples = folder_samples(tmp_path, SETTINGS)
    stored_settings = ImageSettings(**samples.schema.images)
    assert stored_settings.bits == 12
    np.testing.assert_allclose(load_pixels(samples.files[0], stored_settings)[0], scans[0] / 4095, atol=1e-6)
    inputs = read_images(samples.files[0][0], stored_settings)
    torch.testing.assert_close(inputs.features[0], samples.features[0])
    items = [(scan, index % 2) for index, scan in enumerate(scans)]
    torch.testing.assert_close(
        load_dataset_samples(items, settings=SETTINGS).features[0], samples.features[0]
    )


@pytest.mark.parametrize(
    "patterns", [("{}/scan ({}).png", "{}/scan ({})_mask.png"), ("{}/images/{}.png", "{}/masks/{}.png")]
)
def test_files_named_as_masks_are_excluded(patterns, tmp_path):
    write_images(tmp_path, [pattern.format(index % 2, index) for pattern in patterns for index in range(4)])
    samples = folder_samples(tmp_path, SETTINGS)
    assert len(set(samples.groups)) == len(samples) == 4
    assert samples.warnings[0].startswith("Excluded 4 mask(s)")


def test_class_named_mask_is_not_excluded(tmp_path):
    write_images(tmp_path, [f"{label}/{index}.png" for label in ("mask", "bare") for index in range(2)])
    assert len(folder_samples(tmp_path, SETTINGS)) == 4


@pytest.mark.parametrize("pattern", ["scans/{}/{}.png", "scans/P{:03d}_{}.png"])
def test_manifest_without_patient_column_infers_patients_from_paths(pattern, tmp_path):
    paths = [pattern.format(index // 2, index % 2) for index in range(20)]
    write_images(tmp_path, paths)
    pd.DataFrame({"file": paths, "label": np.arange(20) // 10}).to_csv(tmp_path / "list.csv", index=False)
    samples = load_samples(Source(path=str(tmp_path), images=SETTINGS))
    assert samples.groups.tolist() == [index // 2 for index in range(20)]


@pytest.mark.parametrize("pattern", ["scans/{:03d}/{}.png", "{}/anat/{}.png", "scans/{:03d}_t{}.png"])
def test_manifest_with_one_row_per_patient_labels_all_their_images(pattern, tmp_path):
    write_images(tmp_path, [pattern.format(index // 3, index % 3) for index in range(12)])
    table = pd.DataFrame({"record_id": range(4), "label": list("abab")})
    table.to_csv(tmp_path / "list.csv", index=False)
    for path in tmp_path, tmp_path / "list.csv":
        samples = load_samples(Source(path=str(path), images=SETTINGS))
        assert samples.groups.tolist() == [index // 3 for index in range(12)]
        assert samples.labels.tolist() == [index // 3 % 2 for index in range(12)]
    table.assign(record_id=[0, 1, 2, 9]).to_csv(tmp_path / "list.csv", index=False)
    with pytest.raises(InputError, match="'record_id' 9"):
        load_samples(Source(path=str(tmp_path), images=SETTINGS))


def test_file_name_prefix_before_a_slice_number_identifies_the_patient(tmp_path):
    paths = [f"{index // 10}/OAS1_{index // 2:04d}_MR1_{100 + index % 2}.png" for index in range(20)]
    write_images(tmp_path, paths)
    assert folder_samples(tmp_path, SETTINGS).groups.tolist() == [index // 2 for index in range(20)]
