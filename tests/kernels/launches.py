"""Every Triton kernel's launcher, called at production shapes. To cover a new kernel, add a function here.

test_hopper.py runs this file in a process without TRITON_INTERPRET. There each launch is compiled for sm_90
just as Triton would specialise it on a GPU, and is not run: tensors can be left empty.
"""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from dualcast.kernels.afe_assign import afe_assign
from dualcast.kernels.decoder_attention import attend
from dualcast.kernels.decoder_linear import linear
from dualcast.kernels.decoder_norm import rms_norm
from dualcast.kernels.decoder_rotary import remember
from dualcast.kernels.decoder_swiglu import swiglu
from dualcast.kernels.head_draw import head_draw
from dualcast.kernels.head_grouped import head_grouped
from dualcast.kernels.head_logits import head_logits
from dualcast.kernels.head_nats import head_nats
from dualcast.kernels.head_outer import head_outer
from dualcast.kernels.rvq_search import MAX_DIM, rvq_search
from dualcast.kernels.rvq_stats import rvq_stats


def indices(*shape):
    return torch.empty(shape, dtype=torch.int64)


def launch_quantiser():
    for levels, dim in [(3, 16), (1, 2), (1, 64), (1, MAX_DIM)]:
        rvq_search(torch.empty(4096, dim), torch.empty(levels, 1024, dim))
    rvq_stats(torch.empty(4096, 16), torch.empty(3, 1024, 16), indices(4096, 3))
    afe_assign(torch.empty(4096, 16), indices(4096), torch.empty(40, 16), indices(11))


def launch_head():
    for dtype in (torch.bfloat16, torch.float32):
        hidden, slopes = torch.empty(512, 4096, dtype=dtype), torch.empty(512, 1024, dtype=dtype)
        weight, bias = torch.empty(4, 1024, 4096, dtype=dtype), torch.empty(4, 1024, dtype=dtype)
        logits, groups = torch.empty(512, 1024), (indices(512), indices(5))
        head_grouped(hidden, weight.mT, *groups, logits)
        head_nats(logits, bias, indices(512), indices(512), -100)
        head_grouped(slopes, weight, *groups, hidden)
        head_outer(slopes, hidden, *groups)
        head_outer(slopes, hidden.new_ones(512, 1), *groups)
        head_logits(hidden[:8], weight[0], bias[0])
    head_draw(torch.empty(8, 1024), torch.empty(8))
    head_draw(torch.empty(8, 1024), None)


def launch_decoder():
    """Qwen3-8B's shapes."""

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    states, rows = torch.empty(32, 4096), torch.empty(32, 4, dtype=torch.int32)
    angles, cache = torch.empty(129, 128), half(8, 208, 128)
    qkv = linear(rms_norm(states, half(4096), 1e-6), half(6144, 4096))
    for norm in (None, half(128)):
        queries = remember(qkv, rows, norm, norm, 1e-6, angles, angles, cache, cache)
    attend(queries, rows, cache, cache)
    linear(swiglu(half(32, 24576)), half(4096, 12288), states)
    linear(states, torch.empty(64, 4096))


class Hopper:
    """As much of a Triton driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_launches():
    binaries, run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        module = kernel.fn.__module__.rpartition(".")[2]
        binaries.append({"module": module, "shared": binary.metadata.shared, "ptx": binary.asm["ptx"]})

    driver.set_active(Hopper())
    JITFunction.run = compile_only
    for name, launch in globals().items():
        if name.startswith("launch_"):
            launch()
    return binaries


if __name__ == "__main__":
    json.dump(compile_launches(), sys.stdout)
