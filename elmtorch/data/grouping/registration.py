"""Affine registration of thumbnails.

A transform is a ``[3, 3]`` matrix that maps output coordinates, from -1 to 1, to source coordinates.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from elmtorch.data.grouping.thumbnails import BATCH_SIZE, THUMBNAIL_SIDE, blur_images, extract_detail

COARSE_SIDE = 24
COARSE_SIGMA = 0.8  # detail at this scale still overlaps under a slightly wrong transform
FINE_SIGMA = 0.7  # detail at this scale differs between patients, and survives recompression
MIN_OVERLAP = 0.6  # any two images correlate over a small enough region
ITERATION_COUNT = 5
FRAME_RADIUS = 1.5  # in standard deviations of the foreground; lies inside the outline of a head
FOREGROUND_LEVEL = 52  # a thumbnail's gray levels from this one up have full weight as foreground


def estimate_canonical_frames(thumbnails: Tensor) -> Tensor:
    """Return the transforms ``[images, 3, 3]`` that center and whiten each foreground, which undoes a crop.

    Args:
        thumbnails: uint8 ``[images, side, side]``.
    """
    levels = blur_images(thumbnails.float(), 0.5, COARSE_SIDE).flatten(1)
    weights = (levels / FOREGROUND_LEVEL).clamp(1e-6, 1)
    grid = _make_pixel_grid(COARSE_SIDE)
    moments = (weights @ (grid[:, :, None] * grid[:, None]).flatten(1)).view(-1, 3, 3)
    moments = moments / moments[:, 2:, 2:]
    center = moments[:, :2, 2:]
    identity = torch.eye(2, dtype=torch.float32)
    covariance = moments[:, :2, :2] - center * center.mT + 1e-3 * identity
    # The closed-form square root of a 2 x 2 matrix.
    root_determinant = covariance.det().sqrt()[:, None, None]
    trace = (covariance * identity).sum((1, 2), keepdim=True)
    root = (covariance + root_determinant * identity) / (trace + 2 * root_determinant).sqrt()
    return to_homogeneous(torch.cat([FRAME_RADIUS * root, center], dim=2))


def to_homogeneous(affine: Tensor) -> Tensor:
    """Return transforms ``[..., 3, 3]``.

    Args:
        affine: Their first two rows ``[..., 2, 3]``.
    """
    last_row = affine.new_tensor([0, 0, 1]).expand_as(affine[..., :1, :])
    return torch.cat([affine, last_row], dim=-2)


def warp_images(images: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the transformed images, and a mask of the pixels whose source is inside the image.

    Args:
        images: Float ``[images, side, side]``, which is also the shape of both results.
        transforms: ``[images, 3, 3]``.
    """
    side = images.shape[-1]
    grid = (_make_pixel_grid(side) @ transforms[:, :2].mT).view(-1, side, side, 2)
    is_inside = torch.maximum(grid[..., 0].abs(), grid[..., 1].abs()) < 1 - 1 / side
    warped = grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)
    return warped[:, 0], is_inside


def correlate_registered(thumbnails: Tensor, pairs: Tensor, transforms: Tensor) -> Tensor:
    """Register each pair's first image to its second, and return their detail's correlation ``[pairs]``.

    Args:
        thumbnails: uint8 ``[images, side, side]``.
        pairs: Indices of ``thumbnails`` ``[2, pairs]``.
        transforms: The initial transforms of the first images, ``[pairs, 3, 3]`` or ``[3, 3]``.
    """
    if not pairs.shape[1]:
        return transforms.new_empty(0)
    transforms = transforms.expand(pairs.shape[1], 3, 3)
    batches = zip(pairs.split(BATCH_SIZE, dim=1), transforms.split(BATCH_SIZE), strict=True)
    return torch.cat([_correlate_batch(thumbnails[batch], initial) for batch, initial in batches])


def _correlate_batch(pair_thumbnails: Tensor, transforms: Tensor) -> Tensor:
    moving, fixed = pair_thumbnails
    coarse_moving = extract_detail(moving, COARSE_SIGMA, COARSE_SIDE)
    coarse_fixed = extract_detail(fixed, COARSE_SIGMA, COARSE_SIDE)
    transforms = _refine_transforms(coarse_moving, coarse_fixed, transforms)
    warped, is_inside = warp_images(moving.float(), transforms)
    moving_detail = extract_detail(warped, FINE_SIGMA)
    fixed_detail = extract_detail(fixed, FINE_SIGMA)
    # The center has most weight, because two heads of one shape correlate along their outline.
    squared_radii = _make_pixel_grid(THUMBNAIL_SIDE)[:, :2].square().sum(1)
    window = (1.2 - squared_radii).clamp(min=0).square().view(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    weights = is_inside * window
    covariance = (moving_detail * fixed_detail * weights).sum((1, 2))
    moving_power = (moving_detail.square() * weights).sum((1, 2))
    fixed_power = (fixed_detail.square() * weights).sum((1, 2))
    has_overlap = weights.sum((1, 2)) > MIN_OVERLAP * window.sum()
    return (covariance / (moving_power * fixed_power).sqrt()).nan_to_num() * has_overlap


def _refine_transforms(moving: Tensor, fixed: Tensor, transforms: Tensor) -> Tensor:
    """Take affine Lucas-Kanade steps with the gradients of ``fixed`` (Baker and Matthews, 2004)."""
    side = fixed.shape[-1]
    grid = _make_pixel_grid(side)
    gradient_y, gradient_x = torch.gradient(fixed, spacing=2 / side, dim=(1, 2))
    is_interior = grid[:, :2].abs().amax(1) < 1 - 4 / side  # detail at the border is an artifact of the blur
    gradients = torch.stack([gradient_x, gradient_y], 1).flatten(2)
    jacobian = (gradients[:, :, None] * (grid.T * is_interior)).flatten(1, 2)
    hessian = jacobian @ jacobian.mT
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += 1e-3 * diagonal.mean(1, keepdim=True) + 1e-6  # stripes leave one direction unconstrained
    inverse_hessian = torch.linalg.inv(hessian)
    transforms = transforms.clone()
    for _ in range(ITERATION_COUNT):
        warped, is_inside = warp_images(moving, transforms)
        residuals = ((fixed - warped) * is_inside).flatten(1)
        step = inverse_hessian @ (jacobian @ residuals[..., None])
        transforms[:, :2] += transforms[:, :2, :2] @ step.view(-1, 2, 3)
    return transforms


@cache
def _make_pixel_grid(side: int) -> Tensor:
    """Return each pixel's center as ``(x, y, 1)``, in a ``[side * side, 3]`` matrix."""
    axis = (torch.arange(side, dtype=torch.float32) + 0.5) * 2 / side - 1
    return torch.stack([axis.repeat(side), axis.repeat_interleave(side), axis.new_ones(side**2)], dim=1)
