"""Selection of input columns by a swarm, with one gene for each column."""

import math

import torch
from torch import Tensor

from elmtorch.functional.activations import ACTIVATIONS
from elmtorch.functional.backend import matmul
from elmtorch.swarms import make_swarm
from elmtorch.swarms.population import FitnessFunction, Population
from elmtorch.training.config import Recipe
from elmtorch.training.fitness import (
    FITNESS_DTYPES,
    Candidates,
    build_mixed_precision_fitness,
)
from elmtorch.training.fitness_problem import FitnessProblem
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import RandomStream, create_generator, derive_seed

DEFAULT_SWARM = "ssa"
FALSE_DISCOVERY_RATE = 0.1  # of the univariate tests; lenient, because the search filters again
MAX_SEARCHED_COLUMNS = 100  # bounds the dimension of the search
SIGNIFICANT_COLUMN_PENALTY = 0.5  # in deviance; enough to drop a redundant column
PROXY_NODE_COUNT = 16  # the ELM that scores a subset is solved for every candidate, so it is small
PROXY_RIDGE = 30.0  # times the mean sample weight
MIN_SINGULAR_VALUE = 1e-8  # a smaller one belongs to a linearly dependent column
# Bonferroni weights of the two univariate tests. Most associations are monotonic.
LINEAR_TEST_WEIGHT = 0.8
QUADRATIC_TEST_WEIGHT = 0.2


def select_columns(recipe: Recipe, data: PreprocessedData, source_columns: Tensor) -> Tensor:
    """Return the ``[columns]`` mask of the columns to keep.

    The fitness is a small ELM's leave-one-out deviance plus a penalty for each selected column. Among many
    irrelevant columns some lower the deviance by chance, so a column with no significant univariate
    association is penalized by the largest gain that chance is expected to give.

    Args:
        recipe: The settings of the swarm, and the seed.
        data: Training data with encoded and standardized features.
        source_columns: ``[inputs]``, the index of the column that each feature encodes.
    """
    from scipy.stats import false_discovery_control

    p_values = _compute_p_values(data, source_columns)
    adjusted_p_values = data.features.new_tensor(false_discovery_control(p_values.numpy(force=True)))
    is_significant = adjusted_p_values <= FALSE_DISCOVERY_RATE
    penalties = torch.where(is_significant, SIGNIFICANT_COLUMN_PENALTY, 2 * math.log(len(p_values)))
    searched_columns = p_values.argsort(stable=True)[:MAX_SEARCHED_COLUMNS]
    gene_penalties = penalties[searched_columns].double()

    # A positive gene selects its column. The search starts from the significant columns, or the best one.
    genes = is_significant[searched_columns].double() - 0.5
    genes[0] = 0.5
    feature_has_gene = source_columns[:, None] == searched_columns
    compute_errors = _build_subset_error(data, feature_has_gene, genes, recipe.random_state)

    def evaluate_candidates(candidates: Candidates) -> Tensor:
        is_selected = candidates["genes"] > 0
        deviances = data.group_count * compute_errors(candidates).log()
        fitness = deviances + is_selected.double() @ gene_penalties
        return fitness.masked_fill(~is_selected.any(dim=1), math.inf)

    swarm = make_swarm(recipe.swarm or DEFAULT_SWARM, recipe.swarm_options)
    seed = derive_seed(recipe.random_state, RandomStream.FEATURE_SELECTION)
    population = Population(
        {"genes": genes}, {"genes": (-1, 1)}, swarm, recipe.population, recipe.iterations, seed
    )
    searched_feature_count = int(feature_has_gene.any(dim=1).sum())
    population.configure_chunks(len(data) * (searched_feature_count + PROXY_NODE_COUNT))
    for _ in range(recipe.iterations + 1):
        population.step(evaluate_candidates)
    population.apply_best_candidate()
    return torch.zeros_like(is_significant).index_put((searched_columns,), genes > 0)


def _build_subset_error(
    data: PreprocessedData, feature_has_gene: Tensor, initial_genes: Tensor, seed: int
) -> FitnessFunction:
    """Return a function from genes to the leave-one-out error of an ELM with direct links on their columns.

    ``feature_has_gene`` is the ``[inputs, genes]`` mask of the gene that selects each feature.
    """
    is_searched = feature_has_gene.any(dim=1)
    searched_features = data.features[:, is_searched]
    random_weight = torch.randn(
        PROXY_NODE_COUNT, searched_features.shape[1], generator=create_generator(seed)
    )
    float64_constants = [
        feature_has_gene[is_searched].double().T,
        searched_features.T.contiguous(),
        random_weight.to(searched_features),
        torch.linspace(0, math.pi, PROXY_NODE_COUNT).to(searched_features)[:, None],
    ]
    constants = {dtype: [constant.to(dtype) for constant in float64_constants] for dtype in FITNESS_DTYPES}

    def compute_bases(candidates: Candidates, dtype: torch.dtype) -> Tensor:
        gene_to_feature, features, weight, phases = constants[dtype]
        masks = (candidates["genes"] > 0).to(dtype) @ gene_to_feature
        selected_counts = masks.sum(1)
        normalized_masks = masks / selected_counts.clamp(min=1).sqrt()[:, None]
        nodes = ACTIVATIONS["sine"](matmul(weight * normalized_masks[:, None], features).add_(phases))
        # Each candidate's selected features come first, zero-padded to the size of the largest subset.
        link_count = max(int(selected_counts.max()), 1)
        link_indices = masks.argsort(dim=1, descending=True, stable=True)[:, :link_count]
        links = features[link_indices] * masks.gather(1, link_indices)[..., None]
        return torch.cat([links, nodes], dim=1).mT

    ridge = PROXY_RIDGE * data.get_weights().mean().item()
    problem = FitnessProblem.from_recipe(Recipe(ridge=ridge), data)
    return build_mixed_precision_fitness(problem, compute_bases, {"genes": initial_genes[None]})


def _compute_p_values(data: PreprocessedData, source_columns: Tensor) -> Tensor:
    """Return each column's p-value for a linear or quadratic association with the targets, by score tests."""
    from scipy.special import chdtrc

    sqrt_weights = data.normalized_weights.sqrt()[:, None]

    def compute_centered_basis(terms: Tensor) -> Tensor:
        weighted_terms = (terms - data.normalized_weights @ terms) * sqrt_weights
        left_vectors, singular_values, _ = torch.linalg.svd(weighted_terms, full_matrices=False)
        return left_vectors[:, singular_values > MIN_SINGULAR_VALUE]

    target_basis = compute_centered_basis(data.targets)
    statistics = []
    degrees_of_freedom = []
    for column_index in range(int(source_columns.max()) + 1):
        linear_terms = data.features[:, source_columns == column_index]
        quadratic_terms = torch.cat([linear_terms, linear_terms * linear_terms], dim=1)
        for terms in (linear_terms, quadratic_terms):
            basis = compute_centered_basis(terms)
            statistics.append(data.group_count * (basis.T @ target_basis).square().sum().item())
            degrees_of_freedom.append(max(basis.shape[1] * target_basis.shape[1], 1))
    p_values = data.features.new_tensor(chdtrc(degrees_of_freedom, statistics))
    linear_p_values, quadratic_p_values = p_values.view(-1, 2).T
    corrected = torch.minimum(
        linear_p_values / LINEAR_TEST_WEIGHT, quadratic_p_values / QUADRATIC_TEST_WEIGHT
    )
    return corrected.clamp(max=1)
