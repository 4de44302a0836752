"""Fan charts. Figures are made without pyplot, so they need no display and leave no global state."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from dualcast.data import CHART_SUFFIXES, chart_fonts, chart_text, check_output
from dualcast.files import atomic_path
from dualcast.forecaster import History

MOST_PANELS = 9

_INK, _BLUE = "#30343b", "#1f6fb5"


@dataclass(frozen=True)
class Fan:
    history: History
    future: pd.Index
    median: np.ndarray
    quantiles: dict[float, np.ndarray]
    """By level. Empty for a single path."""


class _Chart(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show the figure though pyplot was never imported."""
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def fan_chart(fans: Sequence[Fan], title: str | None = None) -> Figure:
    columns = 1 if len(fans) <= 3 else 2 if len(fans) == 4 else 3
    rows = math.ceil(len(fans) / columns)
    size = (9, 4.8) if len(fans) == 1 else (max(9, 4.6 * columns), 2.9 * rows + 0.4)
    figure = _Chart(figsize=size, dpi=120, layout="constrained")
    for position, fan in enumerate(fans, start=1):
        _draw(figure.add_subplot(rows, columns, position), fan, ticks=7 if columns == 1 else 4)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 7), frameon=False)
    if title:
        figure.suptitle(title)
    return figure


def save_chart(figure: Figure, path: str | os.PathLike[str]) -> None:
    suffix = check_output(path, CHART_SUFFIXES)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format=suffix[1:])


def _draw(axes: Axes, fan: Fan, ticks: int) -> None:
    """Bars are evenly spaced, so that nights and weekends leave no gaps."""
    shown = max(3 * len(fan.median), 32)
    close, stamps = fan.history.close[-shown:], fan.history.timestamps[-shown:]
    ahead = len(close) - 1 + np.arange(len(fan.median) + 1)

    def from_origin(values: np.ndarray) -> np.ndarray:
        return np.r_[close[-1], values]

    axes.plot(close, color=_INK, linewidth=1.2, label="history")
    axes.plot(
        ahead,
        from_origin(fan.median),
        color=_BLUE,
        linewidth=1.8,
        label="median" if fan.quantiles else "path",
    )
    lows, highs = (
        sorted(q for q in fan.quantiles if q < 0.5),
        sorted(q for q in fan.quantiles if q > 0.5)[::-1],
    )
    bands = list(zip(lows, highs, strict=False))
    every = math.ceil(len(bands) / 4) or 1
    for depth, (low, high) in enumerate(bands[::every]):
        shade = 0.16 + 0.13 * depth  # opaque, so that the legend shows each band's true colour
        edges = from_origin(fan.quantiles[low]), from_origin(fan.quantiles[high])
        axes.fill_between(
            ahead, *edges, color=_tint(shade), linewidth=0, label=f"{100 * low:g} to {100 * high:g}%"
        )
    for level in lows[len(bands) :] + highs[len(bands) :]:
        line = from_origin(fan.quantiles[level])
        axes.plot(ahead, line, color=_BLUE, linewidth=1, linestyle="--", label=f"{100 * level:g}% quantile")

    axes.axvline(ahead[0], color=_INK, linewidth=0.6, linestyle=":")
    axes.set_title(chart_text(fan.history.item_id), loc="left", fontsize=11, fontfamily=chart_fonts())
    axes.set_xlim(0, ahead[-1])
    axes.set_axisbelow(True)
    axes.grid(color="#e6e8eb", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8.5)
    axes.ticklabel_format(axis="y", useOffset=False)
    labels = _labels(stamps.append(fan.future))
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: labels[int(x)] if 0 <= x < len(labels) else ""))


def _tint(strength: float) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(_BLUE))
    return red, green, blue


def _labels(stamps: pd.Index) -> list[str]:
    if not isinstance(stamps, pd.DatetimeIndex):
        return [str(step) for step in stamps]
    clock = "" if stamps.is_normalized else "\n%H:%M:%S" if stamps.second.any() else "\n%H:%M"
    return stamps.strftime("%Y-%m-%d" + clock + (" %Z" if stamps.tz and clock else "")).tolist()
