"""Words that agree with a revision: a template for its numbers, and a check of a model's own text."""

import re

import numpy as np

from dualcast.model.move import Move

_RISE = re.compile(
    r"\b(ris(e|es|ing)|increas\w+|gains?|climb\w*|rall(y|ies)|surg\w+|soar\w*|jump\w*|higher|up|upwards?|upside"
    r"|positive\w*|bullish|boost\w*)\b|[涨升]|利好",
    re.IGNORECASE,
)
_FALL = re.compile(
    r"\b(fall\w*|decreas\w+|declin\w+|drop\w*|plung\w+|plummet\w*|sinks?|tumbl\w+|slid\w+|lower|down|downwards?"
    r"|downside|negative\w*|bearish|hurts?)\b|[跌降]|利空",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(not|no|never|unlikely)\b|n't|不", re.IGNORECASE)
_TREND = re.compile(r"^The trend is \w+\.")
"""SFT teaches this opening, which is about the past."""
_SMALLEST_SHIFT, _SMALLEST_CHANGE = 5e-5, 0.005
"""Less would print as nothing."""


def describe_move(move: Move, raw: Move | None = None) -> str:
    """What a move does to the next bar and to those after it, or if nothing, what the `raw` one would."""
    opening = "The news means"
    if raw is not None and not move.moves:
        opening, move = "The forecast is unchanged. Given weight, the news would mean", raw
    first = _clause(move.shifts[0], move.factors[0])
    later = np.flatnonzero((move.shifts[1:] != 0) | (move.factors[1:] != 1))
    rest = ""
    if len(later):
        bars = slice(1, later[-1] + 2)
        rest = _clause(move.shifts[bars].sum(), np.sqrt(np.mean(move.factors[bars] ** 2)))
    parts = [f"for the next bar, {first}"] * bool(first)
    parts += [f"over bars 2 to {later[-1] + 2}, {rest}"] if rest else []
    return f"{opening}, {'; and '.join(parts)}." if parts else "The news changes nothing."


def _clause(shift: float, factor: float) -> str:
    way = f"a {'higher' if shift > 0 else 'lower'} price ({np.expm1(shift):+.2%})"
    width = f"a {'wider' if factor > 1 else 'narrower'} range (x{factor:.2f})"
    return " and ".join(
        [way] * int(abs(shift) >= _SMALLEST_SHIFT) + [width] * int(abs(factor - 1) >= _SMALLEST_CHANGE)
    )


def contradicts(text: str, *shifts: float) -> bool:
    """Whether a text may point against any of these shifts. It errs towards yes: a denial is not unpicked."""
    text = _TREND.sub("", text)
    rises, falls = bool(_RISE.search(text)), bool(_FALL.search(text))
    if _DENIAL.search(text):
        rises = falls = rises or falls
    return any((rises and shift < 0) or (falls and shift > 0) for shift in shifts)
