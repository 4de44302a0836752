"""A portfolio as people keep it: weights, percentages, values or share counts, with shorts and cash."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.book import CASH, MONEY, MOST_LEVERAGE, Book, Kind
from dualcast.data.read.cells import (
    as_text,
    clean_id,
    first_cell,
    key,
    marks_shown,
    matches,
    named,
    parse_amounts,
    roles,
    text_of,
)
from dualcast.data.read.columns import holds_tickers
from dualcast.data.read.delimited import Name, Row
from dualcast.data.read.options import ReadOptions, listing, log
from dualcast.data.read.sources import Document, Source, blamed_on, documents_in
from dualcast.data.read.tables import Table, in_pandas, load_table, table_from_frame
from dualcast.errors import InputError

_COLUMNS: dict[Kind, str] = {
    "weight": r"(target|portfolio|net|current|pct|%)?(weights?|weighting|wg?t|alloc(ation)?)"
    r"(pct|percent|%|bps?)?"
    r"|w|%|pct|percent(age)?|(%|pct|percent)(of)?(nav|netassets|assets|portfolio|account|acct)"
    r"|gewicht(ung)?%?|poids%?|peso%?|权重%?|權重%?|仓位%?|占比%?|比率%?",
    "value": r"(market|mkt|current|position|net|total)?(value|val|exposure|notional)(in)?(usd|eur|gbp)?"
    r"|waarde(ineur)?|mv|dollars|(markt|kurs)?wert|valeur|valor|(持仓|最新)?市值|金额|評価額|時価",
    "shares": r"(num(ber)?|no)?(of)?(shares|units)(held)?|sharecount|quantity|qty|anzahl|aantal|stuck(zahl)?"
    r"|quantite|cantidad|(持仓|持股|证券)?数量|股数|股票余额|(保有)?株数",
}
"""An earlier kind of column beats a later one, which would need a currency or a contract's size."""
_VAGUE = r"positions?|holdings?|amount|size"
_SIDE = r"(?i:(position|trade|order)?(side|direction)|longshort|ls|buysell|bs|(买卖|持仓)?方向|多空)"
_FLAG = r"(is)?(short|long)(ed|flag|position|sale|yn)?"
_NO_SIDE = r"term|period|duration|maturity|rating|recommend|analyst|consensus|signal"
"""Such columns say long and short, or buy and sell, of something else."""
_SHORT_SALE = r"(?i)(?:sell|sold)[ _-]?short|short[ _-]?(?:sale|sell|position)|sshort"
_SHORT = rf"{_SHORT_SALE}|short|s|ss|sh|sell|sold|sld|空|空头|卖出?"
_LONG = r"(?i)long(?: position)?|l|b|buy|bought|bot|多|多头|买入?"
_SHORTS_TITLE = (
    r"(?i)^(?!.*\blong).*(\bshorts\b|\bshort\W*($|\(|position|book|holding|sale|equit|stock|securit)|空头)"
)
_SCALES = {
    1e9: r"bn|[$€£]b|billions?|十[亿億]",
    1e8: r"[亿億]",
    1e7: r"千万",
    1e6: r"m[mn]?|mio|millions?|000\W?000s?|百万",
    1e4: r"[万萬]",
    1e3: r"k|thousands?|tsd|1?000s?|千",
}
_TOTAL = r"(grand|sub|account|portfolio)?totals?|summe|gesamt|合计|总计|合計"
_NO_ID = f"|sum|long|short|{_TOTAL}"
_BLANK, _PERCENT = r"|-+|(?i)n/?a", r".*[%％]\)?"
_NUMBER = re.compile(r"\W{0,4}\d[\d.,\s]*(e[+-]?\d+)?[kKmM\W]{0,3}")
_PERCENTAGES = 20.0, 500.0
"""Limits on the sum of bare percentages, shorts counted as positive."""
_RENAME = "write them with %, or call their column value or shares"

# The names of columns that say what a row is.
_ACCOUNT = r"(account|acct|portfolio|fund)(number|no|name|id)?"
_CURRENCY = r"(?!base|report|account).*(currency|ccy).*|curr?|wahrung|devise|valuta|币种|通貨"
_CLASS = r"(asset|sec(urity)?|instrument|product|holding)(class|type|category)"
_NAME = r"(security|holding|investment|company)?name|company|product|isin|cusip|sedol"
_OPTION = r"(?i).*\d.*\b(?:put|call)s?\b.*|.*\b(?:put|call)s?\b.*\d.*|.*\d [CP]|.* [CP]\d[\d.]*"
_EXPOSURE = r".*(notional|exposure).*"


def read_weights(source: Source, **options: Any) -> Book:
    """Read a table of ids and amounts. Options are the fields of `ReadOptions` that concern a file's form."""
    documents, settings = list(documents_in(source)), ReadOptions(**options)
    if len(documents) != 1:
        raise InputError(f"{source}: a portfolio is one file, and this holds {len(documents)}")
    with blamed_on(documents[0].label):
        if (pairs := _json_pairs(documents[0])) is not None:
            return _book(_as_table(pairs), settings)
        return _book(load_table(documents[0], settings, _header), settings)


def as_book(data: Any) -> Book:
    """From a path, a frame, a dict or Series of weights by id, or "equal" for as much of every series."""
    if isinstance(data, Book):
        return data
    if isinstance(data, str | os.PathLike):
        return Book({}, "equal") if data == "equal" else read_weights(data)
    if isinstance(data, pd.Series):
        return _series_book(list(data.items()), data.name)
    if isinstance(data, Mapping) and all(map(pd.api.types.is_scalar, data.values())):
        return _pairs_book(list(data.items()))
    if not isinstance(frame := in_pandas(data), pd.DataFrame):
        raise InputError(f"weights must be a path, a frame or a dict by id, not a {type(data).__name__}")
    return _book(table_from_frame(frame, "weights"), ReadOptions())


def _series_book(pairs: Sequence[tuple[Any, Any]], name: Any) -> Book:
    """A Series keeps its name through arithmetic, so the name decides only what cannot be weights."""
    if not (isinstance(name, str) and _kind_named(name)):
        return _pairs_book(pairs)
    book = _book(_as_table(pairs, name), ReadOptions())
    try:
        weights = _pairs_book(pairs)
    except InputError:
        return book
    counts = np.array([*book.amounts.values()])
    few_shares = book.kind == "shares" and counts.max() > 10 and counts.sum() < 100
    if not (counts % 1).any() and (counts.sum() > 101 or few_shares):
        return book
    if book != weights:
        raise InputError(
            f"a Series named {listing([name])} holds amounts that may be weights; "
            "pass series.rename('weight') if they are, or else series.to_frame()"
        )
    return book


def _pairs_book(pairs: Sequence[tuple[Any, Any]]) -> Book:
    """Plain fractions by plain ids skip the table, whose reading takes as long as their risk."""
    if all(isinstance(name, str) and isinstance(size, float) for name, size in pairs):
        book = {name: float(size) for name, size in pairs if name == clean_id(name)}
        plain = len(book) == len(pairs) and not any(re.fullmatch(_NO_ID, key(name)) for name in book)
        if plain and 0 < np.abs([*book.values()]).sum() <= 3:
            return Book(book)
    return _book(_as_table(pairs), ReadOptions())


def _as_table(pairs: Sequence[tuple[Any, Any]], name: str = "weight") -> Table:
    return table_from_frame(pd.DataFrame(pairs, columns=["item_id", name], dtype=object), "weights")


def _json_pairs(document: Document) -> list[tuple[str, Any]] | None:
    """An object of amounts by id, which the other readers would not take for a table."""
    with suppress(ValueError, RecursionError):
        if document.name.suffix.lower() == ".json":
            pairs = json.loads(document.content, object_pairs_hook=tuple)
            if isinstance(pairs, tuple) and not any(isinstance(value, list | tuple) for _, value in pairs):
                return list(pairs)
    return None


def _header(rows: Sequence[Row], notes: list[str]) -> tuple[list[Name], int]:
    """A broker's title lies above it, and a list that was typed may have none."""
    wide = [at for at, row in enumerate(rows) if sum(bool(cell.strip()) for cell in row) > 1]
    wordy = [at for at in wide if not any(_NUMBER.fullmatch(cell.strip()) for cell in rows[at])]
    titled = [at for at, row in enumerate(rows) if any(map(_kind_named, row[1:])) and at not in wide]
    headers = [at for at in wordy if any(map(_kind_named, rows[at]))] or titled
    if headers or (wide and wide[0] in wordy and len(wide) > 1):
        line = (headers or wide)[0]
        notes += filter(str.strip, map(" ".join, rows[:line]))
        return list(rows[line]), line + 1
    if not wide:
        raise InputError("it needs a column of ids and one of weights, values or shares")
    return [""] * len(rows[wide[0]]), wide[0]


def _kind_named(name: str) -> Kind | None:
    return next((kind for kind, pattern in _COLUMNS.items() if re.fullmatch(pattern, key(name))), None)


def _book(table: Table, options: ReadOptions) -> Book:
    cells, tables, shorts = _without_headers(table)
    has_titles = not any(name.startswith("(column") or _kind_named(name) == "shares" for name in cells)
    if len(cells) == 1 and has_titles and not named("id", cells) and all(_is_amount(cells[n]) for n in cells):
        cells = _as_table(list(cells.iloc[0].items())).cells
    pooled = tables > 1 or any(
        cells[name].replace("", None).nunique() > 1 for name in _called(_ACCOUNT, cells)
    )
    try:
        return _positions(cells, pooled, shorts, table.delimiter, options)
    except _SeveralWholesError:
        if not _called(_COLUMNS["value"], cells):
            raise
    return _positions(
        cells.drop(columns=_called(_COLUMNS["weight"], cells)), pooled, shorts, table.delimiter, options
    )


class _SeveralWholesError(InputError):
    """The weights are not shares of one whole."""


def _without_headers(table: Table) -> tuple[pd.DataFrame, int, pd.Index]:
    """The filled rows, less repeats of the header and their titles; how many tables; rows titled as short."""
    cells = table.cells
    text = np.array([as_text(cells[name]).to_pylist() for name in cells], object).reshape(cells.shape[::-1]).T
    cells, text = cells[(text != "").any(axis=1)], text[(text != "").any(axis=1)]
    if cells.empty:
        raise InputError("the portfolio is empty")
    repeats = (text == cells.columns.to_numpy()).sum(axis=1) > 1
    lone = (text != "").sum(axis=1) == 1
    titles = np.append(repeats[1:], False) & lone
    # A broker's date or account may lie between the first title and its header.
    above = [table.notes[-3:], *(["".join(row)] for row in text[lone])]
    short = np.array([any(re.search(_SHORTS_TITLE, line[:200]) for line in lines) for lines in above])
    return cells[~repeats & ~titles], 1 + int(repeats.sum()), cells.index[short[lone.cumsum()]]


def _called(pattern: str, cells: pd.DataFrame) -> list[str]:
    return [name for name in cells if re.fullmatch(pattern, key(name))]


def _says(pattern: str, cells: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """The rows in which any of those columns matches."""
    return np.any([np.zeros(len(cells), bool), *(matches(as_text(cells[n]), pattern) for n in names)], axis=0)


def _positions(
    cells: pd.DataFrame, pooled: bool, shorts: pd.Index, delimiter: str | None, options: ReadOptions
) -> Book:
    column = _amount_column(cells)
    id_name = _id_column(cells, column)
    # A footnote is a sentence with no amount.
    cells = cells[~(_says(_BLANK, cells, [column]) & _says(r"(?s)\S*(?:\s+\S+){3,}", cells, [id_name]))]
    blank, unnamed = _says(_BLANK, cells, [column]), _says("", cells, [id_name])
    ids = np.array([clean_id(cell) for cell in cells[id_name]], object)
    is_cash, is_total = (
        np.array([bool(re.fullmatch(pattern, key(name))) for name in ids], bool) for pattern in (CASH, _TOTAL)
    )
    is_total |= np.isin(ids, ["Sum", "sum"])  # SUM is a ticker.
    called_cash = _says(r"(?i)(?:cash|money market).*", cells, _called(_CLASS, cells))
    if _kind_named(column) == "shares":
        # A unit of a money-market fund is worth one, but a share of an ETF of bills is not.
        called_cash &= _says(rf"(?i)|{MONEY}|.*cash.*|\w+XX\W*", cells, [id_name])
    called_cash |= unnamed & _says(r"(?i).*\bcash\b.*", cells, _called(f"{_NAME}|description", cells))
    ids[called_cash] = [
        f"{name} cash" if re.fullmatch(MONEY, key(name)) else "cash" for name in ids[called_cash]
    ]
    valued = ~_says(_BLANK, cells, _called(_COLUMNS["value"], cells)[:1] or [column])
    if _kind_named(column) == "weight" and (lacking := blank & valued & ~is_total & (ids != "")).any():
        raise _SeveralWholesError(f"{first_cell(cells[id_name], lacking)} has a value but no weight")
    # A broker's cash has no count of shares.
    kept = ~is_total & ~(blank & (is_cash | called_cash | unnamed))
    cells, ids = cells[kept], ids[kept]
    amounts = _amounts(cells, column, delimiter, options)
    sums_up = len(ids) > 1 and np.isclose(amounts[-1], amounts[:-1].sum(), 0.01)
    if sums_up and (ids[-1] == "" or _says(f"(?i){_TOTAL}", cells, cells.columns)[-1]):
        cells, ids, amounts = cells[:-1], ids[:-1], amounts[:-1]
    if (ids == "").any():
        raise InputError(f"{first_cell(cells[column], ids == '')} has no id; give it one, or call it cash")
    held = np.array([not re.fullmatch(CASH, key(name)) for name in ids], bool) & (amounts != 0)
    amounts = _signed(cells.drop(columns=id_name), amounts, held)
    if (unsigned := held & (amounts > 0) & cells.index.isin(shorts)).any():
        raise InputError(
            f"{first_cell(cells[id_name], unsigned)} is positive under a title of short positions; "
            "make each short negative, in one table with no title"
        )
    kept = ~_summed_lots(cells.drop(columns=id_name), ids, amounts)
    cells, ids, amounts = cells[kept], ids[kept], amounts[kept]
    _refuse_false_lots(cells, ids)
    kind, unit = _meaning(cells[column], amounts)
    of_account = re.search("account|acct", key(column))
    if (
        kind == "weight"
        and (pooled or of_account)
        and ((pooled and of_account) or amounts.sum() > 1.05 * unit)
    ):
        raise _SeveralWholesError(f"{column!r} holds the weights of several accounts; give their values")
    _refuse_derivatives(cells, column, amounts, lambda name: _amounts(cells, name, delimiter, options, False))
    if kind != "weight" and not re.search(f"{MONEY}|base|\\$", column.lower()):
        _refuse_currencies(cells[amounts != 0], column)
    book: dict[str, float] = defaultdict(float)
    for item_id, amount in zip(ids, amounts.tolist(), strict=True):
        book[item_id] += amount / unit
    if pooled or sum(map(bool, map(_kind_named, cells))) > 1:
        log.info("the positions are read from the column %s", listing([column]))
    return Book(dict(book), kind)


def _id_column(cells: pd.DataFrame, column: str) -> str:
    """Tickers come before names. A fund's own ticker is the same in every row."""
    sides = _called(f"{_SIDE}|{_FLAG}|(position)?type", cells)
    others = [name for name in cells if name != column and name not in sides]
    if not others:
        raise InputError(f"found no column of ids beside {column!r}")
    found = named("id", others)
    if not found or roles(found[0])["id"] > 0:
        spelled = [name for name in others if re.search("ticker|symbo", key(name))]
        if not found or roles(found[0])["id"] > 1:
            spelled = spelled or [name for name in others if holds_tickers(name, cells[name])]
        found = spelled + (found or others)[:1]
    return max(found, key=lambda name: len(as_text(cells[name]).unique()))


def _amount_column(cells: pd.DataFrame) -> str:
    for pattern in (*_COLUMNS.values(), _VAGUE):
        found = _called(pattern, cells)
        if len(found) > 1 or pattern == _VAGUE:
            found = [name for name in found if _is_amount(cells[name])]
        if len(found) > 1:
            raise InputError(f"{listing(found)} may each hold the positions; keep one")
        if found and (cells.shape[1] == 2 or not _says("", cells, found).all()):
            return found[0]
    numeric = [name for name in cells.columns[1:] if _is_amount(cells[name])]
    if len(numeric) != 1:
        raise InputError(f"found no column called weight, value or shares among {listing(cells)}")
    return str(numeric[0])


def _is_amount(cells: pd.Series) -> bool:
    """Whether most of a column's filled cells are."""
    text = as_text(cells)
    return bool(2 * matches(text, _NUMBER.pattern).sum() >= max((~matches(text, _BLANK)).sum(), 1))


def _amounts(
    cells: pd.DataFrame, column: str, delimiter: str | None, options: ReadOptions, strict: bool = True
) -> np.ndarray:
    def settle(mark: str) -> str:
        shown = marks_shown(cells[name] for name in cells) or ({"."} if delimiter != ";" else set())
        if len(shown) != 1:
            raise InputError(f"{mark!r} may mark decimals or thousands; write the amounts without it")
        return shown.pop()

    percent = _says(_PERCENT, cells, [column])
    bare = cells[column]
    if percent.any() or _says(r".*\d-", cells, [column]).any():
        bare = (
            text_of(bare).str.replace("[%％]", "", regex=True).str.replace(r"^(.*\d)-$", r"-\1", regex=True)
        )
    try:
        amounts = parse_amounts(bare, options.decimal, settle, strict)
    except InputError as error:
        raise InputError(str(error).replace("not a price", "not a number")) from None
    if strict and not np.isfinite(amounts).all():
        row = np.argmin(np.isfinite(amounts))
        raise InputError(
            f"row {cells.index[row]}, {listing(cells.iloc[row, :1])}, has no amount; 0 means none"
        )
    if percent.any() and (plain := ~percent & (amounts != 0)).any():
        raise InputError(f"{first_cell(cells[column], plain)} has no % sign, and other amounts have one")
    return amounts


def _sides(column: pd.Series, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a column calls short, and those that it calls long."""
    name, text = key(str(column.name)), as_text(column)
    blank = matches(text, _BLANK)
    if re.fullmatch(_FLAG, name):
        yes, no = matches(text, r"(?i)y|yes|t|true|x|1(?:\.0)?"), matches(text, r"(?i)n|no|f|false|0(?:\.0)?")
        short, long = (yes, no) if "short" in name else (no, yes)
    elif re.fullmatch(_SIDE, name):
        short, long = matches(text, rf"{_SHORT}|-1(?:\.0)?"), matches(text, rf"{_LONG}|\+?1(?:\.0)?")
    else:
        short, long = matches(text, _SHORT), matches(text, _LONG)
        plain = short.any() and (short | long | blank | ~held).all() and not re.search(_NO_SIDE, name)
        if plain or re.fullmatch(f"(position)?type|{_VAGUE}", name):
            return short, long
        return matches(text, _SHORT_SALE), np.zeros_like(long)
    if (unknown := held & ~(short | long | blank)).any():
        raise InputError(
            f"{first_cell(column, unknown)} under {column.name!r} is no known side; "
            "write long or short under 'side'"
        )
    return short, long


def _signed(cells: pd.DataFrame, amounts: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A short may show in a column of sides, or only in the count of shares beside its value."""
    short = amounts < 0
    for name in cells:
        sold, bought = _sides(cells[name], held)
        short |= sold
        if (wrong := held & (amounts < 0) & bought).any():
            raise InputError(f"{first_cell(cells[name], wrong)} stands beside a negative amount")
        if _kind_named(name):
            short |= matches(as_text(cells[name]), r"\W?[-−(]\W?[\d.,]*[1-9].*|[\d.,]*[1-9][\d.,]*-")
    return np.where(short, -np.abs(amounts), amounts)


def _summed_lots(cells: pd.DataFrame, ids: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The rows that a summary row of their id already counts."""
    summary = _says(f"(?i)summary|aggregate|{_TOTAL}", cells, cells.columns)
    lots = ~summary & pd.Index(ids).isin(ids[summary])
    for item_id in dict.fromkeys(ids[lots]):
        own = ids == item_id
        if not np.isclose(amounts[own & lots].sum(), amounts[own & summary].sum(), 0.01):
            raise InputError(f"the lots of {listing([item_id])} do not add up to its summary; keep either")
    return lots


def _refuse_false_lots(cells: pd.DataFrame, ids: np.ndarray) -> None:
    """Rows of one id are lots, which add up. A history of weights must not, nor two companies."""
    if len(set(ids)) == len(ids):
        return
    for name in _called(r"(asof|rebalance)(date)?|date|timestamp|日期", cells):
        if cells[name].nunique() > 1:
            raise InputError(
                f"{name!r} holds several dates; keep one date's rows, or drop that column if they are lots"
            )
    for name in _called(_NAME, cells):
        seen: dict[str, str] = {}
        for item_id, own in zip(ids, as_text(cells[name]).to_pylist(), strict=True):
            if (
                own
                and key(seen.setdefault(item_id, own)) != key(own)
                and not re.fullmatch(CASH, key(item_id))
            ):
                raise InputError(
                    f"{listing([item_id])} is both {listing([seen[item_id], own])}; give each its own id"
                )


def _refuse_currencies(cells: pd.DataFrame, column: str) -> None:
    """Pence are written GBp or GBX, so case counts only there."""
    signs = as_text(cells[column]).to_pandas().str.extract(r"(?i)([a-z]{0,2}[$£€¥₹₩]|[a-z]{3}|[元円원])")[0]
    for texts in signs.dropna(), *(as_text(cells[name]).to_pylist() for name in _called(_CURRENCY, cells)):
        found = {text if text == "GBp" else text.upper() for text in texts if not re.fullmatch(r"|-+", text)}
        if len(found) > 1:
            raise InputError(
                f"the amounts are in several currencies, {listing(sorted(found))}; give weights, or values "
                "in one currency under a name like 'value (USD)'"
            )


def _refuse_derivatives(
    cells: pd.DataFrame, column: str, amounts: np.ndarray, numbers: Callable[[str], np.ndarray]
) -> None:
    """A contract's price, count or weight is not what it stands to gain or lose."""
    classes, terms = (
        _called(f"{_CLASS}|type", cells),
        _called(r"strike(price)?|putcall|callput|optiontype", cells),
    )
    is_option = _says(r"(?i)(?:equity |stock |index )?(?:opt|fop|options?|warrants?).*", cells, classes)
    is_option |= _says(r"(?i)(?:long |short )?(?:put|call)s?", cells, cells.columns.drop(named("id", cells)))
    is_option |= _says(r"(?i)[pc]|.*[1-9].*", cells, terms) | _says(
        "[PC]", cells, _called("right|cp|pc", cells)
    )
    described = _called(f"{_NAME}|.*description|contract|instrument", cells)
    is_option |= _says(_OPTION, cells, described) & ~_says(
        r"(?i).*\b(?:etf|fund|covered)\b.*", cells, described
    )
    faults = {"is an option": is_option}
    if not re.fullmatch(_EXPOSURE, key(column)):
        is_future = _says(r"(?i)(?:fut|futures?|swaps?|forwards?)", cells, classes)
        for name in _called(r".*multiplier|mult|contractsize|pointvalue|合约乘数", cells):
            faults[f"has a {name!r}"] = (np.nan_to_num(numbers(name)) != 0) & (np.abs(numbers(name) - 1) > 0)
        for name in _called(r"notional.*", cells):
            values = [np.abs(numbers(own)) for own in _called(_COLUMNS["value"], cells) if own != name]
            size = np.abs(numbers(name))
            apart = np.abs(size - values[0]) > 0.05 * size if values else amounts == 0
            faults[f"has a {name!r} unlike its value"] = (size > 0) & apart
        faults["is a future or a swap"] = is_future & (_kind_named(column) != "weight")
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(
                f"{first_cell(cells[_id_column(cells, column)], rows)} {fault}, so its {column!r} is not "
                "its exposure; give a table of ids and exposures alone"
            )


def _scale(column: pd.Series) -> float:
    """What a heading like `value ($000)` or `value (EURm)` multiplies its cells by."""
    heading = re.sub(MONEY, " ", str(column.name).lower())
    for scale, words in _SCALES.items():
        if re.search(rf"(?<![a-z\d])({words})(?![a-z\d])", heading):
            if (twice := matches(as_text(column), r"(?i).*\d ?(?:k|m[mn]?|bn?|万|亿)\W*")).any():
                raise InputError(f"{first_cell(column, twice)} has a unit, as its heading does; keep one")
            return scale
    return 1


def _meaning(column: pd.Series, amounts: np.ndarray) -> tuple[Kind, float]:
    """The kind of the amounts, and what stands for one."""
    name, gross, whole = str(column.name), np.abs(amounts).sum(), bool((amounts % 1 == 0).all())
    if matches(as_text(column), _PERCENT).any():
        return "weight", 100
    if re.search(r"(?i)(?<![a-z])(bps?|basis.?points?)\b", name):
        return "weight", 10_000
    if (kind := _kind_named(name)) in ("value", "shares"):
        return kind, 1 / _scale(column)
    if matches(as_text(column), r".*\p{Sc}.*").any():
        return "value", 1 / _scale(column)
    if kind is None and whole and key(name).startswith("position"):
        return "shares", 1
    # A spreadsheet holds 60% as 0.6, whatever its heading says.
    if re.search(r"(?i)%|pct|percent", name):
        if gross > 3:
            return "weight", 100
        if abs(net := amounts.sum()) > 1.05:
            raise InputError(
                f"{name!r} adds up to {net:g}, which may be {net:g}% or {net:.0%}; write each amount with %"
            )
    # 5 and 4 may be percentages. Many small weights may add up to as much, and so may a levered pair.
    largest = np.abs(amounts).max(initial=0)
    modest = largest < 1 or (largest <= 2 and abs(amounts.sum()) <= 2)
    if gross <= (MOST_LEVERAGE if kind and modest else 2 if whole and not kind else 3):
        return "weight", 1
    if abs(amounts.sum() - 100) <= 1 or (kind and _PERCENTAGES[0] <= gross <= _PERCENTAGES[1]):
        return "weight", 100
    raise InputError(f"the amounts add up to {gross:,.6g}, so their unit is unclear; {_RENAME}")
