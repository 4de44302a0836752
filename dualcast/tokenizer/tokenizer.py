"""The scale-shape tokenizer: patches of returns to tokens [S, L0, L1, L2] and back."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dualcast import storage
from dualcast.config import TokenizerConfig
from dualcast.display import terminal_table
from dualcast.distributed import ALONE, World
from dualcast.errors import InputError
from dualcast.grammar import PATCH, SHAPE_LEVELS, TOKEN_TYPES, TOKENS_PER_PATCH
from dualcast.ops.codec import PatchCodec, from_points, normalise, to_points
from dualcast.tokenizer import fitting
from dualcast.tokenizer.codec import ShapeCodec
from dualcast.tokenizer.patches import Corpus, as_array, batches, refuse_prices

_BATCH, _GPU_BATCH = 4096, 2**18
"""Patches at a time. A small batch stays in a CPU's cache, and leaves a GPU waiting for launches."""
_PART = "tokenizer"


@dataclass(frozen=True)
class TokenizerReport:
    """Each tuple has one value per token type: S, L0, L1, L2."""

    patches: int
    error: tuple[float, ...]
    """Mean squared error: of the standardised return for S; of the shape decoded from levels up to each L."""
    loads: tuple[tuple[float, ...], ...] = field(repr=False)
    """Each code's use over an even share."""

    @property
    def active(self) -> tuple[float, ...]:
        """Share of the codes that are used."""
        return tuple(np.greater(self.loads, 0).mean(1).tolist())

    @property
    def peak_load(self) -> tuple[float, ...]:
        return tuple(map(max, self.loads))

    @property
    def shape_error(self) -> float:
        return self.error[-1]

    def __str__(self) -> str:
        values = zip(TOKEN_TYPES, self.error, self.active, self.peak_load, strict=True)
        rows = [
            [name, f"{error:.4f}", f"{active:.1%}", f"{peak:.2f}"] for name, error, active, peak in values
        ]
        header, *lines = terminal_table([["token", "error", "active", "peak load"], *rows])
        return "\n".join([f"{header}  ({self.patches:,} patches)", *lines])


class Tokenizer(nn.Module):
    summary_codebook: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        self.codec = ShapeCodec(config)
        self.register_buffer("summary_codebook", torch.zeros(config.codes, 2))
        self._prepared: PatchCodec | None = None

    @classmethod
    def fit(
        cls,
        corpus: Corpus,
        config: TokenizerConfig | None = None,
        *,
        device: str | torch.device = "cpu",
        progress: bool = False,
        world: World = ALONE,
    ) -> Self:
        """Fit on log returns [N, 16], or on chunks of them. Memory does not grow with the corpus.

        Every process of a `world` must be given the same corpus.
        """
        config = config or TokenizerConfig()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            tokenizer = cls(config).to(device)
            tokenizer.summary_codebook = fitting.fit(tokenizer.codec, corpus, config, progress, world)
        return tokenizer.requires_grad_(False)

    def encode(self, patches: np.ndarray) -> np.ndarray:
        """Log returns [..., 16] to tokens [..., 4]."""
        refuse_prices(patches := as_array(patches))
        return self.operator().encode(patches)

    def encode_stream(self, corpus: Corpus) -> Iterator[np.ndarray]:
        """The tokens of a corpus of any size, in order, as chunks [n, 4]."""
        for patches in self._batches(corpus):
            yield self.operator().encode(patches.numpy())

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        """Tokens [..., 4] to log returns [..., 16] in float64."""
        return self.operator().decode(tokens)

    def regimes(self) -> tuple[Tensor, Tensor]:
        """The drift and the volatility per bar that each summary token stands for."""
        return from_points(self.summary_codebook)

    def report(self, corpus: Corpus) -> TokenizerReport:
        """Error, active codes and peak load per level, on patches that should be held out."""
        device, codes = self.summary_codebook.device, self.config.codes
        counts = torch.zeros(TOKENS_PER_PATCH, codes, dtype=torch.int64, device=device)
        errors = torch.zeros(TOKENS_PER_PATCH, dtype=torch.float64, device=device)
        for patches in self._batches(corpus):
            drift, volatility, shapes = normalise(patches.to(device))
            tokens = torch.from_numpy(self.operator().encode(patches.numpy())).to(device)
            counts += torch.stack([column.bincount(minlength=codes) for column in tokens.T])
            miss = to_points(drift, volatility)[:, 0] - self.summary_codebook[tokens[:, 0], 0]
            errors[0] += miss.square().sum()
            for level in range(1, SHAPE_LEVELS + 1):
                errors[level] += (self.codec.decode(tokens[:, 1 : level + 1]) - shapes).square().sum() / PATCH
        total = int(counts[0].sum())
        if not total:
            raise InputError("there are no patches to report on")
        loads = (counts.double() * codes / total).tolist()
        return TokenizerReport(total, tuple((errors / total).tolist()), tuple(map(tuple, loads)))

    def arrays(self) -> dict[str, np.ndarray]:
        return storage.arrays_of(self.state_dict())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write tokenizer.json and tokenizer.safetensors into `folder`."""
        storage.save_part(Path(folder), _PART, asdict(self.config), self.arrays())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a saved tokenizer, or that of a model, from its folder or by a name like dualcast-mini."""
        path = Path(folder)
        path = path if path.is_dir() else storage.bundled_folder(str(folder)) or path
        config, tensors = storage.load_part(path, _PART, TokenizerConfig)
        return storage.fill(cls(config), tensors, path).requires_grad_(False)

    def _batches(self, corpus: Corpus) -> Iterator[Tensor]:
        return batches(corpus, _GPU_BATCH if self.summary_codebook.is_cuda else _BATCH)

    def operator(self) -> PatchCodec:
        """What encodes and decodes. It takes any finite numbers, such as a model's standardised returns.

        It is prepared on first use, and again after a move to another device or a change of candidates.
        """
        prepared, summary, candidates = self._prepared, self.summary_codebook, self.config.candidates
        if prepared is None or prepared.summary_codebook is not summary or prepared.candidates != candidates:
            prepared = self._prepared = PatchCodec(self.codec.weights(), summary, candidates)
        return prepared

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._prepared = None
        super()._load_from_state_dict(*args, **kwargs)
