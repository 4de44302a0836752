"""Many paths from a few trajectories.

Sampling noise is larger than any skill, and a trajectory through the backbone is dear. So further paths are
drawn from the distributions that the trajectories have already produced. At each patch a path draws from the
trajectory whose summary tokens so far are most like its own, which keeps the dependence between patches.
"""

import numpy as np

from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.tokenizer import Tokenizer

_MEMORY = 0.6
"""The weight of a patch in the likeness of two paths, relative to the patch after it."""
_AXES = np.array([0.4, 1.0], np.float32)
"""The weights of drift and volatility in that likeness: volatility says more about the next patch."""


class PathSampler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        codec = tokenizer.codec
        self._points = tokenizer.summary_codebook.cpu().numpy() * _AXES
        # Tokens are ranked by how far they lift the price, so that evenly spaced draws cover rises and falls.
        lifts = [codec.decoder(codebook).cumsum(1).sum(1) for codebook in codec.codebooks]
        self._ranked = np.stack(
            [lift.argsort(stable=True).cpu() for lift in [tokenizer.regimes()[0], *lifts]]
        )

    def redraw(self, tokens: np.ndarray, probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """The trajectories' tokens [trajectory, patch, type], then a path for each row of `uniforms`."""
        count = len(tokens)
        paths = np.concatenate([tokens, np.zeros(uniforms.shape, tokens.dtype)]).astype(np.int32)
        likeness = np.zeros((len(paths), 2), np.float32)
        # Every trajectory has the same first distribution.
        source = np.zeros(len(uniforms), np.intp)
        for patch in range(tokens.shape[1]):
            for kind in range(TOKENS_PER_PATCH):
                ranked = self._ranked[kind]
                ranks = _draw(probabilities[:, patch, kind].take(ranked, 1), source, uniforms[:, patch, kind])
                paths[count:, patch, kind] = ranked[ranks]
                if kind == 0:
                    likeness = _MEMORY * likeness + self._points[paths[:, patch, 0]]
                    drift, volatility = likeness[count:].T[:, None] - likeness[:count].T[..., None]
                    source = (drift * drift + volatility * volatility).argmin(0)
        return paths


def _draw(probabilities: np.ndarray, source: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each uniform, a draw from the row `source` of probabilities [row, code]."""
    codes = probabilities.shape[1]
    cumulative = np.cumsum(probabilities, dtype=np.float64)
    ends = np.concatenate([[0.0], cumulative[codes - 1 :: codes]])
    marks = ends[source] + uniforms * (ends[source + 1] - ends[source])
    return np.minimum(cumulative.searchsorted(marks, side="right") - source * codes, codes - 1)
