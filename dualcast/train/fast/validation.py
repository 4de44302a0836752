"""What a trained fast path scores on the validation dates, and whether fine-tuning gained anything."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from dualcast.decode.runners import make_runner
from dualcast.display import terminal_frame, terminal_text
from dualcast.distributed import ALONE, World
from dualcast.evaluate import scores
from dualcast.evaluate.baselines import Ewma, NoChange
from dualcast.evaluate.inference import CONFIDENCE, Verdict, compare, dates_covered
from dualcast.forecaster import Forecaster, History
from dualcast.grammar import DECILES, TOKEN_TYPES
from dualcast.model.vocabulary import log_frequencies
from dualcast.pipeline.dualcast import DualCast
from dualcast.train.corpus import VALIDATION_HORIZON, VALIDATION_PATCHES, Corpus, Holdout
from dualcast.train.fast.network import FastNetwork
from dualcast.train.fast.stages import mean_nats, read_states, unigram_nats
from dualcast.train.progress import batches

_TAILS = (0.01, 0.025, 0.975, 0.99)
_TUNED, _START = "fine-tuned", "starting model"


class PriceScores(NamedTuple):
    """For each window, in percent, over the steps up to VALIDATION_HORIZON."""

    mape: np.ndarray
    pinball: np.ndarray
    tails: np.ndarray
    coverage: np.ndarray

    def cells(self) -> dict[str, str]:
        means = {"MAPE %": self.mape, "pinball %": self.pinball, "tails %": self.tails}
        return {name: f"{own.mean():.3f}" for name, own in means.items()} | {
            "80% band covers": f"{self.coverage.mean():.1f}%"
        }


def price_scores(
    model: Forecaster, trials: Sequence[Holdout], world: World = ALONE, label: str = "scoring"
) -> PriceScores:
    histories, actual = [trial.history for trial in trials], np.stack([trial.actual for trial in trials])
    levels = (*DECILES, *_TAILS)
    size = model.runtime.batch(VALIDATION_HORIZON) if isinstance(model, DualCast) else None

    def predict(own: Sequence[History]) -> list[np.ndarray]:
        parts = (model.predict(batch, VALIDATION_HORIZON, levels) for batch in batches(label, own, size))
        return [quantiles for part in parts for quantiles in part]

    deciles, tails = np.split(np.stack(world.map(predict, histories)), [len(DECILES)], -1)
    return PriceScores(
        scores.mape(actual, deciles[..., len(DECILES) // 2]),
        scores.pinball(actual, deciles),
        scores.pinball(actual, tails, _TAILS),
        scores.coverage(actual, deciles[..., 0], deciles[..., -1]),
    )


def token_scores(model: DualCast, corpus: Corpus, name: str, count: int) -> torch.Tensor:
    """Mean nats [3, type] of one set's patches after the origin: the model's, then those of two unigrams.

    The first was counted on all that the model trained on, and the second on that set's training dates.
    """
    tokenizer, vocabulary = model.checkpoint.tokenizer, model.checkpoint.vocabulary
    windows = corpus.validation_bars(corpus.validation_origins(name, count))
    network = FastNetwork(None, vocabulary, model.backbone.start)
    positions = 1 + (corpus.sampling.context_patches + VALIDATION_PATCHES) * vocabulary.positions
    runner = make_runner(model.backbone, model.config.exit_layer, positions, model.precision == "int8")
    states, targets = read_states(network, runner, tokenizer, corpus, windows, label="scoring tokens")
    own = log_frequencies(tokenizer.operator().encode(corpus.plain_patches(name)), tokenizer.config.codes)
    unigrams = [unigram_nats(table, targets) for table in (vocabulary.log_frequency, own)]
    return torch.stack([mean_nats(vocabulary, states, targets), *unigrams])


def validation_table(model: DualCast, corpus: Corpus, count: int, world: World = ALONE) -> pd.DataFrame:
    """A row for each set that has validation windows."""
    rows = []
    for name in corpus.sets:
        if not (trials := corpus.trials(corpus.validation_origins(name, count), model.context)):
            continue
        nats = zip(TOKEN_TYPES, token_scores(model, corpus, name, count).T, strict=True)
        ours = price_scores(model, trials, world, "scoring prices").cells()
        plain = price_scores(NoChange(), trials).cells()
        rows.append(
            {"set": name, "windows": f"{len(trials):,}"}
            | {f"nats {kind}": f"{a:.3f} ({b:.3f}, {c:.3f})" for kind, (a, b, c) in nats}
            | {score: f"{ours[score]} ({plain[score]})" for score in ours}
        )
    return pd.DataFrame(rows)


def fine_tuning_report(tuned: DualCast, start: DualCast, corpus: Corpus, count: int, world: World) -> str:
    """A table of scores, then a verdict for each set."""
    models: dict[str, Forecaster] = {_TUNED: tuned, _START: start, "no change": NoChange(), "EWMA": Ewma()}
    rows, verdicts = [], []
    for name in corpus.sets:
        if not (picks := corpus.validation_origins(name, count)):
            continue
        trials = corpus.trials(picks, tuned.context)
        scored = {label: price_scores(model, trials, world) for label, model in models.items()}
        rows += [{"set": terminal_text(name), "model": label} | own.cells() for label, own in scored.items()]
        origins, ends = (
            np.array([s.track.stamps[at + ahead] for s, at in picks]) for ahead in (0, VALIDATION_HORIZON)
        )
        verdict = _verdict(
            scored[_TUNED].pinball, scored[_START].pinball, origins, dates_covered(origins, ends)
        )
        verdicts.append(f"{terminal_text(name)}: " * (len(corpus.sets) > 1) + verdict)
    if (seen := start.provenance) and corpus.provenance.train_end < seen.validation_end:
        verdicts.append(
            f"The starting model has seen dates up to {seen.validation_end}, and validation here begins "
            "earlier, so both models' scores may be too good."
        )
    return "\n".join([terminal_frame(pd.DataFrame(rows)), *verdicts])


def _verdict(tuned: np.ndarray, start: np.ndarray, origins: np.ndarray, overlap: float) -> str:
    result = compare(tuned - start, origins, overlap, lower_is_better=True)
    change = f"the pinball loss moved by {result.difference / max(start.mean(), 1e-12):+.2%}"
    if result.difference >= 0:
        return f"Nothing was gained: {change}. Keep the starting model."
    if result.verdict is Verdict.BETTER:
        return f"Fine-tuning gained: {change}, which is detectable at {CONFIDENCE:.0%}."
    short = result.verdict is Verdict.TOO_LITTLE_DATA
    return (
        f"No gain is shown: {change}, {'on too few dates to tell from' if short else 'which may be'} chance."
    )
