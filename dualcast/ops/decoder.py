"""Llama and Qwen3 layers over a static cache: the torch reference.

The cache is a flat run of cells, one per token. A call takes any mixture of tokens, each described by a row
of four int32: (prefix_start, prefix_length, own_start, own_length). The token attends to the prefix's cells,
to `own_length` earlier cells from `own_start`, and to itself, and is stored in the cell after those. So a
history is stored once however many trajectories follow it, and series of unequal lengths need no padding.
Segments start at multiples of SEGMENT, and a token comes after the tokens that it attends to.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.ops import decoder_int8

SEGMENT = decoder_int8.SEGMENT
_SCORED_AT_ONCE = 2**23
"""Pairs of a token and a cell. For 32 heads their float32 scores take 1 GB."""


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    qkv_update: tuple[Tensor, Tensor] | None = None
    """An adapter's factors (down, up), whose product adds to the weight; likewise `out_update`. Here `up` is
    block diagonal, with a third of the rank for each of the queries, the keys and the values."""
    out_update: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    final_norm: Tensor
    cos: Tensor
    """[position, head_dim] in float32, as is `sin`."""
    sin: Tensor
    kv_heads: int
    epsilon: float

    def cache_shape(self, cells: int) -> tuple[int, ...]:
        """Keys and values: [2, layer, kv_head, cell, head_dim]."""
        return 2, len(self.layers), self.kv_heads, cells, self.cos.shape[1]


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (F.rms_norm(states.float(), weight.shape, eps=epsilon) * weight).to(weight.dtype)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs [N, in] times weight [out, in]. A quantised layer is called."""
    return weight(inputs) if callable(weight) else F.linear(inputs, weight)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def remember(
    qkv: Tensor, rows: Tensor, layer: Layer, weights: Weights, keys: Tensor, values: Tensor
) -> Tensor:
    """Normalise and rotate, store the keys and values, and return the queries [N, head, head_dim]."""
    heads = qkv.unflatten(1, (-1, keys.shape[-1]))
    query, key, value = heads.split([heads.shape[1] - 2 * len(keys), len(keys), len(keys)], 1)
    if layer.query_norm is not None and layer.key_norm is not None:
        query = rms_norm(query, layer.query_norm, weights.epsilon)
        key = rms_norm(key, layer.key_norm, weights.epsilon)
    position, cell = rows[:, 1] + rows[:, 3], rows[:, 2] + rows[:, 3]
    cos, sin = weights.cos[position, None], weights.sin[position, None]

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)

    keys[:, cell] = rotate(key).transpose(0, 1)
    values[:, cell] = value.transpose(0, 1)
    return rotate(query)


def attend(queries: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """[N, head * head_dim]. The reference scores every cell and masks, so give it a small cache."""
    if len(rows) > (size := max(_SCORED_AT_ONCE // keys.shape[1], 1)):
        parts = zip(queries.split(size), rows.split(size), strict=True)
        return torch.cat([attend(*part, keys, values) for part in parts])
    prefix_start, prefix_length, own_start, own_length = rows.T[..., None]
    cell = torch.arange(keys.shape[1], device=keys.device)
    seen = (cell >= prefix_start) & (cell < prefix_start + prefix_length)
    seen |= (cell >= own_start) & (cell <= own_start + own_length)
    mixed = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], seen, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1)


def run_layers(embeddings: Tensor, rows: Tensor, weights: Weights, cache: Tensor) -> Tensor:
    """The final states [N, width] of embeddings [N, width]. The residual stream stays in float32."""

    def add_update(outputs: Tensor, inputs: Tensor, update: tuple[Tensor, Tensor] | None) -> Tensor:
        return outputs if update is None else outputs.add_(linear(linear(inputs, update[0]), update[1]))

    states = embeddings.to(torch.float32, copy=True)
    for layer, keys, values in zip(weights.layers, *cache, strict=True):
        normed = rms_norm(states, layer.attention_norm, weights.epsilon)
        qkv = add_update(linear(normed, layer.qkv), normed, layer.qkv_update)
        mixed = attend(remember(qkv, rows, layer, weights, keys, values), rows, keys, values)
        add_update(states.add_(linear(mixed, layer.out)), mixed, layer.out_update)
        gate_up = linear(rms_norm(states, layer.mlp_norm, weights.epsilon), layer.gate_up)
        states += linear(swiglu(gate_up), layer.down)
    return rms_norm(states, weights.final_norm, weights.epsilon)


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    """A small float32 product, inputs [N, in] by weight [out, in]. On a CPU, no row affects another."""
    if inputs.is_cuda:
        return F.linear(inputs.float(), weight)
    # A matrix product sums in an order that depends on N; a sum over the last axis does not.
    return (inputs[:, None] * weight).sum(-1)
