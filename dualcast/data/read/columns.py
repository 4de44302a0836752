"""Choosing the columns that hold ids and prices: by their names, and failing that by their numbers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.read.cells import (
    as_text,
    chosen,
    clean_id,
    ending_in,
    has_role,
    is_adjusted,
    is_ticker,
    key,
    matches,
    named,
    roles,
)
from dualcast.data.read.dates import counts_time, may_be_dates
from dualcast.data.read.frames import FIELDS
from dualcast.data.read.options import FileReport, ReadOptions, listing
from dualcast.errors import InputError

# The National Stock Exchange of India's share classes, and kinds of asset.
_NOT_AN_ID = (
    r"(?i)eq|be|bl|bz|sm|st|equity|equities|stock|share|common|etf|fund|index|fx|forex|crypto|spot|futures?"
    r"|(?:fut|opt)(?:stk|idx)"
)
_TICKER = re.compile(r"\$?(?:[A-Z]+:)?(?:[A-Z]{1,5}(?:[-./][A-Z]{1,3})?|\d{4,6}\.[A-Z]{1,2})")
_NO_TICKERS = (
    r"curr|ccy|country|region|lang|locale|exch|market|venue|source|provider|publish|author|wire|feed|site|type"
    r"|kind|categ|sector|topic|label|sentiment|rating|action|impact|importan|priority|status|flag|unit|zone|fund"
)
"""Names of columns whose words in capitals are no tickers."""
_MOST_IN_A_BAR = 20
"""A table with more unknown columns of numbers than this is taken to hold many series."""
_EITHER = "name one with --price-column, or read each as a series with --wide"


@dataclass(frozen=True)
class Candidates:
    """The columns of a table that hold neither its times nor its ids."""

    names: list[str]
    is_number: Callable[[str], bool]
    sample: Callable[[list[str]], np.ndarray]
    """The latest numbers of one series as [column, row], oldest first."""
    time: str | None
    has_ids: bool
    pairs: Mapping[str, tuple[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    prices: list[str]
    """One column, or in a wide table one for each series."""
    ids: list[str] | None = None
    """The series' names, where the columns give them."""
    fields: dict[str, list[str]] = field(default_factory=dict)
    """The columns that go with `prices`: some of FIELDS."""
    adjusted: frozenset[str] = frozenset()
    """The fields that the table has adjusted already."""


def id_column(cells: pd.DataFrame, options: ReadOptions) -> str | None:
    if options.id_column is not None:
        return None if options.id_column == "" else chosen(cells, options.id_column)
    candidates = [name for name in cells if has_role(name, "id") and _holds_ids(name, cells[name])]
    return next(iter(named("id", candidates)), None)


def ticker_column(
    cells: pd.DataFrame, options: ReadOptions, report: FileReport, taken: list[str]
) -> str | None:
    """`id_column` for news and events, whose tickers may show only by their spelling."""
    found = id_column(cells, options)
    if options.id_column is not None or (found is not None and roles(found)["id"] < 2):
        return found
    others = [name for name in cells if name not in taken and not roles(name)]
    spelled = ending_in("id", others) or [name for name in others if holds_tickers(name, cells[name])]
    if len(spelled) > 1:
        raise InputError(
            f"{listing(spelled)} may hold ids; name one with --id-column, or pass --id-column ''"
        )
    if spelled:
        report.note(f"the ids were taken from {spelled[0]!r}; --id-column chooses another column")
    return spelled[0] if spelled else found


def holds_tickers(name: str, cells: pd.Series) -> bool:
    """Whether a column's first filled cells are tickers, and its name says nothing else."""
    if cells.dtype.kind != "O" or re.search(_NO_TICKERS, key(name)):
        return False
    lists = (ticker_list(cell) for cell in cells[cells.notna() & (cells.astype("string") != "")].head(30))
    with suppress(InputError):
        tickers = [ticker for own in lists for ticker in own]
        return sum(bool(_TICKER.fullmatch(ticker)) for ticker in tickers) > 0.6 * len(tickers)
    return False


def ticker_list(cell: Any) -> list[str]:
    """From "AAPL", "AAPL,MSFT", a list, a list that was saved as text, or a list of records."""
    if isinstance(cell, dict):
        return [ticker for name in named("id", cell)[:1] for ticker in ticker_list(cell[name])]
    if isinstance(cell, list | tuple | np.ndarray):
        return [ticker for entry in cell for ticker in ticker_list(entry)]
    if isinstance(cell, str) and "{" in cell:
        return re.findall(r"""['"](?:ticker|symbol)['"]: *['"]([^'"]+)""", cell)
    words = [word.strip("[]'\" ") for word in re.split("[,;|]", cell)] if isinstance(cell, str) else [cell]
    return [ticker for ticker in map(clean_id, words) if ticker]


def _holds_ids(name: str, cells: pd.Series) -> bool:
    """`id` may number the rows, `series` may be a share class, and CODE may be that ticker's prices."""
    if key(name) in ("itemid", "uniqueid"):
        return True
    head = as_text(cells if len(cells) <= 1000 else cells.iloc[np.r_[:900, -100:0]])
    if roles(name)["id"] > 0 and matches(head, _NOT_AN_ID).sum() > 0.9 * len(head):
        return False
    counts_rows = key(name) == "id" and len(head.unique()) == len(head)
    return len(cells) < 2 or not (counts_rows or matches(head, r"\d+\.\d*[1-9]\d*").any())


@np.errstate(all="ignore")
def price_layout(table: Candidates, options: ReadOptions, report: FileReport) -> Layout:
    """Which columns hold prices. Any other that is not a known field of a bar is named in a note."""
    layout = _layout(table, options, report)
    report.columns["price"] = layout.prices
    used = {*layout.prices, *(name for names in layout.fields.values() for name in names)}
    if unused := [name for name in table.names if name not in used]:
        report.columns["not used"] = unused
        if table.time is None and options.time_column is None:
            _refuse_missed_dates(table, unused)
        if unknown := [name for name in unused if not roles(name) or has_role(name, "maybe_a_series")]:
            report.note(f"columns not used: {listing(unknown)}")
    return layout


def _layout(table: Candidates, options: ReadOptions, report: FileReport) -> Layout:
    if table.pairs:
        return _by_ticker(table.pairs, options.price_column)
    if options.price_column is not None:
        return _told(options.price_column, table)
    found = [] if options.wide else named("price", table.names)
    if found and (table.has_ids or not _is_one_of_many(found[0], table)):
        if len(found) > 1 and len({row.tobytes() for row in table.sample(found)}) > 1:
            raise InputError(f"{listing(found)} could each be the price; choose one with --price-column")
        return _one_bar(found[0], table.names)
    if not options.wide and (pairs := _prefixed(table.names)):
        layout = _by_ticker(pairs, None)
        if len(layout.prices) == 1:
            return Layout(layout.prices, None, layout.fields, layout.adjusted)
        if table.has_ids or any(has_role(ticker, "not_price") for ticker in layout.ids or ()):
            raise InputError(
                f"{listing(layout.prices)} could each be the price; choose one with --price-column"
            )
        return layout
    return _unnamed(table, options, report)


def _told(price: str, table: Candidates) -> Layout:
    """The id is the column's name only if it is a ticker, or stands among other series."""
    layout = _one_bar(price, table.names)
    if roles(price) and not is_ticker(price):
        return layout
    if pair := _prefixed(table.names).get(price):
        several = len({ticker for _, ticker in _prefixed(table.names).values()}) > 1
        return Layout([price], [pair[1]] if several else None)
    rivals = [name for name in _rivals(table) if name != price]
    among_series = len(rivals) > _MOST_IN_A_BAR or (
        not {"high", "low"} <= layout.fields.keys()
        and not has_role(price, "price", "not_price")
        and (
            is_ticker(price) or (bool(rivals) and not layout.fields and not _bar_in(table, [price, *rivals]))
        )
    )
    return Layout([price], [price]) if key(price) and among_series else layout


def _one_bar(price: str, names: list[str]) -> Layout:
    """The rest of a bar comes after its open, so a price that is no close goes alone."""
    if has_role(price, *FIELDS, "not_price"):
        return Layout([price])
    plain = [name for name in names if name != price and not is_adjusted(name)]
    usable = names if is_adjusted(price) else plain
    fields = {role: found[:1] for role in FIELDS if (found := named(role, usable))}
    adjusted = {role for role in fields if "traded_close" in fields or is_adjusted(fields[role][0])}
    if is_adjusted(price) and (raw := named("price", plain)):
        fields.setdefault("traded_close", raw[:1])
    return Layout([price], None, fields, frozenset(adjusted))


def _rivals(table: Candidates) -> list[str]:
    return [name for name in table.names if key(name) and not roles(name) and table.is_number(name)]


def _is_one_of_many(name: str, table: Candidates) -> bool:
    """Beside aapl and msft, c is a ticker, and beside Walmart, Target is a company."""
    weak = has_role(name, "maybe_a_series")
    if (len(name) > 4 and not weak) or key(name) in ("last", "prc") or not (rivals := _rivals(table)):
        return False
    if len(rivals) <= _MOST_IN_A_BAR and named("high", table.names) and named("low", table.names):
        return False
    if name in ("y", "target") and table.time in ("ds", "timestamp" * (name == "target")):
        return False  # Nixtla's and GluonTS's layouts, with covariates
    if name in ("value", "settle"):
        return False
    if name.islower() and all(re.fullmatch(r"[a-z]{1,5}(?:[.-][a-z]{1,3})?", other) for other in rivals):
        return weak or len(rivals) > _MOST_IN_A_BAR
    if weak and not name.islower():
        return True
    if all(map(is_ticker, [name, *rivals])) or (weak and all(map(str.isalpha, rivals))):
        if len(rivals) > _MOST_IN_A_BAR:
            return True
        raise InputError(f"{name!r} may be the price, or one series beside {listing(rivals)}; {_EITHER}")
    return False


def _prefixed(names: list[str]) -> dict[str, tuple[str, str]]:
    """Columns like AAPL.Open and Close_AAPL, as a field and a ticker that has both a price and more."""
    by_ticker: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for name in names:
        if name.isalnum() or len(name) > 100:
            continue
        cuts = [(name[: cut.start()], name[cut.end() :]) for cut in re.finditer(r"[._ ,]+", name)]
        halves = [(a.strip("()'"), b.strip("()'")) for cut in cuts for a, b in (cut, cut[::-1])]
        if known := [pair for pair in halves if len(pair[0]) > 2 and has_role(pair[0], "price", *FIELDS)]:
            pair = max(known, key=lambda pair: (is_adjusted(pair[0]), len(key(pair[0]))))
            by_ticker[pair[1]][name] = pair
    return {
        name: pair
        for own in by_ticker.values()
        if len(own) > 1 and named("price", (field for field, _ in own.values()))
        for name, pair in own.items()
    }


def _by_ticker(pairs: Mapping[str, tuple[str, str]], price: str | None) -> Layout:
    """Columns that are named by a field and a ticker, in either order."""
    sides = [list(dict.fromkeys(pair[side] for pair in pairs.values())) for side in (0, 1)]
    side = max((0, 1), key=lambda at: np.mean([name == price or bool(roles(name)) for name in sides[at]]))
    found = [chosen(sides[side], price)] if price else named("price", sides[side])
    if len(found) != 1:
        raise InputError(
            "the columns have two rows of names, but no one price field; name it with --price-column"
        )
    columns = {(pair[side], pair[1 - side]): name for name, pair in pairs.items()}
    tickers = [ticker for ticker in sides[1 - side] if (found[0], ticker) in columns]
    bar = _one_bar(found[0], sides[side])
    fields = {
        role: [columns[own, ticker] for ticker in tickers]
        for role, (own,) in bar.fields.items()
        if all((own, ticker) in columns for ticker in tickers)
    }
    return Layout([columns[found[0], ticker] for ticker in tickers], tickers, fields, bar.adjusted)


def _unnamed(table: Candidates, options: ReadOptions, report: FileReport) -> Layout:
    """No name says which is the price: there are many series, or one bar's fields in another language."""
    numeric = [name for name in table.names if table.is_number(name)]
    numeric = [name for name in numeric if not _is_filler(name, table)] if len(numeric) > 1 else numeric
    if table.time is None and options.time_column is None and len(numeric) > 1:
        _refuse_missed_dates(table, numeric)
    if not table.names:
        raise InputError(
            "it has only one column; if it should have more, name what separates them with --delimiter"
        )
    if not numeric:
        raise InputError(f"found no price column among {listing(table.names)}; name it with --price-column")
    if not options.wide:
        if bar := _bar_in(table, numeric):
            price = bar.pop("close")
            report.note(
                f"the numbers show one bar's fields, with {price!r} as the close; --wide says otherwise"
            )
            return Layout([price], None, {role: [name] for role, name in bar.items()})
        _refuse_fields(table, numeric)
    if repeated := {f"{name} (2)" for name in numeric}.intersection(numeric):
        raise InputError(f"two columns are named {min(repeated)[:-4]!r}; choose one with --price-column")
    is_field = not key(numeric[0]) or has_role(numeric[0], "price", "open", "high", "low", "not_price")
    return Layout(numeric, None if len(numeric) == 1 and (is_field or table.has_ids) else numeric)


def _is_filler(name: str, table: Candidates) -> bool:
    """A column of row numbers or of a date's parts, or one with neither a name nor a value."""
    counter = key(name) in ("", "index", "id", "row", "no", "level0")
    if not counter and not has_role(name, "time", "year", "month", "day", "hour", "minute"):
        return False
    numbers = table.sample([name])[0]
    numbers = numbers[np.isfinite(numbers)]
    if not counter:
        return table.time is not None and not (numbers % 1).any()
    steps = np.diff(numbers)
    return (
        not (numbers % 1).any() and bool((steps > 0).all() or (steps < 0).all()) and not may_be_dates(numbers)
    )


def _refuse_missed_dates(table: Candidates, names: list[str]) -> None:
    """Rows without dates are taken as oldest first, which dates that were missed may contradict."""
    for name in filter(table.is_number, names[:_MOST_IN_A_BAR]):
        if may_be_dates(table.sample([name])[0]):
            raise InputError(
                f"found no dates, but {name!r} may hold them; name it with --time-column (and --date-order, "
                "if a spreadsheet made fractions of them), or give --time-column '' if there are none"
            )


def _refuse_fields(table: Candidates, numeric: list[str]) -> None:
    """Columns become series only if nothing shows that they are something else."""
    fields = [name for name in numeric if len(name) > 2 and has_role(name, *FIELDS, "not_price")]
    # LOW and OPEN are tickers, unless they come with the other fields of a bar.
    named_so = any(len(name) > 5 or not name.isupper() for name in fields) or {"HIGH", "LOW"} <= {*fields}
    several = len(numeric) > 1
    if named_so or (several and (table.has_ids or not all(map(key, numeric)))):
        fix = "name it with --price-column" if table.has_ids or not several else _EITHER
        raise InputError(f"found no price column among {listing(table.names)}; {fix}")
    if several and len(numeric) <= _MOST_IN_A_BAR and not all(map(is_ticker, numeric)):
        values = table.sample(numeric)
        if odd := _unlike_prices(values, foreign=not "".join(numeric).isascii()):
            raise InputError(f"{numeric[odd[0]]!r} looks like {odd[1]}, not like a price; {_EITHER}")


def _unlike_prices(values: np.ndarray, foreign: bool) -> tuple[int, str] | None:
    values = values[:, np.isfinite(values).all(axis=0)]
    if values.shape[1] < 5:
        return None
    whole, signed = (values == np.floor(values)).min(axis=1), values.min(axis=1) < 0
    for at in np.flatnonzero(whole | signed).tolist():
        if counts_time(values[at]):
            return at, "a time"
        if (
            signed[at]
            and values.shape[1] > 9
            and any(_correlation(values[at, 1:], np.diff(row)) > 0.9 for row in values[~signed])
        ):
            return at, "another column's change"
        if whole[at] and (_is_volume(values[at]) or (foreign and not values[at].any())):
            return at, "a volume"
    return None


def _is_volume(values: np.ndarray) -> bool:
    """It leaps from bar to bar, and falls back."""
    moves = np.diff(np.log1p(np.abs(values)))
    leap = np.median(np.abs(moves))
    return bool(
        values.min() >= 0
        and leap > (0.08 if _correlation(moves[1:], moves[:-1]) < -0.1 else 0.2)
        and values.mean() > 50
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) or 1))


def _bar_in(table: Candidates, names: list[str]) -> dict[str, str] | None:
    """The fields of one bar, if that is what some columns are.

    A low and a high bound the others, about one bar's move apart. Related series, such as a yield curve, can
    do that too. So the open must also follow the last close, or the bounds stand side by side.
    """
    if not 3 <= len(names) <= _MOST_IN_A_BAR:
        return None
    values = table.sample(names)
    if not (known := np.isfinite(values)).all():
        usable = known.mean(axis=1) > 0.5
        names, values = [*np.array(names, object)[usable]], values[usable][:, known[usable].all(axis=0)]
    if values.shape[1] < 5:
        return None
    level, move = values.mean(axis=1), np.abs(np.diff(values)).mean(axis=1)
    width = level - level[:, None]  # [low, high]
    close_by = (width > 0) & (width <= 10 * np.minimum(move, move[:, None])) & (width < level[:, None])
    if close_by.sum() < 2:
        return None
    under = (values[:, None] <= values).mean(axis=2) >= 0.95
    np.fill_diagonal(under, False)
    between = under.astype(int) @ under * close_by
    if not between.any():
        return None
    low, high = min(np.argwhere(between >= min(2, between.max())), key=lambda pair: width[*pair])
    inner = np.flatnonzero(under[low] & under[:, high]).tolist()
    place = np.nan_to_num((values[inner[0]] - values[low]) / (values[high] - values[low]), posinf=0, neginf=0)
    lively = place.std() > 0.1 and _correlation(place[1:], place[:-1]) < 0.6
    gaps = {(o, c): np.abs(values[o, 1:] - values[c, :-1]).mean() for o in inner for c in inner if o != c}
    follows = [
        (o, c)
        for o, c in sorted(gaps, key=gaps.__getitem__)
        if gaps[o, c] < min(0.55 * gaps[c, o], 0.8 * move[c])
    ]
    tickers = all(map(is_ticker, names)) and (names[high], names[low]) != ("H", "L")
    together = _correlation(np.diff(values[low] + values[high]), np.diff(values[inner[0]])) > 0.3
    side_by_side = abs(high - low) == 1 and (lively or len(inner) > 1)
    if not (follows and lively) and (tickers or not together or not (lively or side_by_side)):
        return None

    closes = [at for at in inner if not has_role(names[at], "open", "not_price")]
    if follows and follows[0][1] in closes:
        first, last = follows[0]
    elif side_by_side and closes and (len(closes) == 1 or not np.ptp(values[closes], axis=0).any()):
        first, last = next((at for at in inner if at != closes[-1]), -1), closes[-1]
    elif side_by_side and closes == [min(high, low) - 1, max(high, low) + 1]:
        first, last = closes
    elif closes == [high - 2, high - 1] and low == high + 1 and "%" in table.names[-1]:
        last, first = closes  # Investing.com's order, in any language
    else:
        raise InputError(f"{listing(names)} look like the fields of one bar, with no clear close; {_EITHER}")
    bar = {"close": names[last], "high": names[high], "low": names[low]}
    if first >= 0:
        bar["open"] = names[first]
    volumes = named("volume", table.names) or [
        name for name, row in zip(names, values, strict=True) if _is_volume(row)
    ]
    return bar | {"volume": volumes[0]} if volumes else bar
