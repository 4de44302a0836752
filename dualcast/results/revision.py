"""What the slow path did to one series' forecast, and why."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dualcast.display import terminal_text

_LINE = 300


@dataclass(frozen=True, eq=False)
class Revision:
    """Prices are [step]."""

    item_id: str
    last_close: float
    fast: np.ndarray
    """The median from prices alone."""
    raw: np.ndarray
    """The one path that the slow path wrote."""
    final: np.ndarray
    """The median that is forecast."""
    widening: float
    """The factor on the width of the fast bands at the last step."""
    rationale: str
    """Written by the model. It may be wrong, and need not be why the forecast moved. If it ran out of tokens,
    it ends in an ellipsis."""
    items: pd.DataFrame
    """The news in the prompt, newest first, with each text cut as the model read it."""

    @property
    def moved(self) -> bool:
        """Whether the forecast differs from the fast one."""
        return self.widening != 1 or not np.array_equal(self.fast, self.final)

    def times(self) -> list[str]:
        """When each item was published, as exactly as its source says."""
        forms = {"exact": "%Y-%m-%d %H:%M UTC", "local": "%Y-%m-%d %H:%M", "date": "%Y-%m-%d"}
        return [
            stamp.strftime(forms[clock])
            for stamp, clock in zip(self.items["timestamp"], self.items["clock"], strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """All but the prices, as JSON holds it."""
        columns = self.times(), self.items["source"], self.items["text"]
        return {
            "model_written_rationale": self.rationale,
            "widening": self.widening,
            "news": [
                dict(zip(("time", "source", "text"), row, strict=True)) for row in zip(*columns, strict=True)
            ],
        }

    def __repr__(self) -> str:
        fast, raw, final = (
            f"{path[-1] / self.last_close - 1:+.2%}" for path in (self.fast, self.raw, self.final)
        )
        lines = [
            f"{terminal_text(self.item_id, 30)}, slow path",
            f"  return at step {len(self.final)}: fast {fast}, raw revision {raw}, final {final}"
            + f"; bands x{self.widening:.2f}" * (self.widening != 1)
            + "; validation gave the revision no weight" * (not self.moved),
            f"  rationale (model-written): {terminal_text(' '.join(self.rationale.split()), 4 * _LINE)}",
        ]
        for time, source, text in zip(self.times(), self.items["source"], self.items["text"], strict=True):
            credit = f" [{terminal_text(source, 30)}]" if source else ""
            lines.append(f"  {time}{credit}  {terminal_text(text, _LINE)}")
        return "\n".join(lines if len(self.items) else [*lines, "  no recent news"])
