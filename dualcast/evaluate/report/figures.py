"""The report's charts, as images to embed. Names go in the page around them, where they stay plain text."""

import base64
import io
from collections.abc import Mapping
from typing import cast

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from dualcast.evaluate.scores import BANDS, MEDIAN
from dualcast.grammar import DECILES

INK = "#1c2430"
GREY = "#7b8594"
PALETTE = ("#0b62c4", "#d9730d", "#0a8f6a", "#b0439a", "#6b4fc9", "#b8960c", "#2aa3c7", "#c23b3b", "#7a5230")


def calibration(below: Mapping[str, Mapping[str, float]], colours: Mapping[str, str]) -> str:
    """How far the share of prices under each quantile is from that quantile's level."""
    axes = _axes("Quantile, %", "Prices below it, less nominal")
    levels = 100 * np.array(DECILES)
    axes.axhline(0, color=INK, linewidth=0.8)
    for name, shares in reversed(list(below.items())):
        axes.plot(levels, np.array(list(shares.values())) - levels, ".-", color=colours[name], linewidth=1.3)
    reach = max(5, *np.abs(axes.get_ylim()))
    axes.set(ylim=(-reach, reach), xticks=levels[::2])
    return _image(axes)


def fan(
    past: np.ndarray, actual: np.ndarray, forecast: np.ndarray, reference: np.ndarray, colour: str
) -> str:
    """A forecast's bands over the prices that followed, with the reference's widest band dashed."""
    axes = _axes("Bars from the origin", "Change from the origin, %")
    steps = np.arange(len(actual) + 1)
    ours, theirs = (
        100 * np.pad(deciles / past[-1] - 1, [(1, 0), (0, 0)]) for deciles in (forecast, reference)
    )
    for low, high in BANDS.values():
        axes.fill_between(steps, ours[:, low], ours[:, high], color=colour, alpha=0.13, linewidth=0)
    axes.plot(steps, ours[:, MEDIAN], color=colour, linewidth=1.5)
    axes.plot(steps, theirs[:, [0, -1]], "--", color=GREY, linewidth=1)
    path = 100 * (np.concatenate([past, actual]) / past[-1] - 1)
    axes.plot(np.arange(1 - len(past), len(actual) + 1), path, color=INK, linewidth=1.1)
    return _image(axes)


def equity(curves: pd.DataFrame, colours: Mapping[str, str]) -> str:
    """One line per column. A column that is no model's is the benchmark."""
    axes = _axes("", "Value of 1 invested", width=5.2)
    dated = isinstance(curves.index, pd.DatetimeIndex)
    stamps = curves.index.tz_localize(None) if dated else curves.index
    for name, curve in curves.items():
        axes.plot(stamps, curve, color=colours.get(name, INK), linewidth=1.2)
    if dated:
        locator = AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    return _image(axes)


def _axes(xlabel: str, ylabel: str, width: float = 3.7) -> Axes:
    axes = Figure(figsize=(width, 2.8), layout="constrained").add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=9, labelcolor="#4a5565")
    axes.grid(color="#e6e9ee")
    axes.set_axisbelow(True)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(fontsize=9, color="#4a5565")
    return axes


def _image(axes: Axes) -> str:
    svg = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "dualcast"}):
        cast(Figure, axes.figure).savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
