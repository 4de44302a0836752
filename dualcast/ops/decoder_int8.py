"""The decoder's layers in C++ with int8 weights and activations, and their products alone for training.

Inputs are first mixed in blocks by a Hadamard matrix, and the weights by its inverse. The product is
unchanged, but a few huge channels no longer use up the range of a row's scale.
"""

import copy
import math
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dualcast.ops.backends import buffer, choose, dense, native, thread_count
from dualcast.ops.decoder import Weights

PANEL, ROTATION = 48, 64  # As in csrc/decoder.h.


def gains_from_int8(device: torch.device) -> bool:
    """The portable loops are there to check the others; torch's own kernels beat them."""
    return choose("decoder", device) == "cpp" and native().isa() != "portable"


class Int8Layers:
    def __init__(self, weights: Weights) -> None:
        layers = weights.layers
        self._weights = weights
        self._final_norm = buffer(dense(weights.final_norm))
        self._angles = buffer(weights.cos), buffer(weights.sin)
        self._projections = [
            pack([getattr(layer, name) for layer in layers]) for name in ("qkv", "out", "gate_up", "down")
        ]
        self._norms = [
            None if norms[0] is None else buffer(torch.stack(norms).float())
            for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")
            for norms in [[getattr(layer, name) for layer in layers]]
        ]

    def adapted(self, weights: Weights) -> Self:
        """A copy whose attention weights include the updates in `weights`. The rest is shared."""
        other = copy.copy(self)
        qkv = pack([_updated(layer.qkv, layer.qkv_update) for layer in weights.layers])
        out = pack([_updated(layer.out, layer.out_update) for layer in weights.layers])
        other._projections = [qkv, out, *self._projections[2:]]
        return other

    def new_cache(self, cells: int) -> Tensor:
        return torch.from_numpy(_aligned(self._weights.cache_shape(cells), np.float32))

    def __call__(
        self, embeddings: Tensor, rows: Tensor, cache: Tensor, wanted: Tensor | None = None
    ) -> Tensor:
        """As `run_layers`, except that the order of the keys inside the cache is the kernel's own.

        In the last layer, the rows that are not `wanted` get only their keys and values.
        """
        chosen = None if wanted is None else wanted.numpy()
        arrays = buffer(embeddings.float()), buffer(rows), chosen, *cache.numpy()
        weights = self._projections, self._norms, self._final_norm, *self._angles, self._weights.epsilon
        return torch.from_numpy(native().decoder_layers(*arrays, *weights, thread_count()))


def _updated(weight: Tensor, update: tuple[Tensor, Tensor] | None) -> Tensor:
    return weight if update is None else torch.addmm(weight.float(), update[1].float(), update[0].float())


def _aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that start on a cache line. NumPy, unlike torch, asks the kernel for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def pack(matrices: list[Tensor]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One projection of every layer as panels, a scale per output, and each output's sum."""
    outputs, inputs = matrices[0].shape
    count = -(-outputs // PANEL)
    panels = _aligned((len(matrices), count, inputs // 4, PANEL, 4), np.int8)
    scales = torch.empty(len(matrices), count * PANEL)
    sums = torch.empty(len(matrices), count * PANEL, dtype=torch.int32)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < ROTATION:
        hadamard = torch.kron(hadamard, torch.tensor([[0.5, 0.5], [0.5, -0.5]]))
    for index, matrix in enumerate(matrices):
        padded = F.pad(matrix, (0, 0, 0, count * PANEL - outputs)).float().contiguous()
        mixed = (padded.view(-1, ROTATION) @ hadamard).view(-1, inputs)
        scales[index] = torch.maximum(mixed.amax(1), -mixed.amin(1)).clamp_min(1e-30) / 127
        sums[index] = mixed.div_(scales[index, :, None]).round_().sum(1)
        fours = mixed.to(torch.int8).view(torch.int32).view(count, PANEL, -1)
        torch.from_numpy(panels[index]).view(torch.int32)[..., 0] = fours.mT
    return panels, scales.numpy(), sums.numpy()


class Packed:
    """A weight [out, in] in int8, called on float32 values [..., in]."""

    def __init__(self, weight: Tensor) -> None:
        self._projection, self._outputs = pack([weight]), len(weight)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes.

    def __call__(self, values: Tensor) -> Tensor:
        rows = buffer(values.detach().flatten(0, -2))
        product = torch.from_numpy(native().int8_product(rows, self._projection, thread_count()))
        return product[:, : self._outputs].unflatten(0, values.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Packed, transposed: Packed, values: Tensor) -> Tensor:
        context.transposed = transposed
        return weight(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed(gradient)


def in_int8(module: nn.Module) -> nn.Module:
    """Make the module's linear layers use int8 copies of their weights.

    They must be frozen and without bias, take float32, and have sizes that are multiples of ROTATION.
    """
    for linear in module.modules():
        if isinstance(linear, nn.Linear):
            vars(linear)["forward"] = partial(_Product.apply, Packed(linear.weight), Packed(linear.weight.T))
    return module
