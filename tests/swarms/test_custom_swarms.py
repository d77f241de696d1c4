"""User-defined subclasses of ``Swarm``, and optimizers from other libraries."""

import gc
import io
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import scipy.optimize
import torch
from sklearn.datasets import load_iris

import elmtorch
from elmtorch import ELMClassifier, InputError, Recipe, SwarmOptimizer
from elmtorch.cli import main
from elmtorch.lightning import ClassifierModule
from elmtorch.swarms import PSO, Swarm, make_swarm
from elmtorch.swarms.population import Population

FEATURES, LABELS = load_iris(return_X_y=True)
SEARCH_SETTINGS = {"ridge": 0.0, "hidden": 3, "validation": "train", "population": 8, "iterations": 4}
SWARM_MODULE_SOURCE = """
from dataclasses import dataclass
from elmtorch.swarms import Swarm

@dataclass(frozen=True)
class Drift(Swarm):
    steps: list
    mode: str = "on"

    def move(self, state):
        print("drifting", self.steps, self.mode)
        return state.positions + self.steps[0]
"""


def fit_with_swarm(swarm, **settings):
    return ELMClassifier(swarm=swarm, **SEARCH_SETTINGS, **settings).fit(FEATURES, LABELS)


def test_unregistered_subclass_is_run_and_survives_pickling():
    recorded_inertias = []

    class Stationary(PSO):
        def move(self, state):
            recorded_inertias.append(self.inertia)
            return state.positions.clone()

    fit_with_swarm(Stationary(inertia=0.3), fitness="error")
    assert recorded_inertias == [0.3] * 4
    recipe = cloudpickle.loads(cloudpickle.dumps(Recipe(swarm=Stationary())))
    assert type(make_swarm(recipe.swarm, recipe.swarm_options)).__name__ == "Stationary"
    assert recipe.name == "ELM-Stationary"


def test_subclass_with_fields_but_no_dataclass_decorator_is_rejected():
    class Undecorated(PSO):
        inertia: float = 0.1

    with pytest.raises(InputError, match="@dataclass"):
        Undecorated()


def test_subclass_with_a_built_in_name_is_rejected():
    with pytest.raises(InputError, match="taken"):

        class Duplicate(Swarm, name="pso"):
            pass


def test_subclass_with_an_unserializable_field_is_rejected():
    @dataclass(frozen=True)
    class Unserializable(Swarm):
        rule: object = print

    with pytest.raises(InputError, match="swarm_options must map names to"):
        Recipe(swarm=Unserializable())


def test_swarm_from_a_missing_module_is_rejected():
    with pytest.raises(InputError, match=r"Could not import nowhere\.Mine"):
        elmtorch.compare(FEATURES, LABELS, methods=["nowhere.Mine"])


def test_swarm_in_the_working_directory_is_needed_to_fit_but_not_to_load(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("drifting.py").write_text(SWARM_MODULE_SOURCE)
    command = "fit --model.swarm drifting.Drift --model.ridge 0 --model.iterations 3 --model.fitness error"
    options = "{steps: [-0.1], mode: fast}"
    main([*command.split(), "--model.swarm_options", options, "--trainer.max_steps=2", "--out", "run"])
    main(["fit", "--ckpt_path", "run", "--out", "run"])
    assert capsys.readouterr().out.count("drifting [-0.1] fast") == 3

    Path("drifting.py").unlink()
    del sys.modules["drifting"]
    assert elmtorch.load("run").classifier.settings["swarm"] == "drifting.Drift"
    assert ClassifierModule.load_from_checkpoint("run/checkpoints/last.ckpt").classifier.schema.classes
    main(["test", "--ckpt_path", "run"])


def create_pycma_strategy(x0, population, seed):
    import cma

    generator = np.random.default_rng(seed)
    options = {"popsize": population, "bounds": [-1, 1], "verbose": -9, "seed": np.nan}
    return cma.CMAEvolutionStrategy(x0, 0.3, options | {"randn": lambda *shape: generator.normal(size=shape)})


def run_scipy_de(fun, bounds, positions, seed):
    options = {"init": positions, "vectorized": True, "updating": "deferred", "polish": False, "seed": seed}
    scipy.optimize.differential_evolution(lambda x: fun(x.T), bounds, **options)


def run_steps(population, step_count):
    """Minimize a shifted sphere, and return the size of each evaluated batch."""
    batch_sizes = []

    def compute_fitness(candidates):
        batch_sizes.append(len(candidates["x"]))
        return (candidates["x"] - 0.4).square().sum(dim=1)

    for _ in range(step_count):
        population.step(compute_fitness)
    return batch_sizes


@pytest.fixture
def freeze_existing_objects():
    """Limit ``gc.collect`` to the objects of the test, because traversing torch's modules takes seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("freeze_existing_objects")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("optimizer", "options", "expected_batch_size"),
    [
        (create_pycma_strategy, None, 10),
        (run_scipy_de, None, 10),
        ("scipy.optimize.minimize", {"method": "Powell"}, 1),
    ],
)
def test_external_optimizer_respects_the_budget_resumes_and_stops(optimizer, options, expected_batch_size):
    def create_population():
        swarm = make_swarm(optimizer, options)
        return Population({"x": torch.zeros(3)}, {"x": (-1, 1)}, swarm, size=10, iterations=30, seed=0)

    initial_threads = set(threading.enumerate())
    uninterrupted = create_population()
    batch_sizes = run_steps(uninterrupted, 9)
    file = io.BytesIO()
    torch.save(uninterrupted.state_dict(), file)
    resumed = create_population()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batch_sizes += run_steps(uninterrupted, 22)
    run_steps(resumed, 22)
    assert sum(batch_sizes) == 310
    assert set(batch_sizes[1:]) == {expected_batch_size}
    assert uninterrupted.state.best_fitness < 1e-3
    assert torch.equal(uninterrupted.state.best, resumed.state.best)

    del uninterrupted, resumed
    gc.collect()
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(timeout=30)
        assert not thread.is_alive()


def test_external_optimizer_is_named_in_the_saved_model(tmp_path):
    model = fit_with_swarm(run_scipy_de, fitness="mse", calibration="none")
    settings = elmtorch.load(model.save(tmp_path / "model.pt")).classifier.settings
    assert settings["swarm"].endswith("run_scipy_de")


def test_external_optimizer_keeps_its_released_checkpoint_name():
    assert SwarmOptimizer(torch.nn.Linear(1, 1), run_scipy_de).state_dict()["swarm"] == "Outside"


@pytest.mark.parametrize(
    ("optimizer", "error_type", "message"),
    [
        (lambda fun: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda x0: x0, InputError, "neither called fun"),
        (lambda x0, sigma0: x0, InputError, "sigma0"),
    ],
)
def test_external_optimizer_error_reaches_the_caller(optimizer, error_type, message):
    with pytest.raises(error_type, match=message):
        fit_with_swarm(optimizer)
