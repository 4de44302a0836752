"""The backtest as one HTML page that needs no script and no network."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from dualcast.evaluate.models import REFERENCE, SIMPLE
from dualcast.evaluate.portfolio import EQUAL_WEIGHT, RULES
from dualcast.evaluate.report import tables
from dualcast.evaluate.windows import Windows

EXAMPLES = 3


def render(
    scores: tables.Scores, equity: pd.DataFrame, windows: Windows, quantiles: Mapping[str, np.ndarray]
) -> str:
    import jinja2

    from dualcast.evaluate.report import figures

    rivals = [name for name in quantiles if name != REFERENCE]
    colours = {**dict(zip(rivals, cycle(figures.PALETTE))), REFERENCE: figures.GREY}
    featured = [name for name in rivals if name not in SIMPLE] or rivals

    calibration = {
        horizon: figures.calibration(
            {n: card["below_quantile"] for n, card in result["models"].items()}, colours
        )
        for horizon, result in scores["horizons"].items()
    }
    examples = _examples(windows)
    fans = {
        name: {
            caption: figures.fan(
                past, windows.prices[row, 1:], quantiles[name][row], quantiles[REFERENCE][row], colours[name]
            )
            for caption, row, past in examples
        }
        for name in featured
    }
    curves = {}
    for strategy in RULES:
        if held := [column for column in equity if column[1] == strategy]:
            curves[strategy] = figures.equity(
                equity[[EQUAL_WEIGHT, *held]].droplevel("strategy", axis=1), colours
            )
    if not curves and not equity.empty:
        curves[EQUAL_WEIGHT[1]] = figures.equity(equity.droplevel("strategy", axis=1), colours)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dualcast.evaluate.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.jinja").render(
        scores=scores,
        protocol=scores["protocol"],
        tables=tables,
        featured=featured,
        colours=colours,
        calibration=calibration,
        fans=fans,
        curves=curves,
        traders=list(dict.fromkeys(row["model"] for row in scores["portfolios"] if row["model"])),
    )


def _examples(windows: Windows) -> list[tuple[str, Any, np.ndarray]]:
    """The caption, row and recent prices of windows spread through the run, whatever their outcome."""
    scored = np.flatnonzero(windows.scored)
    examples = []
    for part in np.array_split(scored, min(EXAMPLES, len(scored))):
        row = part[len(part) // 2]
        series, stop = windows.market.series[windows.series[row]], windows.position[row] + 1
        caption = f"{series.item_id}, {windows.market.when(windows.origin[row])}"
        examples.append((caption, row, series.close[:stop][-max(windows.horizon, 16) :]))
    return examples
