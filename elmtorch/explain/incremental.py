"""A model's outputs for rows whose columns are replaced one at a time, at a cost linear in the columns.

Preprocessing acts on each column separately, and a network begins with a linear map of those values or reads
only a few of them. So a replaced column updates that map, and only the rest of the network is evaluated
again. A transform or network of any other type, including a subclass, receives each copy in full.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elmtorch.classifier import Classifier
from elmtorch.explain.base import MAX_BATCH_VALUE_COUNT
from elmtorch.explain.perturbations import Perturbations
from elmtorch.functional.activations import ACTIVATIONS
from elmtorch.functional.backend import matmul
from elmtorch.networks import (
    BPNN,
    ELM,
    FLANN,
    RBFN,
    RVFL,
    AdditiveSines,
    DeepELM,
    DirectLinks,
    ELMEnsemble,
    Ensemble,
    Forest,
    KernelELM,
    Network,
    OnColumns,
    OnProjections,
)
from elmtorch.networks.elm import INFERENCE_BATCH_SIZE
from elmtorch.transforms import PCA, Encode, Impute, Narrow, Tame, UnitRange, ZScore

MAX_DENSE_INPUT_COUNT = 96  # with so few inputs, a matrix product is cheaper than the updates


def compute_perturbed_outputs(
    classifier: Classifier, original: Tensor, replacement: Tensor, step_columns: Tensor, is_cumulative: bool
) -> Tensor:
    """Return ``[1 + steps, rows, outputs]`` model outputs: for ``original``, and then after each step.

    Args:
        classifier: The model.
        original: ``[rows, features]``.
        replacement: ``[rows, features]`` values that the steps insert.
        step_columns: ``[steps]`` distinct index of the feature that each step replaces.
        is_cumulative: Whether a step keeps the replacements of the earlier steps.
    """
    feature_count = original.shape[1]
    feature_steps = step_columns.new_zeros(feature_count)
    feature_steps[step_columns] = torch.arange(1, len(step_columns) + 1, device=step_columns.device)
    original = original.to(classifier.slope)
    replacement = torch.where(feature_steps > 0, replacement.to(original), original)
    batch_size = min(max(MAX_BATCH_VALUE_COUNT // feature_count, 1), INFERENCE_BATCH_SIZE)
    outputs = []
    for start in range(0, len(original), batch_size):
        features = Perturbations(
            original=original[start : start + batch_size],
            replacement=replacement[start : start + batch_size],
            term_steps=feature_steps,
            term_inputs=torch.arange(feature_count, device=original.device),
            input_count=feature_count,
            copy_count=len(step_columns) + 1,
            is_cumulative=is_cumulative,
        )
        outputs.append(_evaluate_classifier(classifier, features))
    return torch.cat(outputs, dim=1)


def _evaluate_classifier(classifier: Classifier, features: Perturbations) -> Tensor:
    is_observed = features.map_terms(lambda x: (~x.isnan()).to(x))
    observed_counts = is_observed.project(classifier.support.to(classifier.slope)[:, None])
    if len(classifier.trend) == 0:
        scores = _compute_scores(classifier.preprocessing, classifier.network, features)
    else:
        clamped = features.map_terms(lambda x: classifier.clamp_features(x)[0])
        excess = features.map_terms(lambda x: classifier.clamp_features(x)[1])
        scores = _compute_scores(classifier.preprocessing, classifier.network, clamped)
        scores += excess.project(classifier.trend)
    outputs = classifier.calibrate_scores(scores.flatten(0, 1), observed_counts.flatten(0, 1))
    return outputs.unflatten(0, scores.shape[:2])


# Preprocessing


def _compute_scores(preprocessing: nn.Sequential, network: Network, inputs: Perturbations) -> Tensor:
    transforms = list(preprocessing)
    for index, transform in enumerate(transforms):
        if type(transform) in (Tame, UnitRange, ZScore):
            inputs = inputs.map_terms(transform)
        elif type(transform) is Encode:
            inputs = inputs.map_terms(transform, transform.sources)
        elif type(transform) is Impute:
            inputs = inputs.map_terms(transform, torch.cat([inputs.term_inputs, transform.marked]))
        elif type(transform) is Narrow and transform is transforms[-1] and transform.directions.ndim == 1:
            inputs = _append_sketch(transform, inputs)
        elif type(transform) is PCA:
            centered = inputs.map_terms(partial(torch.sub, other=transform.mean))
            return centered.project(transform.components, nn.Sequential(*transforms[index + 1 :], network))
        else:
            return inputs.evaluate(nn.Sequential(*transforms[index:], network))
    return _compute_weighted_basis(network, inputs, network.readout.weight) + network.readout.bias


def _append_sketch(narrow: Narrow, inputs: Perturbations) -> Perturbations:
    """Apply ``Narrow``. Each column becomes a term of one sum of the sketch, and an input of its own."""
    sketch_width = narrow.signs.shape[1]
    signs = narrow.signs.flatten()[: inputs.input_count]
    column_indices = inputs.term_inputs
    centered = inputs.map_terms(lambda x: x - narrow.mean)
    terms = centered.map_terms(lambda x: torch.cat([x * signs, x], dim=1), column_indices.repeat(2))
    term_inputs = torch.cat([column_indices % sketch_width, sketch_width + column_indices])
    return replace(terms, term_inputs=term_inputs, input_count=sketch_width + inputs.input_count)


# Networks. Each function returns ``network.weighted_basis(inputs, weight)`` as ``[copies, rows, outputs]``.


def _compute_weighted_basis(network: Network, inputs: Perturbations, weight: Tensor) -> Tensor:
    evaluator = _EVALUATORS.get(type(network))
    needs_single_terms = evaluator in (_evaluate_additive_basis, _evaluate_kernels)
    if (
        evaluator is None
        or inputs.input_count <= MAX_DENSE_INPUT_COUNT
        or (needs_single_terms and inputs.has_summed_terms)
    ):
        return inputs.evaluate(partial(network.weighted_basis, weight=weight))
    return evaluator(network, inputs, weight)


def _evaluate_ensemble(network: Ensemble, inputs: Perturbations, weight: Tensor) -> Tensor:
    member_weights = weight.split([member.readout.in_features for member in network.members], dim=1)
    member_scores = [
        _compute_weighted_basis(member, inputs, member_weight)
        for member, member_weight in zip(network.members, member_weights, strict=True)
    ]
    return torch.stack(member_scores).sum(dim=0)


def _evaluate_on_columns(network: OnColumns, inputs: Perturbations, weight: Tensor) -> Tensor:
    selection, copy_indices = inputs.select_inputs(network.columns)
    return _compute_weighted_basis(network.member, selection, weight)[copy_indices]


def _evaluate_on_projections(network: OnProjections, inputs: Perturbations, weight: Tensor) -> Tensor:
    return inputs.project(network.projection, partial(network.member.weighted_basis, weight=weight))


def _evaluate_forest(network: Forest, inputs: Perturbations, weight: Tensor) -> Tensor:
    compact_forest = deepcopy(network)
    tested_indices, compact_forest.columns = network.columns.unique(return_inverse=True)
    selection, copy_indices = inputs.select_inputs(tested_indices)
    return selection.evaluate(partial(compact_forest.weighted_basis, weight=weight))[copy_indices]


def _evaluate_direct_links(network: DirectLinks, inputs: Perturbations, weight: Tensor) -> Tensor:
    return inputs.project(weight.T)


def _evaluate_additive_basis(network: AdditiveSines | FLANN, inputs: Perturbations, weight: Tensor) -> Tensor:
    sources = inputs.term_inputs.repeat(weight.shape[1] // inputs.input_count)
    return inputs.map_terms(network.basis, sources).project(weight.T)


def _evaluate_hidden_layers(network: ELM | BPNN | DeepELM, inputs: Perturbations, weight: Tensor) -> Tensor:
    biases = network.bias.flatten()
    node_weight, link_weight = weight.tensor_split([len(biases)], dim=1)
    activate = ACTIVATIONS[network.activation]
    inner_weights: list[Tensor] = list(network.between) if isinstance(network, DeepELM) else []

    def compute_scores(projections: Tensor) -> Tensor:
        layers = projections.add_(biases).chunk(1 + len(inner_weights), dim=1)
        activations = [activate(layers[0])]
        for layer, inner_weight in zip(layers[1:], inner_weights, strict=True):
            activations.append(activate(layer + matmul(activations[-1], inner_weight.T)))
        layer_weights = node_weight.T.chunk(len(layers))
        return torch.stack(list(map(matmul, activations, layer_weights, strict=True))).sum(dim=0)

    scores = inputs.project(network.weight.flatten(0, -2).T.contiguous(), compute_scores)
    return scores + inputs.project(link_weight.T) if link_weight.numel() else scores


def _evaluate_kernels(network: KernelELM | RBFN, inputs: Perturbations, weight: Tensor) -> Tensor:
    """Expand each squared distance into ``|x|^2 - 2 x.c + |c|^2``, which is linear in ``x`` and ``x^2``."""
    if isinstance(network, KernelELM):
        relevance = network.log_relevance.exp()
        precisions = network.precisions[:, None]
    else:
        relevance = torch.ones_like(network.centres[0])
        precisions = (-2 * network.log_widths).exp()[None]
    centers = network.centres * relevance
    center_norms = centers.square().sum(dim=1)

    def compute_scores(projections: Tensor) -> Tensor:
        squared_distances = projections + center_norms
        return matmul((squared_distances[:, None] * -precisions).exp_().flatten(1), weight.T)

    scaled = inputs.map_terms(lambda x: x * relevance)
    powers = scaled.map_terms(lambda x: torch.cat([x, x.square()], dim=1), inputs.term_inputs.repeat(2))
    return powers.project(torch.cat([-2 * centers.T, torch.ones_like(centers.T)]), compute_scores)


_EVALUATORS: dict[type[Network], Callable[[Any, Perturbations, Tensor], Tensor]] = {
    AdditiveSines: _evaluate_additive_basis,
    BPNN: _evaluate_hidden_layers,
    DeepELM: _evaluate_hidden_layers,
    DirectLinks: _evaluate_direct_links,
    ELM: _evaluate_hidden_layers,
    ELMEnsemble: _evaluate_hidden_layers,
    Ensemble: _evaluate_ensemble,
    FLANN: _evaluate_additive_basis,
    Forest: _evaluate_forest,
    KernelELM: _evaluate_kernels,
    OnColumns: _evaluate_on_columns,
    OnProjections: _evaluate_on_projections,
    RBFN: _evaluate_kernels,
    RVFL: _evaluate_hidden_layers,
}
