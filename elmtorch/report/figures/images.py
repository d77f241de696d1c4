"""Figures that show the user's images: heat maps and galleries."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from elmtorch.report.figures.base import Chart, use_report_style
from elmtorch.report.figures.layout import LINE_HEIGHT, add_panel
from elmtorch.report.formatting import shorten_text
from elmtorch.utils.errors import validate_choice
from elmtorch.utils.filesystem import atomic_write

# Images are downsampled to about the resolution at which they are shown, to limit the file size.
_MAX_HEAT_MAP_PIXELS = 512
_MAX_THUMBNAIL_PIXELS = 224
_MIN_COLOR_LIMIT = 0.1  # a map with negligible evidence stays faint, instead of being scaled to full color
_THUMBNAIL_SIZE = 1.5  # in inches
_THUMBNAIL_GAP = 0.26  # in inches
_MAX_CAPTION_WIDTH = 24  # the number of characters that fit below a thumbnail


class Thumbnail(NamedTuple):
    """A ``[channels, height, width]`` image with values from 0 to 1, and the lines of text below it."""

    pixels: Tensor
    caption_lines: list[str]


def save_heat_map(
    pixels: Tensor, heat: Tensor, path: str | Path, title: str = "", unit: str = "log-odds"
) -> Path:
    """Save an image beside a gray copy with a heat map overlay, and return the path.

    Args:
        pixels: The ``[channels, height, width]`` image, with values from 0 to 1.
        heat: The ``[height, width]`` evidence from ``elmtorch.explain.heat_map``.
        path: The output file, with the suffix ".png", ".svg" or ".pdf".
        title: The text above the images.
        unit: The unit of ``heat``, for the color bar.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    validate_choice("image format", suffix, [".png", ".svg", ".pdf"])
    with use_report_style():
        chart = Chart("heat_map", title, _plot_heat_map(pixels, heat, title, unit))
        content = chart.render(suffix.removeprefix("."))
    with atomic_write(path) as file:
        file.write(content)
    return path


def _plot_heat_map(pixels: Tensor, heat: Tensor, title: str, unit: str) -> Figure:
    figure = Figure(figsize=(7.9, 4))
    figure.text(0.015, 0.94, shorten_text(title, max_width=90), fontsize=10)
    image_axes = add_panel(figure, left=0.1, top=0.5, width=3.3, height=3.3)
    overlay_axes = add_panel(figure, left=3.5, top=0.5, width=3.3, height=3.3)
    color_bar_axes = add_panel(figure, left=6.92, top=0.5, width=0.14, height=3.3)
    _draw_image(image_axes, pixels, _MAX_HEAT_MAP_PIXELS)
    # Under the overlay the image is gray, because red tissue or a blue stain would pass for evidence.
    _draw_image(overlay_axes, pixels.float().mean(dim=0, keepdim=True), _MAX_HEAT_MAP_PIXELS)

    color_limit = max(float(heat.abs().max()), _MIN_COLOR_LIMIT)
    evidence = _downsample_image(heat[None], _MAX_HEAT_MAP_PIXELS)[0].numpy()
    opacity = 0.75 * abs(evidence) / color_limit
    overlay = overlay_axes.imshow(
        evidence, cmap="coolwarm", vmin=-color_limit, vmax=color_limit, alpha=opacity
    )
    color_bar = figure.colorbar(overlay, cax=color_bar_axes)
    color_bar.set_label(f"Against (blue) and for (red), in {unit}")
    return figure


def plot_gallery(thumbnails: Sequence[Thumbnail], max_column_count: int) -> Figure:
    """Plot images in a grid, each above its caption.

    Args:
        thumbnails: The images in reading order. All captions have the same number of lines.
        max_column_count: The maximum number of images in a row.
    """
    column_count = min(max_column_count, len(thumbnails))
    row_count = ceil(len(thumbnails) / column_count)
    column_width = _THUMBNAIL_SIZE + _THUMBNAIL_GAP
    row_height = _THUMBNAIL_SIZE + LINE_HEIGHT * len(thumbnails[0].caption_lines) + 0.15
    figure = Figure(figsize=(column_count * column_width, row_count * row_height))
    for index, thumbnail in enumerate(thumbnails):
        row, column = divmod(index, column_count)
        left = _THUMBNAIL_GAP / 2 + column * column_width
        top = 0.05 + row * row_height
        axes = add_panel(figure, left=left, top=top, width=_THUMBNAIL_SIZE, height=_THUMBNAIL_SIZE)
        _draw_image(axes, thumbnail.pixels, _MAX_THUMBNAIL_PIXELS)
        caption = "\n".join(shorten_text(line, _MAX_CAPTION_WIDTH) for line in thumbnail.caption_lines)
        caption_x = left + _THUMBNAIL_SIZE / 2
        caption_y = figure.get_figheight() - top - _THUMBNAIL_SIZE - 0.06
        figure.text(
            caption_x, caption_y, caption, ha="center", va="top", size=7.5, transform=figure.dpi_scale_trans
        )
    return figure


def _draw_image(axes: Axes, pixels: Tensor, max_side: int) -> None:
    channels_last = _downsample_image(pixels, max_side).clamp(0, 1).permute(1, 2, 0)
    axes.imshow(channels_last.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="none")
    axes.set_axis_off()


def _downsample_image(image: Tensor, max_side: int) -> Tensor:
    """Return a ``[channels, height, width]`` image on the CPU, with no side longer than ``max_side``."""
    image = image.detach().float().cpu()
    longest_side = max(image.shape[1:])
    if longest_side <= max_side:
        return image
    size = [max(side * max_side // longest_side, 1) for side in image.shape[1:]]
    return torch.nn.functional.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
