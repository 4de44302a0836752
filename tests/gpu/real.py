"""A real GPU behind the stand-in's interface, so that the same tests hold it to the same budgets."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

LAST = f"cuda:{(torch.cuda.device_count() or 2) - 1}"
"""The stand-in has two GPUs."""
DEVICES = sorted({"cuda:0", LAST})

_CALLS = {
    "launches": ("cudaLaunchKernel", "cuLaunchKernel", "cudaMemcpy", "cudaMemset"),
    "replays": "cudaGraphLaunch",
    "waits": "cudaStreamSynchronize",
    "captures": "cudaStreamBeginCapture",
}


class Machine:
    """A test may set a smaller `memory` or an older `capability`."""

    modes = nullcontext

    def __init__(self):
        self.capability, self.memory = torch.cuda.get_device_capability(), 2**26

    @contextmanager
    def installed(self):
        def properties(device=None, real=torch.cuda.get_device_properties):
            own, (major, minor) = real(device), self.capability
            facts = {name: getattr(own, name) for name in dir(own) if not name.startswith("_")}
            return SimpleNamespace(**facts | {"total_memory": self.memory, "major": major, "minor": minor})

        with patch.object(torch.cuda, "get_device_properties", properties):
            yield self

    @contextmanager
    def counting(self):
        """Yields a Counter that holds the block's calls to CUDA once it ends."""
        counts = Counter()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            yield counts
        calls = [event.name() for event in trace.profiler.kineto_results.events()]
        counts.update({kind: sum(call.startswith(names) for call in calls) for kind, names in _CALLS.items()})

    def adopt(self, backbone, gpu):
        backbone.text_head.to(gpu)
        return backbone.to(gpu)
