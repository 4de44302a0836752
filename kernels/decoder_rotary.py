"""Qwen3's query and key norms, the rotary embedding and the write to the cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["cells"])
def _remember(
    qkv, rows, query_norm, key_norm, epsilon, cos, sin, queries, keys, values, cells,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    earlier = tl.load(rows + 4 * row + 3)
    position, cell = tl.load(rows + 4 * row + 1) + earlier, tl.load(rows + 4 * row + 2) + earlier
    dims = tl.arange(0, BLOCK)
    inside, partners = dims < DIM, (dims + DIM // 2) % DIM
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, inside, 0.0).to(tl.float32)
    partner = tl.load(source + partners, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x) / DIM + epsilon)
        gain = query_norm if head < HEADS else key_norm
        x *= scale * tl.load(gain + dims, inside, 0.0).to(tl.float32)
        partner *= scale * tl.load(gain + partners, inside, 0.0).to(tl.float32)
    turned = tl.where(dims < DIM // 2, -partner, partner)
    angle = position * DIM + dims
    x = x * tl.load(cos + angle, inside, 0.0) + turned * tl.load(sin + angle, inside, 0.0)
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, x, inside)
    else:
        slot = ((head - HEADS) * cells + cell) * DIM + dims
        tl.store(keys + slot, x, inside)
        tl.store(values + slot, tl.load(source + KV_HEADS * DIM + dims, inside, 0.0), inside)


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
    _remember[count, heads + kv_heads](
        qkv, rows, query_norm, key_norm, epsilon, cos, sin, queries, keys, values, cells,
        heads, kv_heads, dim, triton.next_power_of_2(dim), num_warps=1,
    )  # fmt: skip
    return queries
