"""Time fitting and image feature extraction on a GPU and on the same machine's CPU.

Usage: python benchmarks/gpu.py [fits | study | extraction ...]
"""

import sys
import warnings
from functools import partial

import numpy as np
import torch
from timing import PAPER_SETTINGS, make_dataset, measure_seconds, print_header, print_row

from elmtorch import BPNNClassifier, ELMClassifier, KernelELMClassifier, evaluate
from elmtorch.data import as_samples
from elmtorch.transforms import Backbone, ImageSettings

IMAGE_COUNT = 400
WARM_UP_ROW_COUNT = 6000
SSA_SETTINGS = PAPER_SETTINGS | {"swarm": "ssa"}
JOBS = [  # title, shape of the features, estimator class, settings
    ("Default ELM", (500, 10), ELMClassifier, {}),
    ("Default ELM", (5000, 100), ELMClassifier, {}),
    ('`swarm="ssa"`', (500, 10), ELMClassifier, {"swarm": "ssa"}),
    ("The papers' ELM-SSA, 50 nodes", (160, 70), ELMClassifier, SSA_SETTINGS),
    ("The same", (1000, 30), ELMClassifier, SSA_SETTINGS),
    ("The same, 200 nodes", (5000, 100), ELMClassifier, SSA_SETTINGS | {"hidden": 200}),
    ("Plain ELM, 1,000 nodes", (1_000_000, 50), ELMClassifier, {"ridge": 0.0, "hidden": 1000}),
    ("Kernel ELM", (3000, 20), KernelELMClassifier, {}),
    ("BPNN-PSO", (5000, 30), BPNNClassifier, {"swarm": "pso"}),
]


def time_fit(estimator_class, settings, features, labels, device):
    warm_up_model = estimator_class(device=device, **settings | {"iterations": 2})
    warm_up_model.fit(features[:WARM_UP_ROW_COUNT], labels[:WARM_UP_ROW_COUNT])
    return measure_seconds(lambda: estimator_class(device=device, **settings).fit(features, labels))


def time_extraction(extractor, images, device):
    """Time ``as_samples`` on images in memory. An ``extractor`` of None selects wavelet features."""
    labels = np.arange(len(images)) % 2
    settings = ImageSettings(backbone=None if extractor else "none", device=device, cache=False)
    return measure_seconds(
        lambda: as_samples(images, labels, extractor=extractor, settings=settings, relatives=False)
    )


def print_times(title, size, gpu_seconds, cpu_seconds):
    print_row(title, size, gpu_seconds, cpu_seconds, f"{cpu_seconds / gpu_seconds:.1f}x")


def compare_fits():
    print_header("Fit", "Rows x inputs", "GPU, s", "CPU, s", "Ratio")
    for title, (row_count, column_count), estimator_class, settings in JOBS:
        features, labels = make_dataset(row_count, column_count)
        gpu_seconds = time_fit(estimator_class, settings, features, labels, "cuda")
        cpu_seconds = time_fit(estimator_class, settings, features, labels, "cpu")
        print_times(title, f"{row_count:,} x {column_count}", gpu_seconds, cpu_seconds)


def compare_studies():
    """Time 5 x 5 folds on the GPU, and on one core of the CPU."""
    print_header("Study, 5 x 5 folds", "Rows x inputs", "GPU, s", "One core, s", "Ratio")
    features, labels = make_dataset(200, 70)
    search = {"fitness": "error", "validation": "train", "swarm": "pso"}
    models = {
        "ELM-PSO": search | {"ridge": 0.0},
        "BPNN-PSO": search | {"network": "bpnn"},
        "BPNN": {"network": "bpnn"},
    }
    for name, settings in models.items():
        run_study = partial(evaluate, features, labels, models={name: settings}, baselines=False, jobs=1)
        run_study(device="cuda", folds=2, repeats=1)
        gpu_seconds = measure_seconds(partial(run_study, device="cuda"), repeat_count=1)
        cpu_seconds = measure_seconds(partial(run_study, device="cpu"), repeat_count=1)
        print_times(name, "200 x 70", gpu_seconds, cpu_seconds)


def compare_extraction():
    print_header("Features", "Images", "GPU, s", "CPU, s", "Ratio")
    images = torch.rand(IMAGE_COUNT, 1, 256, 256)
    # Random weights take the same time as pretrained ones.
    extractors = {"DINOv2-small": Backbone("dinov2", pretrained=False), "Wavelet": None}
    for title, extractor in extractors.items():
        gpu_seconds = time_extraction(extractor, images, "cuda")
        cpu_seconds = time_extraction(extractor, images, "cpu")
        print_times(title, IMAGE_COUNT, gpu_seconds, cpu_seconds)


BENCHMARKS = {"study": compare_studies, "fits": compare_fits, "extraction": compare_extraction}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
