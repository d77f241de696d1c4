"""Group indices: integer arrays in which samples that belong together have equal values."""

import numpy as np

MAX_EXPECTED_DUPLICATES = 0.02  # if fewer equal rows are expected by chance, an equal row is a copy
PROBE_COLUMN_COUNT = 32  # of a wide table: enough to show that its rows are continuous measurements
CHUNK_CELL_COUNT = 2**15  # a chunk stays in the CPU cache
# The SplitMix64 generator: its increment, and the (shift, multiplier) rounds of its output function.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


def label_components(sample_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the index ``[sample_count]`` of each sample's connected component.

    Args:
        sample_count: The number of nodes of the graph.
        pairs: Its undirected edges ``[2, pairs]``.
    """
    from scipy.sparse import coo_array, csgraph

    edge_values = np.ones(pairs.shape[1], bool)
    graph = coo_array((edge_values, tuple(pairs)), shape=(sample_count, sample_count))
    _, component_indices = csgraph.connected_components(graph, directed=False)
    return component_indices.astype(np.int64)


def label_bounded_components(sample_count: int, pairs: np.ndarray, max_size: int) -> np.ndarray:
    """Return component indices ``[sample_count]``, skipping each edge that would exceed ``max_size``.

    Args:
        sample_count: The number of nodes of the graph.
        pairs: Its undirected edges ``[2, pairs]``, in the order in which to add them.
        max_size: The largest number of samples in a component.
    """
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(range(sample_count))
    for first, second in pairs.T.tolist():
        if components.subset_size(first) + components.subset_size(second) <= max_size:
            components.merge(first, second)
    roots = [components[sample] for sample in range(sample_count)]
    return np.unique(roots, return_inverse=True)[1]


def merge_groups(*groupings: np.ndarray) -> np.ndarray:
    """Return the finest group indices ``[samples]``, counted from 0, that split no group of any grouping.

    Args:
        groupings: One or more arrays of group labels ``[samples]``.
    """
    sample_count = len(groupings[0])
    samples = np.arange(sample_count)
    representatives = []
    for groups in groupings:
        # Small non-negative labels serve as indices directly, which avoids a sort.
        is_index = sample_count and groups.min() >= 0 and groups.max() < 2 * sample_count
        indices = groups if is_index else np.unique(groups, return_inverse=True)[1]
        group_members = np.empty(2 * sample_count, np.int64)
        group_members[indices] = samples  # any one member can represent its group
        representatives.append(group_members[indices])
    pairs = np.stack([np.tile(samples, len(groupings)), np.concatenate(representatives)])
    return label_components(sample_count, pairs)


def count_groups(groups: np.ndarray) -> int:
    """Return the number of distinct groups.

    Args:
        groups: Non-negative group indices ``[samples]``.
    """
    return int(np.count_nonzero(np.bincount(groups)))


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return an int64 hash ``[rows]`` of each row, which depends on that row alone.

    Args:
        values: Numbers ``[rows, columns]``. All NaNs are equal, as are 0.0 and -0.0.
    """
    chunks = np.array_split(values, values.size // CHUNK_CELL_COUNT + 1)
    return np.concatenate([_hash_cells(chunk).sum(axis=1) for chunk in chunks]).view(np.int64)


def group_identical_rows(features: np.ndarray) -> np.ndarray:
    """Return group indices ``[rows]`` that are equal for copies of one row.

    Equal rows are different patients if the row is common, as among a few binary columns or in a visit
    with no measurements. Holding those out together would hide their pattern from the model.

    Args:
        features: Numbers ``[rows, columns]``; NaN is a missing value.
    """
    _, distinct_rows, distinct_index, counts = np.unique(
        hash_rows(features), return_index=True, return_inverse=True, return_counts=True
    )
    if len(distinct_rows) == len(features):
        return distinct_index
    expected_counts = _estimate_chance_duplicates(features[distinct_rows], counts)
    is_rare = expected_counts < MAX_EXPECTED_DUPLICATES
    # If many rare rows repeat, the table was resampled, and repeats of more common rows are copies too.
    copied_fraction = (counts[is_rare] > 1).sum() / (is_rare.sum() + 1)
    is_copy = is_rare | (expected_counts < copied_fraction / 2)
    singleton_groups = len(distinct_rows) + np.arange(len(features))
    return np.where(is_copy[distinct_index], distinct_index, singleton_groups)


def _estimate_chance_duplicates(distinct_values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the number of unrelated rows expected to equal each distinct row.

    It is the larger of two estimates: one from the frequencies of the row's values, for independent columns,
    and one from the rows that differ from it in one cell, for dependent columns.
    """
    distinct_count, column_count = distinct_values.shape
    if column_count > 2 * PROBE_COLUMN_COUNT:
        # An even stride may select only the constant border of an image.
        probe_indices = np.random.default_rng(0).choice(column_count, PROBE_COLUMN_COUNT, replace=False)
        probe_columns = distinct_values[:, probe_indices].T
        probe_codes = _number_equal_values(probe_columns)
        is_unique = (np.bincount(probe_codes.ravel())[probe_codes] == 1) & ~np.isnan(probe_columns)
        if is_unique.sum(axis=0).min() >= 2:  # both estimates are then 0 for every row
            return np.zeros(distinct_count)
    cell_hashes = _hash_cells(distinct_values)
    row_hashes = cell_hashes.sum(axis=1)
    independent_estimates = np.full(distinct_count, float(distinct_count))
    neighbor_counts = np.zeros(distinct_count)
    mismatch_odds = np.zeros(distinct_count)
    block_width = max(CHUNK_CELL_COUNT // distinct_count, 1)
    for start in range(0, cell_hashes.shape[1], block_width):
        columns = np.ascontiguousarray(cell_hashes[:, start : start + block_width].T)
        is_missing = np.isnan(distinct_values[:, start : start + block_width].T)
        codes = _number_equal_values(columns)
        value_counts = np.bincount(codes.ravel(), np.tile(counts, len(columns)))[codes]
        frequencies = (value_counts - counts) / counts.sum()
        independent_estimates *= np.where(is_missing, 1, frequencies).prod(0)  # missing cells are correlated
        mismatch_odds += (distinct_count / np.bincount(codes.ravel())[codes] - 1).sum(0)
        match_codes = _number_equal_values(row_hashes - columns)  # hashes of the other columns
        neighbor_counts += (np.bincount(match_codes.ravel())[match_codes] - 1).sum(0)
    return np.maximum(independent_estimates, neighbor_counts / np.maximum(mismatch_odds, 1))


def _number_equal_values(values: np.ndarray) -> np.ndarray:
    """Return codes ``[sets, values]`` that are equal only for equal values of the same set."""
    order = values.argsort(axis=1)
    sorted_values = np.take_along_axis(values, order, axis=1)
    is_new = np.ones(values.shape, dtype=bool)
    is_new[:, 1:] = sorted_values[:, 1:] != sorted_values[:, :-1]
    codes = np.empty_like(order)
    np.put_along_axis(codes, order, is_new.cumsum().reshape(values.shape), axis=1)
    return codes


def _hash_cells(values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash ``[rows, columns]`` of each cell's value and column."""
    # Adding zero turns -0.0 into 0.0, and every NaN gets the same bits.
    bits = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)
    bits += np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * np.uint64(SPLITMIX_INCREMENT)
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits
