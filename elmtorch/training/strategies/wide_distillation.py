"""Distillation data for inputs so wide that a linear model interpolates the teacher's training scores.

The training rows then leave no residual for a hidden node to fit. The teacher is a known function, so it is
also evaluated on synthetic rows, where it differs from that linear model. The search runs on a few linear
projections of the inputs, in which those rows determine a node.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.networks import RVFL, DirectLinks, Network
from elmtorch.outcomes import Regression
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.wide_inputs import compute_principal_axes

SYNTHETIC_ROW_COUNT = 1024  # about 40 rows for each weight of a node
# These two bound the dimension of the search.
MAX_SELECTED_COLUMNS = 16
MAX_COMPONENTS = 8
MAX_BATCH_VALUES = 2**20  # bounds the memory of the synthetic rows at any input width
HOLDOUT_GROUP_INTERVAL = 4  # every fourth group estimates how far new rows lie from the others' span
MIN_RELATIVE_STD = 1e-9  # a projection that varies less is constant up to rounding


class SyntheticRows:
    """Uniform crossovers of pairs of training rows, shrunk toward the line between the two parents.

    Args:
        data: The training data.
        generator: CPU generator of the parents and the crossover masks.

    Attributes:
        weights: ``[SYNTHETIC_ROW_COUNT]``, the mean sample weight of each row's parents.
    """

    def __init__(self, data: PreprocessedData, generator: torch.Generator) -> None:
        device = data.features.device
        self._features = data.features
        self._parents = torch.randint(len(data), (2, SYNTHETIC_ROW_COUNT), generator=generator).to(device)
        self.weights = data.get_weights()[self._parents].mean(dim=0)
        # Column j is added into sketch feature j % sketch_width. The two cross over as one block, so the
        # sketch of a synthetic row stays exact.
        sketch_width = data.layout.sketch_width
        block_count = sketch_width or data.input_count
        indices = torch.cat([torch.arange(sketch_width), torch.arange(data.input_count - sketch_width)])
        self._block_indices = indices.to(device) % block_count
        draws = torch.rand(SYNTHETIC_ROW_COUNT, 1 + block_count, generator=generator, dtype=torch.float32)
        rates = 0.25 + draws[:, :1] / 2  # in [0.25, 0.75), so that no row is a near-duplicate of a parent
        masks = (draws[:, 1:] < rates).float()
        # A crossover at these rates moves about half of the variance off the parents' line. New rows of
        # collinear data, such as spectra, move far less, and the teacher is arbitrary at that distance.
        strength = math.sqrt(min(2 * estimate_out_of_span_fraction(data), 1))
        self._mixing_weights = rates.lerp(masks, strength).to(data.features)

    def get_features(self, rows: slice, columns: Tensor | slice) -> Tensor:
        """Return a block of the synthetic features.

        Args:
            rows: The synthetic rows.
            columns: Indices of the inputs.
        """
        first_parents, second_parents = self._features[:, columns][self._parents[:, rows]]
        mixing_weights = self._mixing_weights[rows][:, self._block_indices[columns]]
        return first_parents.lerp_(second_parents, mixing_weights)


def estimate_out_of_span_fraction(data: PreprocessedData) -> float:
    """Return the fraction of held-out groups' variance outside the affine span of the other rows.

    Args:
        data: The training data.
    """
    columns = data.features[:, data.layout.columns]
    groups = torch.arange(len(data), device=columns.device) if data.groups is None else data.groups
    _, group_indices = groups.unique(return_inverse=True)
    is_held_out = group_indices % HOLDOUT_GROUP_INTERVAL == 0
    if is_held_out.all():
        return 1.0
    centered = columns - columns[~is_held_out].mean(dim=0)
    fitted_rows = centered[~is_held_out]
    held_out_rows = centered[is_held_out]
    products = held_out_rows @ fitted_rows.T
    coefficients = products @ torch.linalg.pinv(fitted_rows @ fitted_rows.T, hermitian=True)
    explained_fraction = (coefficients * products).sum() / held_out_rows.square().sum().clamp(min=1e-30)
    return max(1 - explained_fraction.item(), 0.0)


@dataclass(frozen=True)
class ProjectedData:
    """The teacher's scores as a function of a few projections of the columns.

    Attributes:
        data: Training and synthetic rows, with ``columns @ projection`` as features and scores as targets.
        projection: ``[columns, projections]``.
    """

    data: PreprocessedData
    projection: Tensor

    @torch.no_grad()
    def expand_network(self, network: Network) -> Network:
        """Return the equivalent network on all columns.

        Args:
            network: Direct links or an RVFL that takes the projections.
        """
        column_count, projection_count = self.projection.shape
        output_count = self.data.output_count
        expanded: Network
        if isinstance(network, RVFL):
            node_count = len(network.weight)
            expanded = RVFL(column_count, output_count, node_count, network.activation, torch.Generator())
            expanded.weight.copy_(network.weight @ self.projection.T)
            expanded.bias.copy_(network.bias)
        else:
            expanded = DirectLinks(column_count, output_count)
        node_readout, link_readout = network.readout.weight.T.tensor_split([-projection_count])
        expanded.set_readout(torch.cat([node_readout, self.projection @ link_readout]), network.readout.bias)
        return expanded.to(self.projection.device)


@torch.no_grad()
def project_wide_data(
    data: PreprocessedData, teacher: Network, linear_model: Network, generator: torch.Generator
) -> ProjectedData:
    """Build the distillation data of wide inputs.

    The projections are the linear model's scores, the leading principal components, and the columns whose
    value or magnitude best explains the teacher's difference from the linear model.

    Args:
        data: Training rows, with every input of the teacher.
        teacher: The network to distill.
        linear_model: Direct links from the columns, fitted to the teacher's scores on the training rows.
        generator: CPU generator of the synthetic rows.
    """
    columns = data.features[:, data.layout.columns]
    synthetic_rows = SyntheticRows(data, generator)
    principal_axes = compute_principal_axes(columns, data.group_count, MAX_COMPONENTS)
    directions = torch.cat([linear_model.readout.weight.T, principal_axes], dim=1)
    score_batches = [teacher(data.features)]
    projected_batches = [columns @ directions]
    moments = _ResidualMoments(columns, data.output_count)
    batch_size = max(MAX_BATCH_VALUES // data.input_count, 1)
    for start in range(0, SYNTHETIC_ROW_COUNT, batch_size):
        batch_features = synthetic_rows.get_features(slice(start, start + batch_size), slice(None))
        batch_columns = batch_features[:, data.layout.columns]
        batch_scores = teacher(batch_features)
        score_batches.append(batch_scores)
        projected_batches.append(batch_columns @ directions)
        moments.add_batch(batch_columns, residuals=batch_scores - linear_model(batch_columns))

    selected_indices = moments.select_columns()
    indicators = columns.new_zeros(columns.shape[1], len(selected_indices))
    indicators[selected_indices, torch.arange(len(selected_indices))] = 1
    synthetic_values = synthetic_rows.get_features(slice(None), selected_indices + data.layout.sketch_width)
    selected_values = torch.cat([columns[:, selected_indices], synthetic_values])
    features = torch.cat([torch.cat(projected_batches), selected_values], dim=1)
    stds = features.std(dim=0)
    scales = torch.where(stds > MIN_RELATIVE_STD * stds.max(), 1 / stds, 0)
    # The total weight is that of the training rows, so that a specified ridge keeps its strength.
    weights = torch.cat([data.get_weights(), synthetic_rows.weights])
    weights *= data.get_weights().sum() / weights.sum()
    targets = torch.cat(score_batches)
    return ProjectedData(
        PreprocessedData(features * scales, targets, weights=weights, labels=targets, outcome=Regression()),
        projection=torch.cat([directions, indicators], dim=1) * scales,
    )


class _ResidualMoments:
    """Sums over the synthetic rows that relate the residuals to two terms: a column and its magnitude."""

    def __init__(self, columns: Tensor, output_count: int) -> None:
        column_count = columns.shape[1]
        self._term_sums = columns.new_zeros(2, column_count)
        self._squared_term_sums = columns.new_zeros(2, column_count)
        self._product_sums = columns.new_zeros(2, output_count, column_count)
        self._residual_sums = columns.new_zeros(output_count)

    def add_batch(self, columns: Tensor, residuals: Tensor) -> None:
        self._residual_sums += residuals.sum(dim=0)
        for index, terms in enumerate([columns, columns.abs()]):
            self._term_sums[index] += terms.sum(dim=0)
            self._squared_term_sums[index] += terms.square().sum(dim=0)
            self._product_sums[index] += residuals.T @ terms

    def select_columns(self) -> Tensor:
        """Return the sorted indices of the columns whose two terms explain most of the residuals."""
        means = self._term_sums / SYNTHETIC_ROW_COUNT
        covariances = self._product_sums - self._residual_sums[:, None] * means[:, None]
        variances = self._squared_term_sums - self._term_sums * means
        is_varying = variances > MIN_RELATIVE_STD * self._squared_term_sums
        gains = torch.where(is_varying, covariances.square().sum(dim=1) / variances, 0).sum(dim=0)
        return gains.topk(min(len(gains), MAX_SELECTED_COLUMNS)).indices.sort().values
