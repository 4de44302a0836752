"""What the benchmarks run on. Importing this does not import torch."""

import hashlib
import platform
import re
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from dualcast import __version__
from dualcast.ops import backends

T = TypeVar("T")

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


def is_gpu(device: Any) -> bool:
    return str(device).startswith("cuda")


def hardware(device: Any) -> str:
    if is_gpu(device):
        return str(import_module("torch").cuda.get_device_name(device))
    return f"{_processor()}, {backends.native().isa()}, {backends.thread_count()}-thread"


@cache
def versions() -> dict[str, str]:
    installed = {found.name.replace("_", "-"): found.version for found in distributions()}
    libraries = {name: installed[name] for name in sorted(_PACKAGES & installed.keys())}
    return {"dualcast": __version__, "python": platform.python_version(), **libraries}


def settle() -> None:
    """Wait, for a second at most, until no thread of this process is spinning in a library's pool."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def wait_for(device: Any) -> None:
    if is_gpu(device):
        import_module("torch").cuda.synchronize(device)


def timed(function: Callable[[], T], count: int, device: Any) -> tuple[list[float], T]:
    """The seconds of each of `count` calls, until the device has finished too, and the last result."""
    seconds, on_gpu = [], is_gpu(device)
    for _ in range(count):
        start = time.perf_counter()
        result = function()
        if on_gpu:
            wait_for(device)
        seconds.append(time.perf_counter() - start)
    return seconds, result


def yardstick() -> tuple[float, float]:
    """The CPU seconds of some fixed work on each of our threads, and their share of the time that passed."""
    threads = [Thread(target=_fixed_work) for _ in range(backends.thread_count())]
    start, used = time.perf_counter(), time.process_time()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seconds = (time.process_time() - used) / len(threads)
    return seconds, min(seconds / (time.perf_counter() - start), 1.0)


def _fixed_work() -> None:
    # It needs neither the GIL nor memory, and outlasts several of the scheduler's time slices.
    hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    # Virtual machines often give only a brand as the name.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
