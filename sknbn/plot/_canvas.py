"""Boxes, arrows and text that scale with their axes.

One data unit is one point at full size. By default matplotlib draws text and
arrowheads at a fixed size, so a name would overflow its box in a small subplot.
"""

from collections.abc import Collection, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Rectangle
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from .._model.types import Name
from ._layout import Layout
from ._style import ACCENT_COLOR, EDGE_COLOR, FONT_SIZE, PADDING, PLAIN_TEXT, TEXT_COLOR

POINTS_PER_INCH = 72
MAX_FIGURE_INCHES = 40
MAX_SCALE = 1.25
#: The line width of an edge with probability 1.
MAX_EDGE_WIDTH = 3


def measure_text_width(label: object, weight: str = "normal") -> float:
    """Return the width of `label` at full size, plus a margin for font hinting."""
    font, text = FontProperties(size=FONT_SIZE, weight=weight), _to_single_line(label)
    width, *_ = text_to_path.get_text_width_height_descent(text, font, False)
    return 1.05 * width


def prepare_axes(layout: Layout, ax: Axes | None) -> Axes:
    """Fit the limits of `ax` to `layout`; if None, create axes at full size."""
    extent = layout.extent.padded(PADDING)
    size = np.array(extent.size)
    if ax is None:
        inches = size / POINTS_PER_INCH
        inches *= min(1, MAX_FIGURE_INCHES / inches.max())
        _, ax = plt.subplots(figsize=inches.clip(1.5) + 0.1, layout="constrained")
    # A small graph in large axes gets wider margins instead of larger text.
    axes_size = np.array(ax.bbox.size) * POINTS_PER_INCH / ax.figure.dpi
    if (axes_size > MAX_SCALE * size).all():
        extent = extent.expanded(*axes_size / (MAX_SCALE * size))
    ax.set(xlim=extent.intervalx, ylim=extent.intervaly[::-1], aspect="equal")
    ax.set_axis_off()
    return ax


def draw_edges(
    ax: Axes,
    layout: Layout,
    highlight: Collection[tuple[Name, Name]] = (),
    undirected: Collection[tuple[Name, Name]] = (),
    probabilities: Mapping[tuple[Name, Name], float] | None = None,
) -> None:
    """Draw every edge, with a width proportional to its probability if it has one."""
    for edge, path in layout.paths.items():
        color = ACCENT_COLOR if edge in highlight else EDGE_COLOR
        style = "-" if edge in undirected else "-|>"
        arrow = _ScaledArrow(path=path, arrowstyle=style, color=color, zorder=0.5)
        if probabilities is None:
            arrow.thickness = 1 + (edge in highlight)
        else:
            arrow.thickness = MAX_EDGE_WIDTH * probabilities[edge]
        _add_artist(ax, arrow)


def draw_box(ax: Axes, box: Bbox, fill: str, outline: str) -> None:
    """Draw a box with rounded corners."""
    corner, style = (box.x0, box.y0), "round,pad=0,rounding_size=4"
    patch = FancyBboxPatch(corner, *box.size, boxstyle=style, fc=fill, ec=outline)
    _add_artist(ax, patch)


def draw_bar(ax: Axes, track: Bbox, fraction: float, color: str) -> None:
    """Draw `track` in white, and fill `fraction` of its width from the left."""
    for width, fill in (track.width, "white"), (fraction * track.width, color):
        _add_artist(ax, Rectangle(track.min, width, track.height, fc=fill, lw=0))


def draw_error_bar(
    ax: Axes, track: Bbox, lower: float, upper: float, color: str
) -> None:
    """Draw a capped line along the bottom of `track`, between two width fractions."""
    left, right = (track.x0 + bound * track.width for bound in (lower, upper))
    line = Rectangle((left, track.y1 - 1.5), right - left, 1.5, fc=color, lw=0)
    _add_artist(ax, line)
    for x in left, right:
        _add_artist(ax, Rectangle((x - 0.5, track.y1 - 3.5), 1, 3.5, fc=color, lw=0))


def draw_text(ax: Axes, x: float, y: float, label: object, **style: Any) -> None:
    """Draw `label` on one line, vertically centred on `y`."""
    style = {"color": TEXT_COLOR, "va": "center_baseline", "weight": "normal"} | style
    _add_artist(ax, _ScaledText(x, y, _to_single_line(label), **PLAIN_TEXT, **style))


def _add_artist(ax: Axes, artist: Artist) -> None:
    # The artist lies inside the axes, so the layout engine need not measure it.
    ax.add_artist(artist).set_in_layout(False)


def _to_single_line(label: object) -> str:
    return " ".join(str(label).split())


def _compute_scale(artist: Artist, renderer: RendererBase) -> float:
    """Return the current number of points per data unit."""
    (left, _), (right, _) = artist.get_transform().transform([(0, 0), (1, 0)])
    return float(abs(right - left) / renderer.points_to_pixels(1))


class _ScaledText(Text):
    def draw(self, renderer: RendererBase) -> None:
        self.set_fontsize(max(FONT_SIZE * _compute_scale(self, renderer), 1))
        super().draw(renderer)


class _ScaledArrow(FancyArrowPatch):
    thickness = 1.0

    def draw(self, renderer: RendererBase) -> None:
        scale = _compute_scale(self, renderer)
        self.set(mutation_scale=12 * scale, linewidth=self.thickness * scale)
        super().draw(renderer)
