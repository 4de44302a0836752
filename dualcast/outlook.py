"""One series' forecast as it is worked out: the fast sample, then any revision of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from dualcast.decode.sampler import Sample, Sampler, sorted_quantiles
from dualcast.forecaster import History
from dualcast.grammar import REVISED_PATCHES, patches_for
from dualcast.slow.reviser import Revised, SlowPath

_SERIES_AT_ONCE = 256
"""Those among them that have news are revised together."""


class Request(NamedTuple):
    horizon: int
    mode: str
    greedy: bool
    seed: int
    adapter: str | None
    """The stage whose adapter revises; None for a model that has none."""


@dataclass(frozen=True)
class Outlook:
    sampler: Sampler
    sample: Sample
    horizon: int
    revised: Revised | None = None

    def log_returns(self) -> np.ndarray:
        """Returns since the origin, [step, path]."""
        paths = self.sampler.log_returns(self.sample, self.horizon)
        return self._revise(
            self.sample.scale * paths.astype(np.float64), np.sort(paths) if self.revised else paths
        )

    def summarise(self, levels: np.ndarray) -> tuple[np.ndarray, float]:
        """Price quantiles [step, level], and the chance of a rise at the last step."""
        sample, ordered = self.sample, np.sort(self.sampler.log_returns(self.sample, self.horizon))
        quantiles = self._revise(sample.scale * sorted_quantiles(ordered, levels), ordered)
        ends = ordered[-1] if self.revised is None else self.log_returns()[-1]
        return sample.prices(quantiles), float(np.mean(ends > 0))

    def _revise(self, values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
        """A single greedy path gives way to its raw revision."""
        if self.revised is None:
            return values
        if ordered.shape[1] == 1:
            return np.broadcast_to(self.revised.raw[:, None], values.shape)
        return self.revised.move.apply(values, self.sample.scale * sorted_quantiles(ordered, np.array([0.5])))


def outlooks(
    sampler: Sampler, slow: SlowPath, histories: Sequence[History], request: Request
) -> Iterator[Outlook]:
    """An outlook for each history, in order."""
    horizon, mode, greedy, seed, adapter = request
    wanted = [adapter is not None and wants_revision(slow, history, mode) for history in histories]
    reusable = any(wanted) and not greedy and patches_for(horizon) == REVISED_PATCHES
    samples = sampler.sample(
        [history.close for history in histories], horizon, seed, greedy=greedy, shares=reusable
    )
    size = _SERIES_AT_ONCE if any(wanted) else 1
    for first in range(0, len(histories), size):
        batch = dict(enumerate(islice(samples, size), start=first))
        revised: dict[int, Revised] = {}
        if adapter and (rows := [row for row in batch if wanted[row]]):
            own = [histories[row] for row in rows]
            known = [batch[row] for row in rows] if reusable else None
            outsets = slow.reviser.outsets([history.close for history in own], seed, known, greedy)
            revised = dict(zip(rows, slow.revise(own, outsets, adapter, horizon, greedy), strict=True))
        for row, sample in batch.items():
            yield Outlook(sampler, replace(sample, shares=None), horizon, revised.get(row))


def wants_revision(slow: SlowPath, history: History, mode: str) -> bool:
    return mode == "slow" or (mode == "auto" and slow.recent(history) is not None)
