"""Distillation of the default model into a small ELM with direct links, whose nodes a swarm adds greedily."""

import math
from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from elmtorch.functional.activations import ACTIVATIONS
from elmtorch.functional.backend import matmul
from elmtorch.networks import RVFL, DirectLinks, Network, OnColumns
from elmtorch.outcomes import Regression
from elmtorch.swarms import make_swarm
from elmtorch.swarms.population import FitnessFunction, Population
from elmtorch.training.config import Recipe
from elmtorch.training.plan import TrainingPlan, resolve_plan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.sampling import MAX_SAMPLE_ROWS
from elmtorch.training.seeding import RandomStream, create_generator, derive_seed
from elmtorch.training.strategies.base import TrainingStrategy
from elmtorch.training.strategies.closed_form import ClosedForm, fit_layer
from elmtorch.training.strategies.wide_distillation import ProjectedData, project_wide_data
from elmtorch.utils.errors import InputError
from elmtorch.utils.stacking import get_padding_key, stack_padded

MAX_DEFAULT_NODES = 32  # keeps the student small at any budget
MAX_SEARCH_ROWS = 1500  # enough to rank candidates on noise-free targets
MIN_GAIN = 0.002  # fraction of the variance of the teacher's scores that a node must explain
MIN_PROJECTED_GAIN = 0.0002  # links to projections leave only 1% to 10% of that variance
DEFAULT_SCALE = 1.5  # standard deviation of a node's pre-activation
MAX_BIAS = 3.0  # two standard deviations at the default scale
# A node that is nearly a linear combination of the basis would need a huge weight, so its gain is damped.
COLLINEARITY_TOLERANCE = 1e-3


class GreedyDistillation(TrainingStrategy):
    """Fits the scores of the default model, the teacher. They have no label noise for a search to overfit.

    The direct links are solved first. The generations are divided into rounds, and in each round a new
    swarm searches for the node that explains most of the residual. The fitness is the unexplained fraction
    of the variance of the teacher's scores. If the links alone would interpolate the rows, the search runs
    on the data of ``project_wide_data``.

    A node is an ``[inputs + 1]`` tensor of its weights, followed by its bias.

    Args:
        plan: A plan whose recipe has a swarm.
        data: The training data, in hash order.
    """

    def __init__(self, plan: TrainingPlan, data: PreprocessedData) -> None:
        recipe = plan.recipe
        assert recipe.swarm
        generation_count = recipe.iterations + 1
        self._plan = plan
        self._recipe = recipe
        self._swarm = make_swarm(recipe.swarm, recipe.swarm_options)
        self._activation = recipe.activation or "tanh"
        self._round_count = recipe.hidden or min(round(math.sqrt(generation_count)), MAX_DEFAULT_NODES)
        self.max_steps = max(generation_count, self._round_count)
        self._input_count = data.input_count
        self._sketch_width = data.layout.sketch_width

        teacher_plan = resolve_plan(Recipe(random_state=recipe.random_state))
        teacher_strategy = ClosedForm([teacher_plan], data[:MAX_SAMPLE_ROWS])
        teacher = teacher_strategy.get_best_network()
        self._teacher_held_out = teacher_strategy.get_held_out_scores()
        self._student_data = _create_student_data(data, teacher)
        self._search_data = self._student_data[:MAX_SEARCH_ROWS]
        self._projected_data: ProjectedData | None = None
        self._min_gain = MIN_GAIN
        if self._search_data.input_count + 1 >= len(self._search_data):
            linear_model = fit_layer(plan, self._build_layer([]), self._student_data)
            generator = create_generator(derive_seed(recipe.random_state, RandomStream.SYNTHETIC_ROWS))
            self._projected_data = project_wide_data(data[:MAX_SEARCH_ROWS], teacher, linear_model, generator)
            self._student_data = self._projected_data.data
            self._search_data = self._projected_data.data
            self._min_gain = MIN_PROJECTED_GAIN

        # [inputs + 1, rows], so that one product gives the pre-activations of all candidates.
        self._search_inputs = pad(self._search_data.features, (0, 1), value=1.0).float().T.contiguous()
        self._sqrt_weights = self._search_data.normalized_weights.sqrt().float()
        self.step_value_count = recipe.population * sum(self._search_inputs.shape)
        self.is_on_cpu = data.features.is_cpu
        self._reset_search(nodes=[], steps_taken=0)

    def step(self) -> Tensor:
        if self.is_at_minimum:
            return self._residual_variance.double()
        return self.step_batch([self], 1)[0]

    @property
    def batch_key(self) -> Hashable | None:
        population_key = self._population.batch_key
        if population_key is None:
            return None
        node_settings = (self._activation, self._recipe.scale, self._round_count)
        return (
            population_key,
            node_settings,
            self._residuals.shape[1],
            get_padding_key(self._orthonormal_basis),
        )

    @classmethod
    def step_batch(cls, strategies: Sequence[Self], max_step_count: int) -> Tensor:
        """Take at most the remaining steps of the round."""
        first = strategies[0]
        round_index = first._round_index
        round_end = math.ceil((round_index + 1) * first.max_steps / first._round_count)
        step_count = min(round_end - first._steps_taken, max_step_count)
        if any(search._is_exhausted for search in strategies):
            step_count = 1
        fitness_function = cls._build_fitness(strategies)
        with Population.stack([search._population for search in strategies]) as population:
            best_fitness = [population.step(fitness_function) for _ in range(step_count)]
        for search in strategies:
            search._steps_taken += step_count
            if search._round_index > round_index:
                search._start_round(search._get_best_nodes())
        return torch.stack(best_fitness)

    def get_best_network(self) -> Network:
        layer = self._build_layer(self._get_best_nodes())
        return self._expand_to_all_inputs(fit_layer(self._plan, layer, self._student_data))

    def get_initial_network(self) -> Network:
        return self._expand_to_all_inputs(self._build_layer(self._get_best_nodes()))

    def get_held_out_scores(self) -> PreprocessedData:
        """Return the leave-one-out scores of the teacher."""
        return self._teacher_held_out

    @property
    def is_at_minimum(self) -> bool:
        return self._steps_taken > 0 and self._is_exhausted

    def has_improved(self, history: Sequence[float]) -> bool:
        return bool(self._get_best_nodes())

    def count_evaluations(self, step_count: int) -> int:
        return self._steps_taken * self._recipe.population

    def state_dict(self) -> dict[str, Any]:
        return {"nodes": deepcopy(self._nodes), "steps": self._steps_taken, **self._population.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "nodes" not in state:
            raise InputError(
                "The checkpoint's search was started by elmtorch 0.1.0, which used another algorithm, and "
                "cannot be resumed. Start it again."
            )
        if len(state["search"]["best"]) != len(self._search_inputs):
            # Before format 4, the nodes of wide data had a weight for every column. Replay the steps.
            self._reset_search(nodes=[], steps_taken=0)
            for _ in range(state["steps"]):
                self.step()
            return
        self._reset_search([node.to(self._search_inputs) for node in state["nodes"]], state["steps"])
        self._population.load_state_dict(state)

    @property
    def _is_exhausted(self) -> bool:
        """Whether the residual variance is less than another node would have to explain."""
        return not self._recipe.hidden and bool(self._residual_variance < self._min_gain)

    @property
    def _round_index(self) -> int:
        return self._steps_taken * self._round_count // self.max_steps

    def _reset_search(self, nodes: list[Tensor], steps_taken: int) -> None:
        """Solve the direct links, accept ``nodes``, and start the round that follows ``steps_taken``."""
        data = self._search_data
        sqrt_weights = data.normalized_weights.sqrt()[:, None]
        links = pad(data.features, (0, 1), value=1.0) * sqrt_weights
        left_vectors, singular_values, _ = torch.linalg.svd(links, full_matrices=False)
        is_independent = singular_values > COLLINEARITY_TOLERANCE * singular_values[0]
        self._orthonormal_basis = left_vectors[:, is_independent].float()
        targets = data.centered_targets * sqrt_weights
        targets = (targets / targets.norm().clamp(min=1e-30)).float()
        self._residuals = targets - self._orthonormal_basis @ (self._orthonormal_basis.T @ targets)
        self._nodes: list[Tensor] = []
        self._steps_taken = steps_taken
        self._start_round(nodes)

    def _start_round(self, nodes: list[Tensor]) -> None:
        """Accept ``nodes``, which extend the accepted ones, and create the swarm for the next node."""
        for node in nodes[len(self._nodes) :]:
            self._extend_basis(node)
        self._nodes = nodes
        self._residual_variance = self._residuals.square().sum()
        initial_node = self._search_inputs.new_zeros(len(self._search_inputs))
        iteration_count = max(self.max_steps // self._round_count - 1, 1)
        seed = derive_seed(self._recipe.random_state, RandomStream.SWARM, self._round_index)
        self._population = Population(
            {"node": initial_node},
            {"node": (-1, 1)},
            self._swarm,
            self._recipe.population,
            iteration_count,
            seed,
        )

    def _extend_basis(self, node: Tensor) -> None:
        """Add a node's activations to the basis by Gram-Schmidt, and update the residuals."""
        basis = self._orthonormal_basis
        direction = self._compute_activations(node[None], self._search_inputs, self._sqrt_weights)[0]
        for _ in range(2):  # the second pass removes the float32 rounding error of the first
            direction = normalize(direction - basis @ (direction @ basis), dim=0)
        self._orthonormal_basis = torch.cat([basis, direction[:, None]], dim=1)
        self._residuals = self._residuals - torch.outer(direction, direction @ self._residuals)

    def _get_best_nodes(self) -> list[Tensor]:
        """Return the accepted nodes, and this round's best if ``hidden`` is set or its gain is sufficient."""
        state = self._population.state
        if not state.generation:
            return list(self._nodes)
        if self._recipe.hidden or self._residual_variance - state.best_fitness >= self._min_gain:
            (best_node,) = self._decode_nodes(state.best[None].to(self._search_inputs))
            return [*self._nodes, best_node]
        return list(self._nodes)

    def _decode_nodes(self, positions: Tensor) -> Tensor:
        """Map ``[..., candidates, inputs + 1]`` swarm positions in [-1, 1] to nodes."""
        # Cubing makes most weights small, so that a node on a few columns is easy to find.
        directions = normalize(positions[..., :-1] ** 3, dim=-1)
        biases = MAX_BIAS / DEFAULT_SCALE * positions[..., -1:]
        return (self._recipe.scale or DEFAULT_SCALE) * torch.cat([directions, biases], dim=-1)

    def _compute_activations(self, nodes: Tensor, inputs: Tensor, sqrt_weights: Tensor) -> Tensor:
        """Return the ``[..., nodes, rows]`` activations, scaled by the square roots of the sample weights."""
        return ACTIVATIONS[self._activation](matmul(nodes, inputs)).mul_(sqrt_weights)

    @classmethod
    def _build_fitness(cls, searches: Sequence[Self]) -> FitnessFunction:
        """Return the residual variance after adding each candidate. An orthonormal basis needs no solve."""

        def stack(tensors: list[Tensor]) -> Tensor:
            return tensors[0] if len(tensors) == 1 else stack_padded(tensors)

        first = searches[0]
        output_count = first._residuals.shape[1]
        inputs = stack([search._search_inputs for search in searches])
        sqrt_weights = stack([search._sqrt_weights[None] for search in searches])
        residual_variances = stack([search._residual_variance[None] for search in searches])
        residuals_and_bases = stack(
            [torch.cat([search._residuals, search._orthonormal_basis], dim=1) for search in searches]
        )

        def evaluate_candidates(candidates: dict[str, Tensor]) -> Tensor:
            activations = first._compute_activations(
                first._decode_nodes(candidates["node"]), inputs, sqrt_weights
            )
            squared_products = matmul(activations, residuals_and_bases).square_()
            squared_covariances = squared_products[..., :output_count].sum(dim=-1)
            variances_in_basis = squared_products[..., output_count:].sum(dim=-1)
            new_variances = (activations.square_().sum(dim=-1) - variances_in_basis).clamp_(min=0)
            return residual_variances - squared_covariances / (new_variances + COLLINEARITY_TOLERANCE)

        return evaluate_candidates

    def _build_layer(self, nodes: list[Tensor]) -> Network:
        """Return the student with direct links, the given hidden nodes and an unsolved readout."""
        data = self._student_data
        if not nodes:
            return DirectLinks(data.input_count, data.output_count).to(data.features.device)
        network = RVFL(data.input_count, data.output_count, len(nodes), self._activation, torch.Generator())
        parameters = torch.stack(nodes)
        network.weight.copy_(parameters[:, :-1])
        network.bias.copy_(parameters[:, -1])
        return network.to(data.features.device)

    def _expand_to_all_inputs(self, network: Network) -> Network:
        """Return the equivalent of a student network that takes the preprocessed features."""
        if self._projected_data is not None:
            network = self._projected_data.expand_network(network)
        if not self._sketch_width:
            return network
        column_indices = torch.arange(self._sketch_width, self._input_count)
        return OnColumns.from_network(network, column_indices, self._input_count)


@torch.no_grad()
def _create_student_data(data: PreprocessedData, teacher: Network) -> PreprocessedData:
    """Return the regression of the teacher's scores on the columns.

    A sketch is dropped: it is redundant with direct links, and would dominate a few tabular columns.
    """
    scores = torch.cat([teacher(batch) for batch in data.features.split(MAX_SAMPLE_ROWS)])
    columns = data.features[:, data.layout.columns]
    return PreprocessedData(columns, scores, data.groups, data.weights, labels=scores, outcome=Regression())
