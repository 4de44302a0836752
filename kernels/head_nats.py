"""Cross-entropy and its gradient in one pass over the logits, one row per program."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _head_nats(
    values, bias, types, targets, nats,
    KINDS: tl.constexpr, SIZE: tl.constexpr, IGNORE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, tokens = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    kind, target = tl.load(types + row), tl.load(targets + row)
    scored = (kind >= 0) & (kind < KINDS) & (target >= 0) & (target < SIZE)
    present = tokens < tl.where(scored, SIZE, 0)
    logits = tl.load(values + row * SIZE + tokens, present, other=0.0)
    logits += tl.load(bias + kind * SIZE + tokens, present, other=0.0).to(tl.float32)
    logits = tl.where(tokens < SIZE, logits, float("-inf"))
    logits -= tl.max(logits)
    powers = tl.exp(logits)
    total = tl.sum(powers)
    loss = tl.log(total) - tl.sum(tl.where(tokens == target, logits, 0.0))
    tl.store(nats + row, tl.where(scored, loss, tl.where(target == IGNORE, 0.0, float("nan"))))
    slopes = powers / total - (tokens == target).to(tl.float32)
    tl.store(values + row * SIZE + tokens, tl.where(present, slopes, 0.0), tokens < SIZE)


def head_nats(values: Tensor, bias: Tensor, types: Tensor, targets: Tensor, ignore: int) -> Tensor:
    """Nats [N] of the logits `values + bias[types]`. Overwrites values [N, K] with each row's gradient."""
    kinds, size = bias.shape
    nats = values.new_empty(len(values))
    _head_nats[(len(values),)](
        values, bias, types, targets, nats, kinds, size, ignore, triton.next_power_of_2(size)
    )
    return nats
