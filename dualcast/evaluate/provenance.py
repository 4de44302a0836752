"""Keeping a model away from the dates that it learned from."""

import logging
from collections.abc import Mapping

import pandas as pd

from dualcast.errors import InputError
from dualcast.evaluate.market import Market
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import Forecaster, Provenance

OUT_OF_SAMPLE = "out-of-sample"
UNSEEN_SERIES = "unseen series, overlapping dates"
UNDATED = "undated prices, possibly in-sample"
IN_SAMPLE = "in-sample"
LABELS = (OUT_OF_SAMPLE, UNSEEN_SERIES, UNDATED, IN_SAMPLE)
"""From the most to the least trustworthy."""

log = logging.getLogger("dualcast")


def first_unseen_bar(market: Market, seen: Provenance) -> int:
    """Bars before the training dates are not safe either: the model has learned what followed them."""
    if not market.dated:
        return len(market.stamps)
    return int((market.days <= pd.Timestamp(max(seen.train_end, seen.validation_end))).sum())


def unseen_origins(market: Market, origins: range, models: Mapping[str, Forecaster]) -> range:
    """The origins after every model's training and validation dates."""
    for name, model in models.items():
        seen = getattr(model, "provenance", None)
        if seen is None or (first := first_unseen_bar(market, seen)) <= origins.start:
            continue
        learned = f"{name} was trained and validated on prices up to {seen.validation_end}"
        if first >= origins.stop:
            last = market.when(origins[-1])
            cause = f"the last origin here is {last}" if market.dated else "these prices have no dates"
            raise InputError(
                f"{learned}, and {cause}: give later prices, or pass --allow-in-sample "
                "(allow_in_sample=True) for a result that is labelled as such"
            )
        log.info(
            "%s, so origins start at %s; --allow-in-sample keeps earlier ones", learned, market.when(first)
        )
        origins = range(first, origins.stop)
    return origins


def label(model: Forecaster, windows: Windows) -> str | None:
    """How far a model's scores on these windows can be trusted; None if it states no provenance."""
    seen = getattr(model, "provenance", None)
    if seen is None:
        return None
    if not windows.market.dated:
        return UNDATED
    overlapping = set(windows.series[windows.origin < first_unseen_bar(windows.market, seen)])
    if not overlapping:
        return OUT_OF_SAMPLE
    tickers = {_ticker(windows.market.series[number].item_id) for number in overlapping}
    return UNSEEN_SERIES if seen.series and tickers.isdisjoint(map(_ticker, seen.series)) else IN_SAMPLE


def _ticker(item_id: str) -> str:
    """AAPL for aapl.us, and 600000 for 600000.SH: vendors differ in case and exchange suffix."""
    return item_id.upper().replace("-", ".").partition(".")[0]
