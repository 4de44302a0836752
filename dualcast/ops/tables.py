"""What all series of a one-pass model share: its heads, its decoded shapes, and the paths' draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from dualcast.grammar import PATCH, TOKENS_PER_PATCH, patches_for
from dualcast.ops.backends import ONE_BLAS_THREAD
from dualcast.ops.dense import COLUMNS, panels
from dualcast.ops.dynamics import Array
from dualcast.ops.heads import BANDS, BARRED, CLASSES, GROUP_SIZE, GROUPS, LEADS, Heads

# As in csrc/forecast.h.
SIZE_BINS, SIZE_STEP, LARGEST_BAR = 64, 0.1, 4.2
"""The first step is summed on a grid of logs. No bar of a patch exceeds 4 times its root mean square."""
SHAPE_UNIT = 1 / 32
TOP_RUNG = 2**15 - 1
"""Running probabilities and draws are whole numbers up to this."""
_SOBOL_BITS = 30


@dataclass(frozen=True, eq=False)
class Tables:
    """What is worked out once, when a model loads. Summary tokens stand as [band, rank]."""

    heads: Heads
    """With the summary tokens in that order."""
    codes: Array
    """[band, rank]: the token at each place. A small vocabulary leaves places that are never drawn."""
    regimes: Array
    """[band, rank, 4]: drift, volatility, and the log and the inverse of their root sum of squares."""
    drift_classes: Array
    shapes: Array
    """[group, shape, PATCH] in int8 multiples of SHAPE_UNIT, by how far they lift the price."""
    first_bars: Array
    """[drift class, sign, group, SIZE_BINS]: the distribution of a patch's first bar over its size."""
    surprise_edges: Array
    knots: Array
    directions: Array
    """[dimension, bit]: Sobol's direction numbers."""
    memory: float
    """The correlation between the volatilities that a path draws for neighbouring patches."""

    @classmethod
    def of(cls, model: Mapping[str, np.ndarray], tokenizer: Mapping[str, np.ndarray], memory: float) -> Self:
        """From the saved arrays of a vocabulary and its tokenizer."""
        heads, points = Heads(*(model[f"folded.{name}"] for name in Heads._fields)), model["points"]
        frequencies = np.exp(model["log_frequency"][0])
        codes = np.full((BANDS, max(len(points) // BANDS, 32)), -1)
        for row, band in zip(codes, np.array_split(points[:, 1].argsort(kind="stable"), BANDS), strict=True):
            row[: len(band)] = band[points[band, 0].argsort(kind="stable")]
        summaries = heads.summaries[:, codes.ravel()]
        summaries[-1, codes.ravel() < 0] = BARRED
        volatility = np.exp(points[:, 1] / 2)
        drift, classes = (
            points[:, 0] * volatility / PATCH**0.5,
            model["drift_edges"].searchsorted(points[:, 0]),
        )
        size = np.hypot(drift, volatility)
        with ONE_BLAS_THREAD:
            shapes = decode_shapes(tokenizer, model["shapes.tokens"])
            lifts = shapes @ np.arange(PATCH, 0, -1, dtype=np.float32)
        shapes = shapes[np.arange(GROUPS)[:, None], lifts.argsort(kind="stable")]
        # The drift of each class, in units of its volatility.
        sums = np.bincount(classes, frequencies * drift / volatility, CLASSES)
        leans = sums / (np.bincount(classes, frequencies, CLASSES) + 1e-12)
        return cls(
            heads._replace(summaries=summaries),
            codes,
            np.stack([drift, volatility, np.log(size), 1 / size], -1)[codes],
            classes.astype(np.int8)[codes],
            np.rint(shapes / SHAPE_UNIT).astype(np.int8),
            np.stack([_by_log_size((lean + shapes[..., 0]) / np.hypot(lean, 1)) for lean in leans]),
            np.r_[0, model["surprise_edges"], 2].astype(np.float32),
            model["knots"],
            model["directions"],
            memory,
        )

    @cached_property
    def packed(self) -> tuple[Any, ...]:
        """As csrc/forecast_module.cpp unpacks them."""
        heads, rank = self.heads, len(self.heads.groups) - 1
        halves = (np.hstack(list(half)) for half in np.split(heads.hidden, 2, -1))
        layers = map(panels, (*halves, heads.summaries, heads.groups))
        rest = self.regimes, self.drift_classes, self.shapes, self.first_bars, self.surprise_edges, self.knots
        return *layers, heads.floor[:rank], np.exp(heads.given), *rest

    def ahead(self, steps: int) -> int:
        """The steps that are simulated for so many: up to the next knot."""
        return int(self.knots[self.knots.searchsorted(steps)])

    def marks(self, seed: int, paths: int, steps: int) -> np.ndarray:
        settings = self.directions.tobytes(), self.surprise_edges.tobytes(), self.memory
        return _marks(*settings, seed, paths, patches_for(self.ahead(steps)))


def decode_shapes(tokenizer: Mapping[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """Shapes [..., PATCH] of zero mean and unit variance, from L0, L1 and L2 [..., 3]."""
    names = "direct", "up.weight", "up.bias", "down"
    direct, up, bias, down = (tokenizer[f"codec.decoder.{name}"] for name in names)
    latents = sum(words[tokens[..., level]] for level, words in enumerate(tokenizer["codec.codebooks"]))
    shapes = latents @ direct + np.maximum(latents @ up.T + bias, 0) @ down
    shapes -= shapes.mean(-1, keepdims=True)
    return shapes / np.sqrt(np.square(shapes).mean(-1, keepdims=True) + 1e-8)


def _by_log_size(bars: np.ndarray) -> np.ndarray:
    """[sign, group, SIZE_BINS] from bars [group, shape], each shared between the two bins around it."""
    places = (np.log(LARGEST_BAR / (np.abs(bars) + 1e-9)) / SIZE_STEP).clip(0, SIZE_BINS - 1.001)
    bins = ((bars > 0) * GROUPS + np.arange(GROUPS)[:, None]) * SIZE_BINS + places.astype(np.intp)
    lower, upper = (
        np.bincount(bins.ravel() + side, share.ravel(), 2 * GROUPS * SIZE_BINS)
        for side, share in enumerate((1 - places % 1, places % 1))
    )
    return ((lower + upper) / bars.shape[1]).astype(np.float32).reshape(2, GROUPS, SIZE_BINS)


@lru_cache(maxsize=16)
def _marks(directions: bytes, edges: bytes, memory: float, seed: int, paths: int, patches: int) -> np.ndarray:
    """[patch, 5, path] in int16: draws for the band, the rank, the group and the shape; the surprise class.

    They are the ranks of shifted Sobol points, so each draw takes every stratum once. Paths come in pairs
    with the same volatility and opposite moves. The draws depend on the seed and patch alone, so a shorter
    forecast is the start of a longer one, and a series' forecast does not jump from one day to the next.
    """
    pairs, (lead, kind) = -(-paths // 2), np.indices((LEADS, TOKENS_PER_PATCH))
    # Early patches and coarse draws get the most even dimensions.
    dimensions = (lead + np.array([0.5, 0, 4, 6])[kind] * (1 + 2 * lead)).argsort(None, "stable").argsort()
    numbers = np.frombuffer(directions, np.int32).reshape(lead.size, -1)[
        dimensions[: patches * kind.shape[1]]
    ]
    points = np.random.default_rng(seed).integers(2**_SOBOL_BITS, size=lead.size)[: len(numbers), None]
    for bit in range((pairs - 1).bit_length()):
        points = np.hstack([points, points ^ numbers[:, bit, None]])
    ranks = points[:, :pairs].argsort().argsort().reshape(patches, -1, pairs)

    # Volatility lingers: its draws follow one another through a Gaussian copula.
    scores = np.array([NormalDist().inv_cdf((rank + 0.5) / pairs) for rank in range(pairs * (patches > 1))])
    for patch in range(1, patches):
        linked = memory * scores[ranks[patch - 1, 0]] + (1 - memory**2) ** 0.5 * scores[ranks[patch, 0]]
        ranks[patch, 0] = linked.argsort(kind="stable").argsort()

    first = (2 * ranks + 0.5) / (2 * pairs)
    uniforms = np.stack([first, 1 - first], -1)
    uniforms[:, 0, :, 1] = first[:, 0] + 0.5 / pairs
    uniforms = uniforms.reshape(patches, -1, 2 * pairs)[..., :paths]
    marks = np.zeros((patches, 5, paths + -paths % COLUMNS), np.int16)
    marks[:, :4, :paths] = uniforms * np.array([TOP_RUNG] * 3 + [GROUP_SIZE])[:, None]
    marks[:, 4, :paths] = np.frombuffer(edges, np.float32).searchsorted(uniforms[:, 0]) - 1
    marks.flags.writeable = False
    return marks
