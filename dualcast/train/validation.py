"""What a trained model scores on the validation dates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from dualcast.distributed import ALONE, Team
from dualcast.evaluate import scores
from dualcast.evaluate.baselines import NoChange
from dualcast.forecaster import Forecaster, History
from dualcast.grammar import DECILES, TOKEN_TYPES, TOKENS_PER_PATCH
from dualcast.model.fast import token_nats
from dualcast.pipeline.dualcast import DualCast
from dualcast.tokenizer import to_patches
from dualcast.train.corpus import VALIDATION_HORIZON, VALIDATION_PATCHES, Corpus
from dualcast.train.fast import log_frequencies
from dualcast.train.heads import read_states

INT8_TOLERANCE = 0.001
"""The largest relative change of pinball loss at which int8 may be a model's default."""


class PriceScores(NamedTuple):
    """In percent, over the steps up to VALIDATION_HORIZON."""

    mape: float
    pinball: float
    coverage: float


def price_scores(model: Forecaster, windows: Sequence[np.ndarray], team: Team = ALONE) -> PriceScores:
    return PriceScores(*window_scores(model, windows, team).mean(1).tolist())


def window_scores(model: Forecaster, windows: Sequence[np.ndarray], team: Team) -> np.ndarray:
    """[score, window], in the order of PriceScores."""
    pasts = [window[:-VALIDATION_HORIZON] for window in windows]
    histories = [History("", close, pd.RangeIndex(len(close))) for close in pasts]
    actual = np.stack([window[-VALIDATION_HORIZON:] for window in windows])
    deciles = np.stack(team.map(lambda own: list(model.predict(own, VALIDATION_HORIZON, DECILES)), histories))
    median, low, high = (deciles[..., at] for at in (scores.MEDIAN, 0, -1))
    return np.stack(
        [scores.mape(actual, median), scores.pinball(actual, deciles), scores.coverage(actual, low, high)]
    )


@torch.no_grad()
def token_scores(model: DualCast, windows: Sequence[np.ndarray], training: np.ndarray) -> torch.Tensor:
    """Mean nats [3, type] of the patches after the origin: the model's, then those of two unigrams.

    The first was counted on all that the model trained on. The second is counted on `training`, the patches
    of the windows' own set.
    """
    tokenizer, vocabulary = model.checkpoint.tokenizer, model.checkpoint.vocabulary
    patches = [to_patches(window) for window in windows]
    states, targets = read_states(model.sampler.decoder, tokenizer, patches, VALIDATION_PATCHES)
    device = vocabulary.features.device
    nats = token_nats(vocabulary, states.to(device).float(), targets.to(device)).cpu()
    own = log_frequencies(tokenizer.encode(training), tokenizer.config.codes)
    unigrams = [
        -table[torch.arange(TOKENS_PER_PATCH), targets] for table in (vocabulary.log_frequency.cpu(), own)
    ]
    return torch.stack([nats, *unigrams]).mean(1)


def validation_table(model: DualCast, corpus: Corpus, count: int, team: Team = ALONE) -> pd.DataFrame:
    """A row for each set that has validation windows."""
    rows = []
    for name in corpus.sets:
        windows = corpus.validation_windows(name, count, model.checkpoint.config.sampling.context_patches)
        if not windows:
            continue
        row = {"set": name, "windows": f"{len(windows):,}"}
        nats = token_scores(model, windows, corpus.plain_patches(name))
        row |= {
            f"nats {kind}": f"{a:.3f} ({b:.3f}, {c:.3f})"
            for kind, (a, b, c) in zip(TOKEN_TYPES, nats.T, strict=True)
        }
        ours, plain = price_scores(model, windows, team), price_scores(NoChange(), windows)
        row |= {
            "MAPE %": f"{ours.mape:.3f} ({plain.mape:.3f})",
            "pinball %": f"{ours.pinball:.3f} ({plain.pinball:.3f})",
            "80% band covers": f"{ours.coverage:.1f}% ({plain.coverage:.1f}%)",
        }
        rows.append(row)
    return pd.DataFrame(rows)
