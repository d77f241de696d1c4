"""A fit in a batch gives the model that it gives alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elmtorch import InputError, Recipe
from elmtorch.rows import Rows
from elmtorch.swarms import SWARMS
from elmtorch.swarms.population import Population
from elmtorch.swarms.pso import PSO
from elmtorch.training import Training
from elmtorch.training.strategies.distillation import GreedyDistillation
from elmtorch.training.strategies.gradient_descent import GradientDescent
from elmtorch.training.strategies.swarm_search import SwarmSearch
from elmtorch.utils.stacking import remove_padding, select_rows, stack_padded

SEARCH = {"population": 8, "iterations": 8}
UNREGULARIZED_ELM = {"ridge": 0.0, "hidden": 6, **SEARCH}
BATCHED_SWARMS = [name for name, swarm_class in SWARMS.items() if swarm_class.supports_batches]


def make_rows(seed, row_count=40, column_count=3, class_count=2, noise=1.0):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, column_count))
    signal = features[:, 0] + features[:, 1] ** 2 + noise * generator.normal(size=row_count)
    labels = signal.argsort().argsort() * class_count // row_count
    return Rows(torch.tensor(features), torch.tensor(labels))


def create_trainings(settings, datasets):
    return [Training(Recipe(random_state=seed, **settings), rows) for seed, rows in enumerate(datasets)]


def assert_batch_equals_single_steps(settings, datasets, atol=1e-6):
    trainings = create_trainings(settings, datasets)
    models = Training.run_batch(trainings)
    for rows, training, model, single in zip(
        datasets, trainings, models, create_trainings(settings, datasets), strict=True
    ):
        while not single.done:
            single.step()
        np.testing.assert_allclose(training.history, single.history, atol=atol)
        assert training.evaluations == single.evaluations
        torch.testing.assert_close(
            model(rows.features), single.classifier()(rows.features), atol=atol, rtol=0
        )
    return trainings


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of problems in each call of ``step_batch``."""
    sizes = []
    for strategy_class in SwarmSearch, GradientDescent, GreedyDistillation:

        def record_size(strategies, max_step_count, step_batch=strategy_class.step_batch):
            sizes.append(len(strategies))
            return step_batch(strategies, max_step_count)

        monkeypatch.setattr(strategy_class, "step_batch", staticmethod(record_size))
    return sizes


@pytest.mark.parametrize("swarm", BATCHED_SWARMS)
def test_stacked_populations_move_as_single_ones(swarm):
    def create_populations():
        return [
            Population({"x": torch.zeros(5)}, {"x": (-1, 2 + seed)}, SWARMS[swarm](), 6, 5, seed)
            for seed in range(3)
        ]

    def compute_fitness(candidates):
        return (candidates["x"] - 0.5).abs().amax(-1)

    members = create_populations()
    for step_count in 2, 4:
        with Population.stack(members) as batch:
            for _ in range(step_count):
                batch.step(compute_fitness)
    for member, single in zip(members, create_populations(), strict=True):
        for _ in range(6):
            single.step(compute_fitness)
        torch.testing.assert_close(member.state.positions, single.state.positions)
        torch.testing.assert_close(member.state.memory, single.state.memory)
        torch.testing.assert_close(member.state.best, single.state.best)


@pytest.mark.parametrize(
    ("settings", "class_count"),
    [
        ({"network": "bpnn", "swarm": "pso", **SEARCH}, 3),
        ({"network": "rbfn", "swarm": "de", "fitness": "error", **SEARCH}, 2),
        ({"network": "flann", "swarm": "ssa", "fitness": "error", "validation": 0.4, **SEARCH}, 3),
        ({"swarm": "pso", "fitness": "error", "validation": "train", **UNREGULARIZED_ELM}, 2),
        ({"swarm": "srlpso", "fitness": "mse", "validation": 0.3, **UNREGULARIZED_ELM}, 3),
        ({"swarm": "ga", "fitness": "mse", **SEARCH}, 2),
        ({"swarm": "ssa", "hidden": 2, **SEARCH}, 2),
    ],
    ids=str,
)
def test_search_in_a_batch_equals_the_search_alone(settings, class_count, batch_sizes):
    datasets = [make_rows(seed, count, class_count=class_count) for seed, count in enumerate([40, 40, 33])]
    datasets[1].weights = torch.linspace(0.5, 2, 40).double()
    assert_batch_equals_single_steps(settings, datasets)
    assert max(batch_sizes) > 1


@pytest.mark.parametrize("network", ["flann", "rbfn", "bpnn"])
def test_descent_in_a_padded_batch_equals_the_descent_alone(network, batch_sizes):
    datasets = [make_rows(0, 40, 3), make_rows(1, 31, 5)]
    assert_batch_equals_single_steps({"network": network, "epochs": 15}, datasets, atol=1e-4)
    assert batch_sizes[:2] == [2, 6]  # two fits, each with three calibration fits


def test_descent_keeps_its_momentum_between_single_steps_and_a_batch():
    settings = {"network": "bpnn", "epochs": 10, "calibration": "none"}
    datasets = [make_rows(0), make_rows(1, 30, 4)]
    expected = create_trainings(settings, datasets)
    Training.run_batch(expected)
    resumed = create_trainings(settings, datasets)
    for training in resumed * 4:
        training.step()
    Training.run_batch(resumed)
    np.testing.assert_allclose(resumed[1].history, expected[1].history, atol=1e-6)


def test_search_that_reaches_its_minimum_leaves_the_batch():
    separable = make_rows(0)
    separable.features[:, 2] = separable.targets + 0.2 * separable.features[:, 2]
    settings = {"swarm": "pso", "fitness": "error", "validation": "train", **UNREGULARIZED_ELM}
    stopped, completed = assert_batch_equals_single_steps(settings, [separable, make_rows(1, noise=5)])
    assert stopped.history[-1] == 0
    assert len(stopped.history) < len(completed.history) == 9


def test_ill_conditioned_candidates_of_a_batch_are_repeated_in_float64():
    settings = {"swarm": "de", "fitness": "mse", "validation": "train", **UNREGULARIZED_ELM, "hidden": 9}
    trainings = assert_batch_equals_single_steps(settings, [make_rows(seed) for seed in range(3)], atol=1e-3)
    assert np.isfinite([training.strategy.state_dict()["search"]["fitness"] for training in trainings]).all()


def test_ensemble_members_share_a_batch(batch_sizes):
    settings = {"swarm": "ssa", "hidden": 2, "members": 3, **SEARCH}
    assert_batch_equals_single_steps(settings, [make_rows(0)])
    assert batch_sizes[0] == 3


def test_subclass_of_a_built_in_swarm_gets_one_search_at_a_time():
    dimension_counts = set()

    class RecordingPSO(PSO):
        def move(self, state):
            dimension_counts.add(state.positions.ndim)
            return super().move(state)

    settings = {"network": "bpnn", "swarm": RecordingPSO, **SEARCH}
    Training.run_batch(create_trainings(settings, [make_rows(0), make_rows(1)]))
    assert dimension_counts == {2}


def test_divergence_in_a_batch_raises():
    settings = {"network": "flann", "learning_rate": 50.0, "epochs": 30}
    with pytest.raises(InputError, match="diverged"):
        Training.run_batch(create_trainings(settings, [make_rows(0), make_rows(1)]))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4))
def test_padding_is_zero_and_removable(shapes):
    tensors = [torch.full(shape, index + 1.0) for index, shape in enumerate(shapes)]
    stacked = stack_padded(tensors)
    for padded, tensor in zip(stacked, tensors, strict=True):
        assert torch.equal(remove_padding(padded, tensor.shape), tensor)
        assert padded.sum() == tensor.sum()


def test_select_rows_indexes_each_problem():
    values = torch.arange(12).view(2, 3, 2)
    selected = select_rows(values, torch.tensor([[2, 0], [1, 1]]))
    assert selected.tolist() == [[[4, 5], [0, 1]], [[8, 9], [8, 9]]]
