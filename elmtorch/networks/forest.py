"""A forest of decision trees, stored in flat tensors so that it can be saved and exported."""

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.backend import Array, get_array_namespace, to_numpy_if_eligible, to_tensor
from elmtorch.functional.tree_bitsets import MAX_BITSET_DEPTH, find_leaves_by_bitsets
from elmtorch.networks.base import Network

# Fewer rows than either limit do not repay the bitsets' pass over every node.
MIN_BITSET_ROW_COUNT = 1024
MIN_BITSET_ROWS_PER_NODE = 0.5


class Forest(Network, stored_name="Forest"):
    """A network whose basis is the mean leaf value of several decision trees.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        trees: The number of trees.
        nodes: The total number of split nodes and leaves.
        depth: The maximum depth of a tree.

    Attributes:
        roots: ``[trees]`` index of each tree's root node.
        columns: ``[nodes]`` index of the input that each node tests.
        thresholds: ``[nodes]`` split thresholds.
        children_of: ``[2 * nodes]`` child indices. Node ``k`` leads to entry ``2k`` if the input is at most
            the threshold, and otherwise to entry ``2k + 1``. A leaf is its own child.
        values: ``[nodes, out_features]`` leaf values.
    """

    roots: Tensor
    columns: Tensor
    thresholds: Tensor
    children_of: Tensor
    values: Tensor

    def __init__(self, in_features: int, out_features: int, trees: int, nodes: int, depth: int) -> None:
        super().__init__(
            in_features, out_features, out_features, torch.float64, trees=trees, nodes=nodes, depth=depth
        )
        self.register_buffer("roots", torch.zeros(trees, dtype=torch.long))
        self.register_buffer("columns", torch.zeros(nodes, dtype=torch.long))
        self.register_buffer("children_of", torch.zeros(2 * nodes, dtype=torch.long))
        self.register_buffer("thresholds", torch.zeros(nodes, dtype=torch.float64))
        self.register_buffer("values", torch.zeros(nodes, out_features, dtype=torch.float64))

    def find_leaves(self, x: Tensor) -> Tensor:
        """Return the ``[rows, trees]`` node index of the leaf that each row reaches in each tree.

        Args:
            x: ``[rows, in_features]``.
        """
        row_count, column_count = x.shape
        root_indices = self.roots[:, None].expand(-1, row_count)
        rows, node_indices, columns, thresholds, children = to_numpy_if_eligible(
            x, root_indices, self.columns, self.thresholds, self.children_of
        )
        depth = self.arguments["depth"]
        min_row_count = max(MIN_BITSET_ROW_COUNT, MIN_BITSET_ROWS_PER_NODE * len(columns))
        if isinstance(rows, np.ndarray) and row_count >= min_row_count and depth <= MAX_BITSET_DEPTH:
            trees = (self.roots.numpy(), columns, thresholds, children.reshape(-1, 2))
            return to_tensor(find_leaves_by_bitsets(rows, *trees, depth).T)
        flat_inputs = rows.reshape(-1)
        row_offsets = get_array_namespace(rows).arange(row_count, device=rows.device) * column_count
        for _ in range(depth):
            tested_inputs = _gather_rows(flat_inputs, _gather_rows(columns, node_indices) + row_offsets)
            is_above = tested_inputs > _gather_rows(thresholds, node_indices)
            node_indices = _gather_rows(children, node_indices + node_indices + is_above)
        return to_tensor(node_indices.T)

    def basis_with(self, x: Tensor) -> Tensor:
        values, leaf_indices = to_numpy_if_eligible(self.values, self.find_leaves(x).T)
        return to_tensor(_gather_rows(values, leaf_indices).mean(0))


def _gather_rows(table: Array, indices: Array) -> Array:
    """Return ``table[indices]``, by the fastest operation of each array library."""
    if isinstance(table, np.ndarray):
        return table.take(indices, axis=0, mode="clip")  # the fastest mode; no index is out of bounds
    return table.index_select(0, indices.reshape(-1)).reshape(*indices.shape, *table.shape[1:])
