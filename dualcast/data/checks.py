"""Faults in the prices that a forecast is about to use."""

import numpy as np
import pandas as pd

from dualcast.data.stamps import stamp_text
from dualcast.grammar import MIN_PRICES

_SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50])
_SMALLEST_JUMP = np.log(1.45)
_TYPICAL_MOVES = 12
"""A suspect is at least this many times the series' median move."""


def failure(close: np.ndarray, stamps: pd.Index, at_origin: bool) -> str | None:
    """Why these prices cannot be forecast, if they cannot."""
    if len(close) < MIN_PRICES:
        return (
            f"it has {len(close)} prices{' up to the origin' * at_origin}, and a forecast needs {MIN_PRICES}"
        )
    if close.min() > 0 and close.max() < np.inf:
        return None
    at = np.flatnonzero(~((close > 0) & (close < np.inf)))[-1]
    return (
        f"its price at {stamp_text(stamps[[at]])[0]} is {close[at]:g}, and log returns need positive, finite "
        "prices; remove that row, or choose an origin whose history avoids it"
    )


def suspects(close: np.ndarray, stamps: pd.Index) -> tuple[str, ...]:
    """Jumps that look like an unadjusted split or a change of unit. They may be real, so they only warn."""
    if close.max() < close.min() * np.exp(_SMALLEST_JUMP):
        return ()
    moves = np.abs(np.diff(np.log(np.where(close > 0, close, np.nan))))
    large = np.flatnonzero(moves > _SMALLEST_JUMP)
    found = []
    for at in large[moves[large] > _TYPICAL_MOVES * np.nanmedian(moves)] if len(large) else ():
        if cause := _cause(moves[at], falls=close[at + 1] < close[at]):
            when = stamp_text(stamps[[at + 1]])[0]
            found.append(f"the price goes from {close[at]:.6g} to {close[at + 1]:.6g} at {when}: {cause}")
    return tuple(found)


def _cause(move: float, falls: bool) -> str | None:
    if move > np.log(70):
        return "suspected unit slip, such as pence for pounds; correct the unit"
    ratio = _SPLITS[np.abs(np.log(_SPLITS) - move).argmin()]
    if abs(np.log(ratio) - move) > (0.03 if ratio < 2 else 0.1 if ratio < 3 else 0.25):
        return None
    new, old = (3, 2) if ratio < 2 else (int(ratio), 1)
    split = f"{new}:{old} split" if falls else f"{old}:{new} reverse split"
    return f"suspected {split}; use adjusted prices"
