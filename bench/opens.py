"""How often the 80% band covers each session's first bar, from late in the session before.

python -m bench.opens PRICES [--back 0 6]

A backtest spreads its origins over the day, so few of them meet an open. This takes every one.
"""

import argparse

import numpy as np
import pandas as pd

from dualcast import DualCast, read_prices
from dualcast.data import histories_at

FEWEST_SESSIONS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument(
        "--back", nargs="+", type=int, default=[0, 6], help="bars from the origin to the close"
    )
    args = parser.parse_args()
    model, prices = DualCast.from_pretrained(), read_prices(args.prices)
    closes = prices.pivot(index="timestamp", columns="item_id", values="close")
    opens = np.flatnonzero(closes.index.to_series().diff() > pd.Timedelta(hours=8))[FEWEST_SESSIONS:]
    for back in args.back:
        days = []
        for first in opens:
            origin = closes.index[first - 1 - back]
            histories = [
                h for h in histories_at(prices, origin, model.context).histories if h.timestamps[-1] == origin
            ]
            low, high = model.predict(histories, back + 1, [0.1, 0.9])[:, -1].T
            actual = closes.iloc[first][[history.item_id for history in histories]].to_numpy()
            days.append(((low < actual) & (actual < high))[~np.isnan(actual)].mean())
        margin = 1.96 * np.std(days, ddof=1) / len(days) ** 0.5
        print(f"{back} bars before the close: {np.mean(days):.1%} ± {margin:.1%} on {len(days)} sessions")


if __name__ == "__main__":
    main()
