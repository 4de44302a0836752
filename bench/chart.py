"""The chart of docs/performance.md: forecasts a second, with a panel for each piece of work."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.store import OURS, Row
from dualcast.files import atomic_path


def draw(rows: list[Row], target: Path) -> None:
    rows = [row for row in rows if row.rate and row.unit != "origins"]  # Single calls alone.
    works = list(dict.fromkeys(row.work for row in rows))
    figure = Figure(figsize=(8, 0.27 * len(rows) + 0.6 * len(works)), layout="constrained")
    for axes, work in zip(figure.subplots(len(works), squeeze=False)[:, 0], works, strict=True):
        own = sorted((row for row in rows if row.work == work), key=lambda row: -row.seconds)
        rates = [row.rate or 0 for row in own]
        colours = ["#2b6cb0" if row.contender == OURS else "#a0aec0" for row in own]
        bars = axes.barh([row.contender.replace("`", "") for row in own], rates, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set_title(
            f"Forecasts a second, {work.lower()} a call", loc="left", fontsize=11, fontweight="bold"
        )
        axes.set(xticks=[], xlim=(0, 1.12 * max(rates)))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # A fixed salt and no date, so that the same results give the same file.
    with rc_context({"svg.hashsalt": "dualcast", "svg.fonttype": "none"}), atomic_path(target) as path:
        figure.savefig(path, metadata={"Date": None})
