"""The default model's regression trees, cross-fitted so that every row has a held-out score."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.networks import Forest
from elmtorch.rows import compute_weighted_counts
from elmtorch.splits import assign_folds
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.utils.process_state import import_preserving_random_state

FOLD_COUNT = 3  # each tree is fitted on the other folds
TREES_PER_FOLD = 16  # a held-out score is the mean of this many trees
MAX_DEPTH = 10  # a prediction takes one vectorized step for each level
MIN_ROWS_PER_LEAF = 5  # the usual value for regression forests
MAX_LEAVES_PER_TREE = 400  # bounds the size of the model
# The number of columns tried at a split is this fraction of them, up to this multiple of their square root.
SPLIT_COLUMN_FRACTION = 0.25
MAX_SPLIT_COLUMNS_PER_SQRT = 3


@dataclass
class FittedForest:
    """A forest, and the by-products of cross-fitting it.

    Attributes:
        forest: ``TREES_PER_FOLD`` trees for each fold, whose splits were fitted without that fold.
        ridge: ``[1]``, the mean sample weight. It shrinks each leaf toward the mean target.
        held_out_scores: ``[rows, outputs]`` centered scores of the trees that were fitted without each row.
        folds: ``[rows]`` fold indices.
        importances: ``[folds, columns]``, the reduction of the squared error by each column's splits.
    """

    forest: Forest
    ridge: Tensor
    held_out_scores: Tensor
    folds: Tensor
    importances: Tensor


class LeafSums:
    """Sufficient statistics of the leaf values. Least squares on a tree's leaves is a weighted mean.

    Attributes:
        sums: ``[nodes, outputs + 1]``, each node's weighted target sums followed by its total weight. It is
            0 before the first ``add``.
    """

    def __init__(self) -> None:
        self.sums: Any = 0

    @property
    def weight(self) -> Tensor:
        """The total weight of the rows."""
        return self.sums[:, -1].sum() / (FOLD_COUNT * TREES_PER_FOLD)

    def add(self, forest: Forest, leaves: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Accumulate a batch of rows.

        Args:
            forest: The trees.
            leaves: ``[rows, trees]`` leaf indices.
            targets: ``[rows, outputs]``.
            weights: ``[rows]`` sample weights.
        """
        tree_count = leaves.shape[1]
        leaf_indices = leaves.T.flatten()
        batch_sums = [
            compute_weighted_counts(leaf_indices, column.repeat(tree_count), len(forest.values))
            for column in _compute_row_statistics(targets, weights).T
        ]
        self.sums = self.sums + torch.stack(batch_sums, dim=1)

    def merge(self, other: Self) -> None:
        """Accumulate the rows of another shard.

        Args:
            other: The statistics of the same forest on that shard.
        """
        if torch.is_tensor(other.sums):
            self.sums = other.sums + torch.as_tensor(self.sums).to(other.sums)

    def fit_leaf_values(self, forest: Forest, ridge: Tensor) -> Tensor:
        """Set the leaf values and the readout of a forest, and return the ``[outputs]`` mean target.

        Args:
            forest: The trees.
            ridge: ``[1]``, the weight that shrinks each leaf toward the mean target.
        """
        target_mean = self.sums[:, :-1].sum(dim=0) / self.sums[:, -1:].sum()
        forest.values = _compute_leaf_values(self.sums, target_mean, ridge)
        forest.set_readout(torch.eye(len(target_mean)).to(target_mean), target_mean)
        return target_mean


def fit_forest(data: PreprocessedData, seed: int) -> FittedForest:
    """Fit regression trees on the columns, excluding any sketch.

    Args:
        data: The training data.
        seed: Seed of the folds and the splits.
    """
    folds = assign_folds(data.get_strata(), data.get_group_ids(), FOLD_COUNT, np.random.default_rng(seed))
    trees, importances = _fit_trees(data, folds, seed)
    forest = _convert_to_forest(trees, data)
    weights = data.get_weights()
    ridge = weights.mean()[None]
    leaves = forest.find_leaves(data.features)
    leaf_sums = LeafSums()
    leaf_sums.add(forest, leaves, data.targets, weights)
    target_mean = leaf_sums.fit_leaf_values(forest, ridge)

    # The splits of a row's held-out trees never saw its group, but their leaf values did.
    fold_indices = torch.as_tensor(folds, device=leaves.device)
    held_out_leaves = leaves.unflatten(1, (FOLD_COUNT, -1))[torch.arange(len(data)), fold_indices]
    held_out_sums = leaf_sums.sums[held_out_leaves] - _sum_group_statistics(
        data, held_out_leaves, node_count=len(leaf_sums.sums)
    )
    held_out_scores = _compute_leaf_values(held_out_sums, target_mean, ridge).mean(dim=1)
    return FittedForest(forest, ridge, held_out_scores, fold_indices, data.features.new_tensor(importances))


def _fit_trees(data: PreprocessedData, folds: np.ndarray, seed: int) -> tuple[list[Any], np.ndarray]:
    """Return scikit-learn's tree structures in fold order, and the ``[folds, columns]`` importances."""
    import_preserving_random_state("sklearn.tree")
    from sklearn import config_context
    from sklearn.tree import DecisionTreeRegressor

    features = data.features[:, data.layout.columns].float().numpy(force=True)
    targets = data.targets.numpy(force=True)
    weights = (data.get_weights() / data.get_weights().mean()).numpy(force=True)
    row_count, column_count = features.shape
    split_column_count = min(
        SPLIT_COLUMN_FRACTION * column_count, MAX_SPLIT_COLUMNS_PER_SQRT * column_count**0.5
    )
    settings = {
        "max_depth": MAX_DEPTH,
        "min_samples_leaf": max(MIN_ROWS_PER_LEAF, row_count // MAX_LEAVES_PER_TREE),
        "max_features": max(1, round(split_column_count)),
        "random_state": np.random.RandomState(seed),
    }
    trees = []
    importances = np.zeros((FOLD_COUNT, column_count))
    # scikit-learn's validation would take a third of the time.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for fold in range(FOLD_COUNT):
            is_training = folds != fold
            fold_features = np.asfortranarray(features[is_training])
            fold_targets = targets[is_training]
            fold_weights = weights[is_training] if np.ptp(weights) else None
            for _ in range(TREES_PER_FOLD):
                regressor = DecisionTreeRegressor(**settings)
                regressor.fit(fold_features, fold_targets, fold_weights, check_input=False)
                trees.append(regressor.tree_)
                importances[fold] += _compute_importances(regressor.tree_, column_count)
    return trees, importances


def _compute_importances(tree: Any, column_count: int) -> np.ndarray:
    """Return the total reduction of the squared error by the splits on each column."""
    node_errors = tree.impurity * tree.weighted_n_node_samples
    reductions = node_errors - node_errors[tree.children_left] - node_errors[tree.children_right]
    is_split = tree.children_left >= 0
    return np.bincount(tree.feature[is_split], reductions[is_split].clip(min=0), column_count)


def _convert_to_forest(trees: list[Any], data: PreprocessedData) -> Forest:
    """Concatenate the nodes of scikit-learn's trees into a ``Forest``, in which a leaf is its own child."""
    node_counts = [tree.node_count for tree in trees]
    node_count = int(sum(node_counts))
    max_depth = int(max(tree.max_depth for tree in trees))
    root_indices = np.cumsum([0, *node_counts[:-1]])
    local_children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
    global_children = local_children + root_indices.repeat(node_counts)[:, None]
    children = np.where(local_children < 0, np.arange(node_count)[:, None], global_children)
    column_indices = np.concatenate([tree.feature for tree in trees]).clip(min=0)

    forest = Forest(data.input_count, data.output_count, len(trees), node_count, max_depth)
    forest.roots = torch.tensor(root_indices)
    forest.children_of = torch.tensor(children.ravel())
    forest.columns = torch.tensor(column_indices + data.layout.sketch_width)
    forest.thresholds = torch.tensor(np.concatenate([tree.threshold for tree in trees]))
    return forest.to(data.features.device)


def _compute_row_statistics(targets: Tensor, weights: Tensor) -> Tensor:
    """Return ``[rows, outputs + 1]``: each row's weighted targets, followed by its weight."""
    return torch.nn.functional.pad(targets, (0, 1), value=1.0) * weights[:, None]


def _compute_leaf_values(sums: Tensor, target_mean: Tensor, ridge: Tensor) -> Tensor:
    """Return the shrunk, centered mean targets of leaves from their ``[..., outputs + 1]`` statistics."""
    target_sums = sums[..., :-1]
    weights = sums[..., -1:]
    return (target_sums - weights * target_mean) / (weights + ridge)


def _sum_group_statistics(data: PreprocessedData, leaves: Tensor, node_count: int) -> Tensor:
    """Return ``[rows, trees, outputs + 1]``: what each row's group adds to its ``[rows, trees]`` leaves."""
    row_statistics = _compute_row_statistics(data.targets, data.get_weights())
    row_statistics = row_statistics[:, None].expand(-1, leaves.shape[1], -1)
    if data.groups is None:
        return row_statistics
    _, pair_indices = (data.groups[:, None] * node_count + leaves).unique(return_inverse=True)
    pair_sums = row_statistics.new_zeros(int(pair_indices.max()) + 1, row_statistics.shape[2])
    pair_sums.index_add_(0, pair_indices.flatten(), row_statistics.flatten(0, 1))
    return pair_sums[pair_indices]
