"""Evaluate the image pipeline on real scans.

Usage: python benchmarks/imaging.py DATA_DIRECTORY [probe|throughput|accuracy|fusion|foreign|precision ...]

DATA_DIRECTORY contains head-ct/, brain-tumour-binary/ and alzheimer-mri/subjects.csv. The benchmarks measure
the default ELM against a linear probe, the throughput of scattering, accuracy on every Alzheimer's slice,
fusion with clinical columns, out-of-distribution detection, and the effect of bfloat16.
"""

import sys
import tempfile
import time
import warnings
from itertools import batched, product
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import format_decimals, measure_seconds, print_header, print_row

import elmtorch
from elmtorch.data import Source, load_samples
from elmtorch.data.images import load_pixels, read_images
from elmtorch.evaluation import evaluate
from elmtorch.training import fit
from elmtorch.transforms import ImageSettings, build_extractor

FOLD_COUNT = 5
FUSION_SEED_COUNT = 5
SETTINGS_BY_EXTRACTOR = {
    "DINOv2": {},
    "scattering": {"backbone": "scattering"},
    "wavelet": {"backbone": "none"},
}
PROBE_PENALTIES = np.logspace(3, -1, 9)
PROBE_SLICE_INDICES = [6, 14]  # of each Alzheimer's subject's 16
THROUGHPUT_IMAGE_COUNT = 24


def load_images(path, **settings):
    return load_samples(Source(path=str(path), images=ImageSettings(**settings)))


def load_manifest(manifest, **source_fields):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "images.csv")
        manifest.to_csv(path, index=False)
        return load_samples(Source(path=str(path), target="label", **source_fields))


def read_alzheimer_manifest(directory):
    manifest = pd.read_csv(directory / "alzheimer-mri/subjects.csv")
    manifest["path"] = [str(directory.resolve() / "alzheimer-mri" / path) for path in manifest["path"]]
    manifest["label"] = np.where(manifest["label"] == "NonDemented", "normal", "demented")
    return manifest[["path", "label", "subject"]]


def fit_folds(samples):
    """Yield the fitted model and the test mask of each grouped fold."""
    for fold in range(FOLD_COUNT):
        is_test = samples.groups % FOLD_COUNT == fold
        rows = samples.training_rows(np.flatnonzero(~is_test))
        yield fit(elmtorch.Recipe(), rows, samples.schema), is_test


def measure_accuracy(directory):
    print_header("Images", "Features", "Scored by", "Accuracy", "AUC", "Log loss")
    for extractor_name, settings in SETTINGS_BY_EXTRACTOR.items():
        datasets = {
            "head-ct": load_images(directory / "head-ct", **settings),
            "brain-tumour-binary": load_images(directory / "brain-tumour-binary", **settings),
            "alzheimer-mri": load_manifest(
                read_alzheimer_manifest(directory), images=ImageSettings(**settings)
            ),
        }
        for name, samples in datasets.items():
            image_results = elmtorch.cross_validate(samples)
            for unit, results in {"image": image_results, "patient": image_results.by_patient}.items():
                if results is not None:
                    scores = [results.models["ELM"].scores[key] for key in ("accuracy", "auc", "log_loss")]
                    print_row(name, extractor_name, unit, *format_decimals(scores))


def score_probe(samples, split):
    """Return the accuracy and AUC of a logistic regression whose penalty is tuned on grouped inner folds."""
    features = samples.features.double().numpy()
    labels = samples.labels
    rotation = make_pipeline(StandardScaler(), PCA())  # lossless for an L2 penalty, and far faster
    training_features = rotation.fit_transform(features[split.train])
    inner_folds = StratifiedGroupKFold(FOLD_COUNT).split(
        training_features, labels[split.train], samples.groups[split.train]
    )
    probe = LogisticRegressionCV(
        alphas=PROBE_PENALTIES, cv=list(inner_folds), scoring="neg_log_loss", max_iter=1000
    ).fit(training_features, labels[split.train])
    probabilities = probe.predict_proba(rotation.transform(features[split.test]))[:, 1]
    test_labels = labels[split.test]
    return accuracy_score(test_labels, probabilities > 0.5), roc_auc_score(test_labels, probabilities)


def compare_with_probe(directory):
    print_header("Features", "Images", "ELM: accuracy", "AUC", "Probe: accuracy", "AUC")
    manifest = read_alzheimer_manifest(directory).groupby("subject").nth(PROBE_SLICE_INDICES)
    for extractor_name in "DINOv2", "scattering":
        settings = SETTINGS_BY_EXTRACTOR[extractor_name]
        datasets = {
            name: load_images(directory / name, **settings) for name in ("head-ct", "brain-tumour-binary")
        }
        datasets["alzheimer-mri"] = load_manifest(manifest, images=ImageSettings(**settings))
        rows = []
        for name, samples in datasets.items():
            [results] = evaluate(samples, models={"ELM": {}}, baselines=False, repeats=2, jobs=1)
            elm_scores = [results.models["ELM"].scores[key] for key in ("accuracy", "auc")]
            probe_scores = np.mean([score_probe(samples, split) for split in results.splits], axis=0)
            rows.append([*elm_scores, *probe_scores])
            print_row(extractor_name, name, *format_decimals(rows[-1]))
        print_row(extractor_name, "**Mean**", *format_decimals(np.mean(rows, axis=0)))


def measure_cpu_milliseconds(function):
    """Return the CPU time for each image of a second call of ``function``."""
    function()
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start) / THROUGHPUT_IMAGE_COUNT


@torch.no_grad()
def measure_extraction_milliseconds(paths, backbone):
    """Return the CPU time for each image from resized pixels, and from its file."""
    settings = ImageSettings(backbone=backbone, bfloat16=False)
    extractor = build_extractor(settings)
    batches = torch.stack([extractor.resize(load_pixels(path)).expand(3, -1, -1) for path in paths]).split(8)
    return [
        measure_cpu_milliseconds(lambda: [extractor(batch) for batch in batches]),
        measure_cpu_milliseconds(lambda: read_images(paths, settings, extractor)),
    ]


def measure_throughput(directory):
    paths = sorted((directory / "head-ct").rglob("*.png"))[::8][:THROUGHPUT_IMAGE_COUNT]
    dinov2_times = measure_extraction_milliseconds(paths, "dinov2")
    scattering_times = measure_extraction_milliseconds(paths, "scattering")
    print_header("CPU ms an image", "DINOv2, float32", "Scattering", "Ratio")
    for name, dinov2, scattering in zip(
        ["Extractor", "From the file"], dinov2_times, scattering_times, strict=True
    ):
        print_row(name, dinov2, scattering, f"{dinov2 / scattering:.0f}x")


def compute_fusion_aucs(manifest, model_settings, has_real_images, class_offset, seed):
    """Return the AUC with both inputs, with images alone and with five synthetic columns alone."""
    generator = np.random.default_rng(seed)
    columns = pd.DataFrame(generator.normal(size=(len(manifest), 5))).add_prefix("test_")
    columns.loc[manifest["label"] == "demented", ["test_0", "test_1"]] += class_offset
    if not has_real_images:
        manifest = manifest.assign(path=generator.permutation(manifest["path"]))
    samples = load_manifest(manifest.join(columns), keep=list(columns))
    [results] = evaluate(samples, models=[model_settings], baselines=False, repeats=2)
    return [model.scores["auc"] for model in results.models.values()]


def measure_fusion(directory):
    """Use one slice of each subject. For images without signal, permute the images across subjects."""
    print_header("Model", "Images", "Columns", "AUC of both", "Images alone", "Columns alone")
    manifest = read_alzheimer_manifest(directory).groupby("subject").nth(8).reset_index(drop=True)
    models = {"Default ELM": {}, "ELM-SSA": {"swarm": "ssa"}}
    scenarios = [(True, 0), (False, 0.8), (True, 0.8)]
    for name, (has_real_images, class_offset) in product(models, scenarios):
        aucs = [
            compute_fusion_aucs(manifest, models[name], has_real_images, class_offset, seed)
            for seed in range(FUSION_SEED_COUNT)
        ]
        image_type = "real" if has_real_images else "noise"
        column_type = "with signal" if class_offset else "noise"
        print_row(name, image_type, column_type, *format_decimals(np.mean(aucs, axis=0)))


def measure_outlier_detection(directory):
    print_header("Features", "Head CT flagged, held out", "Tumour MRI flagged", "Alzheimer's MRI flagged")
    for extractor_name, settings in SETTINGS_BY_EXTRACTOR.items():
        head_ct = load_images(directory / "head-ct", **settings)
        tumor_mri = load_images(directory / "brain-tumour-binary", **settings)
        alzheimer_mri = load_images(directory / "alzheimer-mri", **settings)
        flagged_fractions = []
        for model, is_test in fit_folds(head_ct):
            batches = [head_ct.features[is_test], tumor_mri.features, alzheimer_mri.features]
            flagged_fractions.append([model.is_unfamiliar(batch).double().mean() for batch in batches])
        print_row(extractor_name, *format_decimals(np.mean(flagged_fractions, axis=0)))


def measure_precision(directory):
    paths = sorted((directory / "head-ct").rglob("*.png"))
    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    transform = timm.data.create_transform(224)

    @torch.no_grad()
    def run_timm_loop():
        for batch_paths in batched(paths, 32, strict=False):
            network(torch.stack([transform(Image.open(path).convert("RGB")) for path in batch_paths]))

    print_header("Ours, s", "A float32 timm loop, s", "Ratio", "Change in probability: mean", "Maximum")
    elmtorch_seconds = measure_seconds(lambda: read_images(paths, ImageSettings()))
    timm_seconds = measure_seconds(run_timm_loop, repeat_count=1)
    bfloat16_samples = load_images(directory / "head-ct", bfloat16=True)
    float32_samples = load_images(directory / "head-ct", bfloat16=False)
    changes = []
    for model, is_test in fit_folds(bfloat16_samples):
        differences = model(bfloat16_samples.features[is_test]) - model(float32_samples.features[is_test])
        changes += differences[:, 0].abs().tolist()
    speedup = f"{timm_seconds / elmtorch_seconds:.1f}x"
    print_row(elmtorch_seconds, timm_seconds, speedup, *format_decimals([np.mean(changes), max(changes)]))


BENCHMARKS = {
    "probe": compare_with_probe,
    "throughput": measure_throughput,
    "accuracy": measure_accuracy,
    "fusion": measure_fusion,
    "foreign": measure_outlier_detection,
    "precision": measure_precision,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for benchmark_name in sys.argv[2:] or BENCHMARKS:
        BENCHMARKS[benchmark_name](Path(sys.argv[1]))
