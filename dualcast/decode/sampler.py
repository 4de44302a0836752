"""From price histories to price paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dualcast.config import SamplingConfig
from dualcast.decode import randomness
from dualcast.decode.paths import PathSampler
from dualcast.decode.trajectories import Decoder
from dualcast.grammar import MAX_HORIZON, TOKENS_PER_PATCH, patches_for
from dualcast.tokenizer import Tokenizer, to_patches

_FLAT = 1e-9
"""The volatility of a history that never moves."""


def positions_for(config: SamplingConfig) -> int:
    """Tokens in the longest sequence: the start, the context and the longest horizon."""
    return 1 + (config.context_patches + patches_for(MAX_HORIZON)) * TOKENS_PER_PATCH


class Past:
    """Some series' histories as the model reads them."""

    def __init__(self, closes: Sequence[np.ndarray], tokenizer: Tokenizer, config: SamplingConfig) -> None:
        self._tokenizer = tokenizer
        own = [to_patches(close, config.context_patches) for close in closes]
        volatility = np.array([np.sqrt(np.mean(returns**2)) for returns in own]).clip(_FLAT)
        self.scale = volatility / volatility.clip(*config.volatility_range)
        """[series]: the size of each one's returns, relative to those that the model is shown."""
        self.lengths = np.array([len(returns) for returns in own])
        self.patches = np.concatenate(own) / self.scale.repeat(self.lengths)[:, None]
        """[patch, PATCH]: all the series' returns, end to end."""

    @cached_property
    def tokens(self) -> list[np.ndarray]:
        """[patch, type] for each series."""
        return np.split(self._tokenizer.encode(self.patches), self.lengths.cumsum()[:-1])


@dataclass(frozen=True)
class Paths:
    """Some series' paths as tokens, a sixteenth of their size as prices."""

    tokens: np.ndarray
    """[series, path, patch, type]"""
    scale: np.ndarray
    tokenizer: Tokenizer

    def log_returns(self, at: int, horizon: int) -> np.ndarray:
        """One series' returns since the origin, [step, path]."""
        tokens = torch.from_numpy(self.tokens[at].astype(np.int64))
        drift, volatility = (values.float()[tokens[..., :1]] for values in self.tokenizer.regimes())
        returns = torch.addcmul(drift, volatility, self.tokenizer.codec.decode(tokens[..., 1:]))
        return self.scale[at] * returns.flatten(1)[:, :horizon].cumsum(1).T.double().contiguous().numpy()


class Sample(NamedTuple):
    """The fast path's view of some series, in log returns since the origin."""

    quantiles: np.ndarray
    """[series, step, level]"""
    rise: np.ndarray
    """[series, step]: the share of the paths that lie above the origin."""
    paths: Paths
    shares: np.ndarray
    """[series, patch, type, code]: each token's distribution, averaged over the trajectories."""


class Sampler:
    def __init__(self, tokenizer: Tokenizer, decoder: Decoder, config: SamplingConfig) -> None:
        self.tokenizer, self.decoder, self.config = tokenizer, decoder, config
        self._paths = PathSampler(tokenizer)

    def read(self, closes: Sequence[np.ndarray]) -> Past:
        return Past(closes, self.tokenizer, self.config)

    def sample(self, past: Past, horizon: int, levels: np.ndarray, seed: int | None) -> Sample:
        """Without a seed, each series has the one greedy path."""
        patches, config, histories = (
            patches_for(horizon),
            self.config,
            list(map(torch.from_numpy, past.tokens)),
        )
        streams, uniforms = [randomness.stream(seed or 0, tokens) for tokens in past.tokens], None
        if seed is not None:
            draws = [randomness.for_trajectories(own, config.trajectories, patches) for own in streams]
            uniforms = torch.from_numpy(np.stack(draws))
        drawn = self.decoder.generate(histories, patches, uniforms)
        tokens, probabilities = drawn.tokens.cpu().numpy(), drawn.probabilities.cpu().numpy()
        if seed is not None and (redraws := config.paths - config.trajectories):
            points = (randomness.for_paths(own, redraws, patches) for own in streams)
            tokens = np.stack(list(map(self._paths.redraw, tokens, probabilities, points)))
        paths = Paths(
            tokens.astype(np.min_scalar_type(self.tokenizer.config.codes)), past.scale, self.tokenizer
        )
        ordered = [np.sort(paths.log_returns(at, horizon)) for at in range(len(tokens))]
        quantiles = np.stack([sorted_quantiles(own, levels) for own in ordered])
        return Sample(
            quantiles, np.stack([(own > 0).mean(1) for own in ordered]), paths, probabilities.mean(1)
        )


def sorted_quantiles(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles [step, level] of values sorted along [step, path]. A path is the middle of its stratum."""
    count = ordered.shape[1]
    rank = np.clip(levels * count - 0.5, 0, count - 1)
    below = rank.astype(np.intp)
    low, high = ordered[:, below].astype(np.float64), ordered[:, np.minimum(below + 1, count - 1)]
    return low + (rank - below) * (high - low)
