"""Measure how data leakage inflates accuracy when a swarm's fitness is computed on the test fold.

Usage: python benchmarks/leak.py DATA_DIRECTORY

No setting of elmtorch allows this, so the search is assembled here from its components.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accuracy import load_uci_datasets
from timing import format_decimals, print_header, print_row

from elmtorch import ELM
from elmtorch.data import Source, load_samples
from elmtorch.functional.losses import compute_error_rate
from elmtorch.functional.solvers import solve_cholesky
from elmtorch.splits import Splitting
from elmtorch.swarms import SSA
from elmtorch.swarms.population import Population
from elmtorch.transforms import PCA, ImageSettings, Impute, ZScore

POPULATION_SIZE = 50
ITERATION_COUNT = 100


def compute_test_accuracy(samples, split, fitness_indices):
    """Fit the paper's ELM-SSA, with the fitness on ``fitness_indices``, and return its test accuracy."""
    has_images = samples.schema.images is not None
    transforms = [Impute(), ZScore(), PCA(0.95)] if has_images else [Impute(), ZScore()]
    features = samples.features.double()
    for transform in transforms:
        features = transform.fit(features[split.train])(features)
    targets = torch.nn.functional.one_hot(torch.tensor(samples.labels)).double()
    elm = ELM(features.shape[1], targets.shape[1], hidden=50 if has_images else 20)
    weights = torch.full((len(fitness_indices),), 1 / len(fitness_indices), dtype=torch.float64)

    def compute_fitness(candidates):
        basis = elm.basis_with(features, **candidates)
        # The readout is always solved on the training rows.
        readouts = solve_cholesky(basis[:, split.train], targets[split.train])
        return compute_error_rate(basis[:, fitness_indices] @ readouts, targets[fitness_indices], weights)

    tensors = {"weight": elm.weight, "bias": elm.bias}
    bounds = dict.fromkeys(tensors, (-1, 1))
    population = Population(tensors, bounds, SSA(), POPULATION_SIZE, ITERATION_COUNT, seed=split.fold)
    for _ in range(ITERATION_COUNT + 1):
        population.step(compute_fitness)
    population.apply_best_candidate()
    elm.fit(features[split.train], targets[split.train])
    predicted = elm(features[split.test]).argmax(dim=1)
    return np.mean(predicted.numpy() == samples.labels[split.test])


def main(directory):
    torch.manual_seed(0)
    print_header("Data", "Fitness on the training rows", "Fitness on the test fold")
    head_ct = Source(path=str(directory / "head-ct"), images=ImageSettings(backbone="none"))
    datasets = load_uci_datasets(directory) | {"head CT": load_samples(head_ct)}
    for name, samples in datasets.items():
        accuracies = []
        for split in Splitting(repeats=2).make_splits(samples.labels, samples.groups, samples.schema.classes):
            valid_accuracy = compute_test_accuracy(samples, split, fitness_indices=split.train)
            leaked_accuracy = compute_test_accuracy(samples, split, fitness_indices=split.test)
            accuracies.append([valid_accuracy, leaked_accuracy])
        print_row(name, *format_decimals(np.mean(accuracies, axis=0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
