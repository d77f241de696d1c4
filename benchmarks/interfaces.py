"""Time tuning, prediction, data loading, Lightning and the command line against common alternatives.

Usage: python benchmarks/interfaces.py [NAME ...]

NAME is tuning, prediction, images, lightning, parallel, reading, explaining or start_up.
The default is all of them.
"""

import logging
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pywt
from PIL import Image
from pytorch_lightning import Trainer
from sklearn.ensemble import RandomForestClassifier
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import PAPER_SETTINGS, make_dataset, measure_seconds, print_header, print_row

from elmtorch import ELMClassifier
from elmtorch.data import Source, load_samples
from elmtorch.data.images import read_images, write_phantoms
from elmtorch.evaluation import evaluate
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.report import write_report
from elmtorch.transforms import ImageSettings

MIN_REPEAT_COUNT = 3  # for elmtorch; a slow alternative may be run only once
IMAGE_COUNT = 400
MIXED_ROW_COUNT = 300_000


def print_times(title, alternative_title, seconds, alternative_seconds):
    print_row(title, alternative_title, seconds, alternative_seconds, f"{alternative_seconds / seconds:.2f}x")


def compare_times(title, function, alternative_title, alternative, repeat_count=3):
    """Print the times of elmtorch's ``function``, after one warm-up call, and of ``alternative``."""
    function()
    seconds = measure_seconds(function, max(repeat_count, MIN_REPEAT_COUNT))
    print_times(title, alternative_title, seconds, measure_seconds(alternative, repeat_count))


def report_time(title, function, repeat_count=1):
    """Print the time of a ``function`` that has no alternative."""
    print_row(title, "", measure_seconds(function, repeat_count), "", "")


def time_tuning():
    for row_count, column_count, node_count in [(500, 10, 240), (5000, 30, 512)]:
        x, y = make_dataset(row_count, column_count)
        gammas = np.array([0.3, 0.8, 0.9, 1.0, 1.6]) ** 2 / (2 * column_count)
        grid = {"rbfsampler__gamma": gammas, "ridgeclassifier__alpha": np.logspace(-5, 3, 17)}
        pipeline = make_pipeline(StandardScaler(), RBFSampler(n_components=node_count), RidgeClassifier())
        fit_elm = partial(ELMClassifier(hidden=node_count).fit, x, y)
        fit_grid = partial(GridSearchCV(pipeline, grid, n_jobs=-1).fit, x, y)
        fit_forest = partial(RandomForestClassifier(n_jobs=-1).fit, x, y)
        title = f"Self-tuned ELM, {row_count:,} x {column_count}"
        compare_times(title, fit_elm, "`GridSearchCV`, 5 x 17 settings", fit_grid, repeat_count=1)
        compare_times(title, fit_elm, "Random forest", fit_forest)


def time_prediction():
    x, y = make_dataset(600, 10)
    elm = ELMClassifier().fit(x, y)
    forest = RandomForestClassifier().fit(x, y)
    large_batch, _ = make_dataset(200_000, 10, seed=1)

    def compare_predictions(title, rows, repeat_count):
        predict_with_forest = partial(forest.predict, rows)
        compare_times(title, partial(elm.predict, rows), "Random forest", predict_with_forest, repeat_count)

    compare_predictions("Predicting one row", x[:1], repeat_count=99)
    forest.set_params(n_jobs=-1)
    compare_predictions("Predicting 200,000 rows", large_batch, repeat_count=5)
    three_classes = y * (1 + (x[:, 2] > 0))
    elm.fit(x, three_classes)
    forest.fit(x, three_classes)
    compare_predictions("The same, with three classes", large_batch, repeat_count=5)


def extract_with_pywavelets(paths):
    clahe = cv2.createCLAHE(2.0, (8, 8))
    features = []
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("L").resize((256, 256), Image.Resampling.BILINEAR))
        features.append(pywt.wavedec2(clahe.apply(pixels) / 255, "haar", level=3)[0].ravel())
    return np.stack(features)


def time_image_features():
    write_phantoms("phantoms", count=IMAGE_COUNT)
    for suffix, size, mode in [("png", 512, "RGB"), ("jpg", 208, "L"), ("jpg", 1024, "RGB")]:
        paths = []
        for index, phantom_path in enumerate(Path("phantoms").rglob("*.png")):
            paths.append(Path(f"{index}.{suffix}"))
            Image.open(phantom_path).resize((size, size)).convert(mode).save(paths[-1])
        compare_times(
            f"{IMAGE_COUNT} {mode} {suffix.upper()} files of {size} x {size} to wavelet features",
            partial(read_images, paths, ImageSettings(backbone="none")),
            "Pillow, OpenCV, PyWavelets",
            partial(extract_with_pywavelets, paths),
        )


def fit_with_lightning(settings, x, y):
    trainer = Trainer(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False, max_epochs=-1)
    trainer.fit(ClassifierModule(**settings), FoldDataModule(x, y, fold="all"))


def time_lightning():
    for row_count, column_count, node_count in [(160, 70, 50), (538, 8, 20), (2000, 30, 40)]:
        x, y = make_dataset(row_count, column_count)
        settings = PAPER_SETTINGS | {"swarm": "ssa", "hidden": node_count}
        compare_times(
            f"ELM-SSA through Lightning, {row_count:,} x {column_count} x {node_count}",
            partial(fit_with_lightning, settings, x, y),
            "The estimator",
            partial(ELMClassifier(**settings).fit, x, y),
            repeat_count=5,
        )


def time_parallel_study():
    x, y = make_dataset(200, 70)
    models = {"networks": ["elm", "flann", "rbfn", "bpnn"], "methods": ["conventional", "pso", "de", "ssa"]}
    results = []

    def run_study(job_count):
        results.extend(evaluate(x, y, **models, baselines=False, jobs=job_count))

    serial_seconds = measure_seconds(partial(run_study, 1), repeat_count=1)
    parallel_seconds = measure_seconds(partial(run_study, 2), repeat_count=1)
    print_times("16 models, 5 x 5 folds, two cores", "One core", parallel_seconds, serial_seconds)
    report_time("Their report", partial(write_report, results[0], "report"))


def time_table_loading():
    x, y = make_dataset(1_000_000, 20)
    numeric = pd.DataFrame(x.round(3)).add_prefix("test ").assign(outcome=y)
    generator = np.random.default_rng(0)
    mixed = numeric.iloc[:MIXED_ROW_COUNT, 3:].assign(
        patient_id=[f"P{number:07}" for number in generator.permutation(MIXED_ROW_COUNT)],
        site=generator.choice(["Oslo", "Leeds", "Lyon"], MIXED_ROW_COUNT),
        admitted=np.datetime64("2015-01-01") + generator.integers(3000, size=MIXED_ROW_COUNT).astype("m8[D]"),
    )
    for table, description in [(numeric, ""), (mixed, ", with IDs, text and dates")]:
        table.to_csv("large.csv", index=False)
        compare_times(
            f"Reading and checking a CSV of {len(table):,} x 20{description}",
            lambda: load_samples(Source(path="large.csv")),
            "`read_csv` alone",
            lambda: pd.read_csv("large.csv"),
            repeat_count=1,
        )


def make_python_runner(*arguments):
    """Return a function that runs a new interpreter with ``arguments``."""
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def make_cli_runner(command):
    return make_python_runner("-m", "elmtorch", *command.split())


def time_explanations():
    for row_count, column_count in [(150, 1000), (75, 7129)]:
        x, y = make_dataset(row_count, column_count)
        name = f"wide{column_count}"
        pd.DataFrame(x.round(3)).add_prefix("gene ").assign(outcome=y).to_csv(f"{name}.csv", index=False)
        make_cli_runner(f"fit --data.path {name}.csv --out {name}")()
        title = f"`elmtorch explain`, {row_count // 5} held-out rows x {column_count:,}"
        report_time(title, make_cli_runner(f"explain --ckpt_path {name}"))


def time_startup():
    import_torch = make_python_runner("-c", "import torch")
    import_network = make_python_runner("-c", "from elmtorch import ELM")
    import_estimator = make_python_runner("-c", "from elmtorch import ELMClassifier")
    compare_times("Importing `ELM`", import_network, "`import torch`", import_torch)
    report_time("Importing `ELMClassifier`", import_estimator, repeat_count=3)
    report_time("`elmtorch --help`", make_cli_runner("--help"), repeat_count=3)
    report_time("`elmtorch fit`, embedded table", make_cli_runner("fit"), repeat_count=3)

    ELMClassifier().fit(*make_dataset(500, 2)).save("model.pt")
    Path("row.csv").write_text("column 1,column 2\n0.5,1\n")
    predict = make_cli_runner("predict --ckpt_path model.pt --data.path row.csv --out -")
    compare_times("`elmtorch predict`, one row", predict, "`import torch`", import_torch)
    report_time("`elmtorch cross-validate`, embedded table", make_cli_runner("cross-validate"))
    report_time("`make demo`", make_cli_runner("compare --config demo"))


BENCHMARKS = {
    "tuning": time_tuning,
    "prediction": time_prediction,
    "images": time_image_features,
    "lightning": time_lightning,
    "parallel": time_parallel_study,
    "reading": time_table_loading,
    "explaining": time_explanations,
    "start_up": time_startup,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print_header("Work", "Alternative", "Ours, s", "Alternative, s", "Ratio")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for benchmark_name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[benchmark_name]()
