"""A one-pass model's paths. A block of them draws its tokens, and keeps its filter in registers."""

import triton
import triton.language as tl
from torch import Tensor

from dualcast.kernels.paths_decode import advance, begin

_PATHS = 64


@triton.jit
def _climb(ladders, rows, marks, SIZE: tl.constexpr):
    """How many rungs of each path's row lie at or below its mark."""
    rungs = tl.load(ladders + rows[:, None] * SIZE + tl.arange(0, SIZE)[None, :])
    return tl.minimum(tl.sum((rungs <= marks[:, None]).to(tl.int32), 1), SIZE - 1)


@triton.jit(do_not_specialize=["steps", "patches"])
def _walk(
    bands, summaries, groups, marks, regimes, drift_classes, shapes, scales, starts, out,
    steps, patches, paths, unit, share, fast_rate, slow_rate, leverage,
    BANDS: tl.constexpr, RANKS: tl.constexpr, CLASSES: tl.constexpr, GROUPS: tl.constexpr,
    SHAPES: tl.constexpr, PATCH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    series, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_path = own < paths
    drift, persistence, ceiling, total, deviation, fast, slow = begin(starts, series, BLOCK)
    for patch in range(patches):
        place, draws = series * patches + patch, marks + 5 * patch * paths + own
        band = _climb(bands, place + 0 * own, tl.load(draws, is_path, 0), BANDS)
        code = band * RANKS + _climb(
            summaries, place * BANDS + band, tl.load(draws + paths, is_path, 0), RANKS
        )
        pair = CLASSES * tl.load(draws + 4 * paths, is_path, 0) + tl.load(drift_classes + code)
        group = _climb(
            groups, place * CLASSES * CLASSES + pair, tl.load(draws + 2 * paths, is_path, 0), GROUPS
        )
        shape = shapes + (group * SHAPES + tl.load(draws + 3 * paths, is_path, 0)) * PATCH
        mean, size = tl.load(regimes + 4 * code), unit * tl.load(regimes + 4 * code + 1)
        most = ceiling * tl.load(regimes + 4 * code + 3)
        for bar in range(tl.minimum(PATCH, steps - patch * PATCH)):
            step = series * steps + patch * PATCH + bar
            total, deviation, fast, slow = advance(
                mean + size * tl.load(shape + bar), most, tl.load(scales + step),
                total, deviation, fast, slow, drift, persistence, share, fast_rate, slow_rate, leverage,
            )  # fmt: skip
            tl.store(out + step * paths + own, total, is_path)


def walk(
    ladders: tuple[Tensor, ...],
    marks: Tensor,
    regimes: Tensor,
    drift_classes: Tensor,
    shapes: Tensor,
    unit: float,
    scales: Tensor,
    starts: Tensor,
    rates: tuple[float, ...],
) -> Tensor:
    """Returns [series, step, path]. All is named as in dualcast.ops.tables."""
    (series, steps), (patches, _, paths) = scales.shape, marks.shape
    out, classes = scales.new_empty(series, steps, paths), round(ladders[2].shape[2] ** 0.5)
    arrays = *ladders, marks, regimes, drift_classes, shapes, scales, starts
    _walk[series, triton.cdiv(paths, _PATHS)](
        *(own.contiguous() for own in arrays), out, steps, patches, paths, unit, *map(float, rates),
        *regimes.shape[:2], classes, *shapes.shape, _PATHS, num_warps=2, num_stages=1,
    )  # fmt: skip
    return out
