"""A portfolio's positions, matched to the series that have prices, and valued."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dualcast.data.ids import Universe
from dualcast.data.read.cells import key
from dualcast.display import named_reasons
from dualcast.errors import InputError

Kind = Literal["weight", "value", "shares", "equal"]

MONEY = "usd|eur|gbp|jpy|cny"
CASH = (
    rf"(total|{MONEY})?cash(and.*|balance|equivalents?|cashinvestments|{MONEY})?|{MONEY}|pendingactivity"
    "|现金|現金"
)
MOST_LEVERAGE = 10.0
_LEAST_NET = 0.25
"""Of the gross value. A book with less is taken as market-neutral, with capital that its file omits."""


class Holdings(NamedTuple):
    """A book's positions among some series."""

    rows: np.ndarray
    amounts: np.ndarray
    kind: Kind
    cash: float | None
    currency: str | None = None
    """That of the cash, where its row names one."""

    def at(self, closes: np.ndarray) -> tuple[np.ndarray, float | None, str]:
        """At each position's close: their weights, the amount that those are shares of, and its name."""
        if self.kind in ("weight", "equal"):
            return self.amounts, None, "value"
        values = self.amounts * closes if self.kind == "shares" else self.amounts
        net, gross = values.sum() + (self.cash or 0), np.abs(values).sum()
        if net >= gross * (_LEAST_NET if self.cash is None else 1 / MOST_LEVERAGE):
            return values / net, float(net), "net value"
        return values / gross, float(gross), "gross value"


@dataclass(frozen=True)
class Book:
    """Each id's amount, negative for a short. Weights are fractions of the value; the rest is cash."""

    amounts: Mapping[str, float]
    kind: Kind = "weight"

    def among(self, item_ids: Sequence[str], failures: Mapping[str, str]) -> Holdings:
        """`failures` says why other series have no forecast. A position with none is an error."""
        universe, amounts = Universe([*item_ids, *failures]), self.amounts
        if self.kind == "equal":
            amounts = dict.fromkeys(universe.ids, 1 / len(universe.ids))
        held: dict[int, float] = defaultdict(float)
        cash, missing = {}, {}
        for name, amount in amounts.items():
            row = universe.find(name)
            if (row is None or universe.ids[row] != name) and re.fullmatch(CASH, key(name)):
                cash[name] = amount
            elif row is not None and row < len(item_ids):
                held[row] += amount
            elif amount:
                missing[name] = (
                    "the prices have no such series" if row is None else failures[universe.ids[row]]
                )
        if missing:
            missing |= {name: f"it may be {near}" for name, near in universe.near_misses(missing).items()}
            raise InputError(
                f"every position needs a forecast, and these have none: {named_reasons(missing)}"
            )
        if not (rows := sorted(row for row, amount in held.items() if amount)):
            raise InputError("the portfolio holds nothing but cash")
        moneys = {code.upper() for name in cash if cash[name] for code in re.findall(MONEY, key(name))}
        if len(moneys) > 1 and self.kind != "weight":
            raise InputError(f"the cash is in {' and '.join(sorted(moneys))}; give it in one currency")
        sizes, total = np.array([held[row] for row in rows]), sum(cash.values()) if cash else None
        return Holdings(np.array(rows), sizes, self.kind, total, min(moneys, default=None))
