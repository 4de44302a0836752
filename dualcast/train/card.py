"""The model card that training writes."""

import pandas as pd

from dualcast.config import ModelConfig
from dualcast.data import terminal_text
from dualcast.tokenizer import TokenizerReport
from dualcast.train.corpus import VALIDATION_HORIZON, Corpus


def model_card(
    config: ModelConfig, corpus: Corpus, tokens: TokenizerReport, scores: pd.DataFrame, int8: str
) -> str:
    seen = corpus.provenance
    sets = ", ".join(f"{_cell(name)} ({len(members):,} series)" for name, members in corpus.sets.items())
    return f"""---
library_name: dualcast
pipeline_tag: time-series-forecasting
---

# {config.name}

A dualcast model: a tokenizer for returns, and embeddings and heads for the frozen `{config.backbone}`,
which is loaded separately under its own licence. It forecasts from prices alone.

## Data

{sets}. {corpus.config.simulated:.0%} of the training windows are simulated.

Training ran from {seen.train_start} to {seen.train_end}, and validation to {seen.validation_end}. Forecasts
inside those dates say nothing about skill, and `dualcast backtest` leaves them out. If the data holds only
assets that survived, the model has seen too few collapses.

## Validation

{_table(scores)}

Horizon {VALIDATION_HORIZON}. In brackets: for nats, the unigram of all the training windows, then that of the
set's own training dates; for prices, no change with Gaussian bands. The windows overlap, so small
differences are noise.

{int8}

```
{tokens}
```
"""


def _cell(text: str) -> str:
    return "`" + terminal_text(text).replace("`", "'").replace("|", "/") + "`"


def _table(frame: pd.DataFrame) -> str:
    rows = [[_cell(name), *rest] for name, *rest in frame.to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in [frame.columns, ["---"] * frame.shape[1], *rows])
