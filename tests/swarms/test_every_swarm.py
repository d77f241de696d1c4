"""Properties that every registered swarm must have."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.swarms import SWARMS, State, make_swarm
from elmtorch.swarms.population import Population

pytestmark = pytest.mark.parametrize("name", SWARMS)


def iterate_search(name, compute_fitness, seed=0, population_size=20, dimension_count=4, iteration_count=60):
    """Yield the state after each generation."""
    swarm = make_swarm(name)
    state = State.initialize(torch.zeros(dimension_count), population_size, iteration_count, seed)
    for _ in range(iteration_count + 1):
        swarm.tell(state, compute_fitness(swarm.ask(state)))
        yield state


def run_search(name, compute_fitness, **options):
    *_, final_state = iterate_search(name, compute_fitness, **options)
    return final_state


def compute_shifted_sphere(positions):
    return (positions - 0.4).square().sum(dim=1)


def create_population(name):
    return Population({"x": torch.zeros(5)}, {"x": (-1, 1)}, make_swarm(name), size=10, iterations=12, seed=0)


def test_search_minimizes_a_shifted_sphere(name):
    state = run_search(name, compute_shifted_sphere)
    assert state.best_fitness < (0.1 if name == "random" else 0.01)


@given(seed=st.integers(0, 2**32), population_size=st.integers(4, 9), dimension_count=st.integers(1, 5))
def test_search_stays_within_bounds_and_tracks_the_best(name, seed, population_size, dimension_count):
    def compute_negative_sum(positions):
        return -positions.sum(dim=1)

    min_fitness = torch.inf
    for state in iterate_search(name, compute_negative_sum, seed, population_size, dimension_count, 6):
        assert state.positions.shape[1] == dimension_count
        assert 0 < len(state.positions) <= population_size
        assert state.positions.abs().max() <= 1
        min_fitness = min(min_fitness, compute_negative_sum(state.positions).min().item())
        assert state.best_fitness == min_fitness == pytest.approx(-state.best.sum().item(), abs=1e-6)


def test_search_never_selects_a_nan_fitness(name):
    state = run_search(name, lambda x: compute_shifted_sphere(x).masked_fill(x[:, 0] > 0, torch.nan))
    assert state.best[0] <= 0
    assert state.best_fitness.isfinite()


def test_search_with_infinite_fitness_keeps_the_initial_position(name):
    state = run_search(name, lambda x: torch.full((len(x),), torch.inf), iteration_count=5)
    assert state.positions.isfinite().all()
    assert state.best.tolist() == [0, 0, 0, 0]


def test_search_is_determined_by_the_seed_and_the_swarm(name):
    def compute_final_positions(swarm_name, seed):
        return run_search(swarm_name, compute_shifted_sphere, seed=seed, iteration_count=3).positions

    positions = compute_final_positions(name, seed=1)
    assert torch.equal(positions, compute_final_positions(name, seed=1))
    assert not torch.equal(positions, compute_final_positions(name, seed=2))
    for other_name in SWARMS.keys() - {name}:
        assert not torch.equal(positions, compute_final_positions(other_name, seed=1))


def test_make_swarm_rejects_an_unknown_option(name):
    with pytest.raises(InputError, match="option 'leadrs'"):
        make_swarm(name, {"leadrs": 1})


def test_population_spends_exactly_its_budget(name):
    batch_sizes = []

    def compute_fitness(candidates):
        batch_sizes.append(len(candidates["x"]))
        return compute_shifted_sphere(candidates["x"])

    population = create_population(name)
    for _ in range(13):
        population.step(compute_fitness)
    assert sum(batch_sizes) == 130


def test_resumed_population_matches_an_uninterrupted_one(name):
    def run_steps(population, step_count):
        for _ in range(step_count):
            population.step(lambda candidates: compute_shifted_sphere(candidates["x"]))

    uninterrupted = create_population(name)
    run_steps(uninterrupted, 5)
    file = io.BytesIO()
    torch.save(uninterrupted.state_dict(), file)
    resumed = create_population(name)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run_steps(uninterrupted, 8)
    run_steps(resumed, 8)
    assert torch.equal(uninterrupted.state.best, resumed.state.best)
