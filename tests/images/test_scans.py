"""End-to-end workflows on DICOM series, NIfTI volumes, masks, and images with clinical columns."""

import json
import shlex
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import timm
import torch
from PIL import Image
from pydicom import uid
from sklearn.metrics import roc_auc_score

import elmtorch
from elmtorch import InputError
from elmtorch.cli import main
from elmtorch.data import Source, load_samples
from elmtorch.data.images import load_pixels, read_images, write_phantoms
from elmtorch.evaluation import evaluate
from elmtorch.io import save_model
from elmtorch.training import Recipe, fit
from elmtorch.transforms import ImageSettings, build_extractor, extractor

SETTINGS = ImageSettings(size=32, level=2)
IMAGE_FLAGS = "--data.images.size 32 --data.images.level 2"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_cli(command):
    main(shlex.split(command))


def load_scans(path, images=SETTINGS, **options):
    return load_samples(Source(path=path, images=images, **options))


def make_texture(seed, lesion_strength=0.0):
    """Return a random 32 x 32 image with a bright square as the lesion."""
    generator = np.random.default_rng(seed)
    blocks = np.kron(generator.normal(100, 12, (8, 8)), np.ones((4, 4)))
    pixels = blocks + generator.normal(0, 15, (32, 32))
    pixels[8:20, 8:20] += 40 * lesion_strength
    return pixels.clip(0, 255)


def make_ct_slices(patient_index, series_number):
    """Return three slices in Hounsfield units. Odd patients have a lesion in the middle slice."""
    slices = []
    for slice_index in range(3):
        has_lesion = patient_index % 2 == 1 and slice_index == 1
        texture = make_texture([patient_index, series_number, slice_index], 3 if has_lesion else 0)
        pixels = (texture - 60).round()
        pixels[0] = -1000  # a row of air
        slices.append(pixels)
    return slices


def create_parent_directory(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)


def write_png(path, pixels):
    create_parent_directory(path)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_nifti(path, slices):
    create_parent_directory(path)
    volume = np.stack(slices, axis=-1).swapaxes(0, 1)[::-1, ::-1].astype(np.int16)
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(path)


def write_dicom(path, pixels, patient_id, sop_class=uid.CTImageStorage, **tags):
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = sop_class
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.PatientID = patient_id
    if pixels is not None:
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
    dataset.update(tags)
    create_parent_directory(path)
    dataset.save_as(path, enforce_file_format=True)


def write_series(directory, slices, patient_id, **tags):
    """Write a CT series whose file names sort in the reverse order of its slices."""
    for slice_index, pixels in enumerate(slices):
        write_dicom(
            f"{directory}/IM{99 - slice_index}",
            pixels,
            patient_id,
            ImagePositionPatient=[0, 0, 5 * slice_index],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            WindowCenter=40,
            WindowWidth=160,
            **tags,
        )


def write_pacs_export():
    """Write 16 patients with two series each, various files that are not scans, and a table of labels."""
    patient_ids = [f"MRN{700 + index}" for index in range(16)]
    for index, patient_id in enumerate(patient_ids):
        directory = f"export/DICOM/PA{index}"
        for series_number, description in enumerate(["Head A", "Head B"], 1):
            write_series(
                f"{directory}/SE{series_number}",
                make_ct_slices(index, series_number),
                patient_id,
                SeriesInstanceUID=f"1.2.{10 * index + series_number}",
                SeriesDescription=description,
            )
        localizer_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        write_dicom(f"{directory}/SE3/IM1", make_texture(0), patient_id, ImageType=localizer_type)
        write_dicom(f"{directory}/SE4/IM1", make_texture(1), patient_id, uid.SecondaryCaptureImageStorage)
    write_dicom("export/DICOM/PA0/SE5/IM1", None, "MRN700", uid.XRayRadiationDoseSRStorage)
    write_dicom("export/DICOM/PA0/SE6/IM1", make_texture(2), "MRN700", uid.SegmentationStorage)
    labels = pd.DataFrame({"PatientID": patient_ids, "label": ["no", "yes"] * 8})
    labels.to_csv("export/labels.csv", index=False)


def write_manifest(image_signal, column_signal, row_count=120, seed=0):
    """Write images and a table of clinical columns, with these effect sizes, and return the table's path."""
    generator = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    paths = [f"{seed}/{generator.integers(16**8):08x}.png" for _ in labels]
    for index, (path, label) in enumerate(zip(paths, labels, strict=True)):
        lesion_strength = 0.4 * (image_signal * label + generator.normal())
        write_png(path, make_texture([seed, index], lesion_strength))
    columns = {
        "path": paths,
        "age": 60 + 8 * (column_signal * labels + generator.normal(size=row_count)),
        "shape": generator.choice(["oval", "round", "flat"], row_count),
        "ward": generator.normal(size=row_count),
        "label": labels,
    }
    pd.DataFrame(columns).to_csv(f"{seed}.csv", index=False)
    return f"{seed}.csv"


def get_model_aucs(results):
    return [model.scores["auc"] for model in results.models.values()]


def test_pacs_export_is_assembled_into_series_without_other_files():
    write_pacs_export()
    samples = load_scans("export")
    assert len(samples) == 32
    assert len(set(samples.groups)) == 16
    for excluded_files in "16 localizer", "16 screenshot", "1 report", "1 segmentation":
        assert any(f"Excluded {excluded_files}" in line for line in samples.summary)
    assert [Path(file).name for file, _ in samples.slices[0]] == ["IM99", "IM98", "IM97"]
    assert len(load_scans("export", replace(SETTINGS, series="head b"))) == 16


def test_study_of_pacs_export_reports_scores_by_patient():
    write_pacs_export()
    run_cli(f"cross-validate --data.path export {IMAGE_FLAGS} --data.folds 2 --data.repeats 1 --out study")
    predictions = pd.read_csv("study/predictions.csv")
    results = json.loads(Path("study/results.json").read_text())
    patient_means = predictions.groupby(["fold", "patient", "label"], as_index=False)[
        "probability_yes"
    ].mean()
    fold_aucs = [
        roc_auc_score(rows["label"], rows["probability_yes"]) for _, rows in patient_means.groupby("fold")
    ]
    assert results["models"]["ELM"]["by_patient"]["auc"]["mean"] == pytest.approx(np.mean(fold_aucs))
    assert "Scores by patient" in Path("study/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_model_of_pacs_export_predicts_explains_and_exports():
    write_pacs_export()
    run_cli(f"fit --data.path export {IMAGE_FLAGS} --data.fold all --model.scale 0.5 --out model")
    run_cli("predict --ckpt_path model --data.path export/DICOM")
    series_predictions = pd.read_csv("predictions.csv")
    patient_predictions = pd.read_csv("predictions_by_patient.csv", index_col=0)
    assert len(series_predictions) == 32
    pd.testing.assert_series_equal(
        series_predictions.groupby("patient")["probability_yes"].mean(),
        patient_predictions["probability_yes"].sort_index(),
    )

    run_cli("explain --ckpt_path model --data.path export/DICOM/PA1/SE1 --out explanation")
    assert pd.read_csv("explanation/slices.csv").nlargest(1, "evidence")["file"].item().endswith("IM98")

    model = elmtorch.load("model")
    expected = model.predict_proba("export/DICOM/PA1/SE1").to_numpy()
    write_nifti("volume.nii.gz", make_ct_slices(patient_index=1, series_number=1))
    np.testing.assert_allclose(model.predict_proba("volume.nii.gz"), expected, atol=1e-6)
    model.export("model.pt2")
    slices = torch.stack([model.pixels(("volume.nii.gz", slice_index)) for slice_index in range(3)])
    outputs = torch.export.load("model.pt2").module()(slices.expand(1, -1, 3, -1, -1))
    np.testing.assert_allclose(outputs[0], expected, atol=1e-3)


def test_volume_is_sliced_in_its_acquisition_plane_by_default():
    nibabel.Nifti1Image(np.ones((5, 40, 30), np.int16), np.diag([5, 0.7, 0.7, 1])).to_filename("sagittal.nii")
    assert load_pixels("sagittal.nii").shape == (1, 30, 40)
    assert load_pixels("sagittal.nii", ImageSettings(plane="axial")).shape == (1, 40, 5)


def test_bids_excludes_functional_runs_and_applies_the_files_pattern():
    subjects = [f"sub-0{index}" for index in range(6)]
    for index, subject in enumerate(subjects):
        for weighting in 1, 2:
            slices = [make_texture([index, weighting, slice_index]) for slice_index in range(3)]
            write_nifti(f"bids/{subject}/anat/{subject}_T{weighting}w.nii.gz", slices)
        functional_path = f"bids/{subject}/func/{subject}_bold.nii"
        create_parent_directory(functional_path)
        nibabel.Nifti1Image(np.ones((8, 8, 3, 2)), np.eye(4)).to_filename(functional_path)
    participants = pd.DataFrame({"participant_id": subjects, "group": ["a", "b"] * 3})
    participants.to_csv("bids/participants.tsv", sep="\t", index=False)
    samples = load_scans("bids", target="group")
    assert len(samples) == 12
    assert any("6 functional" in line for line in samples.summary)
    t2_samples = load_scans("bids", replace(SETTINGS, files="*_t2w.nii.gz"), target="group")
    assert all(sample_id.endswith("T2w.nii.gz") for sample_id in t2_samples.ids)


@pytest.mark.parametrize(
    ("scan_pattern", "mask_pattern", "mask_value"),
    [
        ("{}/case{}.png", "{}/case{}_tumor.png", 1),
        ("{}/{}_t1.png", "{}/{}_roi.png", 255),
        ("{}/raw/{}.png", "{}/truth/{}.png", 1),
        ("{}/{}.png", "{}/gt_{}.png", 1),
    ],
)
def test_masks_are_detected_by_content_and_define_the_crop(scan_pattern, mask_pattern, mask_value):
    mask = np.zeros((32, 32))
    mask[8:17, 12:25] = mask_value
    for index in range(8):
        label = "ab"[index % 2]
        write_png("scans/" + scan_pattern.format(label, index), make_texture(index))
        write_png("scans/" + mask_pattern.format(label, index), mask)
    samples = load_scans("scans")
    assert len(samples) == 8
    assert samples.warnings[0].startswith("Excluded 8 mask(s)")
    assert "32 x 32 pixels" in samples.summary[0]
    assert "21 x 15 pixels" in load_scans("scans", replace(SETTINGS, crop=True)).summary[0]


def test_smooth_images_without_a_paired_file_are_not_masks():
    write_phantoms("scans", count=12)
    assert len(load_scans("scans")) == 12


def write_two_level_layout(outer_names, inner_names):
    for index in range(16):
        path = f"scans/{outer_names[index % 2]}/{inner_names[index // 2 % 2]}/p{index}/1.png"
        write_png(path, make_texture(index))


@pytest.mark.parametrize(
    ("outer_names", "inner_names", "expected_classes"),
    [
        (["hospA", "hospB"], ["glioma", "meningioma"], ["glioma", "meningioma"]),
        (["leeds", "york"], ["normal", "stroke"], ["normal", "stroke"]),
        (["glioma", "meningioma"], ["T1", "T2"], ["glioma", "meningioma"]),
    ],
)
def test_class_level_is_inferred_from_directory_names(outer_names, inner_names, expected_classes):
    write_two_level_layout(outer_names, inner_names)
    assert load_scans("scans").schema.classes == expected_classes


def test_ambiguous_class_level_raises_until_target_is_set():
    write_two_level_layout(["leeds", "york"], ["glioma", "meningioma"])
    with pytest.raises(InputError, match="target=2"):
        load_scans("scans")
    assert load_scans("scans", target=2).schema.classes == ["glioma", "meningioma"]


def test_archives_match_their_directory_and_unsupported_files_warn():
    for index in range(8):
        write_png(f"scans/{'ab'[index % 2]}/{index}.png", make_texture(index))
    Path("scans/a/9.nrrd").write_text("NRRD0004")
    samples = load_scans("scans")
    assert any("9.nrrd" in warning for warning in samples.warnings)

    zip_samples = load_scans(shutil.make_archive("archive", "zip", ".", "scans"))
    assert zip_samples.features.equal(samples.features)

    pixels = np.array([make_texture(index) for index in range(12)], np.uint8)
    labels = np.arange(12)[:, None] % 2
    np.savez(
        "medmnist.npz",
        train_images=pixels[:8],
        train_labels=labels[:8],
        test_images=pixels[8:],
        test_labels=labels[8:],
    )
    medmnist_samples = load_scans("medmnist.npz")
    assert medmnist_samples.test_folder.sum() == 4
    assert medmnist_samples.features[~medmnist_samples.test_folder].equal(samples.features)


@pytest.mark.parametrize(
    ("image_signal", "column_signal", "min_gain"), [(2, 0, -0.025), (0, 2, -0.025), (1.5, 1.5, 0.01)]
)
@pytest.mark.slow
def test_fusion_scores_as_well_as_the_better_modality(image_signal, column_signal, min_gain):
    samples = load_scans(write_manifest(image_signal, column_signal), keep=["age", "shape"])
    assert any("Columns not used: ward." in line for line in samples.summary)
    fused_auc, image_auc, column_auc = get_model_aucs(elmtorch.cross_validate(samples, repeats=1, jobs=1))
    assert fused_auc > max(image_auc, column_auc) + min_gain


@pytest.mark.parametrize("swarm", [None, "ssa"])
@pytest.mark.slow
def test_fusion_with_thousands_of_noise_features_matches_the_columns_alone(swarm):
    samples = load_scans(write_manifest(image_signal=0, column_signal=2), keep=["age", "shape"])
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(len(samples), 20)) @ generator.normal(size=(20, 3000))
    samples = replace(samples, features=torch.cat([samples.features[:, :2], torch.tensor(noise)], dim=1))
    model = {"swarm": swarm, "iterations": 20}
    results = elmtorch.cross_validate(samples, model=model, folds=3, repeats=1, jobs=1)
    fused_auc, _, column_auc = get_model_aucs(results)
    assert fused_auc > column_auc - 0.025


def fit_fused_model(model_flags=""):
    """Fit a model on images and columns, and return it with the path of a test manifest."""
    training_path = write_manifest(image_signal=0, column_signal=3, row_count=60)
    run_cli(f"fit --data.path {training_path} --data.keep age,shape {IMAGE_FLAGS} {model_flags} --out model")
    return elmtorch.load("model"), write_manifest(image_signal=0, column_signal=3, row_count=30, seed=1)


def assert_predicts_only_from_a_manifest(model, test_path):
    manifest = pd.read_csv(test_path)
    assert roc_auc_score(manifest["label"], model.predict_proba(test_path)["1"]) > 0.85
    with pytest.raises(InputError, match="also takes age, shape"):
        model.predict(manifest["path"][0])


@pytest.mark.parametrize(
    "model_flags", ["--model.swarm ssa --model.iterations 10", "--model.network bpnn --model.epochs 50"]
)
def test_fused_model_with_iterative_training_predicts_from_a_manifest(model_flags):
    model, test_path = fit_fused_model(model_flags)
    assert_predicts_only_from_a_manifest(model, test_path)


@pytest.mark.slow
def test_default_fused_model_predicts_explains_and_exports():
    model, test_path = fit_fused_model("--data.images.clahe 0")  # slow to export, and tests/io covers it
    assert_predicts_only_from_a_manifest(model, test_path)
    run_cli(f"test --ckpt_path model --data.path {test_path}")
    run_cli("explain --ckpt_path model --limit 1 --out explanation")
    assert pd.read_csv("explanation/importance.csv")["column"].tolist() == ["age", "shape"]

    onnxruntime = pytest.importorskip("onnxruntime")
    model.export("model.onnx")
    pixels = torch.stack([model.pixels(path) for path in pd.read_csv(test_path)["path"]])
    onnx_inputs = {
        "pixels": pixels.expand(-1, 3, -1, -1).numpy(),
        "rows": model.read(test_path).features[:, :2].numpy(),
    }
    probabilities = onnxruntime.InferenceSession("model.onnx").run(None, onnx_inputs)[0]
    np.testing.assert_allclose(probabilities[:, 1], model.predict_proba(test_path)["1"], atol=0.01)


def test_per_model_image_settings_match_a_separate_study():
    path = write_manifest(image_signal=2, column_signal=0, row_count=40)
    other_images = {"size": 16, "level": 1, "clahe": 0}
    options = {"baselines": False, "repeats": 1, "folds": 2, "jobs": 1}
    (joint,) = evaluate(
        load_scans(path), models={"default": {}, "other": {"images": other_images}}, **options
    )
    (separate,) = evaluate(path, models={"other": {}}, images=other_images, **options)
    assert joint.models["other"].scores == pytest.approx(separate.models["other"].scores)
    assert joint.models["default"].scores != joint.models["other"].scores


@pytest.mark.slow
def test_out_of_distribution_images_are_flagged_and_threads_preserve_warning_filters():
    samples = load_scans(write_manifest(image_signal=1, column_signal=0))
    rows = samples.training_rows(np.arange(len(samples)))
    classifier = fit(Recipe(hidden=9), rows, samples.schema, samples.extractor)
    model = elmtorch.load(save_model(classifier, "model.pt"))
    test_path = write_manifest(image_signal=1, column_signal=0, row_count=100, seed=1)
    assert (model.predict(test_path)["flag"] != "").mean() <= 0.08

    write_phantoms("outliers", count=6)
    assert (model.predict("outliers")["flag"] == "unlike the training images").all()
    model.export("model.pt2")
    pixels = model.pixels("outliers/lesion/phantom-001.png").expand(1, 3, -1, -1)
    is_outlier = torch.export.load("model.pt2").module()(pixels)[-1]
    assert is_outlier.tolist() == [True]

    original_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(model.predict, ["outliers"] * 12))
    assert warnings.filters == original_filters


def test_default_backbone_is_dinov2_except_for_wavelet_settings_and_phantoms(monkeypatch):
    monkeypatch.setattr(extractor, "DEFAULT_BACKBONE", "dinov2")
    assert ImageSettings(size=64).backbone_name == "dinov2"
    for options in {"backbone": "none"}, {"level": 2}, {"clahe": 2.0}:
        assert ImageSettings(**options).backbone_name is None
    assert ImageSettings(**load_samples(Source(path="phantoms")).schema.images).backbone_name is None


def test_dinov2_features_match_timm_in_float32_and_bfloat16():
    torch.manual_seed(0)
    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", img_size=28, num_classes=0).eval()
    torch.save(network.state_dict(), "weights.pth")
    write_png("scan.png", make_texture(0))
    settings = ImageSettings(backbone="dinov2", size=28, weights="weights.pth")
    float32_features = read_images("scan.png", replace(settings, bfloat16=False)).features
    bfloat16_features = read_images("scan.png", replace(settings, bfloat16=True)).features

    steps = build_extractor(settings)
    pixels = (steps.resize(load_pixels("scan.png")[None]) - steps.backbone.mean) / steps.backbone.std
    tokens = network.forward_features(pixels).detach()
    class_token = tokens[:, 0]
    patch_tokens = tokens[:, 1:]
    expected = torch.cat(
        [class_token, patch_tokens.mean(1), patch_tokens.amax(1), patch_tokens.std(1)], dim=1
    )
    assert float32_features.shape == (1, 4608)
    torch.testing.assert_close(float32_features[:, -1536:], expected, atol=1e-4, rtol=0)
    assert not bfloat16_features.equal(float32_features)
    assert torch.cosine_similarity(float32_features, bfloat16_features) > 0.999
