"""How often the checks catch faults that are planted in sound prices, and how often they fault real ones.

python -m bench.checks PRICES [--end 2024-06-30] [--closes-only] [--plant 2000] [--every 5]

PRICES must be adjusted for splits. Half of the faults are planted on a window's newest bar.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from dualcast import read_prices
from dualcast.data.checks import ENOUGH, MARGIN, Checked, Track, checked, doubtful
from dualcast.data.panel import tracks_of
from dualcast.grammar import MIN_PRICES

BARS = ENOUGH + MARGIN
SPLITS = {"3:2": 1.5, "2:1": 2, "3:1": 3, "4:1": 4, "5:1": 5, "10:1": 10, "1:2": 0.5, "1:10": 0.1}
ERRORS = [("close", 0.1), ("close", 0.7), ("close", 0.9), ("close", 1.3), ("open", 0.01), ("open", 1.2)]
ERRORS += [("high", 1.5), ("high", 2), ("high", 10), ("low", 0.5), ("low", 0.01)]
VERDICTS = {"taken as real": "taken as real", "is left out": "left out", "taken as unknown": "range unknown"}


def verdicts(result: Checked, date: str = "") -> list[str]:
    """What became of the prices, or of those on one date."""
    if result.failure is not None:
        return ["fails"] if "--jumps" in result.failure or "outside its bar" in result.failure else []
    notes = [note for note in result.notes if date in note]
    return [name for words, name in VERDICTS.items() if any(words in note for note in notes)]


def real_windows(tracks: list[Track], every: int) -> pd.Series:
    counts, seconds = Counter[str](), 0.0
    for track in tracks:
        ends = np.arange(MIN_PRICES, len(track.close) + 1, every)
        starts, began = np.maximum(ends - BARS, 0), time.process_time()
        doubted = doubtful(track.close, track.fields, starts, ends)
        seconds += time.process_time() - began
        counts.update({"windows": len(ends), "doubted by the screen": int(doubted.sum())})
        for start, end in zip(starts[doubted], ends[doubted], strict=True):
            counts.update(verdicts(checked(track.take(slice(start, end)), ENOUGH, None)))
    windows = counts.pop("windows")
    print(f"{windows:,} real windows, screened in {1e6 * seconds / windows:.1f} microseconds each")
    return 100 * pd.Series(counts) / windows


def places(tracks: list[Track], count: int, dates: list[str]) -> Iterator[tuple[Track, int]]:
    """Random windows that pass without a word, each with the bar in which to plant a fault."""
    random = np.random.default_rng(0)
    bars = [np.arange(BARS, len(track.close)) for track in tracks]
    if dates:
        days = np.array(dates, "M8[D]")
        bars = [
            own[np.isin(t.stamps[own].astype("M8[D]"), days)] for own, t in zip(bars, tracks, strict=True)
        ]
    owners, rows = np.repeat(np.arange(len(tracks)), [len(own) for own in bars]), np.concatenate(bars)
    for pick in random.integers(len(rows), size=count):
        track, bar = tracks[owners[pick]], rows[pick]
        end = min(bar + 1 + random.integers(2) * random.integers(1, 200), len(track.close))
        window = track.take(slice(end - BARS, end))
        if checked(window, ENOUGH, None)[1:] == ([], None):
            yield window, bar - end + BARS


def split(ratio: float, window: Track, bar: int) -> list[str]:
    scale = np.where(np.arange(BARS) < bar, ratio, 1)
    fields = {name: own / scale if name == "volume" else own * scale for name, own in window.fields.items()}
    planted = window._replace(close=window.close * scale, fields=fields)
    found = verdicts(checked(planted, ENOUGH, None), window.when(bar))
    if not {"fails", "taken as real"} & set(found):
        return ["silent"]
    mended = checked(planted, ENOUGH, "adjust").track.close
    exact = len(mended) == ENOUGH and np.allclose(mended, window.close[-ENOUGH:])
    return found + ["not mended exactly"] * (not exact)


def error(column: str, factor: float, window: Track, bar: int) -> list[str]:
    columns = {"close": window.close, **window.fields}
    if np.isnan(sum(columns[name][bar] for name in ("open", "high", "low"))):
        return []
    columns[column] = columns[column] * np.where(np.arange(BARS) == bar, factor, 1)
    planted = window._replace(close=columns.pop("close"), fields=columns)
    return verdicts(checked(planted, ENOUGH, None), window.when(bar))[:1] or ["silent"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument("--start", default="1900", help="the first year or date")
    parser.add_argument("--end", default="2024-06-30")
    parser.add_argument("--closes-only", action="store_true", help="drop the other columns")
    parser.add_argument("--plant", type=int, default=2000, help="faults of each kind")
    parser.add_argument("--on", nargs="+", default=[], help="plant them on these dates alone")
    parser.add_argument("--only", nargs="+", help="plant only these, such as 2:1 or close*0.7")
    parser.add_argument("--every", type=int, default=5, help="bars between real windows; 0 for none")
    args = parser.parse_args()
    prices = read_prices(args.prices)
    prices = prices[prices["timestamp"].between(args.start, args.end)]
    tracks = tracks_of(prices[["item_id", "timestamp", "close"]] if args.closes_only else prices)
    if args.every:
        print(real_windows(tracks, args.every).to_string(float_format="{:.3f}%".format))
    faults = {name: partial(split, ratio) for name, ratio in SPLITS.items()}
    if {"open", "high", "low"} <= tracks[0].fields.keys():
        faults |= {f"{column}*{factor}": partial(error, column, factor) for column, factor in ERRORS}
    windows, table = list(places(tracks, args.plant, args.on)), {}
    for name in (args.only or faults) if windows else ():
        found = [own for window, bar in windows if (own := faults[name](window, bar))]
        table[name] = 100 * pd.Series([one for own in found for one in own]).value_counts() / len(found)
    if table:
        print(f"Faults planted in {len(windows):,} windows")
        print(pd.DataFrame(table).T.fillna(0).to_string(float_format="{:.2f}%".format))


if __name__ == "__main__":
    main()
