"""silu(gate) * up, on the output of the fused projection."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _swiglu(gate_up, out, INNER: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * INNER + dims, dims < INNER, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * INNER + dims, dims < INNER, other=0.0).to(tl.float32)
    tl.store(out + row * INNER + dims, gate * tl.sigmoid(gate) * up, dims < INNER)


def swiglu(gate_up: Tensor) -> Tensor:
    """[N, inner] from contiguous [N, 2 * inner]."""
    count, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(count, inner)
    _swiglu[count, triton.cdiv(inner, _BLOCK)](gate_up, out, inner, _BLOCK)
    return out
