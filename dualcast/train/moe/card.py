"""The model card of an FTS-Text-MoE."""

import numpy as np
import pandas as pd

from dualcast.display import terminal_frame, terminal_text
from dualcast.moe.config import HEADS, MoeConfig
from dualcast.moe.network import parameter_counts
from dualcast.train.corpus import Corpus


def head_table(gains: np.ndarray, weights: np.ndarray, with_text: bool) -> pd.DataFrame:
    """From `Trial.gains` and `Calibration.weights`."""
    table = pd.DataFrame({"head": [str(head) for head in HEADS]})
    for row, kind in enumerate(["prices", "text"][: 1 + with_text]):
        table[f"saved with {kind}"] = [f"{gain:+.2f}%" for gain in gains[row]]
        table[f"weight on {kind}"] = [f"{weight:.2f}" for weight in weights[row]]
    return table


def model_card(config: MoeConfig, corpus: Corpus, heads: pd.DataFrame, windows: int) -> str:
    seen, (total, active) = corpus.provenance, parameter_counts(config)
    encoder = terminal_text(config.text.encoder, 200) if config.reads_news else "none: it reads prices only"
    facts = [
        f"parameters: {total:,}, of which {active:,} are active on a bar",
        f"text encoder: {encoder}",
        *(f"set {terminal_text(name)}: {len(members):,} series" for name, members in corpus.sets.items()),
        f"training: {seen.train_start} to {seen.train_end}; validation: to {seen.validation_end}",
    ]
    return f"""---
library_name: dualcast
pipeline_tag: time-series-forecasting
---

# {terminal_text(config.name)}

An FTS-Text-MoE for dualcast: a sparse decoder over prices and text. Its text encoder is loaded separately,
under its own licence. `dualcast backtest` starts after the dates below.

{_verbatim(facts)}

## Validation

{_verbatim(terminal_frame(heads).splitlines())}

"Saved" is the share of the no-change forecast's squared error that a head removes before it is weighted, on
{windows:,} overlapping windows that also chose the step to keep. A weight is 0 unless the gain can be told
from noise. Where all are 0, the median is the last price and the model gives only bands.
"""


def _verbatim(lines: list[str]) -> str:
    """An indented block, which no name can break out of."""
    return "\n".join(f"    {line}" for line in lines)
