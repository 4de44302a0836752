"""The decoder's layers in C++ with int8 weights and activations, on NumPy arrays.

Inputs are first mixed in blocks by a Hadamard matrix, and the weights by its inverse. The product is
unchanged, but a few huge channels no longer use up the range of a row's scale.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dualcast.ops.backends import choose, native, thread_count

if TYPE_CHECKING:
    import torch

PANEL, ROTATION, SEGMENT = 48, 64, 16  # As in csrc/decoder.h.
BFLOAT16 = np.uint16
"""NumPy has no bfloat16, so such weights are held as their bits."""

Projection = tuple[np.ndarray, np.ndarray, np.ndarray]
"""One matrix of every layer: panels, a scale for each output, and each output's sum."""


def gains_from_int8(device: "torch.device | str") -> bool:
    """The portable loops are there to check the others; torch's own kernels beat them."""
    return choose("decoder", device) == "cpp" and native().isa() != "portable"


def widened(weights: np.ndarray) -> np.ndarray:
    """Contiguous float32, from any type that a backbone is saved in."""
    if weights.dtype == BFLOAT16:
        return np.left_shift(weights, 16, dtype=np.uint32, order="C").view(np.float32)
    return np.ascontiguousarray(weights, np.float32)


class Int8Layers(NamedTuple):
    """It is passed whole to native calls, where `Decoder` of csrc/decoder_arguments.h unpacks it."""

    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    attention_norm: np.ndarray
    """[layer, width] in float32, as is `mlp_norm`."""
    mlp_norm: np.ndarray
    query_norm: np.ndarray | None
    """[layer, head_dim], as is `key_norm`. Only Qwen3 has them."""
    key_norm: np.ndarray | None
    final_norm: np.ndarray
    cos: np.ndarray
    """[position, head_dim], as is `sin`."""
    sin: np.ndarray
    kv_heads: int
    epsilon: float

    def new_cache(self, cells: int) -> np.ndarray:
        """Keys and values: [2, layer, kv_head, cell, head_dim]."""
        return aligned((2, len(self.mlp_norm), self.kv_heads, cells, self.cos.shape[1]), np.float32)

    def __call__(
        self, embeddings: np.ndarray, rows: np.ndarray, cache: np.ndarray, wanted: np.ndarray | None = None
    ) -> np.ndarray:
        """As `decoder.run_layers`, except that the order of the keys inside the cache is the kernel's own.

        In the last layer, the rows that are not `wanted` get only their keys and values.
        """
        return native().decoder_layers(self, embeddings, rows, wanted, cache, thread_count())


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that start on a cache line. NumPy, unlike torch, asks the kernel for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def pack(layers: Sequence[Sequence[np.ndarray]]) -> Projection:
    """One matrix [out, in] of each layer, given as parts whose rows follow one another."""
    outputs, inputs = sum(map(len, layers[0])), layers[0][0].shape[1]
    count = -(-outputs // PANEL)
    panels = aligned((len(layers), count, inputs // 4, PANEL, 4), np.int8)
    scales, sums = (np.zeros((len(layers), count * PANEL), dtype) for dtype in (np.float32, np.int32))
    for parts, *packed in zip(layers, panels, scales, sums, strict=True):
        first = 0
        for part in parts:
            rows = part if part.dtype == BFLOAT16 else widened(part)
            native().int8_pack(rows, first, *packed, thread_count())
            first += len(part)
    return panels, scales, sums
