"""Small charts as inline SVG. Every piece of text goes through ``escape``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from krr_dask._types import Array

COLOURS = ("#1f6fb2", "#d1661a", "#2c8c5a", "#b23a68", "#7456b5", "#8a6d1f", "#178c9c", "#666666", "#c43c2e", "#5c7f1b")
#: Red, green and blue at even steps along a map's scale. The second is centred on zero.
SEQUENTIAL = ((38, 24, 95), (31, 111, 178), (64, 176, 160), (176, 216, 96), (255, 240, 150))
DIVERGING = ((24, 78, 150), (128, 176, 216), (236, 234, 228), (236, 156, 112), (168, 32, 40))
_SHADES = 21
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 300, 66, 16, 12, 44


def number_text(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


@dataclass(frozen=True)
class Series:
    x: Array
    y: Array
    #: line, dots, marked (a line with dots), bars, or guide (a dashed grey line).
    style: str = "line"
    label: str = ""


class _Axis:
    """A linear or logarithmic map from values to the pixels between ``start`` and ``stop``."""

    def __init__(self, values: Array, log: bool, start: float, stop: float, room: float = 0.04) -> None:
        self._log = log
        self._start = start
        self._stop = stop
        values = self._scaled(values)
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        margin = room * (high - low) if high - low > 1e-9 * abs(high) else max(0.05 * abs(high), 0.5)
        self._low = low - margin
        self._high = high + margin

    def _scaled(self, values: Array) -> Array:
        values = np.asarray(values, float)
        return np.log10(np.where(values > 0, values, np.nan)) if self._log else values

    def __call__(self, values: Array) -> Array:
        return self._start + (self._scaled(values) - self._low) / (self._high - self._low) * (self._stop - self._start)

    def ticks(self) -> Array:
        rough = (self._high - self._low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(step, 1) if self._log and self._high - self._low > 1.5 else step
        ticks = np.arange(math.ceil(self._low / step), math.floor(self._high / step) + 1) * step
        return np.array([float(f"{10.0**tick:.2g}") for tick in ticks]) if self._log else ticks


def _marks(series: Series, xs: Array, ys: Array, colour: str, floor: float) -> str:
    """Draw one series at these pixels. Bars rise from ``floor``."""
    points = [(x, y) for x, y in zip(xs, ys, strict=True) if np.isfinite(x + y)]
    if series.style == "bars":
        width = 0.9 * abs(xs[1] - xs[0])
        return "".join(
            f'<rect x="{x - width / 2:.1f}" y="{y:.1f}" width="{width:.1f}" height="{floor - y:.1f}" fill="{colour}"/>'
            for x, y in points
        )
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    if series.style == "guide":
        return f'<polyline points="{path}" class="guide"/>'
    line = f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
    radius, opacity = (2, 0.35) if series.style == "dots" else (3, 1)
    dots = (
        f'<g fill="{colour}" fill-opacity="{opacity}">'
        + "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}"/>' for x, y in points)
        + "</g>"
    )
    return {"line": line, "dots": dots, "marked": line + dots}[series.style]


def _frame(title: str, names: Sequence[str], across: _Axis, up: _Axis, marks: list[str], legend: str) -> str:
    """Return a figure of the marks, with grid lines, axis names and a legend."""
    bottom = _HEIGHT - _BOTTOM
    right = _WIDTH - _RIGHT
    parts = []
    for tick, x in zip(across.ticks(), across(across.ticks()), strict=True):
        parts.append(
            f'<path d="M{x:.1f} {_TOP}V{bottom}" class="grid"/><text x="{x:.1f}" y="{bottom + 15}" '
            f'text-anchor="middle">{number_text(tick)}</text>'
        )
    for tick, y in zip(up.ticks(), up(up.ticks()), strict=True):
        parts.append(
            f'<path d="M{_LEFT} {y:.1f}H{right}" class="grid"/><text x="{_LEFT - 5}" y="{y + 4:.1f}" '
            f'text-anchor="end">{number_text(tick)}</text>'
        )
    parts += marks
    parts.append(
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(names[0][:60])}</text>'
    )
    parts.append(
        f'<text transform="translate(11 {(bottom + _TOP) / 2}) rotate(-90)" '
        f'text-anchor="middle">{escape(names[1][:40])}</text>'
    )
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return figure(title, f'{svg}<p class="legend">{legend}</p>')


def plot(
    title: str, x_name: str, y_name: str, series: Sequence[Series], log_x: bool = False, log_y: bool = False
) -> str:
    """Return a figure of the series on shared axes."""
    heights = np.concatenate([np.append(curve.y, 0) if curve.style == "bars" else curve.y for curve in series])
    across = _Axis(np.concatenate([curve.x for curve in series]), log_x, _LEFT, _WIDTH - _RIGHT)
    up = _Axis(heights, log_y, _HEIGHT - _BOTTOM, _TOP)
    marks = []
    legend = []
    for number, curve in enumerate(series):
        colour = COLOURS[number % len(COLOURS)]
        marks.append(_marks(curve, across(curve.x), up(curve.y), colour, float(up(np.zeros(1))[0])))
        if curve.label:
            legend.append(
                f'<span><i style="background:{"#888" if curve.style == "guide" else colour}">'
                f"</i>{escape(curve.label)}</span>"
            )
    return _frame(title, (x_name, y_name), across, up, marks, " ".join(legend))


def heat_map(title: str, names: Sequence[str], extent: Array, values: Array, scale: Sequence[Sequence[int]]) -> str:
    """Return a figure of a grid of values.

    ``values`` go from the lowest row of cells up, and NaN is left blank. The extreme 1% share the end colours.
    """
    known = values[np.isfinite(values)]
    low, high = np.quantile(known, [0.005, 0.995]) if len(known) else (0, 0)
    if scale is DIVERGING:
        high = max(-low, high)
        low = -high
    shades = np.nan_to_num(np.clip((values - low) / (high - low or 1) * _SHADES, 0, _SHADES - 1), nan=-1).astype(int)
    steps = np.linspace(0, len(scale) - 1, _SHADES)
    paths = [""] * (_SHADES + 1)
    channels = np.array([np.interp(steps, range(len(scale)), channel) for channel in zip(*scale, strict=True)], int)
    colours = ["#{:02x}{:02x}{:02x}".format(*rgb) for rgb in channels.T]
    for row, line in enumerate(shades):
        starts = np.flatnonzero(np.diff(line, prepend=-2))
        for start, length in zip(starts, np.diff(starts, append=len(line)), strict=True):
            paths[line[start]] += f"M{start} {row}h{length}v1h-{length}z"
    bottom = _HEIGHT - _BOTTOM
    right = _WIDTH - _RIGHT
    stretch = f"{(right - _LEFT) / shades.shape[1]:.4f} {(_TOP - bottom) / len(shades):.4f}"
    marks = [
        f'<g transform="translate({_LEFT} {bottom}) scale({stretch})" shape-rendering="crispEdges">',
        *(f'<path d="{path}" fill="{colour}"/>' for path, colour in zip(paths, colours, strict=False) if path),
        "</g>",
    ]
    ramp = f'<i style="width:12em;background:linear-gradient(90deg,{",".join(colours[::2])})"></i>'
    across = _Axis(extent[:, 0], False, _LEFT, right, 0)
    up = _Axis(extent[:, 1], False, bottom, _TOP, 0)
    return _frame(title, names, across, up, marks, f"{number_text(low)}{ramp} {number_text(high)}")


def bars(title: str, values: dict[str, float], unit: str = "") -> str:
    """Return a figure with a horizontal bar for each name."""
    low = min(0, *values.values(), 0)
    high = max(values.values(), default=0)
    span = high - low or 1
    rows = (
        f'<tr><th>{escape(name)}</th><td class="bar"><div style="width:{100 * (value - low) / span:.1f}%"></div></td>'
        f"<td>{f'{value:,.1f}' if unit else number_text(value)}{unit}</td></tr>"
        for name, value in values.items()
    )
    return figure(title, f"<table>{''.join(rows)}</table>")


def figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{escape(title)}</figcaption>{body}</figure>"
