"""Whether fine-tuning gained anything, on the validation dates."""

import numpy as np
import pandas as pd

from dualcast.display import terminal_frame, terminal_text
from dualcast.distributed import Team
from dualcast.evaluate.baselines import Ewma, NoChange
from dualcast.evaluate.inference import CONFIDENCE, Verdict, compare, dates_covered
from dualcast.forecaster import Forecaster
from dualcast.pipeline.dualcast import DualCast
from dualcast.train.corpus import VALIDATION_HORIZON, Corpus
from dualcast.train.validation import window_scores

_TUNED, _START = "fine-tuned", "starting model"


def fine_tuning_report(tuned: DualCast, start: DualCast, corpus: Corpus, count: int, team: Team) -> str:
    """A table of scores, then a verdict for each set."""
    models: dict[str, Forecaster] = {_TUNED: tuned, _START: start, "no change": NoChange(), "EWMA": Ewma()}
    context, rows, verdicts = tuned.checkpoint.config.sampling.context_patches, [], []
    for name in corpus.sets:
        if not (picks := corpus.validation_origins(name, count)):
            continue
        windows = corpus.validation_windows(name, count, context)
        scores = {label: window_scores(model, windows, team) for label, model in models.items()}
        for label, (mape, pinball, coverage) in scores.items():
            means = f"{mape.mean():.3f}", f"{pinball.mean():.3f}", f"{coverage.mean():.1f}%"
            rows.append([terminal_text(name), label, *means])
        origins, ends = (
            np.array([s.stamps.values[at + ahead] for s, at in picks]) for ahead in (0, VALIDATION_HORIZON)
        )
        verdicts.append(_verdict(scores[_TUNED][1], scores[_START][1], origins, dates_covered(origins, ends)))
        if len(corpus.sets) > 1:
            verdicts[-1] = f"{terminal_text(name)}: {verdicts[-1]}"
    table = pd.DataFrame(rows, columns=["set", "model", "MAPE %", "pinball %", "80% band covers"])
    if (seen := start.provenance) and corpus.provenance.train_end < seen.validation_end:
        verdicts.append(
            f"The starting model has seen dates up to {seen.validation_end}, and validation here begins "
            "earlier, so both models' scores may be too good."
        )
    return "\n".join([terminal_frame(table), *verdicts])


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
