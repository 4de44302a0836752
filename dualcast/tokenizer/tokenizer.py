"""The scale-shape tokenizer: patches of returns to tokens [S, L0, L1, L2] and back."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from dualcast import storage
from dualcast.config import TokenizerConfig
from dualcast.distributed import ALONE, Team
from dualcast.errors import InputError
from dualcast.grammar import PATCH, SHAPE_LEVELS, TOKENS_PER_PATCH
from dualcast.ops import rvq_encode
from dualcast.tokenizer import fitting, summary
from dualcast.tokenizer.patches import normalise
from dualcast.tokenizer.report import TokenizerReport
from dualcast.tokenizer.shape import ShapeCodec
from dualcast.tokenizer.stream import Corpus, batches

_BATCH = 4096
_PART = "tokenizer"


class Tokenizer(nn.Module):
    summary_codebook: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        self.codec = ShapeCodec(config)
        self.register_buffer("summary_codebook", torch.zeros(config.codes, 2))

    @classmethod
    def fit(
        cls,
        corpus: Corpus,
        config: TokenizerConfig | None = None,
        *,
        device: str | torch.device = "cpu",
        progress: bool = False,
        team: Team = ALONE,
    ) -> Self:
        """Fit on log returns [N, 16], or on chunks of them. Memory does not grow with the corpus.

        Every process of a `team` must be given the same corpus.
        """
        config = config or TokenizerConfig()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(config.seed)
            tokenizer = cls(config).to(device)
            tokenizer.summary_codebook = fitting.fit(tokenizer.codec, corpus, config, progress, team)
        return tokenizer.requires_grad_(False)

    def encode(self, patches: np.ndarray) -> np.ndarray:
        """Log returns [..., 16] to tokens [..., 4]."""
        patches = np.asarray(patches)
        flat = patches.reshape(-1, PATCH) if patches.shape[-1:] == (PATCH,) else patches
        tokens = [np.empty((0, TOKENS_PER_PATCH), np.int64), *self.encode_stream(flat)]
        return np.concatenate(tokens).reshape(*patches.shape[:-1], TOKENS_PER_PATCH)

    def encode_stream(self, corpus: Corpus) -> Iterator[np.ndarray]:
        """The tokens of a corpus of any size, in order, as chunks [n, 4]."""
        for patches in batches(corpus, _BATCH):
            yield self._tokens(*normalise(patches.to(self.summary_codebook.device))).cpu().numpy()

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        """Tokens [..., 4] to log returns [..., 16] in float64."""
        tokens = np.asarray(tokens)
        if tokens.shape[-1:] != (TOKENS_PER_PATCH,) or tokens.dtype.kind not in "iu":
            raise InputError(f"tokens must be integers of the shape [..., {TOKENS_PER_PATCH}]")
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < self.config.codes:
            raise InputError(f"tokens must lie between 0 and {self.config.codes - 1}")
        codes = torch.from_numpy(tokens.astype(np.int64)).to(self.summary_codebook.device)
        drift, volatility = (values[codes[..., :1]] for values in self.regimes())
        return torch.addcmul(drift, volatility, self.codec.decode(codes[..., 1:])).cpu().numpy()

    def regimes(self) -> tuple[Tensor, Tensor]:
        """The drift and the volatility per bar that each summary token stands for."""
        return summary.from_points(self.summary_codebook)

    def report(self, corpus: Corpus) -> TokenizerReport:
        """Error, active codes and peak load per level, on patches that should be held out."""
        device, codes = self.summary_codebook.device, self.config.codes
        counts = torch.zeros(TOKENS_PER_PATCH, codes, dtype=torch.int64, device=device)
        errors = torch.zeros(TOKENS_PER_PATCH, dtype=torch.float64, device=device)
        for patches in batches(corpus, _BATCH):
            drift, volatility, shapes = normalise(patches.to(device))
            tokens = self._tokens(drift, volatility, shapes)
            counts += torch.stack([column.bincount(minlength=codes) for column in tokens.T])
            miss = summary.to_points(drift, volatility)[:, 0] - self.summary_codebook[tokens[:, 0], 0]
            errors[0] += miss.square().sum()
            for level in range(1, SHAPE_LEVELS + 1):
                errors[level] += (self.codec.decode(tokens[:, 1 : level + 1]) - shapes).square().sum() / PATCH
        total = int(counts[0].sum())
        if not total:
            raise InputError("there are no patches to report on")
        return TokenizerReport(
            patches=total,
            error=tuple((errors / total).tolist()),
            active=tuple((counts > 0).double().mean(1).tolist()),
            peak_load=tuple((counts.amax(1) * codes / total).tolist()),
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write tokenizer.json and tokenizer.safetensors into `folder`."""
        storage.save_part(Path(folder), _PART, asdict(self.config), self.state_dict())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a saved tokenizer, or the one inside a model's folder."""
        config, tensors = storage.load_part(Path(folder), _PART, TokenizerConfig)
        return storage.fill(cls(config), tensors, Path(folder)).requires_grad_(False)

    def _tokens(self, drift: Tensor, volatility: Tensor, shapes: Tensor) -> Tensor:
        regime = rvq_encode(summary.to_points(drift, volatility), self.summary_codebook[None])
        return torch.cat([regime, self.codec.encode(shapes, self.config.candidates)], 1)
