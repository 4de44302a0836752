"""A series' random numbers: stratified, and decided by the seed and its own tokens alone."""

from functools import lru_cache

import numpy as np
import torch

from dualcast.grammar import TOKENS_PER_PATCH as TYPES

_BITS = 24  # Exact in float32.


def stream(seed: int, tokens: np.ndarray) -> np.random.Generator:
    return np.random.default_rng([int(seed), *tokens.ravel().tolist()])


@lru_cache(maxsize=16)
def _sobol(count: int, patches: int) -> np.ndarray:
    """[count, patch, type] as integers. The first dimensions, the most even, go to the summary tokens."""
    points = torch.quasirandom.SobolEngine(TYPES * patches, scramble=True, seed=0).draw(
        count, dtype=torch.float64
    )
    return (points.numpy() * 2**_BITS).astype(np.int32).reshape(count, TYPES, patches).swapaxes(1, 2)


def stratified(random: np.random.Generator, count: int, patches: int) -> np.ndarray:
    """Uniforms [count, patch, type] that spread evenly over `count`.

    A random digital shift of Sobol points makes each row, taken alone, independent and uniform.
    """
    shift = random.integers(2**_BITS, size=(patches, TYPES), dtype=np.int32)
    return ((_sobol(count, patches) ^ shift) / 2**_BITS).astype(np.float32)


def for_trajectories(random: np.random.Generator, count: int, patches: int) -> np.ndarray:
    """[count, patch, type, 3], as Decoder.generate takes them."""
    others = random.random((count, patches, TYPES, 2), dtype=np.float32)
    return np.concatenate([stratified(random, count, patches)[..., None], others], -1)


def for_paths(random: np.random.Generator, count: int, patches: int) -> np.ndarray:
    """[count, patch, type] in mirrored pairs, so that every rise is balanced by a fall."""
    half = stratified(random, -(-count // 2), patches)
    return np.stack([half, 1 - 2.0**-_BITS - half], 1).reshape(-1, patches, TYPES)[:count]
