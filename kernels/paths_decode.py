"""Tokens to returns since the origin. A block of paths keeps its filter in registers through every step."""

import triton
import triton.language as tl
from torch import Tensor

_PATHS = 64


@triton.jit
def begin(starts, series, BLOCK: tl.constexpr):
    """A series' drift, persistence and ceiling, and its paths' totals, deviations and two means."""
    own, zeros = starts + 6 * series, tl.zeros((BLOCK,), tl.float32)
    deviation, fast, slow = zeros + tl.load(own + 2), zeros + tl.load(own + 3), zeros + tl.load(own + 4)
    return tl.load(own), tl.load(own + 1), tl.load(own + 5), zeros, deviation, fast, slow


@triton.jit
def advance(
    value, most, scale, total, deviation, fast, slow,
    drift, persistence, share, fast_rate, slow_rate, leverage,
):  # fmt: skip
    """One bar of a block of paths, as `Dynamics.totals` defines it."""
    shock = value * tl.minimum(tl.sqrt(1 - share + share * fast / slow), most)
    fast += fast_rate * (shock * (shock - leverage * tl.abs(shock)) - fast)
    slow += slow_rate * (shock * shock - slow)
    deviation = persistence * deviation + scale * shock
    return total + (drift + deviation), deviation, fast, slow


@triton.jit(do_not_specialize=["patches"])
def _decode(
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

    drift, persistence, ceiling, total, deviation, fast, slow = begin(starts, series, BLOCK)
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
        most = ceiling * tl.rsqrt(mean * mean + spread * spread)
        for bar in range(PATCH):
            total, deviation, fast, slow = advance(
                tl.sum(tl.where(bars == bar, values, 0.0), 1), most, tl.load(scales + place * PATCH + bar),
                total, deviation, fast, slow, drift, persistence, share, fast_rate, slow_rate, leverage,
            )  # fmt: skip
            tl.store(out + (place * PATCH + bar) * paths + own, total, is_path)


def decode(
    tokens: Tensor,
    regimes: Tensor,
    codebooks: Tensor,
    up: Tensor,
    down: Tensor,
    scales: Tensor,
    starts: Tensor,
    rates: tuple[float, ...],
) -> Tensor:
    """Returns [series, step, path]. All is contiguous, and named as in dualcast.ops.paths."""
    (series, patches, _, paths), (_, codes, latent) = tokens.shape, codebooks.shape
    out = scales.new_empty(*scales.shape, paths)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (latent, len(up)))
    _decode[series, triton.cdiv(paths, _PATHS)](
        tokens, regimes, codebooks, up, down, scales, starts, out, patches, paths, *map(float, rates),
        codes, latent, len(up), len(down), _PATHS, *blocks, num_warps=4, num_stages=1,
    )  # fmt: skip
    return out
