"""Route many rows through decision trees at once, with the rows that reach a node stored as a bitset.

Every split is evaluated for every row. That is more comparisons than a traversal makes, but they are SIMD
operations on contiguous memory, whereas a traversal needs four gathers for each row, tree and level.
"""

import numpy as np

MAX_BITSET_DEPTH = 12  # a lookup table has an entry for each of a tree's 2 ** depth paths


def find_leaves_by_bitsets(
    x: np.ndarray,
    roots: np.ndarray,
    columns: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    depth: int,
) -> np.ndarray:
    """Return the ``[trees, rows]`` node index of the leaf that each row reaches in each tree.

    Args:
        x: ``[rows, inputs]``.
        roots: ``[trees]`` index of each tree's root node.
        columns: ``[nodes]`` index of the input that each node tests.
        thresholds: ``[nodes]``. A row whose input is above the threshold goes to the right child.
        children: ``[nodes, 2]`` left and right child indices. A leaf is its own child.
        depth: The maximum depth of a tree, at most ``MAX_BITSET_DEPTH``.
    """
    is_split = children[:, 0] != np.arange(len(children))
    above_bitsets = _evaluate_splits(x, np.flatnonzero(is_split), columns, thresholds)
    tree_offsets = np.arange(len(roots)) << depth
    # A path has one bit for each level, which is set for a right turn. A node's key is its tree's offset
    # plus its path.
    row_paths = np.zeros((len(roots), len(x)), np.uint16)
    nodes_by_key = np.empty(len(roots) << depth, np.int64)
    nodes_by_key[tree_offsets] = roots
    nodes = roots
    keys = tree_offsets
    row_bitsets = np.full_like(above_bitsets[roots], 0xFF)
    for level in range(depth):
        split_indices = np.flatnonzero(is_split[nodes])
        nodes = nodes[split_indices]
        keys = keys[split_indices]
        row_bitsets = row_bitsets[split_indices]
        right_bitsets = row_bitsets & above_bitsets[nodes]

        trees, first_indices = np.unique(keys >> depth, return_index=True)
        turn_bitsets = np.bitwise_or.reduceat(right_bitsets.view(np.uint64), first_indices)
        turns = np.unpackbits(turn_bitsets.view(np.uint8), axis=1, count=len(x))
        row_paths[trees] |= turns * np.uint16(1 << level)

        nodes = children[nodes].ravel()
        keys = np.stack([keys, keys + (1 << level)], axis=1).ravel()
        nodes_by_key[keys] = nodes  # a left child replaces its parent, so only leaves remain
        child_bitsets = np.stack([row_bitsets ^ right_bitsets, right_bitsets], axis=1)
        row_bitsets = child_bitsets.reshape(-1, above_bitsets.shape[1])
    return nodes_by_key.take(row_paths + tree_offsets[:, None], mode="clip")


def _evaluate_splits(
    x: np.ndarray, splits: np.ndarray, columns: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return ``[nodes, bytes]`` bitsets of the rows above each threshold, padded to whole 64-bit words."""
    padded_columns = np.zeros((x.shape[1], len(x) + -len(x) % 64), x.dtype)
    padded_columns[:, : len(x)] = x.T
    bitsets = np.zeros((len(columns), padded_columns.shape[1] // 8), np.uint8)
    split_columns = columns[splits]
    for column in np.unique(split_columns):
        nodes = splits[split_columns == column]
        bitsets[nodes] = np.packbits(padded_columns[column] > thresholds[nodes, None], axis=1)
    return bitsets
