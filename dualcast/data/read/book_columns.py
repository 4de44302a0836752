"""Which columns of a table of positions hold its ids, amounts and currencies, and what they say."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.currencies import CODES, SIGNS, WRITTEN, code_in, code_of
from dualcast.data.read.book_balances import NUMBER
from dualcast.data.read.book_tables import AMOUNTS, role_of
from dualcast.data.read.cells import chosen, key, marks_shown, parse_amounts, roles
from dualcast.data.read.columns import holds_tickers
from dualcast.data.read.options import ReadOptions, listing
from dualcast.data.read.tables import Table
from dualcast.errors import InputError

BLANK = re.compile(r"(?i)[-–—*]*|n/?a")
_SCALES = {
    1e9: r"bn|[$€£]b|billions?|十[亿億]",
    1e8: r"[亿億]",
    1e7: r"千万",
    1e6: r"m[mn]?|mio|millions?|000\W?000s?|百万",
    1e4: r"[万萬]",
    1e3: r"k|thousands?|tsd|1?000s?|千",
}


class Columns:
    """One table. Each array has an entry for each row, and a number that a row lacks is NaN."""

    def __init__(self, table: Table, options: ReadOptions, amount_column: str | None) -> None:
        self._table, self._options, cells = table, options, table.cells
        self.text = {
            name: ["" if pd.isna(cell) is True else str(cell).strip() for cell in cells[name]]
            for name in cells
        }
        self.numbering, self._numbers = cells.index.tolist(), dict[str, np.ndarray]()
        self.roles: dict[str, list[str]] = defaultdict(list)
        for name in cells:
            self.roles[role_of(name)].append(name)
        self.columns = self._amount_columns(amount_column)
        """By role: weight, value, notional, shares, and `amount` for one whose name does not say."""
        self.id_column = self._id_column()

    def __len__(self) -> int:
        return len(self.numbering)

    def says(self, pattern: str | re.Pattern[str], names: Iterable[str], reduced: bool = False) -> np.ndarray:
        """The rows in which any of those columns matches, with `reduced` as `key` gives its cells."""
        fits, found = re.compile(pattern).fullmatch, np.zeros(len(self), bool)
        for name in names:
            found |= np.array(
                [bool(fits(key(cell) if reduced else cell[:300])) for cell in self.text[name]], bool
            )
        return found

    def of(self, *wanted: str) -> list[str]:
        return [name for role in wanted for name in self.roles[role]]

    def cell(self, name: str, where: np.ndarray) -> str:
        """The first cell at fault, for a message."""
        at = int(np.argmax(where))
        return f"row {self.numbering[at]}: {self.text[name][at][:60]!r}"

    def first(self, *wanted: str) -> list[str]:
        """Each row's first filled cell in columns of those roles."""
        columns = [self.text[name] for name in self.of(*wanted)]
        return [
            next((own[at] for own in columns if not BLANK.fullmatch(own[at])), "") for at in range(len(self))
        ]

    def numbers(self, role: str) -> np.ndarray:
        """Of the column for a role, times any unit in its heading."""
        name = self.columns.get(role) or next(
            (own for own in self.of(role) if role not in AMOUNTS and self._is_amount(own)), None
        )
        if name is None:
            return np.full(len(self), np.nan)
        if name not in self._numbers:
            self._numbers[name] = self._parsed(self._table.cells[name], self.numbering) * self._scale(name)
        return self._numbers[name]

    def amount(self, label: str, cell: str) -> float:
        """One from elsewhere in the file, with this table's decimal mark and its own label's unit."""
        return float(self._parsed([cell], [0])[0] * _scale_of(label))

    def _parsed(self, cells: Iterable[Any], numbering: Sequence[int]) -> np.ndarray:
        bare = [
            re.sub(r"^(.*\d)-$", r"-\1", WRITTEN.sub("", re.sub("[%％]", "", cell[:100])).strip())
            if isinstance(cell, str) else cell
            for cell in cells
        ]  # fmt: skip
        numbers = parse_amounts(
            pd.Series(bare, numbering, object), self._options.decimal, self._settle, False
        )
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def units(self, role: str) -> list[str]:
        """Each amount's currency: by its heading, its own cell, or a column of currencies."""
        if (name := self.columns.get(role)) is None:
            return [""] * len(self)
        stated = self._codes("base_currency" if "base" in name.lower() else "currency")
        if re.search("(?i)local|lokal", name):
            stated = self.currencies
        heading = code_in(name.replace("_", " "))
        written = (
            min(filter(None, (code_in(cell), heading)), key=SIGNS.__contains__, default="")
            for cell in self.text[name]
        )
        return [
            column if not own or column in SIGNS.get(own, ()) else own
            for own, column in zip(written, stated, strict=True)
        ]

    @cached_property
    def currencies(self) -> list[str]:
        """That in which each trades. DEGIRO's are in a column with no name, or with its local values."""
        spare = [name for name in self.of("", "value") if name not in self.columns.values()]
        for name in spare if not self.of("own_currency", "currency") else ():
            if role_of(name) == "value" or not key(name):
                codes = [code_in(cell) if len(cell) < 30 else "" for cell in self.text[name]]
                if 2 * sum(code in CODES for code in codes) > len(codes):
                    return [code * (code in CODES) for code in codes]
        return [code * (code not in SIGNS) for code in self._codes("own_currency", "currency")]

    def _is_amount(self, name: str) -> bool:
        """Whether most of a column's filled cells are."""
        filled = [
            WRITTEN.sub("", cell[:100]).strip() for cell in self.text[name] if not BLANK.fullmatch(cell)
        ]
        return 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in filled) >= max(len(filled), 1)

    def _amount_columns(self, told: str | None) -> dict[str, str]:
        columns: dict[str, str] = {}
        for role in "weight", "value", "notional", "shares", "amount":
            found = [
                name
                for name in self.of(role)
                if (len(self.text) == 2 and role != "amount") or self._is_amount(name)
            ]
            if len(found) > 1:
                found = [name for name in found if self.says(".*[1-9].*", [name]).any()]
                found = [name for name in found if code_in(name) or "base" in name.lower()] or found
                found = [name for name in found if not re.search("(?i)local|lokal", name)] or found
            if len(found) > 1 and told is None and (role != "amount" or not columns):
                raise InputError(
                    f"{listing(found)} may each hold the positions; keep one, "
                    "or name it with --weights-column"
                )
            if found:
                columns[role] = found[0]
        if told is not None:
            name = chosen(self.text, told)
            order = ["weight", "value", "notional", "shares", "amount"]
            role = role_of(name) if role_of(name) in order else "amount"
            return {own: columns[own] for own in order[order.index(role) :] if own in columns} | {role: name}
        if not columns:
            numeric = [
                name for name in [*self.text][1:] if self._is_amount(name) and role_of(name) != "price"
            ]
            if len(numeric) != 1:
                raise InputError(
                    f"found no column called weight, value or shares among {listing(self.text)}; "
                    "name it with --weights-column"
                )
            return {"amount": numeric[0]}
        return columns

    def _id_column(self) -> str:
        """Tickers come before codes and names. A fund's own ticker is the same in every row."""
        if self._options.id_column:
            return chosen(self.text, self._options.id_column)
        others = [
            name
            for name in self.of("ticker", "id", "code", "name", "description", "underlying", "")
            if name not in self.columns.values()
        ]
        others = others or [name for name in self.text if name not in self.columns.values()]
        if not others:
            raise InputError(f"found no column of ids beside {listing(self.columns.values())}")
        named = [
            name
            for name in others
            if role_of(name) == "ticker" or (role_of(name) == "id" and roles(name)["id"] < 2)
        ]
        spelled = [
            name
            for name in others
            if role_of(name) != "underlying" and holds_tickers(name, self._table.cells[name].astype(object))
        ]
        filled = [name for name in named if not self.says(BLANK, [name]).all()]
        return max(filled or spelled or others[:1], key=lambda name: len({*self.text[name]}))

    def _settle(self, mark: str) -> str:
        cells = self._table.cells
        shown = marks_shown(cells[name] for name in cells) or (
            {"."} if self._table.delimiter != ";" else set()
        )
        if len(shown) != 1:
            raise InputError(f"{mark!r} may mark decimals or thousands; give the decimal mark with --decimal")
        return shown.pop()

    def _scale(self, name: str) -> float:
        scale = _scale_of(name) if role_of(name) != "weight" else 1
        if scale > 1 and (twice := self.says(r"(?i).*\d ?(?:k|m[mn]?|bn?|万|亿)\W*", [name])).any():
            raise InputError(f"{self.cell(name, twice)} has a unit, as its heading does; keep one")
        return scale

    def _codes(self, *wanted: str) -> list[str]:
        """A code that is not known is still another currency, which needs a rate."""
        return [code_of(cell) or cell[:20].upper() for cell in self.first(*wanted)]


def _scale_of(name: str) -> float:
    """What a heading like `value ($000)` or `value (EURm)` multiplies its cells by."""
    heading = re.sub("(?i)" + "|".join(CODES), " ", name).lower()
    found = (
        own for own, words in _SCALES.items() if re.search(rf"(?<![a-z\d])({words})(?![a-z\d])", heading)
    )
    return next(found, 1)
