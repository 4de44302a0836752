"""The decoder's int8 products alone, on tensors: for a text head, and for training on a CPU."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from dualcast.ops.backends import buffer, dense, native, thread_count
from dualcast.ops.decoder_int8 import pack


class Packed:
    """A weight [out, in] in int8, called on float32 values [..., in]."""

    def __init__(self, weight: Tensor) -> None:
        self._projection, self._outputs = pack([[buffer(dense(weight))]]), len(weight)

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
