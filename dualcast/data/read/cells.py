"""What a cell says: the role that a column's name gives it, a number, or an id."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from numbers import Number
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualcast.data.read.options import MAX_ID_LENGTH, listing
from dualcast.errors import InputError

_ADJUSTED = (
    r"(?<!un)(?<!non)(?:split|dividend|div|and|[\W_])*adj(?:usted|ustment)?"
    r"|ajust\w*|bereinigt(?:er)?|rettificat\w|aangepaste?|justerad|skorygowan\w|скорр\w*"
    r"|[qh]fq|[前后後]?[复復][权權]|調整[後値済]?|调整后?|還原|修正|수정"
)
_MISSING = [
    *("", ".", "..", "...", "-", "--", "---", "—", "–", "?", ":", "na", "n/a", "n.a.", "#n/a", "<na>", "nan"),
    *("nd", "n/d", "n.d.", "null", "none", "nil"),
]
_CURRENCY = (
    r"(?:[a-z]{0,2}\p{Sc}|usdt?|eur|gbp|gbx|jpy|cny|chf|cad|aud|nzd|hkd|sgd|inr|krw|brl|mxn|zar|sek|nok|dkk|pln"
    r"|try|rub|kr\.?|rs\.?|rp\.?|zł|kč|ft|tl|руб\.?|元|円|원)"
)
_SPREADSHEET_ERROR = r"^#(n/a|div/0|value|ref|num|name|null).*"
_NUMBER = {
    ".": r"[+-]?(?:\d+|[1-9]\d{0,2}(?:,\d\d\d?)*,\d{3})?(?:\.\d*)?(?:e[+-]?\d+)?",
    ",": r"[+-]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)?(?:,\d*)?(?:e[+-]?\d+)?",
}
_EITHER_MARK = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "万": 1e4, "萬": 1e4, "亿": 1e8, "億": 1e8}
_SAMPLE = 200
_LONGEST_NAME = 200  # No more of a name is read, or kept in a cache.


def key(name: str) -> str:
    """`Clôture (EUR)`, `<CLOTURE>` and `4. cloture` are one name."""
    return _key(name[:_LONGEST_NAME])


@lru_cache(maxsize=2**17)
def _key(name: str) -> str:
    if len(name) <= 2 and name.isascii() and name.isupper():
        return name  # C, T and Y are tickers; c, t and y are fields
    plain = unicodedata.normalize("NFKD", name.strip()).casefold().replace("ı", "i")
    return re.sub(r"^\d[a-z]?\. |\(.*\)|\[.*\]|[^\w%]|_", "", plain)


_ALIASES = tomllib.loads(Path(__file__).with_name("aliases.toml").read_text("utf-8"))
BOOK_WORDS: dict[str, dict[str, str]] = {
    # Decomposed and without voicing marks, as `key` leaves Korean and Japanese.
    part: {role: unicodedata.normalize("NFKD", words).replace("\u3099", "") for role, words in own.items()}
    for part, own in _ALIASES.pop("book").items()
}


def _ranks() -> dict[str, dict[str, int]]:
    ranks: dict[str, dict[str, int]] = {}
    for role, groups in _ALIASES.items():
        for rank, group in enumerate(groups):
            for name in group.split():
                ranks.setdefault(key(name), {})[role] = rank
    return ranks


_RANKS = _ranks()


def roles(name: str) -> dict[str, int]:
    """Each role that a name may have, with its rank among that role's names. 0 is the best."""
    return _roles(name[:_LONGEST_NAME])


@lru_cache(maxsize=2**17)
def _roles(name: str) -> dict[str, int]:
    base, adjusted = re.subn(_ADJUSTED, "", re.sub(r"^\d[a-z]?\. ", "", name.casefold()))
    if len(name) <= 3 or not adjusted:
        return _RANKS.get(key(name), {})
    plain = _RANKS.get(key(base) or "close", {})
    return {role: -1 for role in ("price", "open", "high", "low", "volume") if role in plain}


def is_adjusted(name: str) -> bool:
    return -1 in roles(name).values()


def has_role(name: str, *wanted: str) -> bool:
    return not roles(name).keys().isdisjoint(wanted)


def named(role: str, names: Iterable[str]) -> list[str]:
    """The best names for a role. An adjusted field beats a plain one."""
    ranked = [(roles(name)[role], name) for name in names if role in roles(name)]
    best = min(ranked, default=(0, ""))[0]
    return [name for rank, name in ranked if rank == best]


def ending_in(role: str, names: Iterable[str]) -> list[str]:
    """Names like `relatedTickers` and `뉴스제목`, which end in one of a role's best names."""
    ends = tuple(
        name for name, own in _RANKS.items() if own.get(role) == 0 and (len(name) > 4 or not name.isascii())
    )
    return [name for name in names if key(name).endswith(ends)]


def is_ticker(name: str) -> bool:
    return name.isascii() and " " not in name and (name.isupper() or name.isdigit())


def chosen(names: Iterable[str], name: str) -> str:
    """The column that an option names, by its name in any case or by its position from 1."""
    columns = list(names)
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.casefold()]
    alike = alike or [column for column in columns if key(name) and key(column) == key(name)]
    if len(alike) == 1:
        return alike[0]
    if name.isdecimal() and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    raise InputError(f"there is no column {name!r}; the columns are {listing(columns)}")


def as_text(cells: pd.Series) -> pa.ChunkedArray:
    """Cells as trimmed text; a missing one is empty."""
    try:
        strings = cells if isinstance(cells.dtype, pd.StringDtype) else cells.astype("string")
        text = pa.chunked_array(pa.array(strings, type=pa.large_string(), from_pandas=True))
    except UnicodeError:
        raise InputError(f"column {cells.name!r} holds something that is not text") from None
    return pc.utf8_trim_whitespace(text.fill_null(""))


def text_of(cells: pd.Series) -> pd.Series:
    return as_text(cells).to_pandas().set_axis(cells.index).rename(cells.name)


def matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy()


def first_cell(cells: pd.Series, where: np.ndarray) -> str:
    """The first cell at fault, for a message."""
    at = int(np.argmax(where))
    return f"row {cells.index[at]}: {str(cells.iloc[at])[:60]!r}"


def is_numeric(cells: pd.Series) -> bool:
    """Whether most of a column's filled cells are numbers."""
    if cells.dtype.kind in "iufbmM":
        return cells.dtype.kind in "iuf"
    text = as_text(_spread(cells))
    with suppress(pa.ArrowInvalid):
        _to_float(text)
        return True
    text = _bare(text)
    filled = text.filter(pc.invert(pc.is_in(text, pa.array(_MISSING))))
    return 2 * matches(filled, r"[+-]?[\d.,]+(?:e[+-]?\d+)?").sum() >= len(filled)


def marks_shown(columns: Iterable[pd.Series]) -> set[str]:
    """The decimal marks that some cell leaves no doubt about, as `0,31%` and `1,234.5` do."""
    texts = [as_text(_spread(cells)) for cells in columns if cells.dtype.kind == "O"]
    text = pa.chunked_array([chunk for text in texts for chunk in text.chunks], pa.large_string())
    point, comma = _fits(pc.replace_substring_regex(_bare(text), r"(\d)(?:%|\pL{1,3})$", r"\1"))
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def parse_numbers(
    cells: pd.Series, decimal: str | None, settle: Callable[[str], str | None], strict: bool = True
) -> np.ndarray:
    """float64, with NaN for what is marked as missing. Any other word is an error if `strict`, or else NaN.

    Where every cell reads both ways, as 1.234 does, `settle` is given that mark and returns the decimal one.
    """
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(dtype=np.float64, na_value=np.nan)
    if cells.dtype == object:
        # A workbook's or JSON's own numbers have no marks to doubt.
        typed = np.array(
            [isinstance(cell, Number) and not isinstance(cell, bool | complex) for cell in cells]
        )
        if typed.any():
            numbers = np.empty(len(cells))
            numbers[typed] = _to_float(pc.utf8_lower(as_text(cells[typed])))
            numbers[~typed] = parse_numbers(cells[~typed], decimal, settle, strict)
            return numbers
    text = as_text(cells)
    if decimal == "." or (decimal is None and _shows_point(text)):
        with suppress(pa.ArrowInvalid):
            return _to_float(text)
    text = _bare(text)
    missing = pc.is_in(text, pa.array(_MISSING)).to_numpy()
    point, comma = (fits | missing for fits in _fits(text))
    if (neither := ~(point | comma)).any() and strict:
        raise InputError(f"{first_cell(cells, neither)} is not a price")
    missing, point, comma = missing | neither, point | neither, comma | neither
    if decimal is None and point.all() and comma.all() and (doubtful := matches(text, _EITHER_MARK)).any():
        mark = text[int(doubtful.argmax())].as_py()[-4]
        decimal = settle(mark)
        passes_a_thousand = matches(text, r"[1-9]\d\d").any() and matches(text, r"1[.,]\d{3}").any()
        if decimal is None or (decimal == mark and passes_a_thousand):
            raise InputError(
                f"{first_cell(cells, doubtful)} may have a decimal mark or a thousands mark; "
                "give the decimal mark with --decimal"
            )
    decimal = decimal or ("." if point.sum() >= comma.sum() else ",")
    fits = point if decimal == "." else comma
    if strict and not fits.all():
        raise InputError(f"{first_cell(cells, ~fits)} is not a number with the decimal mark {decimal!r}")
    text = pc.replace_substring(pc.if_else(missing | ~fits, "", text), "," if decimal == "." else ".", "")
    return _to_float(pc.replace_substring(text, decimal, "."))


def parse_amounts(
    cells: pd.Series, decimal: str | None, settle: Callable[[str], str | None], strict: bool = True
) -> np.ndarray:
    """`parse_numbers` for counts, which may be shortened like 4.17M."""
    if cells.dtype.kind != "O":
        return parse_numbers(cells, decimal, settle, strict)
    text = as_text(cells)
    last = pc.utf8_lower(pc.utf8_slice_codeunits(text, -1))
    which = pc.index_in(last, pa.array(list(_MULTIPLES))).fill_null(-1).to_numpy()
    if (which < 0).all():
        return parse_numbers(cells, decimal, settle, strict)
    digits = pc.if_else(which < 0, text, pc.utf8_slice_codeunits(text, 0, -1)).to_pandas()
    multiple = np.array([*_MULTIPLES.values(), 1.0])[which]
    return parse_numbers(digits.set_axis(cells.index), decimal, settle, strict) * multiple


def _spread(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: max(1, len(cells) // _SAMPLE)]


def _shows_point(text: pa.ChunkedArray) -> bool:
    """Whether plain numbers can be taken at their word. The first few nearly always tell."""
    head = text.filter(pc.not_equal(text, ""))[:_SAMPLE] if "" in text[:1].to_pylist() else text[:_SAMPLE]
    dotted = pc.match_substring(head, ".").to_numpy()
    return bool((dotted & matches(head, r".*\d.*") & ~matches(head, _EITHER_MARK)).any()) or not (
        pc.any(pc.match_substring(text, ".")).as_py()
    )


def _fits(text: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are numbers with a decimal point, and which with a decimal comma."""
    digits = matches(text, r"[^e]*\d.*")
    return matches(text, _NUMBER["."]) & digits, matches(text, _NUMBER[","]) & digits


def _to_float(text: pa.ChunkedArray) -> np.ndarray:
    return pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text).cast(pa.float64()).to_numpy()


def _bare(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without currency signs, spacing or a spreadsheet's errors, and with an accountant's (1.5) as -1.5."""
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), "−", "-")
    for pattern, replacement in (
        (rf"{_SPREADSHEET_ERROR}|[\s'’\p{{Cf}}]", ""),
        (r"^\((.*)\)$", r"-\1"),
        (rf"^(-?){_CURRENCY}|{_CURRENCY}$", r"\1"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def parse_ids(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the distinct ids, and those ids. A blank cell is the id ""."""
    if isinstance(values := cells.array, pd.arrays.ArrowStringArray):
        # Pandas would take three times as long over a short column.
        coded = values.__arrow_array__().combine_chunks().dictionary_encode(null_encoding="encode")
        return coded.indices.to_numpy(), [clean_id(value) for value in coded.dictionary.to_pylist()]
    try:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
    except TypeError:
        raise InputError(f"{cells.name!r} holds lists, not ids; choose another with --id-column") from None
    return codes, [clean_id(value) for value in distinct.tolist()]


def loose_id(item_id: str) -> str:
    """What `AAPL`, `aapl` and `AAPL.` have in common."""
    return unicodedata.normalize("NFKC", item_id).casefold().rstrip(".")


def clean_id(value: object) -> str:
    """Without the marks that keep a code as text in a spreadsheet: '000001 and ="000001"."""
    if not isinstance(value, str):
        whole = isinstance(value, float) and value.is_integer()
        value = "" if pd.isna(value) is True else f"{value:.0f}" if whole else str(value)
    text = unicodedata.normalize("NFC", value.strip().removeprefix("'"))
    if len(text) > MAX_ID_LENGTH:
        raise InputError(f"the id {text[:30]!r}... is longer than the limit of {MAX_ID_LENGTH} characters")
    return text[2:-1] if text.startswith('="') and text.endswith('"') and text[2:-1].isalnum() else text
