"""Frozen linear layers in int8, forwards and backwards, for training on a CPU that has no bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dualcast.ops.backends import buffer, native
from dualcast.ops.decoder_int8 import pack


class Packed:
    """A weight [out, in] in int8, called on float32 values [..., in]."""

    def __init__(self, weight: Tensor) -> None:
        self._projection, self._outputs = pack([weight]), len(weight)

    def __call__(self, values: Tensor) -> Tensor:
        rows = buffer(values.detach().flatten(0, -2))
        product = torch.from_numpy(native().int8_product(rows, self._projection, torch.get_num_threads()))
        return product[:, : self._outputs].unflatten(0, values.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Packed, transposed: Packed, values: Tensor) -> Tensor:
        context.transposed = transposed
        return weight(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed(gradient)


@contextmanager
def int8_linears(module: nn.Module) -> Iterator[None]:
    """Inside the block, the module's linear layers use int8 copies of their weights.

    They must be frozen and without bias, take float32, and have sizes that are multiples of ROTATION.
    """
    linears = [child for child in module.modules() if isinstance(child, nn.Linear)]
    for linear in linears:
        vars(linear)["forward"] = partial(_Product.apply, Packed(linear.weight), Packed(linear.weight.T))
    try:
        yield
    finally:
        for linear in linears:
            del vars(linear)["forward"]
