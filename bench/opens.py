"""How often the 80% band covers each session's first bar, from late in the session before.

python -m bench.opens PRICES [--back 0 6] [--output FILE]

A backtest spreads its origins over the day, so few of them meet an open. This takes every one.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from dualcast import DualCast, read_prices
from dualcast.data import Panel, histories_at
from dualcast.evaluate.baselines import ScaledGarchT
from dualcast.evaluate.filtered import FilteredT

RESULTS = Path(__file__).parent / "results" / "steadiness" / "opens.json"
FEWEST_SESSIONS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prices")
    parser.add_argument("--back", nargs="+", type=int, default=[0], help="bars from the origin to the close")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    models, prices = (DualCast.from_pretrained(), FilteredT(), ScaledGarchT()), read_prices(args.prices)
    panel, closes = Panel.of(prices), prices.pivot(index="timestamp", columns="item_id", values="close")
    opens = np.flatnonzero(closes.index.to_series().diff() > pd.Timedelta(hours=8))[FEWEST_SESSIONS:]

    def covered(first: int, back: int) -> list[float]:
        origin = closes.index[first - 1 - back]
        histories = histories_at(panel, origin, models[0].context).histories
        histories = [own for own in histories if own.timestamps[-1] == origin]
        actual = closes.iloc[first][[own.item_id for own in histories]].to_numpy()
        bands = (model.predict(histories, back + 1, [0.1, 0.9])[:, -1].T for model in models)
        return [100 * ((low < actual) & (actual < high))[~np.isnan(actual)].mean() for low, high in bands]

    figures = {"sessions": len(opens)}
    for back in args.back:
        days = np.array([covered(first, back) for first in opens]).T
        figures[f"{back} bars before the close: share and 95% margin"] = {
            model.name: [round(own.mean(), 2), round(1.96 * own.std(ddof=1) / len(own) ** 0.5, 2)]
            for model, own in zip(models, days, strict=True)
        }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(figures, indent=1) + "\n")
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
