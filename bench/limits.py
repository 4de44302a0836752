"""How fast the machine can go."""

import timeit
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dualcast.bench.machine import wait_for


class Limit(NamedTuple):
    per_second: float
    label: str


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, toy: bool) -> Limit:
    """The best rate among the matrix libraries at hand. On AMD processors torch's default is not the best."""
    size = 128 if toy else 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    products = [lambda: matrix @ matrix]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = matrix.to_mkldnn()
        products.append(lambda: F.linear(packed, packed))
    rate = 2 * size**3 / min(_best_seconds(product, device) for product in products)
    name = "sgemm" if dtype == torch.float32 else f"{str(dtype).removeprefix('torch.')} gemm"
    return Limit(rate, name)


@cache
def bandwidth(device: torch.device, toy: bool) -> Limit:
    """The rate of reading a buffer far larger than any cache."""
    values = torch.ones(2**16 if toy else 2**28, device=device)
    rate = values.nbytes / _best_seconds(values.sum, device)
    return Limit(rate, "bandwidth")


def _best_seconds(function: Callable[[], object], device: torch.device) -> float:
    return min(timeit.repeat(lambda: (function(), wait_for(device)), number=1, repeat=5))
