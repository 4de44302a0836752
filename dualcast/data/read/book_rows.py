"""What each row of a table of positions is, judged from all its cells."""

import re
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from dualcast.data.currencies import CODES, code_in
from dualcast.data.read.book_balances import CASH, NET_VALUE, TOTAL, Balance, is_money, label_key
from dualcast.data.read.book_columns import BLANK, Columns
from dualcast.data.read.book_tables import role_of
from dualcast.data.read.cells import BOOK_WORDS, clean_id, key
from dualcast.data.read.options import listing
from dualcast.errors import InputError

_CASH_CLASS, _CASH_FUND = (re.compile(BOOK_WORDS["cells"][name]) for name in ("cash_class", "cash_fund"))
_DATE = r"\d{1,4}([-/.])\w{1,3}\1\d{2,4}"
_ALSO_TICKERS = {"COP", "NOK", "PEN"}
_SHORT_SALE = r"(?i)(?:sell|sold)[ _-]?short|short[ _-]?(?:sale|sell|position)|sshort"
_SHORT = rf"{_SHORT_SALE}|short|s|ss|sh|sell|sold|sld|空|空头|卖出?"
_LONG = r"(?i)long(?: position)?|l|b|buy|bought|bot|多|多头|买入?"
_NO_SIDE = r"term|period|duration|maturity|rating|recommend|analyst|consensus|signal"
"""Such columns say long and short, or buy and sell, of something else."""
_SHORTS_TITLE = (
    r"(?i)(?!.*\blong).*(\bshorts\b|\bshort\W*($|\(|position|book|holding|sale|equit|stock|securit)|空头).*"
)
OPTION_SYMBOL = r"-?[A-Z][A-Z.]{0,5}\d? *\d{6}[CP]\d[\d.]*"
_OPTION_TEXT = rf"(?i)(?=.*\d)(?:.*\b(?:put|call)s?\b.*|.*\d [CP]|.* [CP]\d[\d.]*)|{OPTION_SYMBOL}"
_OPTION_CLASS = r"(?i)(?!.*\b(?:etf|fund)).*\b(?:opt|fop|options?|optionen|opties?|warrants?)\b.*"
_FUTURE_CLASS = r"(?i)(?:[\w ]+ )?(?:fut|futures?|swaps?|forwards?|cfds?)"
_FUNDED_CLASS = r"(?i).*\b(?:stk|stocks?|equity|equities|etfs?|funds?|bonds?|fixed income|bills?)\b.*"


@lru_cache(maxsize=2**14)
def is_plain_id(name: str) -> bool:
    """Whether an id alone leaves no doubt that its row is a position."""
    return bool(
        name == clean_id(name)
        and not (
            _is_cash(name)
            or _is_total(name)
            or BLANK.fullmatch(name)
            or re.search(r"(?i)total|^(long|short)$|\d ?[CP]", name)
        )
    )


def _is_cash(name: str) -> bool:
    """`Cash`, `USD Cash` or `JPY`; a sweep, marked **; or a money-market fund, whose ticker ends in XX."""
    coded = name.upper() in CODES - _ALSO_TICKERS
    return bool(coded or CASH.fullmatch(label_key(name)) or re.fullmatch(r"\w+\*\*|[A-Z]{3}XX", name))


def _is_total(name: str) -> bool:
    if name.upper() in ("SUM", "NAV"):  # These are tickers too.
        return not name.isupper()
    return bool(TOTAL.fullmatch(key(name)) or NET_VALUE.fullmatch(label_key(name)))


class Rows(Columns):
    """A position, a contract, cash or its like, a total, a lot that a summary counts, or a note."""

    @cached_property
    def ids(self) -> list[str]:
        """Empty for a note. A row with no ticker goes by its code or name."""
        own = zip(
            self._table.cells[self.id_column],
            self.text[self.id_column],
            self.first("code", "name", "description"),
            self._noted,
            strict=True,
        )
        return [
            "" if noted else clean_id(other[:100] if BLANK.fullmatch(text) else cell)
            for cell, text, other, noted in own
        ]

    @cached_property
    def other_ids(self) -> list[tuple[tuple[str, str], ...]]:
        """A column that is the same throughout names the fund."""
        names = [name for name in self.of("ticker", "code", "id", "name") if name != self.id_column]
        names = [name for name in names if len(self) == 1 or len({*self.text[name]} - {""}) > 1]
        return [
            tuple(
                (key(name), clean_id(cell[:100]))
                for name in names
                if not BLANK.fullmatch(cell := self.text[name][at])
            )
            for at in range(len(self))
        ]

    @cached_property
    def kinds(self) -> np.ndarray:
        """As `Line.kind`."""
        kinds = np.full(len(self), "position", object)
        kinds[self._futures()] = "future"
        kinds[self._options_held()] = "option"
        kinds[self.cash[0]] = "cash"
        kinds[self._totals()] = "total"
        kinds[self._noted | (self.cash[0] & self._blank)] = "note"
        kinds[self._summed_lots(kinds)] = "lot"
        kinds[self._headings(kinds)] = "total"
        return kinds

    @cached_property
    def counted(self) -> np.ndarray:
        return np.isin(self.kinds, ("position", "future", "option", "cash"))

    @cached_property
    def net_values(self) -> list[Balance]:
        """From rows of totals, or a column that is the same throughout."""
        if (name := self.columns.get("value")) is None:
            return []
        units = self.units("value")
        found = [
            Balance(self.numbering[at], f"{self.ids[at]} ({name})", self.text[name][at], units[at])
            for at in np.flatnonzero((self.kinds == "total") & np.isfinite(self.numbers("value")))
        ]
        found += [
            Balance(self.numbering[0], label, cells[0], code_in(f"{label} {cells[0]}"))
            for label, cells in self.text.items()
            if len(cells) > 1 and len({*cells}) == 1 and is_money(cells[0])
        ]
        return [own for own in found if NET_VALUE.fullmatch(label_key(own.label))]

    @cached_property
    def cash(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are cash or its like, and those of them that may be a series instead."""
        labels, by_id = self.of("name", "description"), np.array(list(map(_is_cash, self.ids)), bool)
        by_class = self.says(_CASH_CLASS, self.of("class"), reduced=True)
        by_name = self.says(_CASH_FUND, labels, reduced=True)
        unnamed = self.says(BLANK, [self.id_column])
        at_par = np.isclose(self.numbers("value"), self.numbers("shares"), 1e-4) & (self.numbers("value") > 0)
        called = np.array([_is_cash(name) for name in self.first("name", "description")], bool)
        worded = called | by_name | self.says(r"(?i).*\bcash\b.*", labels)
        sure = unnamed & (by_id | by_class | worded | at_par)
        sure |= by_id & (by_class | called | self.says("(?i)forex|fx", self.of("class")))
        # A unit of a money-market fund is worth one, but a share of an ETF of bills is not.
        counted = self.columns.keys() == {"shares"} and ~np.isclose(self.numbers("price"), 1)
        elsewhere = ~self.says(BLANK, self.of("class")[:1]) & ~by_class if self.of("class") else False
        coded = np.array([name.upper() in CODES for name in self.ids], bool)
        cash = sure | (by_id & ~(coded & elsewhere)) | ((by_class | by_name) & ~np.asarray(counted))
        return cash, cash & ~sure

    def signed(self, amounts: np.ndarray) -> np.ndarray:
        """A short may show in a column of sides, or only in the count of shares beside its value."""
        held = np.isin(self.kinds, ("position", "future", "option")) & (amounts != 0)
        short = amounts < 0
        for name in self.text.keys() - {self.id_column, *self.of("ticker", "underlying", "right")}:
            sold, bought = self._sides(name, held)
            if (wrong := held & (amounts < 0) & bought).any():
                raise InputError(f"{self.cell(name, wrong)} stands beside a negative amount")
            short |= sold
        # A future's market value is its gain so far, whichever side it is on.
        for role, name in self.columns.items():
            negative = self.says(r"\W{0,4}[-−(]\W{0,4}[\d.,]*[1-9].*|[\d.,]*[1-9][\d.,]*-", [name])
            short |= negative & held & ((self.kinds != "future") | (role in ("shares", "notional")))
        if (unsigned := held & ~short & self._under(_SHORTS_TITLE)).any():
            raise InputError(
                f"{self.cell(self.id_column, unsigned)} is positive under a title of short positions; "
                "make each short negative, in one table with no title"
            )
        return np.where(short, -np.abs(amounts), amounts)

    @cached_property
    def _blank(self) -> np.ndarray:
        """The rows with no amount of any kind."""
        return ~self.says(r"(?s).{0,8}\d.{0,30}", self.columns.values())

    @cached_property
    def _noted(self) -> np.ndarray:
        """Footnotes and titles. Among tickers, any other lone word is a title."""
        column = [self.id_column]
        lone = np.sum([~self.says(BLANK, [name]) for name in self.text], axis=0) <= 1
        ticker = self.says(r"[^a-z\s]{1,14}(?: \w{1,2})?(?: Equity)?|[a-z.]{1,5}", column)
        title = lone & ~ticker & (2 * ticker.sum() >= (~self._blank & ~self.says(TOTAL, column, True)).sum())
        sentence = self.says(r"(?s)\S*(?:\s+\S+){3,}.*", column)
        return self._blank & (
            title | sentence | self.says(BLANK, column) | self.says(r"(?i)(longs?|shorts?)( \w+)?", column)
        )

    def _under(self, title: str) -> np.ndarray:
        """The rows whose nearest title above matches."""
        under, found = any(re.fullmatch(title, line[:200]) for line in self._table.notes), []
        for at, noted in enumerate(self._noted):
            if noted and (line := "".join(cells[at] for cells in self.text.values())):
                under = bool(re.fullmatch(title, line[:200]))
            found.append(under)
        return np.array(found, bool)

    def _totals(self) -> np.ndarray:
        """By its id; or with no ticker, by a word in any cell, or by being the sum of the rows above."""
        unnamed = self.says(BLANK, [self.id_column])
        worded = self.says(r"(?i)(?:sub|grand )?totals?\b.*|.*\btotals?:?", self.text) | self.says(
            TOTAL, self.text, True
        )
        totals = np.array(list(map(_is_total, self.ids)), bool)
        totals |= (
            worded
            & unnamed
            & self.says(BLANK, self.of("code")[:1] or [self.id_column])
            & ~(self.numbers("price") > 0)
        )
        doubtful = ~totals & (
            self.says(r"(?i)total .*|.* totals?", [self.id_column]) | (np.array(self.ids, object) == "")
        )
        amounts = np.nan_to_num(self.numbers(next(iter(self.columns))))
        for at in np.flatnonzero(doubtful & ~self._noted)[:1000]:
            sums = (amounts * ~totals)[:at][::-1].cumsum()
            # With no word to go by, one equal row above it is chance.
            totals[at] = np.isclose(sums if worded[at] else sums[-1:], amounts[at], 0.01).any() and (
                worded[at] or not amounts[at + 1 :].any()
            )
        return totals

    def _summed_lots(self, kinds: np.ndarray) -> np.ndarray:
        """The rows that a summary row of their id already counts, or that have a date in place of an id."""
        names, ids = self.text.keys() - {self.id_column}, np.array(self.ids, object)
        counted = ~np.isin(kinds, ("total", "note"))
        summary = counted & self.says("(?i)summary|aggregate|(?:sub)?total", names)
        lots = counted & ~summary & pd.Index(ids).isin(ids[summary])
        amounts = self.numbers("shares" if "shares" in self.columns else next(iter(self.columns)))
        for item_id in dict.fromkeys(ids[lots]):
            own = ids == item_id
            if not np.isclose(amounts[own & lots].sum(), amounts[own & summary].sum(), 0.01):
                raise InputError(
                    f"the lots of {listing([item_id])} do not add up to its summary; keep either"
                )
        dated = self.says(_DATE, [self.id_column])
        return lots | (dated & ~dated[:1])

    def _headings(self, kinds: np.ndarray) -> np.ndarray:
        """Rows like a sector's: words and an amount, which is the sum of the fuller rows under it."""
        details = self.of("ticker", "id", "name", "description", "code", "price", "shares")
        filled = sum((~self.says(BLANK, [name]) for name in details), np.zeros(len(self), int))
        bare = (filled == 1) & (kinds == "position") & self.says(r".*[a-z].*|.{7,}", [self.id_column])
        amounts = np.nan_to_num(self.numbers("value" if "value" in self.columns else "weight"))
        groups, under = bare.cumsum(), (filled > 1) & (kinds == "position")
        sums = np.bincount(groups, amounts * under)[groups]
        return bare & (sums != 0) & np.isclose(sums, amounts, 1e-3)

    def _options_held(self) -> np.ndarray:
        described = [self.id_column, *self.of("name", "description")]
        found = self.says(_OPTION_CLASS, self.of("class", "type")) | self._under(
            r"(?i)(\w+ )?options( positions)?"
        )
        found |= self.says(r"(?i)(?:long |short )?(?:put|call)s?", self.text.keys() - {self.id_column})
        found |= self.says(".*[1-9].*", self.of("strike")) | self.says("(?i)[pc]", self.of("right"))
        funded = self.says(r"(?i).*\b(?:etf|fund|covered)\b.*", described) | self.says(
            _FUNDED_CLASS, self.of("class")
        )
        return (
            found
            | (self.says(_OPTION_TEXT, described) & ~funded)
            | self.says(OPTION_SYMBOL, [self.id_column])
        )

    def _futures(self) -> np.ndarray:
        """Also swaps, and whatever has a multiplier or a notional far above its value."""
        multiplier, notional = np.nan_to_num(self.numbers("multiplier")), np.abs(self.numbers("notional"))
        worth = self.numbers("value" if "value" in self.columns else "weight")
        geared = (multiplier > 1) | (
            np.abs(worth) < notional / 2 if "value" in self.columns else (worth == 0) & (notional > 0)
        )
        geared &= ~self.says(_FUNDED_CLASS, self.of("class", "type"))
        return (
            geared
            | self.says(_FUTURE_CLASS, self.of("class", "type"))
            | self._under(r"(?i)futures( positions)?")
        )

    def _sides(self, name: str, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that a column calls short, and those that it calls long."""
        role, column = role_of(name), [name]
        blank = self.says(BLANK, column)
        if role == "flag":
            yes = self.says(r"(?i)y|yes|t|true|x|1(?:\.0)?", column)
            no = self.says(r"(?i)n|no|f|false|0(?:\.0)?", column)
            short, long = (yes, no) if "short" in key(name) else (no, yes)
        elif role == "side":
            short, long = (
                self.says(rf"{_SHORT}|-1(?:\.0)?", column),
                self.says(rf"{_LONG}|\+?1(?:\.0)?", column),
            )
        else:
            short, long = self.says(_SHORT, column), self.says(_LONG, column)
            plain = (
                short.any() and (short | long | blank | ~held).all() and not re.search(_NO_SIDE, key(name))
            )
            if plain or role in ("type", "amount"):
                return short, long
            return self.says(_SHORT_SALE, column), np.zeros_like(long)
        if (unknown := held & ~(short | long | blank)).any():
            raise InputError(
                f"{self.cell(name, unknown)} under {name!r} is no known side; "
                "write long or short under 'side'"
            )
        return short, long
