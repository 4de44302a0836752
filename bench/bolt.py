"""Chronos-Bolt-tiny, the fastest pretrained peer: in torch, and under OpenVINO at its best settings."""

import os
import timeit
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT, BATCH = 256, 64

Forecast = Callable[[np.ndarray], np.ndarray]
"""From closes [series, CONTEXT] to deciles [series, 64, 9]."""


@cache
def _pipeline(dtype: torch.dtype) -> Any:
    chronos = pytest.importorskip("chronos")
    return chronos.BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny", dtype=dtype)


def in_torch(dtype: torch.dtype | None = None) -> Forecast:
    pipeline = _pipeline(
        dtype or (torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32)
    )
    return lambda closes: pipeline.predict(torch.from_numpy(closes), 64).mT.numpy()


class _Unmasked(nn.Module):
    """The model for whole histories of one length, with nothing left in it for missing values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.patch = model, model.chronos_config.input_patch_size
        positions = CONTEXT // self.patch + 1
        self.bias = model.encoder.block[0].layer[0].SelfAttention.compute_bias(positions, positions).detach()

    def forward(self, closes: Tensor) -> Tensor:
        model, mean = self.model, closes.mean(1, keepdim=True)
        scale = (closes - mean).square().mean(1, keepdim=True).sqrt()
        patches = ((closes - mean) / scale).unflatten(1, (-1, self.patch))
        special = model.shared.weight.expand(closes.shape[0], -1, -1)
        past = model.input_patch_embedding(torch.cat([patches, torch.ones_like(patches)], 2))
        past, state = torch.cat([past, special[:, 1:]], 1), special[:, :1]
        for own, wide in (block.layer for block in model.encoder.block):
            normed = own.layer_norm(past)
            past = wide(past + _attend(own.SelfAttention, normed, normed, self.bias))
        past = model.encoder.final_layer_norm(past)
        for own, cross, wide in (block.layer for block in model.decoder.block):
            # The decoder has one position, which can attend only to itself.
            state = state + own.SelfAttention.o(own.SelfAttention.v(own.layer_norm(state)))
            state = wide(state + _attend(cross.EncDecAttention, cross.layer_norm(state), past, None))
        scaled = model.output_patch_embedding(model.decoder.final_layer_norm(state))[:, 0]
        return (scaled * scale + mean).unflatten(1, (model.num_quantiles, -1))


def _attend(attention: Any, asking: Tensor, seen: Tensor, bias: Tensor | None) -> Tensor:
    parts = attention.q(asking), attention.k(seen), attention.v(seen)
    heads = (part.unflatten(2, (attention.n_heads, -1)).transpose(1, 2) for part in parts)
    return attention.o(F.scaled_dot_product_attention(*heads, bias, scale=1.0).transpose(1, 2).flatten(2))


def under_openvino(closes: np.ndarray, threads: int, int8: bool) -> tuple[Forecast, str]:
    """The fastest way to forecast arrays like `closes`, and its settings in words.

    The shape is static, and OpenVINO takes the best float type that the processor has. A lone series has one
    stream. Batches are also tried with a stream for each thread.
    """
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    ov, size = pytest.importorskip("openvino"), min(len(closes), BATCH)
    with torch.no_grad():
        example = torch.from_numpy(closes[:size])
        model = ov.convert_model(
            _Unmasked(_pipeline(torch.float32).model).eval(), example_input=example, input=[example.shape]
        )
    if int8:
        _quantise(ov, model)
    ways = {}
    streams = {"latency": 1, "throughput": threads} if len(closes) > size else {"latency": 1}
    for (hint, count), used in product(streams.items(), {threads, 1} if size == 1 else [threads]):
        settings = {"PERFORMANCE_HINT": hint.upper(), "NUM_STREAMS": count, "INFERENCE_NUM_THREADS": used}
        if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        # Without this, it leaves idle a thread that shares its core with another.
        compiled = ov.Core().compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
        requests = [compiled.create_infer_request() for _ in range(len(closes) // size)]
        kind = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        name = f"{kind}, {'one thread, ' * (used < threads)}{hint}"
        ways[name] = partial(_in_turn if count == 1 else _at_once, requests)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _, name in product(range(2), ways):
        seconds[name] += timeit.repeat(partial(ways[name], closes), number=1, repeat=30 if size == 1 else 2)
    best = min(ways, key=lambda name: np.median(seconds[name]))
    return ways[best], best


def _quantise(ov: Any, model: Any) -> None:
    """Weights in eight bits with a scale for each row. OpenVINO then quantises the activations as it runs."""
    ops = ov.opset13
    for node in model.get_ops():
        if node.get_type_name() == "MatMul" and node.input_value(1).get_node().get_type_name() == "Constant":
            weight = node.input_value(1).get_node().data
            scale = np.abs(weight).max(1, keepdims=True) / 127
            codes, zero = np.round(weight / scale + 128), np.full_like(scale, 128)
            codes, zero = (
                ops.convert(ops.constant(own.astype(np.uint8)), np.float32) for own in (codes, zero)
            )
            node.input(1).replace_source_output(ops.multiply(ops.subtract(codes, zero), scale).output(0))


def _in_turn(requests: list[Any], closes: np.ndarray) -> np.ndarray:
    parts = closes.reshape(len(requests), -1, CONTEXT)
    results = [
        request.infer(part, share_inputs=True, share_outputs=True)[0]
        for request, part in zip(requests, parts, strict=True)
    ]
    return np.concatenate(results).swapaxes(1, 2)


def _at_once(requests: list[Any], closes: np.ndarray) -> np.ndarray:
    for request, part in zip(requests, closes.reshape(len(requests), -1, CONTEXT), strict=True):
        request.start_async(part, share_inputs=True)
    for request in requests:
        request.wait()
    return np.concatenate([request.get_output_tensor().data for request in requests]).swapaxes(1, 2)
