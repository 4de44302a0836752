"""Attention of one token over a shared prefix and its own segment. The heads of a group share each read."""

import triton
import triton.language as tl
from torch import Tensor

_KEYS = 64
_SMALLEST_DOT = 16


@triton.jit(do_not_specialize=["cells"])
def _attend(
    queries, rows, keys, values, out, cells, scale,
    GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    prefix_start, prefix_length = tl.load(rows + 4 * row), tl.load(rows + 4 * row + 1)
    own_start, length = tl.load(rows + 4 * row + 2), prefix_length + tl.load(rows + 4 * row + 3) + 1
    members, dims = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_D)[None, :]
    at = ((row * tl.num_programs(1) + kv_head) * GROUP + members) * DIM + dims
    is_query = (members < GROUP) & (dims < DIM)
    query = tl.load(queries + at, is_query, 0.0)

    top = tl.full((BLOCK_G,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    mixed = tl.zeros((BLOCK_G, BLOCK_D), tl.float32)
    first = 0
    while first < length:
        positions = first + tl.arange(0, KEYS)
        cell = tl.where(positions < prefix_length, prefix_start, own_start - prefix_length) + positions
        slots = (kv_head * cells + cell[:, None]) * DIM + dims
        is_seen = (positions < length)[:, None] & (dims < DIM)
        key, value = tl.load(keys + slots, is_seen, 0.0), tl.load(values + slots, is_seen, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="tf32x3") * scale
        scores = tl.where((positions < length)[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="tf32x3")
        top = new_top
        first += KEYS
    tl.store(out + at, mixed / total[:, None], is_query)


def attend(queries: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """[N, head * dim] from queries [N, head, dim] and the cache [kv_head, cell, dim]."""
    (count, heads, dim), (kv_heads, cells, _) = queries.shape, keys.shape
    group = heads // kv_heads
    blocks = (max(_SMALLEST_DOT, triton.next_power_of_2(size)) for size in (group, dim))
    out = queries.new_empty(count, heads * dim)
    _attend[count, kv_heads](queries, rows, keys, values, out, cells, dim**-0.5, group, dim, *blocks, _KEYS)
    return out
