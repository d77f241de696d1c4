"""The wavelet scattering transform. Bruna and Mallat (2013), IEEE TPAMI 35, 1872-1886."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from elmtorch.transforms.pixels import Grey, Resize, validate_channels, validate_pixel_range
from elmtorch.utils.errors import InputError

SCATTERING = "scattering"  # the value of ``ImageSettings.backbone``
DEFAULT_SCATTERING_IMAGE_SIZE = 128
MIN_IMAGE_SIZE = 16  # two scales, the fewest that have an order 2

# One filter bank serves every scale, because the maps are halved between scales. Lengths are in pixels.
FILTER_RADIUS = 3
ENVELOPE_STD = 1.5  # along the wave; the filter covers two standard deviations on each side
ENVELOPE_ELONGATION = 1.4  # across the wave, which makes a filter more selective for its orientation
WAVE_FREQUENCY = math.pi / 2  # radians per pixel: the centre of the spectrum, far from aliasing

GRID_SIZE = 4  # cells along each side of the grid that retains where a structure is
LEVEL_COUNT = 32  # quantiles of each channel, and bins of the luma histogram
HISTOGRAM_SAMPLE_SIZE = 512  # quantiles that are binned, which resolves frequencies near LOG_OFFSET
LOG_OFFSET = 1e-3  # a quarter of an 8-bit level: smaller amplitudes are quantization noise
MIN_ENERGY = 1e-8  # under each square root: hides rounding error, and keeps the gradient finite at 0


class Scattering(nn.Module):
    """Texture, shape and colour features ``[..., features]`` of ``[..., 1 or 3, H, W]`` images in [0, 1].

    The luma is filtered by complex Morlet wavelets (order 1), and each modulus is filtered again at every
    coarser scale (order 2). The two chroma channels are filtered once, at half the resolution. The features
    are logarithms of statistics of these maps, and each channel's distribution. Nothing is trained.

    >>> Scattering()(torch.rand(2, 3, 200, 180)).shape
    torch.Size([2, 1484])

    Args:
        size: The side length to which images are resized. Wavelengths double from 4 pixels to half of it.
        orientations: The number of orientations, evenly spaced over 180 degrees.
    """

    filters: Tensor

    def __init__(self, size: int = DEFAULT_SCATTERING_IMAGE_SIZE, orientations: int = 4) -> None:
        super().__init__()
        if size < MIN_IMAGE_SIZE:
            raise InputError(f"size must be at least {MIN_IMAGE_SIZE}; got {size}.")
        if orientations < 1:
            raise InputError(f"orientations must be at least 1; got {orientations}.")
        self.scale_count = int(math.log2(size / GRID_SIZE))
        self.orientations = orientations
        self.resize = Resize(size)
        self.grey = Grey()
        self.register_buffer("filters", _create_morlet_filters(orientations))

    def forward(self, images: Tensor) -> Tensor:
        validate_channels(images)
        validate_pixel_range(images)
        batch = self.resize(images.reshape(-1, *images.shape[-3:]).to(self.filters.dtype))
        luma = self.grey(batch)
        red, green, blue = _downsample(batch).expand(-1, 3, -1, -1).split(1, dim=1)
        chroma = torch.cat([red - green, blue - (red + green) / 2], dim=1)  # exactly 0 in a grey image
        coarse_luma = _downsample(luma)
        statistics = [
            *_describe_intensities(coarse_luma),
            _pool_to_grid(coarse_luma),
            *self._scatter_luma(luma),
            _compute_quantiles(_downsample(chroma), LEVEL_COUNT),
            _pool_to_grid(chroma),
            *self._scatter_chroma(chroma),
        ]
        features = torch.cat([statistic.flatten(1) for statistic in statistics], dim=1)
        return features.reshape(*images.shape[:-3], features.shape[1])

    def _scatter_luma(self, luma: Tensor) -> list[Tensor]:
        """Return the statistics of orders 1 and 2, from the finest scale to the coarsest."""
        statistics = []
        finer_maps: list[Tensor] = []  # of order 1, at the resolution of ``luma``
        finer_log_means: list[Tensor] = []
        for _ in range(self.scale_count):
            maps = self._compute_moduli(luma)
            first_order = _compute_log_statistics(maps)
            statistics += [first_order, (_pool_to_grid(maps) + LOG_OFFSET).log()]
            if finer_maps:
                parents = torch.cat(finer_maps, dim=1)
                second_order = _compute_log_statistics(self._compute_moduli(parents))
                # Relative to that of its parent, a map's mean is independent of contrast.
                log_means = second_order[..., 0].unflatten(1, (-1, self.orientations))
                statistics += [second_order, log_means - torch.cat(finer_log_means, dim=1)]
                finer_maps = [_downsample(parents)]
            finer_maps.append(maps)
            finer_log_means.append(first_order[..., :1])
            luma = _downsample(luma)
        return statistics

    def _scatter_chroma(self, chroma: Tensor) -> list[Tensor]:
        """Return the statistics of order 1 at every scale but the finest."""
        statistics = []
        for _ in range(self.scale_count - 1):
            statistics.append(_compute_log_statistics(self._compute_moduli(chroma)))
            chroma = _downsample(chroma)
        return statistics

    def _compute_moduli(self, maps: Tensor) -> Tensor:
        """Map ``[batch, maps, h, w]`` to wavelet moduli ``[batch, maps * orientations, h // 2, w // 2]``.

        A modulus is smooth, so every second pixel suffices.
        """
        _, map_count, height, width = maps.shape
        padding = [FILTER_RADIUS - 1, FILTER_RADIUS] * 2
        planes = pad(maps.reshape(-1, 1, height, width), padding, mode="replicate")
        real, imaginary = conv2d(planes, self.filters, stride=2).chunk(2, dim=1)
        energy = real * real + imaginary * imaginary + MIN_ENERGY
        return energy.sqrt().reshape(-1, map_count * self.orientations, height // 2, width // 2)

    def extra_repr(self) -> str:
        return f"{self.scale_count} scales, orientations={self.orientations}"


def _create_morlet_filters(orientation_count: int) -> Tensor:
    """Return ``[2 * orientations, 1, side, side]``: the real parts, then the imaginary parts."""
    offsets = torch.arange(-FILTER_RADIUS, FILTER_RADIUS + 1, dtype=torch.float64)
    angles = torch.arange(orientation_count, dtype=torch.float64)[:, None, None] * math.pi / orientation_count
    along = offsets * angles.cos() + offsets[:, None] * angles.sin()
    across = offsets[:, None] * angles.cos() - offsets * angles.sin()
    envelopes = torch.exp(-(along.square() + (across / ENVELOPE_ELONGATION).square()) / (2 * ENVELOPE_STD**2))
    envelopes = envelopes / envelopes.sum(dim=(1, 2), keepdim=True)
    waves = torch.cat([torch.cos(WAVE_FREQUENCY * along), torch.sin(WAVE_FREQUENCY * along)])
    envelopes = envelopes.repeat(2, 1, 1)
    # Each filter sums to 0, so that brightness has no effect.
    wave_means = (envelopes * waves).sum(dim=(1, 2), keepdim=True)
    return (envelopes * (waves - wave_means))[:, None].float()


def _downsample(maps: Tensor) -> Tensor:
    """Return the means of 2 x 2 blocks, without any odd last row or column. ``avg_pool2d`` is slower."""
    row_sums = maps[..., :-1:2, :] + maps[..., 1::2, :]
    return (row_sums[..., :-1:2] + row_sums[..., 1::2]) / 4


def _pool_to_grid(maps: Tensor) -> Tensor:
    """Return the ``[..., GRID_SIZE, GRID_SIZE]`` area-weighted means of square maps of any size."""
    side = maps.shape[-1]
    pixel_edges = torch.arange(side + 1, device=maps.device).to(maps.dtype) * (GRID_SIZE / side)
    cell_starts = torch.arange(GRID_SIZE, device=maps.device)
    covered_fractions = (pixel_edges[:, None] - cell_starts).clamp(0, 1)
    weights = covered_fractions[1:] - covered_fractions[:-1]
    return weights.T @ (maps @ weights)


def _compute_log_statistics(maps: Tensor) -> Tensor:
    """Return ``[batch, maps, 3]``: the logarithms of each map's mean, maximum and standard deviation."""
    values = maps.flatten(2)
    means = values.mean(dim=2, keepdim=True)
    stds = ((values - means).square().mean(dim=2, keepdim=True) + MIN_ENERGY).sqrt()
    return (torch.cat([means, values.amax(dim=2, keepdim=True), stds], dim=2) + LOG_OFFSET).log()


def _describe_intensities(luma: Tensor) -> list[Tensor]:
    """Return the log histogram and the quantiles of the luma, of its centre, and of two smoothed copies.

    The centre excludes most background and text. Smoothing separates regions from thin structures.
    """
    margin = luma.shape[-1] // 4
    smoothed = _downsample(luma)
    stride = HISTOGRAM_SAMPLE_SIZE // LEVEL_COUNT
    statistics = []
    for view in luma, luma[..., margin:-margin, margin:-margin], smoothed, _downsample(smoothed):
        sample = _compute_quantiles(view, HISTOGRAM_SAMPLE_SIZE)
        statistics += [_compute_log_histogram(sample), sample[..., stride // 2 :: stride]]
    return statistics


def _compute_quantiles(channels: Tensor, count: int) -> Tensor:
    """Return ``[batch, channels, count]`` quantiles, at the midpoints of equal probability intervals."""
    values = channels.flatten(2)
    ranks = (2 * torch.arange(count, device=values.device) + 1) * values.shape[2] // (2 * count)
    return values.sort(dim=2).values.index_select(2, ranks)


def _compute_log_histogram(values: Tensor) -> Tensor:
    """Return log frequencies of ``[batch, 1, count]`` values in [0, 1], under a smooth biweight kernel."""
    bin_indices = torch.arange(LEVEL_COUNT, device=values.device)
    distances = values * (LEVEL_COUNT - 1) - bin_indices[:, None]
    memberships = (1 - distances.square()).clamp(min=0).square()
    return (memberships.mean(dim=2) + LOG_OFFSET).log()
