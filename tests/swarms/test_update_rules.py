"""Each vectorized update rule is compared with scalar loops over the published equations.

Both sides use the same random draws. Single-letter names are the symbols of the cited paper.
"""

import math
from itertools import product

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import torch

from elmtorch.swarms import CMAES, DE, GA, GWO, HHO, LSHADE, PSO, SRLPSO, SSA, WOA, State

POPULATION_SIZE = 7
DIMENSION_COUNT = 3
ITERATION_COUNT = 8
INDEX_PAIRS = list(product(range(POPULATION_SIZE), range(DIMENSION_COUNT)))


def compute_fitness(positions):
    return ((np.asarray(positions, dtype=float) - 0.3) ** 2).sum(-1)


def select_fittest(positions):
    return min(positions, key=compute_fitness)


def select_fitter_rows(first, second):
    """Return the fitter position of each pair of rows. A tie selects the row of ``first``."""
    return np.array([select_fittest(pair) for pair in zip(first, second, strict=True)])


def convert_to_normal(draws):
    """Convert uniform draws in (-1, 1) to standard normal ones."""
    return scipy.stats.norm.ppf((draws + 1) / 2)


def record_moves(swarm, generation_count=None, iteration_count=ITERATION_COUNT):
    """Yield each generation's number, previous positions, uniform draws and new positions."""
    state = State.initialize(torch.zeros(DIMENSION_COUNT), POPULATION_SIZE, iteration_count, seed=3)
    draw_uniform = state.uniform
    draws = []

    def draw_and_record(*shape, **bounds):
        values = draw_uniform(*shape, **bounds)
        draws.append(values.numpy().astype(float))
        return values

    state.uniform = draw_and_record
    for generation in range((generation_count or iteration_count) + 1):
        previous_positions = state.positions.numpy().astype(float)
        draws.clear()
        new_positions = swarm.ask(state)
        if generation:
            yield generation, previous_positions, list(draws), new_positions.numpy()
        swarm.tell(state, torch.tensor(compute_fitness(new_positions)))


@pytest.mark.parametrize("leader_count", [1, 3, POPULATION_SIZE])
def test_ssa_move_matches_the_published_equations(leader_count):
    evaluated_positions = []
    for t, x, (steps,), actual in record_moves(SSA(leader_count)):
        evaluated_positions += list(x.copy())
        best = select_fittest(evaluated_positions)
        c1 = 2 * math.exp(-((4 * t / ITERATION_COUNT) ** 2))
        assert np.abs(steps).max() <= c1
        for i, j in INDEX_PAIRS:
            x[i, j] = best[j] + steps[i, j] if i < leader_count else (x[i, j] + x[i - 1, j]) / 2
        np.testing.assert_allclose(actual, x.clip(-1, 1), atol=1e-6)


def test_ssa_leader_step_has_the_published_distribution():
    c2, c3 = np.random.default_rng(0).random((2, 20000))
    expected = np.where(c3 >= 0.5, 1, -1) * 0.5 * (2 * c2 - 1)
    actual = State.initialize(torch.zeros(1), 2, 1, 0).uniform(20000, low=-0.5, high=0.5)
    assert scipy.stats.ks_2samp(expected, actual.numpy()).pvalue > 0.01


@pytest.mark.parametrize("swarm", [PSO(), PSO(final_inertia=0.7, damping=0.1), SRLPSO()])
def test_pso_move_matches_the_published_equations(swarm):
    velocity = np.zeros((POPULATION_SIZE, DIMENSION_COUNT))
    personal_bests = None
    evaluated_positions = []
    for t, x, ((r1, r2), *target_draws), actual in record_moves(swarm):
        evaluated_positions += list(x.copy())
        personal_bests = x.copy() if personal_bests is None else select_fitter_rows(personal_bests, x)
        progress = t / ITERATION_COUNT
        target = select_fittest(evaluated_positions)
        if target_draws:  # only SRLPSO draws its social target
            target = np.where(target_draws[0] < progress, select_fittest(x), max(x, key=compute_fitness))
        w = swarm.inertia + (swarm.final_inertia - swarm.inertia) * progress
        w *= (1 - swarm.damping) ** (t - 1)
        for i, j in INDEX_PAIRS:
            cognitive_term = swarm.cognitive * r1[i, j] * (personal_bests[i, j] - x[i, j])
            social_term = swarm.social * r2[i, j] * (target[j] - x[i, j])
            velocity[i, j] = np.clip(w * velocity[i, j] + cognitive_term + social_term, -0.4, 0.4)
        np.testing.assert_allclose(actual, (x + velocity).clip(-1, 1), atol=1e-5)
        velocity[abs(x + velocity) > 1] = 0


def test_pso_resets_the_velocity_components_that_cross_a_bound():
    swarm = PSO(inertia=1, final_inertia=1, cognitive=0, social=0)
    state = State.initialize(torch.tensor([0.9, -0.9, 0.0]), 2, ITERATION_COUNT, seed=0)
    swarm.tell(state, torch.zeros(2))
    state.memory["velocity"][0] = torch.tensor([0.25, -0.25, 0.25])
    assert swarm.ask(state)[0].tolist() == [1, -1, 0.25]
    assert state.memory["velocity"][0].tolist() == [0, 0, 0.25]


@pytest.mark.parametrize("swarm", [DE(), DE(scale=0.25, max_scale=0.75, crossover=0.6)])
def test_de_move_matches_the_published_equations(swarm):
    parents = None
    for _, x, (keys, scales, crossover_draws, forced_draws), actual in record_moves(swarm):
        parents = x if parents is None else select_fitter_rows(x, parents)
        assert swarm.scale - 1e-6 <= scales.min() <= scales.max() <= (swarm.max_scale or swarm.scale) + 1e-6
        expected = parents.copy()
        for i, j in INDEX_PAIRS:
            other_indices = set(range(POPULATION_SIZE)) - {i}
            r1, r2, r3 = sorted(other_indices, key=lambda index: -keys[i, index])[:3]
            if crossover_draws[i, j] < swarm.crossover or j == int(forced_draws[i, 0] * DIMENSION_COUNT):
                expected[i, j] = parents[r1, j] + scales[i, 0] * (parents[r2, j] - parents[r3, j])
        np.testing.assert_allclose(actual, expected.clip(-1, 1), atol=1e-6)


def test_gwo_move_matches_the_published_equations():
    evaluated_positions = []
    for t, x, draws, actual in record_moves(GWO()):
        evaluated_positions += list(x)
        leaders = sorted(evaluated_positions, key=compute_fitness)[:3]
        expected = np.zeros_like(x)
        for (i, j), k in product(INDEX_PAIRS, range(3)):
            coefficient_c = draws[2 * k][i, j]
            coefficient_a = draws[2 * k + 1][i, j]
            assert 0 <= coefficient_c <= 2
            assert abs(coefficient_a) <= 2 * (1 - t / ITERATION_COUNT)
            distance = abs(coefficient_c * leaders[k][j] - x[i, j])
            expected[i, j] += (leaders[k][j] - coefficient_a * distance) / 3
        np.testing.assert_allclose(actual, expected.clip(-1, 1), atol=1e-5)


def test_woa_move_matches_the_authors_loop():
    """Whales move in place, and are clipped after the last has moved."""
    iteration_count = 40
    evaluated_positions = []
    moved_partner_count = 0
    for t, x, (draws, *partner_draws), actual in record_moves(WOA(), iteration_count=iteration_count):
        evaluated_positions += list(x.copy())
        best = select_fittest(evaluated_positions)
        a = 2 * (1 - t / iteration_count)
        partners = iter(np.ravel(partner_draws) * POPULATION_SIZE)
        for i, (r1, r2, p, r3) in enumerate(draws[..., 0].T):
            coefficient_a = 2 * a * r1 - a
            phase = np.interp(r3, [0, 1], [1, -1 - t / iteration_count])
            for j in range(DIMENSION_COUNT):
                if p >= 0.5:
                    x[i, j] = best[j] + abs(best[j] - x[i, j]) * math.exp(phase) * math.cos(math.tau * phase)
                    continue
                target = best[j]
                if abs(coefficient_a) >= 1:
                    partner = int(next(partners))
                    moved_partner_count += partner < i
                    target = x[partner, j]
                x[i, j] = target - coefficient_a * abs(2 * r2 * target - x[i, j])
        np.testing.assert_allclose(actual, x.clip(-1, 1), atol=1e-5)
    assert moved_partner_count > 10


def apply_hho_rule(hawks, index, prey, progress, draws):
    """Return the name of the rule that ``draws`` select for one hawk, and its new position."""
    energy_draw, q, r, r1, r2, r3, r4, r5, partner_draw = draws
    energy = 2 * (2 * energy_draw - 1) * (1 - progress)
    jump_strength = 2 * (1 - r5)
    hawk = hawks[index]
    partner = hawks[int(partner_draw * POPULATION_SIZE)]
    mean = hawks.mean(axis=0)
    if abs(energy) >= 1 and q >= 0.5:
        return "follow", partner - r1 * abs(partner - 2 * r2 * hawk)
    if abs(energy) >= 1:
        return "perch", prey - mean - r3 * (-1 + r4 * 2)
    if r >= 0.5 and abs(energy) >= 0.5:
        return "soft besiege", prey - hawk - energy * abs(jump_strength * prey - hawk)
    if r >= 0.5:
        return "hard besiege", prey - energy * abs(prey - hawk)
    if abs(energy) >= 0.5:
        return "soft dive", prey - energy * abs(jump_strength * prey - hawk)
    return "hard dive", prey - energy * abs(jump_strength * prey - mean)


def test_hho_move_matches_the_published_equations():
    hawks = None
    evaluated_positions = []
    failed_dives = {}
    applied_rules = set()
    for _, x, draws, actual in record_moves(HHO(), generation_count=11):
        hawks = x.copy() if hawks is None else hawks
        evaluated_positions += list(x)
        if failed_dives:
            u, v = convert_to_normal(draws[0])
            levy_flights = 0.01 * 0.696575 * u / abs(v) ** (1 / 1.5)
            expected = np.array(list(failed_dives.values())) + draws[1] * levy_flights
            np.testing.assert_allclose(actual, expected.clip(-1, 1), atol=1e-4)
            for index, position in zip(failed_dives, actual, strict=True):
                hawks[index] = select_fittest([hawks[index], position])
            failed_dives.clear()
            applied_rules.add("Levy flight")
            continue
        prey = select_fittest(evaluated_positions)
        progress = min(len(evaluated_positions) / POPULATION_SIZE / ITERATION_COUNT, 1)
        previous_hawks = hawks.copy()
        for index, hawk_draws in enumerate(draws[0][..., 0].T):
            rule, expected = apply_hho_rule(previous_hawks, index, prey, progress, hawk_draws)
            np.testing.assert_allclose(actual[index], expected.clip(-1, 1), atol=1e-5, err_msg=rule)
            applied_rules.add(rule)
            if "dive" in rule and compute_fitness(actual[index]) >= compute_fitness(previous_hawks[index]):
                failed_dives[index] = actual[index].copy()
            else:
                hawks[index] = actual[index]
    assert len(applied_rules) == 7


def test_ga_move_matches_the_published_equations():
    evaluated_positions = []
    for _, x, draws, actual in record_moves(GA()):
        entrant_draws, crossover_draws, blend_weights, mutation_draws, random_genes = draws
        evaluated_positions += list(x)
        pool = np.array([*x, select_fittest(evaluated_positions)])
        entrants = (entrant_draws * len(pool)).astype(int).reshape(2, 2, POPULATION_SIZE)
        for i, j in INDEX_PAIRS:
            first_parent = select_fittest(pool[entrants[:, 0, i]])
            second_parent = select_fittest(pool[entrants[:, 1, i]])
            gene = first_parent[j]
            if crossover_draws[i] < 0.9:
                gene += blend_weights[i, j] * (second_parent[j] - first_parent[j])
            if mutation_draws[i, j] < 1 / DIMENSION_COUNT:
                gene = random_genes[i, j]
            assert -0.5 <= blend_weights[i, j] <= 1.5
            assert actual[i, j] == pytest.approx(np.clip(gene, -1, 1), abs=1e-5)


def compute_lshade_population_size(evaluation_count):
    budget = POPULATION_SIZE * (ITERATION_COUNT + 1)
    return round(POPULATION_SIZE + (4 - POPULATION_SIZE) * evaluation_count / budget)


def test_lshade_move_matches_the_published_equations():
    parents = None
    archive = []
    history = [(0.5, 0.5)] * 6
    evaluation_count = POPULATION_SIZE
    for _, x, (draws, crossover_draws), actual in record_moves(LSHADE(archive=99)):
        parents = list(x) if parents is None else parents
        entry_draws, rate_draws, scale_draws, pbest_draws, r1_draws, r2_draws, forced_draws = draws
        parent_count = len(parents)
        pool = parents + archive
        survivors = list(parents)
        successes = []
        assert parent_count == len(actual) == compute_lshade_population_size(evaluation_count)
        for i, parent in enumerate(parents):
            mean_f, mean_cr = history[int(entry_draws[i] * 6)]
            cr = np.nan_to_num(np.clip(mean_cr + 0.1 * convert_to_normal(2 * rate_draws[i] - 1), 0, 1))
            cauchy = scipy.stats.cauchy(mean_f, 0.1)
            f = min(cauchy.ppf(cauchy.cdf(0) + scale_draws[i] * cauchy.sf(0)), 1)
            pbest = sorted(parents, key=compute_fitness)[int(pbest_draws[i] * 2)]
            r1 = (i + 1 + int(r1_draws[i] * (parent_count - 1))) % parent_count
            r2_choices = [index for index in range(len(pool)) if index not in (i, r1)]
            r2 = r2_choices[int(r2_draws[i] * len(r2_choices))]
            mutant = parent + f * (pbest - parent) + f * (parents[r1] - pool[r2])
            mutant = np.where(abs(mutant) > 1, (np.sign(mutant) + parent) / 2, mutant)
            is_from_mutant = crossover_draws[i] < cr
            is_from_mutant[int(forced_draws[i] * DIMENSION_COUNT)] = True
            np.testing.assert_allclose(actual[i], np.where(is_from_mutant, mutant, parent), atol=1e-4)
            improvement = compute_fitness(parent) - compute_fitness(actual[i])
            if improvement > 0:
                successes.append((improvement, f, cr))
                archive.append(parent)
                survivors[i] = actual[i].astype(float)
        if successes:
            improvements, *successful_rates = np.transpose(successes)
            lehmer_means = [improvements @ rates**2 / (improvements @ rates) for rates in successful_rates]
            history = [*history[1:], lehmer_means]
        evaluation_count += parent_count
        next_size = compute_lshade_population_size(evaluation_count)
        parents = survivors
        if next_size < parent_count:
            parents = sorted(survivors, key=compute_fitness)[:next_size]


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_cmaes_move_matches_the_published_equations(is_diagonal):
    n = DIMENSION_COUNT
    weights = np.log((POPULATION_SIZE + 1) / 2) - np.log(np.arange(1, POPULATION_SIZE // 2 + 1))
    weights /= weights.sum()
    mu = 1 / (weights @ weights)
    expected_norm = math.sqrt(2) * scipy.special.gamma((n + 1) / 2) / scipy.special.gamma(n / 2)
    rate_factor = (n + 2) / 3 if is_diagonal else 1
    c_sigma = (mu + 2) / (n + mu + 5)
    c_c = (4 + mu / n) / (n + 4 + 2 * mu / n)
    c_1 = rate_factor * 2 / ((n + 1.3) ** 2 + mu)
    c_mu = rate_factor * 2 * (mu - 2 + 1 / mu) / ((n + 2) ** 2 + mu)
    d_sigma = 1 + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1) + c_sigma

    mean = None
    sigma = 0.5
    covariance = np.eye(n)
    p_sigma = np.zeros(n)
    p_c = np.zeros(n)
    for t, x, (draws,), actual in record_moves(CMAES(diagonal_above=0 if is_diagonal else 50)):
        mean = select_fittest(x) if mean is None else mean
        covariance_root = scipy.linalg.sqrtm(covariance).real
        expected = [mean + sigma * covariance_root @ z for z in convert_to_normal(draws)]
        np.testing.assert_allclose(actual, np.clip(expected, -1, 1), atol=3e-3)

        steps = [(parent - mean) / sigma for parent in sorted(actual, key=compute_fitness)[: len(weights)]]
        mean_step = sum(weight * step for weight, step in zip(weights, steps, strict=True))
        whitened_step = np.linalg.solve(covariance_root, mean_step)
        p_sigma = (1 - c_sigma) * p_sigma + math.sqrt(c_sigma * (2 - c_sigma) * mu) * whitened_step
        norm = np.linalg.norm(p_sigma)
        h = int(norm / math.sqrt(1 - (1 - c_sigma) ** (2 * t)) < (1.4 + 2 / (n + 1)) * expected_norm)
        p_c = (1 - c_c) * p_c + h * math.sqrt(c_c * (2 - c_c) * mu) * mean_step
        covariance *= 1 + c_1 * (1 - h) * c_c * (2 - c_c) - c_1 - c_mu
        covariance += c_1 * np.outer(p_c, p_c)
        for weight, step in zip(weights, steps, strict=True):
            covariance += c_mu * weight * np.outer(step, step)
        if is_diagonal:
            covariance = np.diag(np.diag(covariance))
        mean = mean + sigma * mean_step
        sigma *= math.exp(c_sigma / d_sigma * (norm / expected_norm - 1))
