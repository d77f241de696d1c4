"""Copies of an image that were mirrored, rotated, cropped, resized, recompressed or changed in contrast.

The magnitudes of the Fourier coefficients along concentric rings are invariant to rotation and reflection,
and give a few candidates for each image. Each candidate is then registered, and accepted if the fine detail
of the two images correlates.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize, pad

from elmtorch.data.grouping.neighbors import iter_forest_blocks
from elmtorch.data.grouping.registration import (
    COARSE_SIDE,
    COARSE_SIGMA,
    correlate_registered,
    estimate_canonical_frames,
    to_homogeneous,
    warp_images,
)
from elmtorch.data.grouping.thumbnails import BATCH_SIZE, extract_detail
from elmtorch.groups import label_components

RING_COUNT = 8
HARMONIC_COUNT = 10
ANGLE_COUNT = 96
OUTER_RADIUS = 0.8
_VIEW_CENTERS = [
    (0.0, 0.0),
    *((0.11 * math.cos(angle), 0.11 * math.sin(angle)) for angle in np.arange(6) * np.pi / 3),
]
# The crops that a copy may show, as (center x, center y, scale). The first is the whole image.
VIEWS = torch.tensor(
    [(x, y, scale) for scale in (1, 0.9, 0.8) for x, y in _VIEW_CENTERS], dtype=torch.float32
)

BLOCK_SIZE = 2048
CANDIDATE_COUNT = 12
MAX_REJECTIONS = 2  # an image's search ends after this many candidates prove unrelated
MIN_COPY_CORRELATION = 0.95  # adjacent slices mostly stay below it
MIN_CORRELATION = 0.88  # different heads that are registered to one atlas reach 0.85
NULL_PAIR_COUNT = 64


def find_duplicate_image_pairs(thumbnails: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs ``[2, pairs]`` of near-duplicate images, and their correlations ``[pairs]``.

    The pairs span each set of near-duplicates; they are not every pair within it.

    Args:
        thumbnails: Distinct uint8 thumbnails ``[images, side, side]``.
    """
    pairs = np.empty((2, 0), np.int64)
    correlations = np.empty(0)
    if len(thumbnails) < 2:
        return pairs, correlations
    frames = torch.cat([estimate_canonical_frames(batch) for batch in thumbnails.split(BATCH_SIZE)])
    candidates, transforms = _find_candidates(thumbnails, frames)
    threshold = _estimate_correlation_threshold(thumbnails, frames)
    is_untested = np.ones(candidates.shape, bool)
    rejection_counts = np.zeros(len(thumbnails), int)
    while True:  # each image tests its best candidate outside its own component
        components = label_components(len(thumbnails), pairs)
        is_eligible = is_untested & (components[candidates] != components[:, None])
        images = np.flatnonzero(is_eligible.any(axis=1) & (rejection_counts < MAX_REJECTIONS))
        if not len(images):
            return pairs, correlations
        ranks = is_eligible[images].argmax(axis=1)
        is_untested[images, ranks] = False
        tested_pairs = np.stack([images, candidates[images, ranks]])
        tested_transforms = transforms[torch.from_numpy(images), torch.from_numpy(ranks)]
        scores = _correlate_pairs(thumbnails, frames, tested_pairs, tested_transforms)
        is_accepted = scores > threshold
        rejection_counts[images] += ~is_accepted
        pairs = np.append(pairs, tested_pairs[:, is_accepted], axis=1)
        correlations = np.append(correlations, scores[is_accepted])


def _correlate_pairs(thumbnails: Tensor, frames: Tensor, pairs: np.ndarray, transforms: Tensor) -> np.ndarray:
    """Correlate pairs, given ``transforms`` from the second image's canonical frame to the first's."""
    transforms = frames[pairs[0]] @ transforms @ torch.linalg.inv(frames[pairs[1]])
    return correlate_registered(thumbnails, torch.from_numpy(pairs), transforms).numpy()


def _estimate_correlation_threshold(thumbnails: Tensor, frames: Tensor) -> float:
    # Where random pairs correlate, as plots on one template do, require half their dissimilarity.
    if len(thumbnails) < CANDIDATE_COUNT:  # so few images may all be copies
        return MIN_CORRELATION
    pairs = np.random.default_rng(0).integers(len(thumbnails), size=(2, NULL_PAIR_COUNT))
    pairs = pairs[:, pairs[0] != pairs[1]]
    correlations = _correlate_pairs(thumbnails, frames, pairs, torch.eye(3, dtype=torch.float32))
    null_correlations = np.append(correlations[correlations < MIN_COPY_CORRELATION], [0.0])
    return max(MIN_CORRELATION, (1 + float(np.quantile(null_correlations, 0.9))) / 2)


def _find_candidates(thumbnails: Tensor, frames: Tensor) -> tuple[np.ndarray, Tensor]:
    """Return the candidates ``[images, CANDIDATE_COUNT]``, best first, and a transform for each."""
    batches = zip(thumbnails.split(BATCH_SIZE), frames.split(BATCH_SIZE), strict=True)
    canonical_batches = (warp_images(batch.float(), batch_frames)[0] for batch, batch_frames in batches)
    details = torch.cat([extract_detail(batch, COARSE_SIGMA, COARSE_SIDE) for batch in canonical_batches])
    candidates = torch.arange(len(details))[:, None].repeat(1, CANDIDATE_COUNT)
    scores = details.new_full(candidates.shape, -torch.inf)
    transforms = details.new_zeros(*candidates.shape, 2, 3)
    for block in _iter_blocks(details):
        spectra = _compute_ring_spectra(details[block], len(VIEWS))
        for images, matches, views in _match_magnitudes(spectra):
            new_scores, new_transforms = _find_best_rotations(
                spectra[images[:, None], views], spectra[matches, 0], VIEWS[views]
            )
            images = block[images]
            matches = block[matches]
            is_repeated = (matches[..., None] == candidates[images, None]).any(-1)  # from an earlier block
            new_scores[is_repeated] = -torch.inf
            scores[images], best = torch.cat([scores[images], new_scores], dim=1).topk(CANDIDATE_COUNT)
            candidates[images] = torch.cat([candidates[images], matches], dim=1).gather(1, best)
            all_transforms = torch.cat([transforms[images], new_transforms], dim=1)
            transforms[images] = all_transforms.take_along_dim(best[..., None, None], 1)
    return candidates.numpy(), to_homogeneous(transforms)


def _iter_blocks(details: Tensor) -> Iterator[Tensor]:
    """Yield blocks in file order, where a copy often follows its original, and then by similarity."""
    yield from torch.arange(len(details)).tensor_split(math.ceil(len(details) / BLOCK_SIZE))
    if len(details) > BLOCK_SIZE:
        yield from iter_forest_blocks(_compute_ring_spectra(details, 1).abs().flatten(1), BLOCK_SIZE)


def _match_magnitudes(spectra: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield image indices ``[batch]``, their matches ``[batch, matches]`` and the view that each matches."""
    squares = torch.view_as_real(spectra).square()
    magnitudes = (squares[..., 0] + squares[..., 1]).sqrt().flatten(2)
    magnitudes -= magnitudes.mean((0, 1))
    # Partial whitening keeps the few directions in which all images vary from deciding the match.
    variances, axes = torch.linalg.eigh(magnitudes.flatten(0, 1).T @ magnitudes.flatten(0, 1))
    whitening = axes * (variances + variances.mean() + 1e-9).rsqrt()
    descriptors = normalize(magnitudes @ whitening, dim=-1)
    uncropped_descriptors = descriptors[:, 0].T.contiguous()
    for images in torch.arange(len(descriptors)).split(BATCH_SIZE // 4):
        view_scores = descriptors[images] @ uncropped_descriptors
        scores = view_scores.amax(1)
        scores[torch.arange(len(images)), images] = -torch.inf
        matches = scores.topk(min(CANDIDATE_COUNT, len(descriptors) - 1)).indices
        yield images, matches, view_scores.take_along_dim(matches[:, None], 2).argmax(1)


def _find_best_rotations(spectra: Tensor, match_spectra: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest ring correlation over rotations and reflections, and its ``[2, 3]`` transform."""
    direct = (spectra * match_spectra.conj()).sum(-2)
    reflected = (spectra * match_spectra).sum(-2)
    cross_spectra = pad(torch.stack([direct, reflected], dim=-2), (1, 0))
    scores, indices = torch.fft.irfft(cross_spectra, ANGLE_COUNT).flatten(-2).max(-1)
    sign = 1 - 2 * (indices // ANGLE_COUNT)
    angles = (indices % ANGLE_COUNT).float() * (2 * math.pi / ANGLE_COUNT)
    x, y, scale = views.unbind(-1)
    cosine = scale * angles.cos()
    sine = scale * angles.sin()
    return scores, torch.stack([cosine, -sine * sign, x, sine, cosine * sign, y], -1).unflatten(-1, (2, 3))


def _compute_ring_spectra(details: Tensor, view_count: int) -> Tensor:
    """Return complex spectra ``[images, view_count, RING_COUNT, HARMONIC_COUNT]`` of unit norm."""
    weights = _make_ring_weights()[:, :view_count].flatten(1)
    spectra = normalize((details.flatten(1) @ weights).view(len(details), view_count, -1), dim=-1)
    return torch.view_as_complex(spectra.unflatten(-1, (RING_COUNT, HARMONIC_COUNT, 2)))


@cache
def _make_ring_weights() -> Tensor:
    """Return the linear map ``[pixels, views, coefficients]`` from a coarse image to its ring harmonics."""
    angles = torch.arange(ANGLE_COUNT // 2, dtype=torch.float32) * (4 * math.pi / ANGLE_COUNT)
    radii = (torch.arange(RING_COUNT, dtype=torch.float32) + 1) * (OUTER_RADIUS / RING_COUNT)
    rings = torch.stack([angles.cos(), angles.sin()], -1) * radii[:, None, None]
    grid = rings * VIEWS[:, None, None, 2:] + VIEWS[:, None, None, :2]
    impulses = torch.eye(COARSE_SIDE**2, dtype=torch.float32).view(1, -1, COARSE_SIDE, COARSE_SIDE)
    sampled = grid_sample(impulses, grid.flatten(0, 1)[None], padding_mode="border", align_corners=False)
    harmonics = torch.fft.rfft(sampled[0].unflatten(1, (len(VIEWS), RING_COUNT)))[..., 1 : HARMONIC_COUNT + 1]
    return torch.view_as_real(harmonics * radii.sqrt()[:, None]).flatten(2)
