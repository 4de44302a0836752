"""`dualcast demo`: a forecast of simulated prices and the risk of a portfolio of them. It needs no file."""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

WEIGHTS = {"Simulated Bank": 0.9, "Simulated Chips": -0.2, "Simulated Oil": 0.3}
_ORIGIN = "2024-10-03"

logger = logging.getLogger("dualcast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", default="dualcast-demo.png", metavar="FILE", help="(default: %(default)s)")
    parser.add_argument("--model", help="dualcast-mini-paper or a checkpoint (default: dualcast-mini)")


def demo_prices() -> pd.DataFrame:
    """Three simulated shares on New York's sessions: GARCH(1,1) with Student's t shocks and one factor."""
    import exchange_calendars
    import numpy as np
    import pandas as pd

    days = exchange_calendars.get_calendar("XNYS", start="2023-01-03", end=_ORIGIN).sessions
    shocks = np.random.default_rng(0).standard_t(6, (len(days), 4)) / 1.5**0.5
    returns, variance = 0.8 * shocks[:, :1] + 0.6 * shocks[:, 1:], np.ones(3)
    for row in returns:
        row *= np.sqrt(variance)
        variance = 0.03 + 0.09 * row**2 + 0.88 * variance
    closes = np.exp((returns * [0.011, 0.016, 0.019]).cumsum(0)) * [120, 45, 70]
    return pd.DataFrame(closes.round(2), days.rename("timestamp"), list(WEIGHTS))


def demo_news() -> pd.DataFrame:
    """Headlines of our own. None was ever published."""
    import pandas as pd

    rows = [
        (
            "Simulated Oil",
            "2024-10-03T20:20Z",
            "Shares plunge in late trading as the company cuts its dividend",
        ),
        ("Simulated Oil", "2024-10-04T11:30Z", "Stock tumbles after management slashes its profit outlook"),
    ]
    return pd.DataFrame(rows, columns=["item_id", "timestamp", "text"]).assign(source="invented")


def run(args: argparse.Namespace) -> int:
    from dualcast.results.saving import CHART_SUFFIXES, check_output

    check_output(args.plot, CHART_SUFFIXES)
    from dualcast.pipeline.dualcast import DualCast

    prices = demo_prices().reset_index().melt("timestamp", var_name="item_id", value_name="close")
    model = DualCast.from_pretrained(args.model)
    known = {"news": demo_news(), "as_of": "open", "calendar": "XNYS"}
    forecast = model.forecast(prices, horizon=20, paths=4096, **known)
    forecast.plot(args.plot, weights=WEIGHTS)
    print(forecast.summary(), forecast.risk_report(WEIGHTS, steps=[10]).summary(), sep="\n\n")
    logger.info("wrote %s", args.plot)
    logger.info("The prices are simulated and the headlines invented: this shows the output, not its skill.")
    return 0
