"""Price series split by time, and the windows drawn from each side of the split."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import pandas as pd

from dualcast.data import as_prices
from dualcast.data.checks import Fault, Track, findings, stretches
from dualcast.data.histories import tracks_of
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import Provenance
from dualcast.grammar import PATCH
from dualcast.train.recipe import DataConfig
from dualcast.train.simulate import simulate

VALIDATION_PATCHES = 4
VALIDATION_HORIZON = VALIDATION_PATCHES * PATCH
MIN_TRAINING_PRICES = 2 * PATCH + 1
_LONGEST_STRIDE = 5


@dataclass(frozen=True)
class Stretch:
    """A series, mended as for a forecast, or a piece of one between faults that no history may span."""

    track: Track
    """Up to the end of validation. Later prices are never held."""
    log_close: np.ndarray
    training_bars: int

    @property
    def item_id(self) -> str:
        return self.track.item_id

    @cached_property
    def stamps(self) -> pd.Index:
        return self.track.axis()


class Corpus:
    """Named sets of series. Training windows end by `train_end`; validation targets follow it."""

    def __init__(self, frames: Mapping[str, pd.DataFrame], config: DataConfig) -> None:
        self.config = config
        frames = _without({name: as_prices(frame) for name, frame in frames.items()}, config.exclude)
        days = {name: _days(frame["timestamp"]) for name, frame in frames.items()}
        known = np.unique(np.concatenate(list(days.values())))
        if not len(known):
            raise InputError("every series is excluded")
        last = min(np.datetime64(config.validation_end or known[-1], "D"), known[-1])
        known = known[known <= last]
        cut = np.datetime64(config.train_end, "D") if config.train_end else _cut(known, config)
        self.sets: dict[str, list[Stretch]] = {}
        self.given: list[np.ndarray] = []
        """Each series' closes before any mending, which identify the data."""
        self.notes: list[str] = []
        for name, frame in frames.items():
            self.sets[name] = list(self._split(frame, days[name], cut, last))
        if self.notes:
            logging.getLogger("dualcast").warning(
                "training mends or steps around %d faults, which `dualcast inspect` lists. The first: %s",
                len(self.notes),
                self.notes[0],
            )
        self._check(str(cut), str(last))
        ids = sorted({series.item_id for members in self.sets.values() for series in members})
        self.provenance = Provenance(str(known[0]), str(cut), str(last), tuple(ids))

        self._series = [series for members in self.sets.values() for series in members]
        weights = np.concatenate([_weights(members) for members in self.sets.values()])
        self._cumulative = np.cumsum(weights) / weights.sum()

    def _split(
        self, frame: pd.DataFrame, days: np.ndarray, cut: np.datetime64, last: np.datetime64
    ) -> Iterator[Stretch]:
        start = 0
        for whole in tracks_of(frame) if len(frame) else ():
            own, start = days[start : start + len(whole.close)], start + len(whole.close)
            track, training = whole.take(np.flatnonzero(own <= last)), int((own <= min(cut, last)).sum())
            if not len(track.close):
                continue
            # The validation dates have no say in what becomes of the training dates.
            found = findings(track.take(slice(training)))
            later = (late for late in findings(track) if late.stop > training or late.first == training)
            found += [finding._replace(first=max(finding.first, training)) for finding in later]
            if bad := next((finding for finding in found if finding.fault is Fault.PRICE), None):
                raise InputError(
                    f"{track.item_id} has the price {track.close[bad.first]:g} on {own[bad.first]}, and log "
                    "returns need positive prices: remove that row, or leave the series out with --exclude"
                )
            self.given.append(track.close)
            self.notes += [f"{terminal_text(track.item_id)}: {finding.text}" for finding in found]
            for piece in stretches(track, found, self.config.jumps):
                bars = piece.stamps.searchsorted(track.stamps[training - 1], side="right") if training else 0
                yield Stretch(piece, np.log(piece.close), int(bars))

    def _check(self, cut: str, last: str) -> None:
        everything = [series for members in self.sets.values() for series in members]
        longest = max((series.training_bars for series in everything), default=0)
        if longest < MIN_TRAINING_PRICES:
            raise InputError(
                f"training needs a series with {MIN_TRAINING_PRICES} rows up to {cut}; the longest has "
                f"{longest}: give more data or a later --train-end"
            )
        if not any(len(_origins(series)) for series in everything):
            longest = max(len(series.log_close) - series.training_bars for series in everything)
            raise InputError(
                f"validation needs a series with {VALIDATION_HORIZON + 1} rows after {cut} and up to {last}; "
                f"the longest has {longest}: give more data or an earlier --train-end"
            )

    def training_window(self, random: np.random.Generator, patches: int) -> np.ndarray:
        """Augmented log returns [up to `patches`, PATCH] from the training dates, or simulated."""
        config = self.config
        if random.random() < config.simulated:
            low, high = np.log(config.simulated_volatility)
            returns = simulate(random, patches * PATCH) * np.exp(random.uniform(low, high))
        else:
            series = self._series[int(np.searchsorted(self._cumulative, random.random(), side="right"))]
            stride = int(random.integers(2, _LONGEST_STRIDE + 1)) if random.random() < config.resampled else 1
            stride = min(stride, max(1, (series.training_bars - 1) // (patches * PATCH)))
            span = min(patches, (series.training_bars - 1) // PATCH) * PATCH * stride
            start = random.integers(series.training_bars - span)
            returns = np.diff(series.log_close[start : start + span + 1 : stride]) / np.sqrt(stride)
        sign = -1.0 if random.random() < config.flipped else 1.0
        return (returns * sign * np.exp(config.rescale * random.standard_normal())).reshape(-1, PATCH)

    def training_patches(self, count: int, seed: int) -> Iterator[np.ndarray]:
        """A stream of `count` patches or a few more, from many windows."""
        random = np.random.default_rng(seed)
        while count > 0:
            window = self.training_window(random, 32)
            count -= len(window)
            yield window

    def plain_patches(self, name: str) -> np.ndarray:
        """One set's training dates as they are, cut into patches."""
        spans = [np.diff(series.log_close[: series.training_bars]) for series in self.sets[name]]
        return np.concatenate([span[len(span) % PATCH :] for span in spans]).reshape(-1, PATCH)

    def validation_patches(self, most: int = 1_000_000, seed: int = 0) -> np.ndarray:
        """Up to `most` distinct patches, at any offset, that end in the validation dates."""
        spans = [np.diff(s.log_close[max(0, s.training_bars - PATCH) :]) for s in self._series]
        views = [np.lib.stride_tricks.sliding_window_view(s, PATCH) for s in spans if len(s) >= PATCH]
        keep = most / sum(map(len, views))
        random = np.random.default_rng(seed)
        return np.concatenate([view[random.random(len(view)) < keep] for view in views])[:most]

    def window_counts(self, name: str, patches: int) -> tuple[int, int]:
        """One set's distinct training windows of up to `patches`, and its validation windows."""
        bars = [s.training_bars for s in self.sets[name] if s.training_bars >= MIN_TRAINING_PRICES]
        training = sum(count - min(patches, (count - 1) // PATCH) * PATCH for count in bars)
        return training, sum(len(_origins(series)) for series in self.sets[name])

    def validation_origins(self, name: str, count: int, seed: int = 0) -> list[tuple[Stretch, int]]:
        """Up to `count` distinct origins of one set."""
        members = self.sets[name]
        origins = [_origins(series) for series in members]
        ends = np.cumsum([len(choices) for choices in origins], dtype=np.int64)
        total = int(ends[-1]) if members else 0
        picks = np.random.default_rng(seed).choice(total, min(count, total), replace=False)
        owners = ends.searchsorted(picks, side="right")
        return [(members[at], origins[at][pick - ends[at]]) for pick, at in zip(picks, owners, strict=True)]

    def validation_windows(self, name: str, count: int, context: int, seed: int = 0) -> list[np.ndarray]:
        """Their price windows: at most `context` patches, the origin, then the targets."""
        return [
            np.exp(series.log_close[max(0, origin - context * PATCH) : origin + VALIDATION_HORIZON + 1])
            for series, origin in self.validation_origins(name, count, seed)
        ]

    def mixed_validation_windows(self, count: int, context: int) -> list[np.ndarray]:
        """Up to `count` such windows, in equal shares from the sets that have any."""
        windows = [window for name in self.sets for window in self.validation_windows(name, count, context)]
        return [windows[i] for i in np.random.default_rng(0).permutation(len(windows))[:count]]


def _origins(series: Stretch) -> range:
    return range(max(series.training_bars, PATCH), len(series.log_close) - VALIDATION_HORIZON)


def _without(frames: Mapping[str, pd.DataFrame], patterns: tuple[str, ...]) -> dict[str, pd.DataFrame]:
    ids = {item_id for frame in frames.values() for item_id in frame["item_id"].unique()}
    excluded: list[str] = []
    for pattern in patterns:
        matches = [item_id for item_id in ids if fnmatchcase(item_id, pattern)]
        if not matches:
            raise InputError(f"no series matches {pattern}, so nothing would be excluded by it")
        excluded += matches
    return {name: frame[~frame["item_id"].isin(excluded)] for name, frame in frames.items()}


def _days(timestamps: pd.Series) -> np.ndarray:
    if timestamps.dtype.kind != "M":
        raise InputError("training needs dated prices, to split them by time")
    return timestamps.dt.tz_localize(None).to_numpy().astype("datetime64[D]")


def _cut(days: np.ndarray, config: DataConfig) -> np.datetime64:
    if not len(days):
        raise InputError(f"there are no prices up to {config.validation_end}")
    return days[int((len(days) - 1) * (1 - config.validation_share))]


def _weights(members: list[Stretch]) -> np.ndarray:
    """A set counts as the square root of its rows, so that the largest does not drown the others."""
    rows = np.array([s.training_bars * (s.training_bars >= MIN_TRAINING_PRICES) for s in members], float)
    return rows / np.sqrt(max(rows.sum(), 1.0))
