"""Timestamps from the ways in which files spell them.

Arrow splits each distinct cell into its clock and the rest. The rest repeats from row to row, so its words
are read once for each day. What one cell cannot tell (the language, the order of day and month, the century)
is settled by the whole column.
"""

import datetime
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualcast.data.locales import locale_table
from dualcast.data.read.cells import as_text, first_cell, matches
from dualcast.data.stamps import DAY, Stamps, in_zones, zones_named
from dualcast.errors import InputError

_NUMERIC_STAMP = (
    r"(?:'|=\")?(?:[a-z]{3,9},? )?(?:\d{3,4} ?[-/.年년] ?\d\d? ?[-/.月월] ?\d\d?(?!\d)"
    r"|\d\d?[-/.] ?\d\d?[-/.] ?\d\d(?:\d\d)?\b"
    r"|(?:19|20)\d\d[01]\d[0-3]\d(?:$|[T _-]+\d)|[1-9]\d{8,18}(?:\.0+)?$"
    r"|[12]\d{3}(?:[-/]\d\d|-?[MQW]\d\d?)$|\d\d?/[12]\d{3}$)"
)
_CLOCK = (
    r"^(?P<before>.*?\D)??(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)?(?:[.,:](?P<fraction>\d+))?)?(?P<after>\D.*)?$"
)
_OTHER_CLOCKS = (
    (r"^(\d{8}|\d{4}-\d\d-\d\d)(?:[T _]|\b-)(\d\d)(\d\d)(\d\d)?(\D|$)", r"\1 \2:\3:\4\5"),
    (r"(\d) ?[h時时시] ?(\d\d)(?: ?[分분](?: ?(\d\d) ?[秒초])?)?", r"\1:\2:\3"),
    (r"([ T]\d\d?)[- ]?([AaPp]\.?[Mm]\b)", r"\1:00 \2"),
    (r"^(\d{4}-\d\d-\d\d[T ]\d\d)(Z|$)", r"\1:00\2"),
    (r"((?:\d{4}|-\d\d),?(?: \pL+)? \d\d?)\.(\d\d)(?:\.(\d\d))?( |$)", r"\1:\2:\3\4"),
)
_HALF_DAY = r"(?i)\| ?([ap])\.? ?m\b\.?|(上午|午前|오전)|(下午|午後|오후)"
_STATED_ZONE = (
    r"(?<=\|) ?((?:UTC|GMT)? ?[+-]\d\d?(?::?\d\d)?)(?!\d)(?: ?\(.*\)| ?\[.*\])?"
    r"|\b((?:Africa|America|Asia|Atlantic|Australia|Canada|Etc|Europe|Indian|Pacific|US)/[\w/+-]+)"
)
_FILLERS = frozenset(
    """t st nd rd th at of on time standard daylight published updated er le a as de del d em las den kl klo
    am um uhr r г р года h hrs ngay thg thang nam คศ พศ 年 月 日 년 월 일""".split()  # noqa: SIM905
)
_ERAS = {"令和": 2018, "r": 2018, "平成": 1988, "h": 1988, "昭和": 1925, "s": 1925, "民國": 1911}
_ENGLISH = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_WEEKDAY = 0
_EVERY_YEAR = "the two-digit years span a century, so theirs was taken from the rows' order"
_EXCEL_EPOCH = np.datetime64("1899-12-30", "us")
_NO_OFFSET = np.timedelta64("NaT", "us")
_NO_TIME = np.datetime64("NaT", "us")


class _Day(NamedTuple):
    """A cell without its clock."""

    form: str = ""
    """ymd: settled. open: three numbers. named: two around a month's name. month: a year and a month."""
    numbers: tuple[int, int, int] = (0, 0, 0)
    half: str = ""
    zone: str = ""


def looks_like_stamp(cell: str) -> bool:
    cell = cell.strip()
    if re.match(_NUMERIC_STAMP, cell, re.IGNORECASE):
        return True
    if len(cell) > 70 or not re.search(r"(?<!\d)(?:19|20)\d\d(?!\d)|\d\D+\d\d|^\w{3}[- ]\d\d$", cell):
        return False
    if not re.search(r"[^\W\d_e]", cell) or len(re.findall(r"[^\W\d_]+", cell)) > 8:
        return False
    day = _days([re.sub(r"\d\d?:\d\d(?::[\d.]+)?", "|", _tidy(cell), count=1)], surely=False)[0]
    return day.form != "" and (day.form != "month or day" or not cell.isupper())


def parse_stamps(cells: pd.Series, date_order: str | None = None) -> Stamps:
    """Every cell must be a date or a time. A zone's name with several meanings takes the latest."""
    stamps = written_stamps(cells, date_order)
    require_dates(stamps, cells)
    return in_zones(stamps, None)


def require_dates(stamps: Stamps, cells: pd.Series) -> None:
    if (unread := np.isnat(stamps.wall)).any():
        fix = "write it as YYYY-MM-DD"
        if _damaged(pd.to_numeric(cells.head(50), errors="coerce").to_numpy(np.float64, na_value=np.nan)):
            fix = "a spreadsheet seems to have made numbers of the dates; read them with --date-order"
        raise InputError(f"{first_cell(cells, unread)} is not a date; {fix}")


def written_stamps(cells: pd.Series, date_order: str | None = None) -> Stamps:
    """Stamps as the cells give them, with NaT for a cell that is no date, and zones still as names."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        return stamps_of_index(pd.DatetimeIndex(cells.dt.end_time.dt.floor("D")))
    if cells.dtype.kind == "M":
        return stamps_of_index(pd.DatetimeIndex(cells))
    codes, distinct = pd.factorize(cells if cells.dtype != object else as_text(cells).to_pandas())
    values = pd.Series(distinct)
    if values.dtype.kind in "iuf":
        stamps = _from_numbers(values.to_numpy(np.float64), date_order)
    else:
        stamps = _from_text(as_text(values), date_order)
    plausible = (stamps.wall >= np.datetime64("1700")) & (stamps.wall < np.datetime64("2200"))
    stamps = replace(stamps, wall=np.where(plausible, stamps.wall, _NO_TIME)).take(codes)
    return _over_a_century(stamps) if _EVERY_YEAR in stamps.notes else stamps


def stamps_of_index(index: pd.DatetimeIndex) -> Stamps:
    wall = index.tz_localize(None).to_numpy().astype("M8[us]")
    if index.tz is None:
        return _naive(wall)
    return Stamps(wall, wall - index.tz_convert(None).to_numpy().astype("M8[us]"), index.tz)


def _naive(wall: np.ndarray, *notes: str) -> Stamps:
    return Stamps(wall, np.broadcast_to(_NO_OFFSET, wall.shape), notes=notes)


def may_be_dates(numbers: np.ndarray) -> bool:
    """Whether a column of numbers could be dates, spelled in a way that leaves doubt."""
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) < 3 or numbers.min() == numbers.max():
        return False
    steps = np.diff(np.unique(numbers))
    regular = steps.max() <= 12 * steps.min() and len(np.unique(steps.round(2))) <= 6
    whole, low, high = (numbers % 1 == 0).all(), numbers.min(), numbers.max()
    if regular and ((low >= 1800 and high < 2100) or (low > 10_000 and high < 60_000 and steps.min() < 32)):
        return True
    if whole and low > 10_000 and 1e5 <= high < 1e8 and len(numbers) > 10:
        return _any_order_fits(_unpacked(numbers)) or not np.isnat(_year_first(numbers)).any()
    return _damaged(numbers) or counts_time(numbers)


def counts_time(numbers: np.ndarray) -> bool:
    """Whether large numbers under a name that says nothing are Unix times or the digits of dates."""
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers) or numbers.min() < 1.8e7:
        return False
    stamps = _from_numbers(numbers, None) if np.median(numbers) >= 1e8 else None
    wall = _year_first(numbers) if stamps is None else stamps.wall
    if not ((wall > np.datetime64("1900")) & (wall < np.datetime64("2050"))).all():
        return False
    steps = np.sign(np.diff(numbers))
    steady = len(numbers) > 5 and abs(steps.sum()) > 0.8 * np.count_nonzero(steps) > 0
    return bool(steady or ((wall == wall.astype("M8[m]")).all() and (steps.any() or len(numbers) < 3)))


def counts_months(numbers: np.ndarray) -> bool:
    """Whether they run like 202411, 202412, 202501, as no price does."""
    numbers = numbers[(numbers > 180_000) & (numbers < 220_000)]
    year, month = np.divmod(numbers, 100)
    steps = np.diff(np.unique(12 * year + month))
    return bool(len(steps) > 5 and np.isin(month, range(1, 13)).all() and np.mean(steps == 1) > 0.9)


def _damaged(numbers: np.ndarray) -> bool:
    """28.06.2024 becomes 28.062024 in a spreadsheet that takes the first dot for the decimal mark."""
    numbers = numbers[np.isfinite(numbers)]
    return len(numbers) > 0 and numbers.max() < 32 and _any_order_fits(_unpacked(np.round(numbers * 1e6), 8))


def _split(numbers: np.ndarray, first: int, second: int) -> np.ndarray:
    whole = np.clip(numbers, 0, 1e15).astype(np.int64)
    return np.stack([whole // first, whole % first // second, whole % second])


def _year_first(numbers: np.ndarray) -> np.ndarray:
    """20240628, or 1130628 in Taiwan's calendar."""
    year, month, day = _split(numbers, 10**4, 100)
    return _date(np.where((year > 80) & (year < 200), year + 1911, year), month, day)


def _unpacked(numbers: np.ndarray, digits: int = 0) -> np.ndarray:
    """The three parts of 28062024 or 240628."""
    return (
        _split(numbers, 10**6, 10**4) if digits == 8 or numbers.max() >= 1e6 else _split(numbers, 10**4, 100)
    )


def _any_order_fits(parts: np.ndarray) -> bool:
    return any(not np.isnat(_in_order(parts, order)).any() for order in ("dmy", "mdy", "ymd"))


def _from_numbers(numbers: np.ndarray, date_order: str | None) -> Stamps:
    """Digits of a date, a spreadsheet's day count, or Unix time in a unit that each value's size gives."""
    known = np.abs(numbers) < 1e19
    numbers = np.where(known, numbers, 0)
    usual = np.median(numbers[known]) if known.any() else 0
    if 10_000 < usual < 100_000 and numbers.max() < 100_000:
        wall = _EXCEL_EPOCH + np.round(np.maximum(numbers, 0) * 86_400).astype("m8[s]")
        return _naive(
            np.where(numbers > 10_000, wall, _NO_TIME), "numbers were read as a spreadsheet's dates"
        )
    if date_order and _damaged(numbers[known]):
        return _naive(_settled(_unpacked(np.round(numbers * 1e6), 8), date_order))
    # 2024062815 would be a Unix time in 2034.
    for clock_digits, earliest in ((2, 19.9), (4, 18), (6, 18), (9, 18)):
        if earliest <= usual / 10 ** (6 + clock_digits) < 22:
            days, clock = np.divmod(numbers, 10**clock_digits)
            since = _since_midnight(*_split(np.round(clock * 10.0 ** (6 - clock_digits)), 10**4, 100))
            return _naive(_date(*_split(days, 10**4, 100)) + since)
    if 10_000 < usual < 1e8:
        numbers = np.where(numbers % 1 == 0, numbers, 0)
        year, month, day = _split(numbers, 10**4, 100)
        if 18 <= usual / 1e4 < 22 and day.max() <= 12 and date_order is None:
            return replace(_naive(_date(100 * year + month, day, np.ones_like(day))), months=True)
        wall = _year_first(numbers)
        if usual >= 1e6 and 2 * np.count_nonzero(wall > np.datetime64("1800")) > len(wall):
            return _naive(wall)
        return _naive(_settled(_unpacked(numbers), date_order))
    size = np.abs(numbers)
    per_unit = np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)
    wall = np.round(numbers * per_unit).astype(np.int64).view("M8[us]")
    return Stamps(np.where(size < 1e8, _NO_TIME, wall), np.zeros(len(wall), "m8[us]"), datetime.UTC)


def _from_text(text: pa.ChunkedArray, date_order: str | None) -> Stamps:
    with suppress(pa.ArrowInvalid):
        return _naive(text.cast(pa.timestamp("us")).to_numpy())
    for zone, length in (("Z", 1), (r"[+-]\d\d:\d\d", 6)):
        with suppress(pa.ArrowInvalid):
            if matches(text, rf"\d{{4}}-\d\d-\d\d[T ][\d:.]+{zone}").all():
                wall = pc.utf8_slice_codeunits(text, 0, -length).cast(pa.timestamp("us")).to_numpy()
                names = pd.Categorical(pc.utf8_slice_codeunits(text, -length).to_pandas())
                return replace(_naive(wall), zone_names=names)
    text = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 0, 100), r"""^['=]|["|]|\p{Cf}""", "")
    numeric = matches(text, r"-?\d+(?:\.\d+)?(?:[eE]\+?\d+)?")
    if 2 * numeric.sum() > len(text):
        return _from_numbers(pc.if_else(numeric, text, None).cast(pa.float64()).to_numpy(), date_order)

    text = pc.replace_substring_regex(pc.replace_substring(text, "：", ":"), r"[\s\p{Zs}]+", " ")
    for pattern, replacement in _OTHER_CLOCKS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    parts = pc.extract_regex(text, _CLOCK)
    before, *clock, fraction, after = (part.cast(pa.string()) for part in parts.flatten())
    codes, rests = pd.factorize(
        pc.coalesce(pc.binary_join_element_wise(before, after, "|"), text.cast(pa.string())).to_pandas()
    )
    days = _days([_tidy(rest) for rest in rests])
    dates, months, notes = _dates(days, date_order)
    hour, minute, second, micro = (
        pc.utf8_lpad(digits.fill_null(""), 1, "0").cast(pa.int64()).to_numpy()
        for digits in (*clock, pc.utf8_slice_codeunits(pc.utf8_rpad(fraction, 6, "0"), 0, 6))
    )
    half = np.array([day.half for day in days])[codes]
    hour = np.select([half == "p", (half == "a") & (hour == 12)], [hour % 12 + 12, 0], hour)
    wall = dates[codes] + _since_midnight(hour, minute, second) + micro.astype("m8[us]")
    zones = [day.zone for day in days]
    names = pd.Categorical(zones)[codes] if any(zones) else None
    return replace(_naive(wall, *notes), zone_names=names, months=months)


def _since_midnight(hour: np.ndarray, minute: np.ndarray, second: np.ndarray) -> np.ndarray:
    seconds = 3600 * hour + 60 * minute + second
    return np.where((seconds <= 86_400) & (minute < 60) & (second < 60), seconds.astype("m8[s]"), _NO_OFFSET)


def _tidy(text: str) -> str:
    """Without accents, wide letters, or the dots inside an abbreviation."""
    if not text.isascii():
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
        text = unicodedata.normalize("NFC", plain).replace("ı", "i").replace("−", "-")
    return re.sub(r"(?<=[^\d\s.|])\.(?=[^\d\s.|])", "", text)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\d\s|.,:;/'’()\[\]_·•–—،-]+", text)


def _days(rests: list[str], surely: bool = True) -> list[_Day]:
    """Each is a cell with `|` in the place of its clock."""
    words = {word.casefold() for word in _words(" ".join(rests)) if not zones_named(word)} - _FILLERS
    vocabulary = _vocabulary("en")
    if words - vocabulary.keys() - {"pm", "p", "m", "q", "w"}:
        known = [
            {word: v[word] for word in words if word in v} for v in map(_vocabulary, locale_table("dates"))
        ]
        most = max(map(len, known))
        best = [meanings for meanings in known if len(meanings) == most][: None if surely else 1]
        # Listopad is November in Poland and October in Croatia.
        agreed = {word: at for word, at in best[0].items() if all(b.get(word, at) == at for b in best)}
        vocabulary = vocabulary | agreed if most > len(words & vocabulary.keys()) else agreed | vocabulary
    return [_day(rest, vocabulary) for rest in rests]


@cache
def _vocabulary(language: str) -> dict[str, int]:
    """The number of each month, and _WEEKDAY for each day of the week, by its name or the start of it."""
    groups = [_WEEKDAYS, *_ENGLISH.split()] if language == "en" else locale_table("dates")[language]
    names = [(name, at) for at, group in enumerate(groups) for name in group.split()]
    starts = [(name[:length], at) for name, at in names for length in range(3, len(name))]
    months: dict[str, set[int]] = {}
    for start, at in starts:
        months.setdefault(start, set()).add(at)
    return {start: max(at) for start, at in months.items() if len(at - {_WEEKDAY}) <= 1} | dict(names)


def _day(rest: str, vocabulary: dict[str, int]) -> _Day:
    half = zone = ""
    if found := re.search(_HALF_DAY, rest):
        half = found[1].lower() if found[1] else "a" if found[2] else "p"
        rest = rest.replace(found[0], "|" if found[1] else " ")
    if found := re.search(_STATED_ZONE, rest):
        zone, rest = found[1] or found[2], rest.replace(found[0], " ")
    digits, words = re.findall(r"\d+", rest), _words(rest)
    if period := _period(rest):
        return period
    era = _ERAS.get(words[0].casefold(), 0) if words and rest.startswith(words[0]) else 0
    months = []
    for word in words[bool(era) :]:
        folded, follows_clock = word.casefold(), word in rest.partition("|")[2]
        if zones_named(word) and (word.isupper() or follows_clock or not word.isascii()):
            zone = zone or word
        elif folded in vocabulary:
            months += [vocabulary[folded]] * (vocabulary[folded] != _WEEKDAY)
        elif folded not in _FILLERS:
            if not (follows_clock and word[0].isupper() and len(word) > 1):
                return _Day()
            zone = f"{zone} {word}".strip() if zone.isalpha() or not zone else zone
    if len(digits) == 1 and len(digits[0]) == 8 and not months:
        digits = [digits[0][:4], digits[0][4:6], digits[0][6:]]
    if any(len(number) > 4 for number in digits):
        return _Day()
    numbers, sizes = [int(number) for number in digits], [len(number) for number in digits]
    if len(numbers) == 3 and (era or sizes[0] > 2):
        return _Day("ymd", (numbers[0] + era, numbers[1], numbers[2]), half, zone)
    if len(numbers) == 3 and sizes[2] in (2, 4):
        return _Day("open", (numbers[0], numbers[1], numbers[2]), half, zone)
    if len(numbers) == 2 and months:
        # In Spanish, mar is Tuesday as well as March; the weekday comes first.
        if 4 in sizes:
            return _Day("ymd", (max(numbers), months[-1], min(numbers)), half, zone)
        return _Day("named", (numbers[0], months[-1], numbers[1]), half, zone) if sizes[1] == 2 else _Day()
    if "|" not in rest and len(numbers) + len(months) == 2 and 4 in sizes:
        return _Day("month", (max(numbers), months[0] if months else min(numbers), 1))
    return _Day("month or day", (numbers[0], months[0], 1)) if sizes == [2] and months else _Day()


def _period(text: str) -> _Day | None:
    """2024M06 is a month. A quarter or a numbered week is stamped at its end, when its price is known."""
    found = re.fullmatch(r"(?i)(?P<year>\d{4})[- ]?(?P<unit>[MQW])(?P<n>\d\d?)", text) or re.fullmatch(
        r"(?i)(?P<unit>Q)(?P<n>\d)[-/ ]?(?P<year>\d{4})", text
    )
    if not found:
        return None
    year, unit, number = int(found["year"]), found["unit"].upper(), int(found["n"])
    if unit == "M":
        return _Day("month", (year, number, 1))
    if unit == "Q":
        return _Day("ymd", (year, 3 * number, 30 if number in (2, 3) else 31))
    with suppress(ValueError):
        return _Day("ymd", datetime.date.fromisocalendar(year, number, 5).timetuple()[:3])
    return _Day()


def _dates(days: list[_Day], date_order: str | None) -> tuple[np.ndarray, bool, list[str]]:
    """Each day's date; whether they are all months; and notes."""
    form = np.array([day.form for day in days], dtype=str)
    parts = np.array([day.numbers for day in days], np.int64).reshape(-1, 3).T
    dates = np.full(len(days), _NO_TIME)
    notes: list[str] = []
    whole = np.isin(form, ["ymd", "open", "named"])
    if 2 * whole.sum() < np.count_nonzero(form):
        short = form == "month or day"
        parts[0, short] = _full_years(parts[0, short])
        dates[~whole] = _date(*parts[:, ~whole])
        steps = np.diff(np.unique(dates[short]))
        if short.any() and not (len(steps) > 1 and np.median(steps) < 100 * DAY):
            dates[short] = _NO_TIME  # Jan 13, Jan 14: days with no year
        return dates, True, notes

    year = parts[0]
    if ((form == "ymd") & (year >= 100) & (year < 200)).any():
        form[(form == "open") & (parts[2] < 100)] = "ymd"
        year[(form == "ymd") & (year < 200)] += 1911
        notes.append("years were read in Taiwan's calendar, where 113 is 2024")
    if (buddhist := (parts > 2440) & (parts < 2700)).any():
        parts[buddhist] -= 543
        notes.append("years were read in the Buddhist calendar, where 2567 is 2024")
    dates[form == "ymd"] = _date(*parts[:, form == "ymd"])
    if (rows := form == "open").any():
        dates[rows] = _settled(parts[:, rows], date_order)
    if (rows := form == "named").any():
        doubt = date_order is None and rows.sum() >= 5
        dates[rows] = _settled(
            parts[:, rows], None if doubt else "ymd" if date_order == "ymd" else "dmy", True
        )
    if len(np.unique(parts[2, np.isin(form, ["open", "named"]) & (parts[2] < 100)])) == 100:
        notes.append(_EVERY_YEAR)
    return dates, False, notes


def _settled(parts: np.ndarray, date_order: str | None, month_is_named: bool = False) -> np.ndarray:
    """Dates like 01/02/2024, all in the one order that the column allows."""
    if date_order:
        return _in_order(parts, date_order)
    readings = {order: _in_order(parts, order) for order in ("mdy", "dmy", "ymd")[month_is_named:]}
    counts = {order: np.count_nonzero(~np.isnat(dates)) for order, dates in readings.items()}
    gaps = {order: np.diff(np.unique(dates[~np.isnat(dates)])) / DAY for order, dates in readings.items()}
    spans = [gaps[order].sum() for order in readings if counts[order] >= 0.8 * counts["ymd"]]
    if gaps["ymd"].sum() > min(spans):
        del readings["ymd"]  # it scatters one year's days over decades
    most = max(counts[order] for order in readings)
    best = [order for order in readings if counts[order] == most]
    if len(best) > 1 and len(gaps[best[0]]) > 12:
        # Monthly dates read the wrong way round are twelve days of each January.
        uneven = {order: gaps[order].max(initial=1) / gaps[order].min(initial=np.inf) for order in best}
        best = [order for order in best if uneven[order] < 1.5] or best
    dates = readings[best[0]]
    for order in best[1:]:
        if (differ := readings[order].view(np.int64) != dates.view(np.int64)).any():
            example = "/".join(f"{number:02}" for number in parts[:, differ.argmax()])
            if np.isnat(dates[differ]).any():
                break
            raise InputError(
                f"dates like {example} read in two ways; choose --date-order {' or '.join(best)}"
            )
    return dates


def _in_order(parts: np.ndarray, order: str) -> np.ndarray:
    day, month, year = (parts[order.index(field)] for field in "dmy")
    return _date(_full_years(year), month, day)


def _full_years(years: np.ndarray) -> np.ndarray:
    """Consecutive two-digit years share a century: the last one, if this one would put them in the future."""
    short = np.unique(years[years < 100])
    this_year = datetime.date.today().year % 100
    century = np.zeros(101, np.int64)
    for run in np.split(short, np.flatnonzero(np.diff(short) > 1) + 1) if len(short) else ():
        century[run] = 1900 if run[0] > this_year + 1 or run[-1] > this_year + 10 else 2000
    return years + century[np.minimum(years, 100)]


def _over_a_century(stamps: Stamps) -> Stamps:
    """Every two-digit year occurs, so only the rows' order can tell 1924 from 2024."""
    read = ~np.isnat(stamps.wall)
    months = stamps.wall[read].astype("M8[M]")
    years = months.astype("M8[Y]").astype(np.int64) + 1970
    running = np.unwrap(years, period=100)
    if np.abs(np.diff(running)).max(initial=0) > 1:
        raise InputError("the two-digit years span a century, and the rows do not show which; write all four")
    running += (datetime.date.today().year + 1 - running.max(initial=0)) // 100 * 100
    wall = stamps.wall.copy()
    wall[read] = (months + (running - years).astype("m8[Y]")) + (wall[read] - months)
    return replace(stamps, wall=wall)


def _date(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """NaT where there is no such day."""
    valid = (year >= 1700) & (year < 2200) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    first = np.where(valid, 12 * (year - 1970) + month - 1, 0).astype("M8[M]")
    dates = first + np.where(valid, day - 1, 0) * DAY
    return np.where(valid & (dates < first + np.timedelta64(1, "M")), dates, _NO_TIME)
