"""How an operator reaches its back end: the choice, and the checks that keep native code in its buffers.

Importing this does not import torch.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dualcast.distributed import ForkSafeLock
from dualcast.errors import BackendError, InputError

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

NAMES = ("torch", "cpp", "triton")

OPERATORS: dict[str, tuple[str, ...]] = {
    "rvq_encode": NAMES,
    "codebook_stats": NAMES,
    "afe_rebalance": NAMES,
    "codec": NAMES,
    "head_loss": ("torch", "triton"),
    "head_sample": NAMES,
    "decoder": NAMES,
    "paths": NAMES,
    # Always on the CPU. Its "torch" is a NumPy reference.
    "rewards": ("torch", "cpp"),
}

_FASTEST = {"cpu": "cpp", "cuda": "triton"}
_TORCH_EXTRA = (
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "sentence_transformers",
    "sentencex",
    "tensorboard",
)


def choose(operator: str, device: torch.device | str, backend: str | None = None) -> str:
    """The back end that runs `operator` on `device`.

    In order: `backend`; DUALCAST_BACKEND, if the operator has it; the fastest one installed.
    """
    offered = OPERATORS[operator]
    device = "cpu" if operator == "rewards" else device
    kind = str(device).partition(":")[0]
    if backend is None and (preferred := os.environ.get("DUALCAST_BACKEND", "").strip().lower()):
        if preferred not in NAMES:
            raise BackendError(f"DUALCAST_BACKEND is {preferred!r}; choose from {', '.join(NAMES)}")
        backend = preferred if preferred in offered else None
    if backend is None:
        fastest = _FASTEST.get(kind, "torch")
        return fastest if fastest in offered and obstacle(fastest, device) is None else "torch"
    if backend not in offered:
        raise BackendError(f"{operator} has no {backend!r} back end; choose from {', '.join(offered)}")
    if reason := obstacle(backend, device):
        raise BackendError(f"the {backend} back end cannot run {operator}: {reason}")
    return backend


def describe(device: torch.device | str) -> dict[str, str]:
    """The back end that each operator will use on `device`; C++ comes with its instruction set."""
    chosen = {operator: choose(operator, device) for operator in OPERATORS}
    return {op: f"cpp ({native().isa()})" if name == "cpp" else name for op, name in chosen.items()}


@cache
def native() -> ModuleType:
    """The C++ extension, which every forecast needs."""
    try:
        module = import_module("dualcast._C")
    except ImportError as error:
        raise BackendError(
            f"the C++ extension did not load ({error}); reinstall dualcast to build it"
        ) from error
    if isa := os.environ.get("DUALCAST_ISA", "").strip().lower():
        if isa not in module.supported_isas():
            raise BackendError(f"DUALCAST_ISA is {isa!r}; this CPU has {', '.join(module.supported_isas())}")
        module.set_isa(isa)
    return module


def thread_count() -> int:
    """Threads for a native call: torch's once it is imported, or else OMP_NUM_THREADS or the usable cores."""
    if of_torch := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(of_torch())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def needs_torch(purpose: str) -> Iterator[None]:
    """Around code that imports torch or its like, or as its decorator: a missing one says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _TORCH_EXTRA:
            raise
        raise BackendError(f"{purpose} needs {package}: pip install 'dualcast[torch]'") from error


@contextmanager
def beside_torch() -> Iterator[None]:
    """Around code that mixes the decoder with torch's parallel operators, so that both use its threads."""
    with native().BesideTorch():
        yield


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def is_since_ampere(device: torch.device | str) -> bool:
    """Whether this GPU has bfloat16, and is one that Triton supports."""
    import torch

    return torch.cuda.get_device_capability(device)[0] >= 8


def obstacle(backend: str, device: torch.device | str) -> str | None:
    """Why `backend` cannot run on this device, or None if it can."""
    device_type = str(device).partition(":")[0]
    if backend == "cpp" and device_type != "cpu":
        return f"it runs on the CPU, and the tensors are on {device_type}"
    if backend == "triton":
        if not _has_triton():
            return "triton is not installed"
        if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return f"it needs a CUDA device, and the tensors are on {device_type}"
        if device_type == "cuda" and not is_since_ampere(device):
            return "it needs a GPU of compute capability 8.0 or more"
        if device_type == "cuda" and import_module("torch").version.hip:
            return "its float32 products need an NVIDIA GPU, and this torch is built for ROCm"
    return None


def check_shapes(known: Mapping[str, int] | None = None, /, **arguments: tuple[Tensor, str]) -> None:
    """Check tensors against one letter per axis, as in `codes=(codes, "NL")`, and that they share a device.

    Only the axis N may be empty. `known` fixes the sizes of some axes.
    """
    sizes = dict(known or {})
    device = None
    for name, (tensor, axes) in arguments.items():
        fits = tensor.ndim == len(axes) and all(
            sizes.setdefault(axis, size) == size and (size > 0 or axis == "N")
            for axis, size in zip(axes, tensor.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join(f"{axis}={sizes[axis]}" if sizes.get(axis) else axis for axis in axes)
            raise InputError(f"{name} must have shape [{wanted}] and not be empty; got {list(tensor.shape)}")
        device = device or tensor.device
        if tensor.device != device:
            raise InputError(f"{name} is on {tensor.device}, but {next(iter(arguments))} is on {device}")


def check_indices(name: str, indices: Tensor, size: int) -> None:
    """Check that `indices` are int64 in [0, size). On a GPU this waits for the device."""
    import torch

    if indices.dtype != torch.int64:
        raise InputError(f"{name} must be int64; got {indices.dtype}")
    if indices.numel():
        lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
        if lowest < 0 or highest >= size:
            raise InputError(f"{name} must lie in 0..{size - 1}; got {lowest}..{highest}")


def check_finite(**arguments: Tensor) -> None:
    """Check that no value is NaN or infinite. On a GPU this waits for the device."""
    for name, tensor in arguments.items():
        if not math.isfinite(tensor.sum().item()):
            raise InputError(f"{name} must be finite in float32")


def product_dtype(left: Tensor, right: Tensor) -> torch.dtype:
    """What a Triton matrix product reads. Triton's interpreter gets bfloat16 arithmetic wrong."""
    import torch

    narrow = left.is_cuda and left.dtype == right.dtype and left.dtype in (torch.bfloat16, torch.float16)
    return left.dtype if narrow else torch.float32


def dense(tensor: Tensor) -> Tensor:
    """Contiguous float32, outside autograd."""
    return tensor.detach().float().contiguous()


def buffer(tensor: Tensor) -> np.ndarray:
    """A CPU tensor as the extension takes it. Contiguous memory is shared, not copied."""
    return tensor.detach().contiguous().numpy()


class _OneBlasThread:
    """BLAS's own threads spin between small products: on busy cores, risk took ten times as long.
    Their number also changes a product's last bits.

    The limit is the whole process's, so the last caller to leave lifts it. threadpoolctl lets only the thread
    that set a limit lift it, so a thread of its own does both. A child that is forked meanwhile keeps it.
    """

    def __init__(self) -> None:
        self._lock, self._users = ForkSafeLock(), 0

    @cached_property
    def _libraries(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._keeper = ThreadPoolExecutor(1)
                self._limit = self._keeper.submit(self._libraries.limit, limits=1).result()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                with self._keeper:
                    self._keeper.submit(self._limit.restore_original_limits).result()


ONE_BLAS_THREAD = _OneBlasThread()
