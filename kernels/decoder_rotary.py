"""Qwen3's query and key norms, the rotary embedding and the write to the cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

_HEADS = 8


@triton.jit(do_not_specialize=["cells"])
def _remember(
    qkv, rows, query_norm, key_norm, epsilon, cos, sin, queries, keys, values, cells,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    earlier = tl.load(rows + 4 * row + 3)
    position, cell = tl.load(rows + 4 * row + 1) + earlier, tl.load(rows + 4 * row + 2) + earlier
    # A dimension of a head's lower half turns together with the same one of its upper half.
    half: tl.constexpr = DIM // 2
    dims = tl.arange(0, BLOCK_D)[None, :]
    has_dim = dims < half
    is_query, is_key = (heads < HEADS) & has_dim, (heads >= HEADS) & (heads < HEADS + KV_HEADS) & has_dim
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    low = tl.load(source, is_query | is_key, 0.0).to(tl.float32)
    high = tl.load(source + half, is_query | is_key, 0.0).to(tl.float32)
    # Every load comes before the first store, so that their waits overlap.
    sides = tl.arange(0, 2)[:, None, None] * half
    value = tl.load(source + KV_HEADS * DIM + sides, is_key, 0.0).to(tl.float32)
    angle = position * DIM + dims
    along, across = tl.load(cos + angle, has_dim, 0.0), tl.load(sin + angle, has_dim, 0.0)
    if query_norm is not None:
        low_gains = _gains(query_norm + dims, key_norm + dims, heads < HEADS, has_dim)
        high_gains = _gains(query_norm + half + dims, key_norm + half + dims, heads < HEADS, has_dim)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + epsilon)[:, None]
        low, high = low * (scale * low_gains), high * (scale * high_gains)
    low, high = low * along - high * across, high * along + low * across

    query = queries + (row * HEADS + heads) * DIM + dims
    tl.store(query, low, is_query)
    tl.store(query + half, high, is_query)
    slots = ((heads - HEADS).to(tl.int64) * cells + cell) * DIM + dims
    tl.store(keys + slots, low, is_key)
    tl.store(keys + slots + half, high, is_key)
    # Prompts multiply their neighbours' values by zero, and so would catch a NaN from them.
    tl.store(values + slots + sides, tl.where(tl.abs(value) < float("inf"), value, 0.0), is_key)


@triton.jit
def _gains(of_queries, of_keys, is_query, has_dim):
    return tl.where(is_query, tl.load(of_queries, has_dim, 0.0), tl.load(of_keys, has_dim, 0.0)).to(
        tl.float32
    )


def remember(
    qkv: Tensor,
    rows: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Store into keys and values [kv_head, cell, dim], and return the queries [N, head, dim]."""
    kv_heads, cells, dim = keys.shape
    count, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty(count, heads, dim)
    _remember[count, triton.cdiv(heads + kv_heads, _HEADS)](
        qkv, rows, query_norm, key_norm, epsilon, cos, sin, queries, keys, values, cells,
        heads, kv_heads, dim, _HEADS, triton.next_power_of_2(dim // 2), num_warps=2,
    )  # fmt: skip
    return queries
