"""Each kernel's launcher in plain torch. Tests hold kernels to these, and the stand-in device runs them."""

from types import SimpleNamespace

import torch
from torch.nn import functional as F

from dualcast.ops import decoder, forecast_torch, head, paths, rvq
from dualcast.ops.dynamics import Dynamics, VolatilityFilter


def linear(inputs, weight, update=None, squares=None, epsilon=0.0, gated=False, states=None, gain=None):
    assert len(inputs) <= 32 and inputs.dtype == weight.dtype
    sums = inputs.float() @ weight.float().T
    if update:
        sums += (inputs @ update.down.T).float() @ update.up.float().T
    if squares is not None:
        sums *= (squares.sum(1, keepdim=True) / inputs.shape[1] + epsilon).rsqrt()
    if states is None:
        return (decoder.swiglu(sums) if gated else sums).to(inputs.dtype), None
    squares = F.pad(states.add_(sums), (0, -len(weight) % 32)).square().unflatten(1, (-1, 32)).sum(2)
    return (states * gain).to(inputs.dtype), squares


def rms_norm(states, weight, epsilon, added=None):
    return decoder.rms_norm(states if added is None else states.add_(added), weight, epsilon)


def remember(qkv, rows, query_norm, key_norm, epsilon, cos, sin, keys, values):
    layer = decoder.Layer(*[None] * 8)._replace(query_norm=query_norm, key_norm=key_norm)
    weights = decoder.Weights([], None, cos, sin, len(keys), epsilon)
    return decoder.remember(qkv, rows, layer, weights, keys, values).contiguous()


def attend(queries, rows, keys, values, longest, prompts):
    assert (rows[:, 1] + rows[:, 3]).max() < longest and not (prompts and rows[:, 1].any())
    used = int((rows[:, 2] + rows[:, 3]).max()) + 1
    return decoder.attend(queries, rows, keys[:, :used], values[:, :used]).contiguous()


def pick(distributions, uniforms, order, points, *likeness):
    tables = paths.DecodingTables(None, points, None, None, None, order, None, None, likeness)
    return paths._tokens(tables, paths.Distributions(*distributions), uniforms, "torch")


def decode(tokens, regimes, codebooks, up, down, scales, starts, rates):
    tables = paths.DecodingTables(regimes, None, codebooks, up, down, None, None, None, None)
    return paths._decode(tables, tokens, Dynamics(scales, starts, VolatilityFilter(*rates)), "torch")


def walk(ladders, marks, regimes, drift_classes, shapes, unit, scales, starts, rates):
    tables = SimpleNamespace(regimes=regimes, drift_classes=drift_classes, shapes=shapes)
    return forecast_torch._walk(
        tables, ladders, marks.long(), Dynamics(scales, starts, VolatilityFilter(*rates))
    )


def head_logits(hidden, weight, bias):
    return F.linear(hidden.float(), weight.float(), bias.float())


def head_draw(values, uniforms):
    values.copy_(values.softmax(1))
    if uniforms is None:
        return values.argmax(1)
    return (values.cumsum(1) <= uniforms[:, None]).sum(1).clamp_max(values.shape[1] - 1)


def head_grouped(inputs, matrices, order, bounds, out):
    for matrix, rows in zip(matrices, order.tensor_split(bounds[1:]), strict=False):
        out[rows] = (inputs[rows].float() @ matrix.float()).to(out.dtype)


def head_nats(values, bias, types, targets, ignore):
    logits, scored = values + bias[types], targets != head.IGNORE
    slopes = logits.softmax(1) - F.one_hot(targets.clamp_min(0), values.shape[1])
    values.copy_(slopes.where(scored[:, None], 0))
    return F.cross_entropy(logits, targets, reduction="none")


def head_outer(slopes, hidden, order, bounds):
    return torch.stack([slopes[rows].T @ hidden[rows] for rows in order.tensor_split(bounds[1:])[:-1]])


def afe_assign(points, families, centres, starts):
    owners = torch.searchsorted(starts, torch.arange(len(centres)), right=True) - 1
    nearest = torch.cdist(points, centres).masked_fill(families[:, None] != owners, torch.inf).argmin(1)
    return nearest.bincount(minlength=len(centres)).int(), torch.zeros_like(centres).index_add_(
        0, nearest, points
    )


TWINS = {
    ("afe_assign", "afe_assign"): afe_assign,
    ("decoder_attention", "attend"): attend,
    ("decoder_linear", "linear"): linear,
    ("decoder_norm", "rms_norm"): rms_norm,
    ("decoder_rotary", "remember"): remember,
    ("decoder_swiglu", "swiglu"): decoder.swiglu,
    ("head_draw", "head_draw"): head_draw,
    ("head_grouped", "head_grouped"): head_grouped,
    ("head_logits", "head_logits"): head_logits,
    ("head_nats", "head_nats"): head_nats,
    ("head_outer", "head_outer"): head_outer,
    ("paths_pick", "pick"): pick,
    ("paths_decode", "decode"): decode,
    ("forecast_walk", "walk"): walk,
    ("rvq_search", "rvq_search"): rvq._search_reference,
    ("rvq_stats", "rvq_stats"): rvq._stats_reference,
}
"""By the kernel's module and its launcher's name."""
