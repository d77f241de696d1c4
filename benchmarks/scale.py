"""Measure how time and memory grow with the size of a job. Each memory measurement has its own process.

Usage: python benchmarks/scale.py
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from PIL import Image
from timing import PAPER_SETTINGS, make_dataset, print_header, print_row
from torchvision.transforms.functional import pil_to_tensor

from elmtorch import ELMClassifier, Recipe
from elmtorch.data import Source, load_samples
from elmtorch.data.grouping.duplicates import find_duplicates
from elmtorch.data.grouping.thumbnails import make_thumbnail
from elmtorch.data.images import write_phantoms
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.rows import Rows
from elmtorch.training import fit, fit_stream
from elmtorch.transforms import ImageSettings

COLUMN_COUNT = 50
STREAM_BATCH_COUNT = 250
STREAM_BATCH_SIZE = 20_000
WIDE_RECIPE = Recipe(hidden=1000, scale=0.9)
TEST_FEATURES = torch.tensor(make_dataset(1000, COLUMN_COUNT, seed=999)[0])


class RowStream:
    """An iterable of five million rows, which generates the same batches on every pass."""

    def __iter__(self):
        for seed in range(STREAM_BATCH_COUNT):
            features, labels = make_dataset(STREAM_BATCH_SIZE, COLUMN_COUNT, seed)
            yield Rows(torch.tensor(features), torch.tensor(labels))


def fit_from_stream():
    return fit_stream(WIDE_RECIPE, RowStream())(TEST_FEATURES).numpy()


def fit_in_memory():
    return fit(WIDE_RECIPE, Rows.concatenate(list(RowStream())))(TEST_FEATURES).numpy()


def fit_default_elm(row_count):
    ELMClassifier().fit(*make_dataset(row_count, COLUMN_COUNT))


def fit_pso_elm(rows=500, columns=20, population=50):
    ELMClassifier(swarm="pso", population=population, **PAPER_SETTINGS).fit(*make_dataset(rows, columns))


def load_images(directory):
    load_samples(Source(path=directory, images=ImageSettings(backbone="none")))


def measure_job(job, settings):
    """Return the job's seconds, the peak memory of this process in GB, and the job's result."""
    start = time.perf_counter()
    result = job(**settings)
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, result


def run_in_subprocess(title, job, **settings):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        seconds, peak_gigabytes, result = executor.submit(measure_job, job, settings).result()
    print_row(title, seconds, f"{peak_gigabytes:.2f}")
    return result


def measure_fits():
    print_header("Job", "Seconds", "Peak GB, imports included")
    run_in_subprocess("ELM-PSO: 500 rows, 20 columns, 50 nodes, 50 particles", fit_pso_elm)
    for name, size in {"rows": 5000, "columns": 200, "population": 500}.items():
        run_in_subprocess(f"The same with ten times the {name}", fit_pso_elm, **{name: size})
    for row_count in [10_000, 100_000]:
        title = f"Default ELM, {row_count:,} x {COLUMN_COUNT}"
        run_in_subprocess(title, fit_default_elm, row_count=row_count)
    for image_count in [300, 3000]:
        with tempfile.TemporaryDirectory() as directory:
            write_phantoms(directory, count=image_count)
            title = f"Reading {image_count:,} images, with near-duplicate detection"
            run_in_subprocess(title, load_images, directory=directory)
    stream_probabilities = run_in_subprocess("5,000,000 x 50 x 1,000 nodes, from a stream", fit_from_stream)
    memory_probabilities = run_in_subprocess("The same in memory", fit_in_memory)
    max_difference = abs(stream_probabilities - memory_probabilities).max()
    print(f"\nThose two models' probabilities differ by at most {max_difference:.0e}.")


def make_jittered_rows(row_count):
    originals, _ = make_dataset(row_count // 2, 20)
    copies = np.random.default_rng(1).normal(originals, 0.05)
    return torch.from_numpy(np.concatenate([originals, copies]))


def make_rotated_thumbnails(image_count):
    originals = [Image.fromarray(generate_phantom(index)) for index in range(image_count // 2)]
    copies = [image.rotate(10, Image.BILINEAR) for image in originals]
    return torch.stack([make_thumbnail(pil_to_tensor(image) / 255) for image in originals + copies])


def report_duplicate_search(title, features, thumbnails=None):
    """Print the time, recall and group count for samples whose second half are copies of the first half."""
    start = time.perf_counter()
    groups = find_duplicates(features, thumbnails).groups
    seconds = time.perf_counter() - start
    original_groups, copy_groups = np.split(groups, 2)
    print_row(title, seconds, f"{np.mean(original_groups == copy_groups):.3f}", f"{len(set(groups)):,}")


def measure_duplicate_search():
    print_header("Samples", "Seconds", "Copies found", "Groups")
    for row_count in [100_000, 1_000_000]:
        title = f"{row_count:,} rows of 20 columns, half of them jittered copies"
        report_duplicate_search(title, make_jittered_rows(row_count))
    for image_count in [1000, 10_000, 100_000]:
        title = f"{image_count:,} phantoms, half of them rotated copies"
        thumbnails = make_rotated_thumbnails(image_count)
        report_duplicate_search(title, thumbnails, thumbnails)


if __name__ == "__main__":
    measure_fits()
    measure_duplicate_search()
