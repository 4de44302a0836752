"""What the benchmarks run on, and how fast it can go."""

import platform
import re
import time
import timeit
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

import dualcast
from dualcast.ops import backends

_PACKAGES = {
    "torch",
    "triton",
    "transformers",
    "numpy",
    "scipy",
    "faiss-cpu",
    "chronos-forecasting",
    "openvino",
    "scivol",
    "arch",
    "pandas",
}


class Limit(NamedTuple):
    per_second: float
    label: str


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor()}, {backends.native().isa()}, {torch.get_num_threads()}-thread"


@cache
def versions() -> dict[str, str]:
    installed = {found.name.replace("_", "-"): found.version for found in distributions()}
    libraries = {name: installed[name] for name in sorted(_PACKAGES & installed.keys())}
    return {"dualcast": dualcast.__version__, "python": platform.python_version(), **libraries}


def settle() -> None:
    """Wait, for a second at most, until no thread of this process is spinning in a library's pool."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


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


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    # Virtual machines often give only a brand as the name.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
