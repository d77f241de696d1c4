"""Images that share far more fine detail than unrelated images do, as adjacent slices of one scan do."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from elmtorch.data.grouping.neighbors import (
    NEIGHBOR_COUNT,
    estimate_intrinsic_dimension,
    find_mutual_pairs,
    find_nearest_neighbors,
    iter_forest_blocks,
    select_discoveries,
)
from elmtorch.data.grouping.registration import correlate_registered
from elmtorch.data.grouping.thumbnails import BATCH_SIZE, THUMBNAIL_SIDE, extract_detail
from elmtorch.groups import label_components

BLOCK_SIZE = 4096
DETAIL_SIGMA = 0.5
TREE_SIDE = 16  # adjacent slices hardly differ at this size, so a tree seldom separates them
MAX_SHARED_COMPONENTS = 32  # the leading principal components are common anatomy, not one patient's
IMAGES_PER_COMPONENT = 50  # in a small set, each patient would have a component
CANDIDATE_COUNT = 4  # two slices on each side
FALSE_DISCOVERY_RATE = 0.05
MAX_CERTAIN_NEIGHBORS = 0.003  # unrelated images expected as close, for a pair that may join two stacks
MAX_FRAGMENT_SIZE = 2  # a pair that is not certain may only attach this many images to a stack
CONTROL_RANKS = [7, -1]  # the eighth neighbor, four slices away in a stack, and the farthest one
MAX_DISSIMILARITY_RATIO = 0.8  # of a pair, relative to the most similar control
MIN_IMAGE_COUNT = 24  # the neighbors are at most a third of the images, and must include CONTROL_RANKS


def find_adjacent_slice_pairs(thumbnails: Tensor, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs ``[2, pairs]`` of adjacent slices, and their correlations ``[pairs]``.

    Args:
        thumbnails: Distinct uint8 thumbnails ``[images, side, side]``.
        groups: Group indices ``[images]`` of the known near-duplicates. No pair lies within a group.
    """
    pairs = np.empty((2, 0), np.int64)
    correlations = np.empty(0)
    is_certain = np.empty(0, bool)
    if len(thumbnails) < MIN_IMAGE_COUNT:
        return pairs, correlations
    stacks = groups
    for block in _iter_blocks(thumbnails):
        block_pairs, block_correlations, block_is_certain = _find_pairs_in_block(
            thumbnails[block], torch.from_numpy(stacks)[block]
        )
        pairs = np.append(pairs, block[block_pairs].numpy(), axis=1)
        correlations = np.append(correlations, block_correlations.numpy())
        is_certain = np.append(is_certain, block_is_certain.numpy())
        stacks = label_components(len(groups), groups[pairs[:, is_certain]])[groups]
    is_fragment = np.bincount(stacks)[stacks] <= MAX_FRAGMENT_SIZE
    is_accepted = is_certain | is_fragment[pairs].any(axis=0)
    return pairs[:, is_accepted], correlations[is_accepted]


def compute_detail_vectors(thumbnails: Tensor, side: int = THUMBNAIL_SIDE) -> Tensor:
    """Return unit vectors ``[images, side * side]`` of fine detail, without the set's leading components.

    Args:
        thumbnails: uint8 ``[images, size, size]``.
        side: The height and width at which the detail is extracted.
    """
    vectors = _extract_unit_detail(thumbnails, side)
    vectors -= vectors.mean(0)
    if component_count := min(MAX_SHARED_COMPONENTS, len(vectors) // IMAGES_PER_COMPONENT):
        basis = vectors[torch.arange(component_count) * len(vectors) // component_count].T
        for _ in range(3):  # power iteration
            basis = torch.linalg.qr(vectors.T @ (vectors @ basis))[0]
        vectors.addmm_(vectors @ basis, basis.T, alpha=-1)
    return normalize(vectors)


def _extract_unit_detail(thumbnails: Tensor, side: int) -> Tensor:
    """Return vectors whose dot products are correlations of fine detail."""
    batches = (extract_detail(batch, DETAIL_SIGMA, side).flatten(1) for batch in thumbnails.split(BATCH_SIZE))
    return torch.cat([normalize(batch - batch.mean(1, keepdim=True)) for batch in batches])


def _iter_blocks(thumbnails: Tensor) -> Iterator[Tensor]:
    """Yield blocks in file order, which mostly keeps a series whole, and then by similarity."""
    yield from torch.arange(len(thumbnails)).tensor_split(math.ceil(len(thumbnails) / BLOCK_SIZE))
    if len(thumbnails) > BLOCK_SIZE:
        yield from iter_forest_blocks(_extract_unit_detail(thumbnails, TREE_SIDE), BLOCK_SIZE // 2)


def _find_pairs_in_block(thumbnails: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return pairs that join two of ``groups``, their correlations, and a mask of the certain pairs."""
    neighbor_count = min(NEIGHBOR_COUNT, len(thumbnails) // 3)
    distances, neighbors = find_nearest_neighbors(compute_detail_vectors(thumbnails), neighbor_count)
    candidates = neighbors[:, :CANDIDATE_COUNT]
    ratios = (distances[:, :CANDIDATE_COUNT] / distances[:, -1:]).double()
    # The number of unrelated images that are expected to be as close as each candidate.
    expected_counts = neighbor_count * ratios ** estimate_intrinsic_dimension(distances)
    discovered_fraction = select_discoveries(expected_counts[:, 0].numpy(), FALSE_DISCOVERY_RATE).mean()
    pairs = find_mutual_pairs(candidates, expected_counts < FALSE_DISCOVERY_RATE * discovered_fraction)
    pairs = pairs[:, groups[pairs[0]] != groups[pairs[1]]]
    first, second = pairs

    # Similarity decays along a stack. Images that share only a pose, a scanner's overlay or a class are
    # about as similar to their farther neighbors, once all are registered.
    controls = neighbors[first][:, CONTROL_RANKS]
    partners = torch.cat([second[:, None], controls], dim=1)
    tested_pairs = torch.stack([first.repeat_interleave(partners.shape[1]), partners.flatten()])
    identity = torch.eye(3, dtype=torch.float32)
    correlations = correlate_registered(thumbnails, tested_pairs, identity).view_as(partners)
    control_correlations = correlations[:, 1:].amax(1)
    is_accepted = 1 - correlations[:, 0] < MAX_DISSIMILARITY_RATIO * (1 - control_correlations)
    pair_counts = expected_counts[first].where(candidates[first] == second[:, None], 0).sum(1)
    is_certain = pair_counts < MAX_CERTAIN_NEIGHBORS
    return pairs[:, is_accepted], correlations[is_accepted, 0], is_certain[is_accepted]
