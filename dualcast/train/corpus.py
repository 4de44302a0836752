"""Price series split by time, and the windows drawn from each side of the split."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualcast.config import SamplingConfig
from dualcast.data import WindowBuilder, as_prices
from dualcast.data.checks import Fault, Track, findings, stretches
from dualcast.data.panel import tracks_of
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales, series_scales
from dualcast.features.standardise import Returns, standardise
from dualcast.forecaster import History, Provenance
from dualcast.grammar import PATCH
from dualcast.train.recipe import DataConfig, chunks
from dualcast.train.simulate import simulate, staled

VALIDATION_PATCHES = 4
VALIDATION_HORIZON = VALIDATION_PATCHES * PATCH
MIN_TRAINING_PRICES = 2 * PATCH + 1
_LONGEST_STRIDE = 5
_WINDOW_PATCHES = 32


@dataclass(frozen=True)
class Stretch:
    """A series, mended as for a forecast, or a piece of one between faults that no history may span."""

    track: Track
    """Up to the end of validation. Later prices are never held."""
    log_close: np.ndarray
    training_bars: int
    builder: WindowBuilder
    """With its set's events."""

    @property
    def item_id(self) -> str:
        return self.track.item_id

    @cached_property
    def stamps(self) -> pd.Index:
        return self.track.axis()

    def history(self, origin: int, context: int) -> History:
        return self.builder.history(self.track.take(slice(origin + 1)), context)


class Holdout(NamedTuple):
    """A validation window."""

    history: History
    actual: np.ndarray
    """The VALIDATION_HORIZON prices after it."""


Pick = tuple[Stretch, int]


class Corpus:
    """Named sets of series. Training windows end by `train_end`; validation targets follow it."""

    def __init__(
        self,
        frames: Mapping[str, pd.DataFrame],
        config: DataConfig,
        sampling: SamplingConfig | None = None,
        events: Mapping[str, pd.DataFrame] | None = None,
    ) -> None:
        """`sampling` says how the model standardises its windows, and `events` holds those of some sets."""
        self.config, self.sampling, self.events = config, sampling or SamplingConfig(), events or {}
        self._bars: dict[int, tuple[Returns, Returns]] = {}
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
            builder = WindowBuilder(events=self.events.get(name), calendar=config.calendar, mended=True)
            self.sets[name] = list(self._split(frame, days[name], cut, last, builder))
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
        self,
        frame: pd.DataFrame,
        days: np.ndarray,
        cut: np.datetime64,
        last: np.datetime64,
        builder: WindowBuilder,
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
                yield Stretch(piece, np.log(piece.close), int(bars), builder)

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

    def training_window(self, random: np.random.Generator, patches: int) -> Returns:
        """Up to `patches` of augmented returns from the training dates, or simulated."""
        config = self.config
        if random.random() < config.simulated:
            low, high = np.log(config.simulated_volatility)
            bars = Returns(simulate(random, patches * PATCH) * np.exp(random.uniform(low, high)))
        else:
            series = self._series[int(np.searchsorted(self._cumulative, random.random(), side="right"))]
            stride = int(random.integers(2, _LONGEST_STRIDE + 1)) if random.random() < config.resampled else 1
            stride = min(stride, max(1, (series.training_bars - 1) // (patches * PATCH)))
            span = min(patches, (series.training_bars - 1) // PATCH) * PATCH * stride
            start = random.integers(series.training_bars - span)
            bars = self._withholding(random, series).cut(slice(start, start + span))
            bars = bars if stride == 1 else Returns(bars.returns.reshape(-1, stride).sum(1) / np.sqrt(stride))
        if config.stale and random.random() < config.stale:
            bars = Returns(staled(random, bars.returns), bars.scales)
        sign = -1.0 if random.random() < config.flipped else 1.0
        factor = np.exp(config.rescale * random.standard_normal())
        ranges = None if bars.ranges is None else bars.ranges * factor**2
        return bars._replace(returns=bars.returns * sign * factor, ranges=ranges)

    def _withholding(self, random: np.random.Generator, series: Stretch) -> Returns:
        """Its training dates, at times without events, ranges or volumes, since many files have none."""
        whole, uneventful = self._training_bars(series)
        if not self.config.withheld:
            return whole
        events, ranges, volumes = random.random(3) >= self.config.withheld
        bars = whole if events else uneventful
        return bars._replace(
            ranges=bars.ranges if ranges else None, volumes=bars.volumes if ranges and volumes else None
        )

    def _training_bars(self, series: Stretch) -> tuple[Returns, Returns]:
        """With its events, and without."""
        if id(series) not in self._bars:
            history = series.history(series.training_bars - 1, series.training_bars)
            bars = Returns.of(history, series.training_bars - 1, None, self.sampling)
            whole = uneventful = bars._replace(
                returns=bars.returns - bars.returns.mean() * self.config.centred
            )
            if self.sampling.rhythm:
                seasons = self.sampling.seasonality
                whole = uneventful = whole._replace(scales=series_scales(history, seasons))
                if history.events is not None:
                    uneventful = whole._replace(scales=series_scales(replace(history, events=None), seasons))
            self._bars[id(series)] = whole, uneventful
        return self._bars[id(series)]

    def _patches(self, windows: Sequence[Returns]) -> np.ndarray:
        longest = max(len(bars.returns) for bars in windows) // PATCH
        patches = standardise(windows, self.sampling, longest, to_forecast=False)
        return patches.values[patches.is_real]

    def training_patches(self, count: int, seed: int) -> Iterator[np.ndarray]:
        """A stream of `count` standardised patches or a few more, from many windows."""
        random, windows = np.random.default_rng(seed), []
        while count > 0:
            windows.append(self.training_window(random, _WINDOW_PATCHES))
            count -= len(windows[-1].returns) // PATCH
            if count <= 0 or len(windows) == 64:
                yield self._patches(windows)
                windows = []

    def plain_patches(self, name: str) -> np.ndarray:
        """One set's training dates with no augmentation, as standardised patches."""
        windows = []
        for series in self.sets[name]:
            bars = self._training_bars(series)[0] if series.training_bars > PATCH else Returns(np.empty(0))
            starts = range(len(bars.returns) % PATCH, len(bars.returns), _WINDOW_PATCHES * PATCH)
            windows += [bars.cut(slice(start, start + _WINDOW_PATCHES * PATCH)) for start in starts]
        return np.concatenate([np.empty((0, PATCH)), *map(self._patches, chunks(windows, 256))])

    def validation_patches(self, most: int = 1_000_000, seed: int = 0) -> np.ndarray:
        """Up to `most` distinct patches of plain returns, at any offset, that end in the validation dates."""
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

    def validation_origins(self, name: str, count: int, seed: int = 0) -> list[Pick]:
        """Up to `count` distinct origins of one set."""
        members = self.sets[name]
        origins = [_origins(series) for series in members]
        ends = np.cumsum([len(choices) for choices in origins], dtype=np.int64)
        total = int(ends[-1]) if members else 0
        picks = np.random.default_rng(seed).choice(total, min(count, total), replace=False)
        owners = ends.searchsorted(picks, side="right")
        return [(members[at], origins[at][pick - ends[at]]) for pick, at in zip(picks, owners, strict=True)]

    def mixed_origins(self, count: int) -> list[Pick]:
        """Up to `count` validation origins, in equal shares from the sets that have any."""
        picks = [pick for name in self.sets for pick in self.validation_origins(name, count)]
        return [picks[at] for at in np.random.default_rng(0).permutation(len(picks))[:count]]

    def trials(self, picks: Sequence[Pick], context: int) -> list[Holdout]:
        return [
            Holdout(series.history(origin, context), series.track.close[origin + 1 :][:VALIDATION_HORIZON])
            for series, origin in picks
        ]

    def validation_bars(self, picks: Sequence[Pick]) -> list[Returns]:
        """For each origin, the model's context and then the targets, at the scales known at the origin."""
        windows, context = [], self.sampling.context_patches * PATCH
        for series, origin in picks:
            count, scales = min(origin - origin % PATCH, context), None
            if self.sampling.rhythm:
                seasons = self.sampling.seasonality
                history = series.history(origin, seasons.context)
                table, (row,) = bar_scales([history], count, VALIDATION_HORIZON, seasons)
                scales = table[row]
            count += VALIDATION_HORIZON
            history = series.history(origin + VALIDATION_HORIZON, count + 1)
            windows.append(Returns.of(history, count, scales, self.sampling))
        return windows

    def held_out(self, count: int) -> list[Returns]:
        """The windows that are checked while training."""
        return self.validation_bars(self.mixed_origins(count))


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
