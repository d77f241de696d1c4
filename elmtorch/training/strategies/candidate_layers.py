"""The candidate hidden layers that closed-form training solves and stacks."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from elmtorch.networks import ELM, AdditiveSines, DirectLinks, Network, OnColumns, OnProjections
from elmtorch.training.config import Recipe
from elmtorch.training.plan import TrainingPlan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import RandomStream, create_generator, derive_seed
from elmtorch.training.strategies.base import initialize_network
from elmtorch.training.strategies.wide_inputs import compute_principal_axes, has_wide_inputs


class LayerSpec(NamedTuple):
    """The distribution of a random layer's weights.

    Attributes:
        scale: Standard deviation of a node's pre-activation.
        fan_in: Number of inputs of each node, or None for a dense layer.
    """

    scale: float
    fan_in: int | None = None


NEAR_LINEAR_LAYER = LayerSpec(scale=0.3)
NONLINEAR_LAYERS = [
    LayerSpec(scale=0.9),
    LayerSpec(scale=1.6),  # close to a nearest-neighbor model
    LayerSpec(scale=0.8, fan_in=1),  # an additive model, with a curve for each column
    LayerSpec(scale=1.0, fan_in=2),  # pairwise interactions
]
SIGMOID_SCALE_FACTOR = 4  # a sigmoid needs a wider input than the other activations to be as nonlinear
BIAS_RANGE_IN_STDS = 1.5  # of the pre-activation, so that nodes are nonlinear across the range of the data
MAX_INPUTS_FOR_SPARSE_LAYERS = 150  # with more, each input gets too few nodes

# Candidate values of ``scale`` for networks that build their own layer.
KERNEL_SCALES = [0.2, 0.5, 1.0, 1.5, 2.5]
RANDOM_LAYER_SCALES = [1.0, 2.0, 4.0]

# The default width grows with the inputs and the rows.
MIN_NODES = 192
NODES_PER_INPUT = 24
ROWS_PER_NODE = 10
# The solve is cubic in the smaller of rows and nodes, so the width is limited most where rows are many.
MAX_ROWS_OF_SMALL_DATA = 400
MAX_INPUTS_OF_NARROW_DATA = 64
MAX_NODES_FOR_SMALL_DATA = 4096
MAX_NODES_FOR_WIDE_DATA = 1024
MAX_NODES_FOR_NARROW_DATA = 384
MAX_NODES_FOR_SKETCH = 2048  # more were no more accurate

# Few inputs are important, so an importance-weighted layer needs few nodes.
MAX_IMPORTANCE_LAYER_INPUTS = 64
MAX_IMPORTANCE_LAYER_NODES = 256
TREE_IMPORTANCE_LAYER = LayerSpec(scale=1.2)
RELEVANCE_LAYER = LayerSpec(scale=0.9)  # its columns come from an additive model, so it is smoother

# The default model's layers for wide inputs.
PRINCIPAL_LAYER = LayerSpec(scale=1.2)
MAX_PRINCIPAL_COMPONENTS = 48
NODES_PER_COMPONENT = 48
MAX_NODES_FOR_ADDITIVE_LAYER = 16_384  # bounds memory; with many rows, MAX_NODES_FOR_WIDE_DATA bounds time


def create_candidate_layers(plan: TrainingPlan, data: PreprocessedData) -> list[Network]:
    """Return networks with initialized hidden layers and unsolved readouts.

    Args:
        plan: A plan with a closed-form readout.
        data: The training data.
    """
    recipe = plan.recipe
    if plan.strategy == "stacking" and has_wide_inputs(data):
        return _create_wide_layers(recipe, data)
    if plan.uses_layer_families:
        return _create_layer_families(plan, data)
    if plan.readout == "pseudo_inverse" or recipe.prune or recipe.scale or recipe.initial_network is not None:
        return [initialize_network(recipe, data)[0]]
    scales = RANDOM_LAYER_SCALES if recipe.network_class.has_random_layer else KERNEL_SCALES
    return [initialize_network(replace(recipe, scale=scale), data)[0] for scale in scales]


@torch.no_grad()
def create_importance_layers(
    recipe: Recipe, data: PreprocessedData, importances: Tensor, spec: LayerSpec
) -> list[Network]:
    """Return a sine layer for each fold, whose weights on a column are proportional to its importance.

    Args:
        recipe: Provides the seed.
        data: The training data.
        importances: ``[folds, columns]`` feature importances, excluding any sketch.
        spec: The distribution of the weights.
    """
    generator = create_generator(derive_seed(recipe.random_state, RandomStream.IMPORTANCE_LAYERS))
    input_count = min(importances.shape[1], MAX_IMPORTANCE_LAYER_INPUTS)
    node_count = min(_compute_default_width(input_count, len(data)), MAX_IMPORTANCE_LAYER_NODES)
    layers: list[Network] = []
    for fold_importances in importances.cpu():
        top_importances, column_indices = (fold_importances + 1e-12).topk(input_count)
        elm = _create_elm(input_count, data.output_count, node_count, "sine", spec, generator)
        elm.weight.mul_(top_importances / top_importances.square().mean().sqrt())
        input_indices = column_indices + data.layout.sketch_width
        layers.append(OnColumns.from_network(elm, input_indices, data.input_count).to(data.features.device))
    return layers


@torch.no_grad()
def _create_wide_layers(recipe: Recipe, data: PreprocessedData) -> list[Network]:
    """Return direct links, a curve for each column, and sines of the leading principal components."""
    column_indices = torch.arange(data.input_count)[data.layout.columns]
    has_many_rows = len(data) > MAX_NODES_FOR_WIDE_DATA
    max_additive_nodes = MAX_NODES_FOR_WIDE_DATA if has_many_rows else MAX_NODES_FOR_ADDITIVE_LAYER
    generator = create_generator(recipe.random_state)
    sampled_indices = torch.randperm(len(column_indices), generator=generator)[: max_additive_nodes // 2]
    additive_indices = column_indices[sampled_indices.sort().values]
    networks = [
        (DirectLinks(len(column_indices), data.output_count), column_indices),
        (AdditiveSines(len(additive_indices), data.output_count), additive_indices),
    ]
    columns = data.features[:, data.layout.columns]
    axes = compute_principal_axes(columns, data.group_count, MAX_PRINCIPAL_COMPONENTS, omits_noise=True)
    if axes.any():
        component_count = axes.shape[1]
        node_count = min(max(NODES_PER_COMPONENT * component_count, MIN_NODES), MAX_NODES_FOR_WIDE_DATA)
        elm = _create_elm(component_count, data.output_count, node_count, "sine", PRINCIPAL_LAYER, generator)
        principal_layer = OnProjections(len(column_indices), data.output_count, elm)
        # One scale for all components, so that the last ones, mostly noise, count least.
        principal_layer.projection = axes / (columns @ axes).var(dim=0).mean().sqrt()
        networks.append((principal_layer, column_indices))
    layers = [
        network
        if len(indices) == data.input_count
        else OnColumns.from_network(network, indices, data.input_count)
        for network, indices in networks
    ]
    return [layer.to(data.features.device) for layer in layers]


@torch.no_grad()
def _create_layer_families(plan: TrainingPlan, data: PreprocessedData) -> list[Network]:
    """Return a random layer of each kind, then any direct links. Random layers see only a sketch, if any."""
    recipe = plan.recipe
    layout = data.layout
    generator = create_generator(recipe.random_state)
    activation = recipe.activation or "sine"
    input_count = layout.sketch_width or data.input_count
    default_width = _compute_default_width(input_count, len(data))
    if layout.sketch_width:
        default_width = min(default_width, MAX_NODES_FOR_SKETCH)
    node_count = recipe.hidden or default_width
    max_sparse_inputs = min(MAX_INPUTS_FOR_SPARSE_LAYERS, node_count)

    layers: list[Network] = [
        _create_elm(input_count, data.output_count, node_count, activation, spec, generator)
        for spec in _list_layer_specs(plan, activation)
        if spec.fan_in is None or spec.fan_in < input_count <= max_sparse_inputs
    ]
    if layout.sketch_width:
        sketch_indices = torch.arange(layout.sketch_width)
        column_indices = torch.arange(layout.sketch_width, data.input_count)
        links = DirectLinks(len(column_indices), data.output_count)
        layers = [OnColumns.from_network(layer, sketch_indices, data.input_count) for layer in layers]
        layers.append(OnColumns.from_network(links, column_indices, data.input_count))
    elif plan.strategy == "stacking":
        layers.append(DirectLinks(data.input_count, data.output_count))
    return [layer.to(data.features.device) for layer in layers]


def _list_layer_specs(plan: TrainingPlan, activation: str) -> list[LayerSpec]:
    if plan.recipe.scale:
        return [LayerSpec(plan.recipe.scale)]
    # In the default model, the direct links replace the near-linear layer.
    specs = NONLINEAR_LAYERS if plan.strategy == "stacking" else [NEAR_LINEAR_LAYER, *NONLINEAR_LAYERS]
    if activation == "sigmoid":
        return [LayerSpec(spec.scale * SIGMOID_SCALE_FACTOR, spec.fan_in) for spec in specs]
    return specs


def _compute_default_width(input_count: int, row_count: int) -> int:
    width = max(NODES_PER_INPUT * input_count, MIN_NODES, row_count // ROWS_PER_NODE)
    if row_count <= MAX_ROWS_OF_SMALL_DATA:
        return min(width, MAX_NODES_FOR_SMALL_DATA)
    if input_count <= MAX_INPUTS_OF_NARROW_DATA:
        return min(width, MAX_NODES_FOR_NARROW_DATA)
    return min(width, MAX_NODES_FOR_WIDE_DATA)


def _create_elm(
    input_count: int,
    output_count: int,
    node_count: int,
    activation: str,
    spec: LayerSpec,
    generator: torch.Generator,
) -> ELM:
    elm = ELM(input_count, output_count, node_count, activation, generator)
    gaussian_weight = torch.randn(elm.weight.shape, generator=generator, dtype=torch.float32).double()
    # A sine and a cosine of each direction approximate a Gaussian kernel best.
    node_indices = torch.arange(node_count)
    direction_indices = node_indices // 2 if activation == "sine" else node_indices
    if spec.fan_in is None:
        directions = _orthogonalize_rows(gaussian_weight[: direction_indices[-1] + 1])
    else:
        directions = _sparsify_rows(gaussian_weight, spec.fan_in, generator)
    elm.weight.copy_(spec.scale * directions[direction_indices])
    if activation == "sine":
        cosine_offsets = node_indices % 2 / 2
        elm.bias.copy_(math.pi * (elm.bias[direction_indices] + cosine_offsets))
    else:
        elm.bias.mul_(max(BIAS_RANGE_IN_STDS * spec.scale, 1.0))
    return elm


def _orthogonalize_rows(weight: Tensor) -> Tensor:
    """Make each square block of rows orthogonal, so that the rows cover all input directions evenly."""
    row_count, input_count = weight.shape
    full_block_rows = row_count - row_count % input_count
    full_blocks = weight[:full_block_rows].view(-1, input_count, input_count)
    partial_block = weight[None, full_block_rows:]
    directions = [torch.linalg.qr(blocks.mT).Q.mT.flatten(0, 1) for blocks in (full_blocks, partial_block)]
    row_scales = weight.square().mean(dim=1, keepdim=True).sqrt()
    return torch.cat(directions) * row_scales


def _sparsify_rows(weight: Tensor, fan_in: int, generator: torch.Generator) -> Tensor:
    """Keep ``fan_in`` weights in each row: one that cycles through the inputs, and the others at random."""
    node_count, input_count = weight.shape
    node_indices = torch.arange(node_count)
    priorities = torch.rand(node_count, input_count, generator=generator)
    priorities[node_indices, node_indices % input_count] = 1
    mask = torch.zeros_like(weight).scatter_(1, priorities.topk(fan_in).indices, fan_in**-0.5)
    return weight * mask
