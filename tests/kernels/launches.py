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
from dualcast.kernels.forecast_walk import walk
from dualcast.kernels.head_draw import head_draw
from dualcast.kernels.head_grouped import head_grouped
from dualcast.kernels.head_logits import head_logits
from dualcast.kernels.head_nats import head_nats
from dualcast.kernels.head_outer import head_outer
from dualcast.kernels.paths_decode import decode
from dualcast.kernels.paths_pick import pick
from dualcast.kernels.rvq_search import MAX_DIM, rvq_search
from dualcast.kernels.rvq_stats import rvq_stats
from dualcast.ops import decoder_triton
from dualcast.ops.decoder import Layer, Weights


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
    """Two layers of Qwen3-8B, as the runner calls them: the slow path's prompt and step, and a fast step."""

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    norm, heads, angles = half(4096), half(128), torch.empty(1408, 128)
    layer = Layer(
        norm, half(6144, 4096), heads, heads, half(4096, 4096), norm, half(24576, 4096), half(4096, 12288)
    )
    adapted = layer._replace(
        qkv_update=(half(48, 4096), half(6144, 48)), out_update=(half(16, 4096), half(4096, 16))
    )
    for own, positions, count, prompts in [
        (adapted, 1408, 33, True),
        (adapted, 1408, 1, False),
        (layer, 89, 32, False),
    ]:
        weights = Weights([own, own], norm, angles[:positions], angles[:positions], 8, 1e-6)
        rows, cache = torch.empty(count, 4, dtype=torch.int32), half(*weights.cache_shape(208))
        decoder_triton.run_layers(torch.empty(count, 4096), rows, weights, cache, None, prompts)


def launch_paths():
    given = tuple(torch.empty(2, 4, *end) for end in [(4, 1024), (4, 2), (9, 1024), (9, 2), (2, 1024)])
    pick(given, torch.empty(4, 4, 1024), indices(4, 1024).int(), torch.empty(1024, 2), 0.6, 0.4)
    tables = torch.empty(1024, 2), torch.empty(3, 1024, 16), torch.empty(64, 17), torch.empty(16, 81)
    decode(indices(2, 4, 4, 1024), *tables, torch.empty(2, 64), torch.empty(2, 6), (0.3, 0.1, 0.01, 0.3))
    ladders = [indices(2, 4, *end).int() for end in [(32,), (32, 32), (25, 32)]]
    words = torch.empty(32, 32, 4), indices(32, 32).char(), indices(32, 512, 16).char()
    dynamics = torch.empty(2, 64), torch.empty(2, 6), (0.3, 0.1, 0.01, 0.3)
    walk(ladders, indices(4, 5, 1024).short(), *words, 1 / 32, *dynamics)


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
        facts = {"module": kernel.fn.__module__.rpartition(".")[2], "shared": binary.metadata.shared}
        binaries.append(facts | {"name": kernel.fn.__name__, "ptx": binary.asm["ptx"]})

    driver.set_active(Hopper())
    JITFunction.run = compile_only
    decoder_triton._product = lambda inputs, weight, update: inputs.new_empty(
        len(inputs), len(weight)
    )  # cuBLAS.
    for name, launch in globals().items():
        if name.startswith("launch_"):
            launch()
    return binaries


if __name__ == "__main__":
    json.dump(compile_launches(), sys.stdout)
