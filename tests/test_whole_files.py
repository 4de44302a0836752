"""Nothing appended to a file after `as_of`, except a scheduled date, changes a forecast or its risk."""

import numpy as np
import pandas as pd
import pytest

from dualcast import DualCast
from dualcast.data import market_named

DAYS = market_named("XNYS").sessions(np.datetime64("2023-10-02"), np.datetime64("2024-06-28"))
ORIGIN = np.datetime64("2024-03-12")
KNOWN, LATER = DAYS[DAYS <= ORIGIN], DAYS[DAYS > ORIGIN]
HEADERS = {
    "prices": "Symbol,Date,Open,High,Low,Close,Adj Close,Volume",
    "news": "time,ticker,title",
    "events": "symbol,date,time,event",
}


@pytest.fixture(scope="module")
def mini():
    return DualCast.from_pretrained(device="cpu")


def bars(rng, item_id, days, adjustment=1.0, ranges=1.0):
    close = 50 * np.exp(rng.normal(0, 0.01, len(days)).cumsum())
    first = np.r_[50, close[:-1]]
    high, low = np.maximum(first, close) * 1.004, np.minimum(first, close) / 1.004
    prices = np.c_[first * ranges, high * ranges, low * ranges, close, close * adjustment].round(4)
    return [
        f"{item_id},{day},{','.join(map(str, row))},{rng.integers(10**5, 10**6)}"
        for day, row in zip(days, prices, strict=True)
    ]


def later_rows(rng):
    """For each case, what is appended to each file."""
    own = bars(rng, "BRK-B", LATER, 0.5)
    return {
        "its own prices": {"prices": own},
        "a split": {"prices": bars(rng, "BRK-B", LATER)},
        "a high that is no number": {"prices": [f"BRK-B,{LATER[0]},50,halted,49,50,25,1.2K?"]},
        "a stray quotation mark": {"news": ['2024-03-14T10:00Z,,"We will grow', "2024-03-15T10:00Z,,Up"]},
        "its id in lower case": {"prices": bars(rng, "brk-b", np.arange(200) + LATER[0], 0.5)},
        "a listing on the next day": {"prices": bars(rng, "AAA", LATER)},
        "a listing that is spelled alike": {"prices": bars(rng, "BRK.B", LATER)},
        "ranges on another basis": {
            "prices": [row for n in "XYZ" for row in bars(rng, n, LATER, ranges=100)]
        },
        "a tagged item": {"news": ["2024-03-13T13:01Z,BRK-B,Shares plunge", "2024-05-01T10:00Z,KO,Up"]},
        "an item with a date alone": {"news": ["2024-03-13,brk.b,Profit warning", "2024-03-13,,Crash"]},
        "another series' event": {"events": ["KO,2024-03-13,Transfer Agent,Results", "KO,TBD,,Dividend"]},
    }


@pytest.mark.parametrize(("seed", "ticker", "others"), [(0, "", []), (1, "BRK.B", ["XOM"])])
def test_later_rows_change_nothing(mini, tmp_path, seed, ticker, others):
    rng = np.random.default_rng(seed)
    known = {
        "prices": [row for item_id in ("BRK-B", *others) for row in bars(rng, item_id, KNOWN, 0.5)],
        "news": [f'2024-03-12T21:00Z,{ticker},"Profit misses Wall Street view, lowers guidance"'],
        "events": ["BRK/B,2023-11-03,amc,Q3 Results", "BRK/B,2024-03-14,bmo,Q4 Results"],
    }
    book = pd.DataFrame({"id": ["BRK-B", *others, "cash"], "shares": [100, *[50] * len(others), 2000]})

    def results(later):
        for name, header in HEADERS.items():
            (tmp_path / f"{name}.csv").write_text(
                "\n".join([header, *known[name], *later.get(name, [])]) + "\n"
            )
        files = {name: tmp_path / f"{name}.csv" for name in HEADERS}
        forecast = mini.forecast(files.pop("prices"), 3, origin=str(ORIGIN), as_of="open", **files)
        assert forecast.revisions, "the news must matter, or the test shows nothing"
        return forecast.quantiles, forecast.risk(book, levels=[0.95])

    quantiles, risk = results({})
    for case, later in later_rows(rng).items():
        found = results(later)
        # A split restates all earlier volumes in the new shares. Only their ratios count, up to rounding.
        rounding = 1e-6 * (case == "a split")
        np.testing.assert_allclose(found[0], quantiles, rounding, err_msg=case)
        pd.testing.assert_frame_equal(found[1], risk, rtol=rounding, atol=0, obj=case)
