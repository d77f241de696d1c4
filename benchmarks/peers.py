"""Run other packages' fits for speed.py, in an environment of their own.

Each line of standard input is a JSON job. Each line of standard output is the fit's seconds and its training
accuracy. A job factory returns two functions: one that fits, and one that then returns the accuracy.
"""

import contextlib
import io
import json
import sys
import time
import warnings
from functools import partial

import numpy as np

POPULATION_SIZE = 50
DE_SCALE = 0.4  # elmtorch's default
DE_CROSSOVER = 0.2  # elmtorch's default
MEALPY_CLASS_NAMES = {
    "ssa": "OriginalSSO",  # mealpy's OriginalSSA is the sparrow search algorithm
    "pso": "OriginalPSO",
    "de": "OriginalDE",
    "gwo": "OriginalGWO",
    "woa": "OriginalWOA",
    "hho": "OriginalHHO",
    "ga": "BaseGA",
    "lshade": "L_SHADE",
    "cmaes": "CMA_ES",
}


def get_mealpy_options(swarm, iterations):
    options = {"epoch": iterations, "pop_size": POPULATION_SIZE}
    if swarm == "de":
        options |= {"wf": DE_SCALE, "cr": DE_CROSSOVER}
    return options


def get_search_arguments(swarm, iterations, seed=0):
    """Return the keyword arguments that IntelELM, MetaPerceptron and EvoRBF share."""
    return {
        "optim": MEALPY_CLASS_NAMES[swarm],
        "optim_params": get_mealpy_options(swarm, iterations),
        "obj_name": "AS",  # accuracy score
        "seed": seed,
        "verbose": False,
    }


def make_estimator_job(model, x, y):
    return lambda: model.fit(x, y), lambda: np.mean(np.ravel(model.predict(x)) == y)


def make_intelelm_job(x, y, hidden, **search):
    from intelelm import MhaElmClassifier

    model = MhaElmClassifier((hidden,), "sigmoid", lb=-1, ub=1, **get_search_arguments(**search))
    return make_estimator_job(model, x, y)


def make_metaperceptron_job(x, y, hidden, **search):
    from metaperceptron import MhaMlpClassifier

    model = MhaMlpClassifier((hidden,), "Sigmoid", None, **get_search_arguments(**search))
    return make_estimator_job(model, x, y)


def make_evorbf_job(x, y, hidden, **search):
    from evorbf import NiaRbfClassifier

    return make_estimator_job(NiaRbfClassifier(hidden, **get_search_arguments(**search)), x, y)


def make_mealpy_job(x, y, swarm, iterations, hidden):
    """Optimize a FLANN, which ignores ``hidden``. Its expansion is computed once for all candidates."""
    import mealpy

    best_error = None

    def fit():
        nonlocal best_error
        scaled = 2 * (x - x.min(0)) / np.ptp(x, axis=0) - 1
        harmonics = [
            function(order * np.pi * scaled) for order in range(1, 5) for function in (np.sin, np.cos)
        ]
        basis = np.hstack([scaled, *harmonics[:7], np.ones((len(x), 1))])
        weight_count = 2 * basis.shape[1]
        problem = {
            "obj_func": lambda readout: np.mean((basis @ readout.reshape(-1, 2)).argmax(1) != y),
            "bounds": mealpy.FloatVar([-1.0] * weight_count, [1.0] * weight_count),
            "minmax": "min",
            "log_to": None,
        }
        optimizer_class = mealpy.get_optimizer_by_class(MEALPY_CLASS_NAMES[swarm])
        optimizer = optimizer_class(**get_mealpy_options(swarm, iterations))
        best_error = optimizer.solve(problem, seed=0).target.fitness

    return fit, lambda: 1 - best_error


def make_evox_job(x, y, swarm, iterations, hidden):
    """Optimize an ELM that solves the readouts of the whole population with one batched ``pinv``."""
    import torch
    from evox.algorithms import DE, PSO
    from evox.core import Problem
    from evox.workflows import StdWorkflow

    inputs = torch.tensor(np.c_[x, np.ones(len(x))])
    labels = torch.tensor(y)
    targets = torch.eye(2).double()[labels]
    error_rates = []

    class ElmProblem(Problem):
        def evaluate(self, population):
            basis = (inputs @ population.double().view(len(population), -1, hidden)).sigmoid()
            scores = basis @ (torch.linalg.pinv(basis) @ targets)
            error_rates.append((scores.argmax(2) != labels).float().mean(1))
            return error_rates[-1]

    def fit():
        torch.manual_seed(0)
        upper_bounds = torch.ones(inputs.shape[1] * hidden)
        algorithm_class = {"pso": PSO, "de": DE}[swarm]
        options = (
            {"differential_weight": DE_SCALE, "cross_probability": DE_CROSSOVER} if swarm == "de" else {}
        )
        algorithm = algorithm_class(POPULATION_SIZE, -upper_bounds, upper_bounds, **options)
        workflow = StdWorkflow(algorithm, ElmProblem())
        workflow.init_step()
        for _ in range(iterations):
            workflow.step()

    return fit, lambda: 1 - torch.cat(error_rates).min().item()


def make_hpelm_job(x, y, hidden, ridge=None):
    from hpelm import ELM

    generator = np.random.default_rng(0)
    weights = generator.uniform(-1, 1, (x.shape[1], hidden))
    biases = generator.uniform(-1, 1, hidden)
    model = ELM(x.shape[1], 2, precision="double", norm=ridge)
    model.add_neurons(hidden, "sigm", weights, biases)
    return lambda: model.train(x, np.eye(2)[y], "c"), lambda: np.mean(model.predict(x).argmax(1) == y)


JOB_FACTORIES = {
    "intelelm": make_intelelm_job,
    "metaperceptron": make_metaperceptron_job,
    "evorbf": make_evorbf_job,
    "mealpy": make_mealpy_job,
    "evox": make_evox_job,
    "hpelm": make_hpelm_job,
    "hpelm_ridge": partial(make_hpelm_job, ridge=1e-3),
}


def run_job(peer, data_path, **settings):
    """Return the seconds and the training accuracy of one fit on the arrays ``x`` and ``y`` of a file."""
    fit, compute_accuracy = JOB_FACTORIES[peer](**np.load(data_path), **settings)
    start = time.perf_counter()
    fit()
    seconds = time.perf_counter() - start
    return seconds, float(compute_accuracy())


def main():
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        with contextlib.redirect_stdout(io.StringIO()):  # the peers print progress
            result = run_job(**json.loads(line))
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
