"""Numbers and ids from the ways in which files spell them."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualcast.data.read.options import MAX_ID_LENGTH
from dualcast.errors import InputError

_MISSING = [
    "",
    ".",
    "-",
    "--",
    "—",
    "–",
    "?",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "nd",
    "null",
    "none",
]
_CURRENCY = r"(?:[a-z]{0,2}\p{Sc}|usd|eur|gbp|gbx|jpy|cny|chf|cad|aud|hkd|inr|kr|元)"
_ORNAMENT = rf"^(-?){_CURRENCY}|{_CURRENCY}$"
_SPACING = r"[\s'’]"
_SPREADSHEET_ERROR = r"^#(n/a|div/0|value|ref|num|name|null).*"
_NUMBER = {
    ".": r"[+-]?(?:\d+|\d{1,3}(?:,\d\d\d?)*,\d{3})?(?:\.\d*)?(?:e[+-]?\d+)?",
    ",": r"[+-]?(?:\d+|\d{1,3}(?:\.\d{3})+)?(?:,\d*)?(?:e[+-]?\d+)?",
}


def as_text(cells: pd.Series) -> pa.ChunkedArray:
    """Cells as trimmed text; a missing one is empty."""
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype("string")
    text = pa.chunked_array(pa.array(cells, type=pa.large_string(), from_pandas=True))
    return pc.utf8_trim_whitespace(text.fill_null(""))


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
    text = as_text(cells.iloc[:: max(1, len(cells) // 200)])
    with suppress(pa.ArrowInvalid):
        _to_float(text)
        return True
    text = _bare(text)
    filled = text.filter(pc.invert(pc.is_in(text, pa.array(_MISSING))))
    return 2 * matches(filled, r"[+-]?[\d.,]+(?:e[+-]?\d+)?").sum() >= len(filled)


def parse_numbers(cells: pd.Series, decimal: str | None = None, delimiter: str | None = None) -> np.ndarray:
    """float64, with NaN for what is marked as missing. Anything else that is no number is an error."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(dtype=np.float64, na_value=np.nan)
    text = as_text(cells)
    if decimal == "." or (decimal is None and delimiter != ";"):
        with suppress(pa.ArrowInvalid):
            return _to_float(text)
    text = _bare(text)
    missing = pc.is_in(text, pa.array(_MISSING)).to_numpy()
    point, comma = (matches(text, _NUMBER[mark]) & matches(text, r"[^e]*\d.*") | missing for mark in ".,")
    if not (point | comma).all():
        raise InputError(f"{first_cell(cells, ~(point | comma))} is not a price")
    if decimal is None and point.all() and comma.all():
        decimal = _usual_decimal(cells, text, delimiter)
    decimal = decimal or ("." if point.sum() >= comma.sum() else ",")
    fits = point if decimal == "." else comma
    if not fits.all():
        raise InputError(f"{first_cell(cells, ~fits)} is not a number with the decimal mark {decimal!r}")
    text = pc.replace_substring(pc.if_else(missing, "", text), "," if decimal == "." else ".", "")
    return _to_float(pc.replace_substring(text, decimal, "."))


def _to_float(text: pa.ChunkedArray) -> np.ndarray:
    return pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text).cast(pa.float64()).to_numpy()


def _bare(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without currency signs, spacing or a spreadsheet's errors, and with an accountant's (1.5) as -1.5."""
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), "−", "-")
    text = pc.replace_substring_regex(pc.replace_substring_regex(text, _SPREADSHEET_ERROR, ""), _SPACING, "")
    return pc.replace_substring_regex(
        pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1"), _ORNAMENT, r"\1"
    )


def _usual_decimal(cells: pd.Series, text: pa.ChunkedArray, delimiter: str | None) -> str:
    """Every cell reads both ways, as 1,234 does. Semicolons go with decimal commas."""
    usual, other = ",." if delimiter == ";" else ".,"
    doubtful = pc.match_substring(text, other).to_numpy()
    if matches(text, rf"[+-]?0\{other}.*").any():
        return other
    if doubtful.any() and delimiter != ",":
        raise InputError(
            f"{first_cell(cells, doubtful)} may have a decimal mark or a thousands mark; "
            "give the decimal mark with --decimal"
        )
    return usual


def parse_ids(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the distinct ids, and those ids. A blank cell is the id ""."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    return codes, [clean_id(value) for value in distinct.tolist()]


def clean_id(value: object) -> str:
    """Without the marks that keep a code as text in a spreadsheet: '000001 and ="000001"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if pd.isna(value) else str(value).strip().removeprefix("'")
    if len(text) > MAX_ID_LENGTH:
        raise InputError(f"the id {text[:30]!r}... is longer than the limit of {MAX_ID_LENGTH} characters")
    return text[2:-1] if text.startswith('="') and text.endswith('"') and text[2:-1].isalnum() else text
