"""Tokens to returns since the origin. A block of paths keeps its echo in registers through every step."""

import triton
import triton.language as tl
from torch import Tensor

_PATHS = 64


@triton.jit(do_not_specialize=["patches"])
def _spell(
    tokens, regimes, codebooks, up, down, scales, starts, out, patches, paths,
    share, fast_rate, slow_rate, leverage,
    CODES: tl.constexpr, LATENT: tl.constexpr, HIDDEN: tl.constexpr, PATCH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    series, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dims, units, bars = tl.arange(0, BLOCK_L), tl.arange(0, BLOCK_H), tl.arange(0, PATCH)[None, :]
    is_path, is_dim, is_unit = own < paths, dims < LATENT, units < HIDDEN
    widen = tl.load(
        up + units[None, :] * (LATENT + 1) + dims[:, None], is_dim[:, None] & is_unit[None, :], 0.0
    )
    bias = tl.load(up + units * (LATENT + 1) + LATENT, is_unit, 0.0)[None, :]
    down += bars * (LATENT + 1 + HIDDEN)
    direct, offset = tl.load(down + dims[:, None], is_dim[:, None], 0.0), tl.load(down + LATENT)
    correction = tl.load(down + LATENT + 1 + units[:, None], is_unit[:, None], 0.0)

    starts += 6 * series
    drift, persistence, total = tl.load(starts), tl.load(starts + 1), tl.zeros((BLOCK,), tl.float32)
    deviation, fast, slow = (
        total + tl.load(starts + 2),
        total + tl.load(starts + 3),
        total + tl.load(starts + 4),
    )
    for patch in range(patches):
        place = series * patches + patch
        latents = tl.zeros((BLOCK, BLOCK_L), tl.float32)
        for level in tl.static_range(3):
            codes = level * CODES + tl.load(tokens + (4 * place + 1 + level) * paths + own, is_path, 0)
            latents += tl.load(codebooks + codes[:, None] * LATENT + dims[None, :], is_dim[None, :], 0.0)
        hidden = tl.maximum(tl.dot(latents, widen, input_precision="tf32x3") + bias, 0.0)
        shapes = tl.dot(latents, direct, input_precision="tf32x3") + offset
        shapes = tl.dot(hidden, correction, shapes, input_precision="tf32x3")
        summaries = regimes + 2 * tl.load(tokens + 4 * place * paths + own, is_path, 0)
        size = tl.load(summaries + 1) * tl.rsqrt(tl.sum(shapes * shapes, 1) / PATCH + 1e-8)
        mean, spread = tl.load(summaries), tl.load(summaries + 1)
        values = mean[:, None] + size[:, None] * shapes
        most = tl.load(starts + 5) * tl.rsqrt(mean * mean + spread * spread)
        for bar in range(PATCH):
            factor = tl.minimum(tl.sqrt(1 - share + share * fast / slow), most)
            shock = tl.sum(tl.where(bars == bar, values, 0.0), 1) * factor
            fast += fast_rate * (shock * shock - leverage * shock * tl.abs(shock) - fast)
            slow += slow_rate * (shock * shock - slow)
            deviation = persistence * deviation + tl.load(scales + place * PATCH + bar) * shock
            total += drift + deviation
            tl.store(out + (place * PATCH + bar) * paths + own, total, is_path)


def spell(
    tokens: Tensor,
    regimes: Tensor,
    codebooks: Tensor,
    up: Tensor,
    down: Tensor,
    scales: Tensor,
    starts: Tensor,
    echo: tuple[float, ...],
) -> Tensor:
    """Returns [series, step, path]. All is contiguous, and named as in dualcast.ops.paths."""
    (series, patches, _, paths), (_, codes, latent) = tokens.shape, codebooks.shape
    out = scales.new_empty(*scales.shape, paths)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (latent, len(up)))
    _spell[series, triton.cdiv(paths, _PATHS)](
        tokens, regimes, codebooks, up, down, scales, starts, out, patches, paths, *map(float, echo),
        codes, latent, len(up), len(down), _PATHS, *blocks, num_warps=4, num_stages=1,
    )  # fmt: skip
    return out
