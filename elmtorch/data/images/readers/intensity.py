"""Conversion of stored pixel values to intensities in [0, 1]."""

from typing import NamedTuple

import numpy as np

from elmtorch.data.images.readers.base import DecodedImage
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError

# The minimum of a CT image lies in this range of Hounsfield units, and that of other modalities does not:
# air is -1000, and scanners pad their field of view with values down to -3024.
CT_MINIMUM_RANGE = (-3100, -900)
AIR_RANGE = (-1100, -900)  # in Hounsfield units, with noise. Lower values are padding
OUTLIER_FRACTION = 0.001  # of the pixels at each end of the range, which may be outliers
# Values further beyond the others than this fraction of their range are outliers. The extremes of a million
# normally distributed values lie about this far out, so an image without outliers keeps its range.
OUTLIER_MARGIN = 0.25
MIN_CONTINUOUS_LEVELS = 32  # in an image with fewer distinct values, each value may be a structure
MAX_SAMPLE_SIZE = 2**18  # quantiles are estimated from this many evenly spaced pixels


class IntensityRange(NamedTuple):
    """The values that map to black and to white, and whether they are Hounsfield units."""

    low: float
    high: float
    is_ct: bool


def normalize_high_depth_image(values: np.ndarray, settings: ImageSettings) -> DecodedImage:
    """Scale values of any numeric type to [0, 1].

    A window applies if one is set. Otherwise non-negative integers are divided by the maximum of their bit
    depth, and other values are scaled by their range. Files seldom declare 12 bits stored in 16, so the
    depth is ``settings.bits`` or, if the values exceed that, the smallest common depth that holds them.

    Args:
        values: ``[channels, H, W]`` stored values.
        settings: The windows and the bit depth of the data set.
    """
    minimum, maximum, is_ct = measure_intensities(values, settings)
    if window := get_window(settings, is_ct):
        return DecodedImage(apply_window(values, window), is_ct=is_ct)
    if values.dtype.kind == "f" or minimum < 0 or maximum >= 2**16:
        return DecodedImage(rescale_intensity(values, minimum, maximum))
    bit_depth = next(depth for depth in (settings.bits or 8, 10, 12, 14, 16) if maximum < 2**depth)
    return DecodedImage(rescale_intensity(values, 0, 2**bit_depth - 1), bit_depth=bit_depth)


def measure_intensities(values: np.ndarray, settings: ImageSettings) -> IntensityRange:
    """Return the range of an image or volume. If ``scaling`` is robust, it excludes outliers and padding.

    Args:
        values: Pixel values of any shape. Those that are not finite are ignored.
        settings: Its ``scaling`` applies.
    """
    is_robust = settings.scaling == "robust"
    if is_robust and values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    minimum, maximum = compute_finite_range(values)
    if not is_robust:
        return IntensityRange(minimum, maximum, _is_ct_minimum(minimum))
    stride = values.size // MAX_SAMPLE_SIZE | 1  # odd, so that it visits all columns of the usual widths
    sample = np.sort(values.ravel()[::stride].astype(np.float64))
    is_ct = _is_ct_sample(sample)
    floor = AIR_RANGE[0] if is_ct and sample[-1] > AIR_RANGE[0] else -np.inf
    lower_limit, upper_limit = _compute_outlier_limits(sample[sample >= floor])
    lower_limit = max(lower_limit, floor)
    if minimum < lower_limit:
        minimum = float(values[values >= lower_limit].min())
    if maximum > upper_limit:
        maximum = float(values[values <= upper_limit].max())
    return IntensityRange(minimum, maximum, is_ct)


def get_window(settings: ImageSettings, is_ct: bool) -> list[float] | None:
    """Return the centre and width of the window that applies to an image, if any.

    Args:
        settings: Its ``window`` applies to all images, and takes precedence over ``ct_window``.
        is_ct: Whether the image is in Hounsfield units.
    """
    return settings.window or (settings.ct_window if is_ct else None)


def apply_window(values: np.ndarray, window: list[float]) -> np.ndarray:
    """Map an intensity window to [0, 1].

    Args:
        values: Pixel values of any shape.
        window: The centre and the width.
    """
    centre, width = window
    return rescale_intensity(values, centre - width / 2, centre + width / 2)


def compute_finite_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the finite values.

    Args:
        values: Pixel values of any shape.
    """
    if values.dtype.kind != "f":
        return float(values.min()), float(values.max())
    is_finite = np.isfinite(values)
    if not is_finite.any():
        raise InputError("it contains no finite value")
    minimum = values.min(where=is_finite, initial=np.inf)
    maximum = values.max(where=is_finite, initial=-np.inf)
    return float(minimum), float(maximum)


def rescale_intensity(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map ``[low, high]`` linearly to float32 values in [0, 1], and clip the rest.

    Args:
        values: Pixel values of any shape. NaN, which marks a masked voxel, becomes 0.
        low: The value that maps to 0.
        high: The value that maps to 1.
    """
    scaled = (values.astype(np.float32) - np.float32(low)) / np.float32(high - low or 1)
    return np.nan_to_num(scaled.clip(0, 1, out=scaled), copy=False)


def _compute_outlier_limits(sample: np.ndarray) -> tuple[float, float]:
    """Return the values below and above which a pixel is an outlier, from a sorted sample."""
    core = sample
    if np.count_nonzero(np.diff(sample)) >= MIN_CONTINUOUS_LEVELS:
        # Background, padding and saturation are each one value, which can fill any part of the image.
        core = sample[(sample > sample[0]) & (sample < sample[-1])]
    tail_length = int(OUTLIER_FRACTION * len(core))
    low = core[tail_length]
    high = core[-1 - tail_length]
    if low == high:
        return -np.inf, np.inf
    if np.count_nonzero(sample == 0) > OUTLIER_FRACTION * len(sample):  # a background without signal
        low = min(low, 0)
    margin = OUTLIER_MARGIN * (high - low)
    return low - margin, high + margin


def _is_ct_minimum(minimum: float) -> bool:
    return CT_MINIMUM_RANGE[0] <= minimum <= CT_MINIMUM_RANGE[1]


def _is_ct_sample(sample: np.ndarray) -> bool:
    """Return whether a sorted sample starts with air or padding, which indicates Hounsfield units."""
    unpadded = sample[sample > sample[0]] if sample[0] < AIR_RANGE[0] else sample
    padding_count = len(sample) - len(unpadded)
    below_air_count, air_end = np.searchsorted(unpadded, [AIR_RANGE[0], AIR_RANGE[1] + 1])
    # Other modalities are padded with -32768 or the like too, but have no other negative values.
    is_ct_padding = _is_ct_minimum(sample[0]) or bool((unpadded[:1] < 0).any())
    evidence_count = air_end - below_air_count + (padding_count if is_ct_padding else 0)
    return bool(evidence_count > max(float(below_air_count), OUTLIER_FRACTION * len(sample)))
