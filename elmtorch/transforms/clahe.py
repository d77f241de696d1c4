"""Contrast-limited adaptive histogram equalization (Zuiderveld 1994), with OpenCV's conventions."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from elmtorch.transforms.base import ImageTransform
from elmtorch.transforms.pixels import validate_pixel_range
from elmtorch.utils.errors import InputError

LEVEL_COUNT = 256
# Resizing leaves many pixels exactly halfway between two levels. An offset just above 0.5 rounds them all up,
# whatever the rounding error of the runtime that resized them.
ROUNDING_OFFSET = 0.5 + 1 / 777


class CLAHE(ImageTransform):
    """Adaptive histogram equalization of each channel of ``[..., channels, H, W]`` in [0, 1], on 256 levels.

    Args:
        clip_limit: The maximum count in a bin of a tile's histogram, as a multiple of the mean count.
        tiles: The number of tiles along each side.
    """

    def __init__(self, clip_limit: float = 2.0, tiles: int = 8) -> None:
        super().__init__()
        if clip_limit <= 0 or tiles < 1:
            raise InputError(
                f"CLAHE needs clip_limit > 0 and tiles >= 1; got clip_limit={clip_limit} and tiles={tiles}."
            )
        self.clip_limit = clip_limit
        self.tiles = tiles

    def transform_images(self, images: Tensor) -> Tensor:
        validate_pixel_range(images)
        height, width = images.shape[-2:]
        if min(height, width) <= self.tiles:
            raise InputError(f"An image of {width} x {height} pixels is too small for tiles={self.tiles}.")
        levels = _quantize_pixels(images.reshape(-1, height, width))
        padded_levels = self._pad_to_tiles(levels)
        tile_height = padded_levels.shape[1] // self.tiles
        tile_width = padded_levels.shape[2] // self.tiles
        histograms = self._compute_histograms(padded_levels, tile_height, tile_width)
        lookup_tables = self._compute_lookup_tables(histograms, tile_height * tile_width)
        equalized = self._interpolate_tiles(levels, lookup_tables, tile_height, tile_width)
        return equalized.reshape(images.shape).to(images.dtype)

    def _pad_to_tiles(self, levels: Tensor) -> Tensor:
        """Pad ``[planes, H, W]`` to multiples of ``tiles``. Like OpenCV, pad both axes if either needs it."""
        height_remainder = levels.shape[1] % self.tiles
        width_remainder = levels.shape[2] % self.tiles
        if not height_remainder and not width_remainder:
            return levels
        return pad(
            levels, (0, self.tiles - width_remainder, 0, self.tiles - height_remainder), mode="reflect"
        )

    def _compute_histograms(self, levels: Tensor, tile_height: int, tile_width: int) -> Tensor:
        """Return each tile's histogram, as ``[planes, tiles, tiles, LEVEL_COUNT]``."""
        width = levels.shape[2]
        tile_columns = torch.arange(width, device=levels.device) // tile_width
        bins = (levels + tile_columns * LEVEL_COUNT).reshape(-1, self.tiles, tile_height * width)
        counts = torch.zeros(bins.shape[0], self.tiles, self.tiles * LEVEL_COUNT, device=levels.device)
        counts.scatter_add_(2, bins, counts.new_ones(()).expand(bins.shape))
        return counts.reshape(-1, self.tiles, self.tiles, LEVEL_COUNT)

    def _compute_lookup_tables(self, histograms: Tensor, tile_area: int) -> Tensor:
        """Return the cumulative distribution of each clipped histogram. ``histograms`` is overwritten."""
        max_count = max(int(self.clip_limit * tile_area / LEVEL_COUNT), 1)
        cumulative_counts = histograms.clamp_(max=max_count).cumsum(-1)
        # The clipped counts are redistributed equally, and the remainder goes to evenly spaced bins.
        clipped_count = tile_area - cumulative_counts[..., -1:]
        count_per_bin = (clipped_count / LEVEL_COUNT).floor()
        remainder = clipped_count - count_per_bin * LEVEL_COUNT
        remainder_stride = (LEVEL_COUNT / remainder.clamp(min=1)).floor()
        bin_numbers = torch.arange(1, LEVEL_COUNT + 1, device=histograms.device, dtype=histograms.dtype)
        cumulative_remainder = (bin_numbers / remainder_stride).ceil_().minimum(remainder)
        cumulative_counts += cumulative_remainder.addcmul_(count_per_bin, bin_numbers)
        return cumulative_counts.div_(tile_area)

    def _interpolate_tiles(
        self, levels: Tensor, lookup_tables: Tensor, tile_height: int, tile_width: int
    ) -> Tensor:
        """Interpolate each pixel between the tables of its four nearest tiles. ``levels`` is overwritten."""
        height, width = levels.shape[1:]
        device = levels.device
        # With a border of replicated tiles, the four tables are at fixed offsets from the top-left one.
        grid_size = self.tiles + 2
        source_tiles = torch.arange(-1, grid_size - 1, device=device).clamp(0, self.tiles - 1)
        tile_indices = (source_tiles[:, None] * self.tiles + source_tiles).flatten()
        flat_tables = lookup_tables.flatten(1, 2).index_select(1, tile_indices).flatten(1)
        grid_y = torch.arange(height, device=device)[:, None] / tile_height + 0.5
        grid_x = torch.arange(width, device=device) / tile_width + 0.5
        table_offsets = grid_y.long() * (grid_size * LEVEL_COUNT) + grid_x.long() * LEVEL_COUNT
        top_left_indices = levels.add_(table_offsets).flatten(1)

        def look_up_pixels(tile_offset: int) -> Tensor:
            shifted_tables = flat_tables[:, tile_offset * LEVEL_COUNT :]
            return shifted_tables.gather(1, top_left_indices).reshape(-1, height, width)

        top = look_up_pixels(0).lerp_(look_up_pixels(1), grid_x % 1)
        bottom = look_up_pixels(grid_size).lerp_(look_up_pixels(grid_size + 1), grid_x % 1)
        return top.lerp_(bottom, grid_y % 1)

    def extra_repr(self) -> str:
        return f"clip_limit={self.clip_limit}, tiles={self.tiles}"


def _quantize_pixels(pixels: Tensor) -> Tensor:
    """Round values in [0, 1] to integer levels below ``LEVEL_COUNT``."""
    scaled = pixels.float().mul(LEVEL_COUNT - 1).add_(ROUNDING_OFFSET)
    return scaled.clamp_(0, LEVEL_COUNT - 1).long()
