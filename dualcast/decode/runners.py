"""Ways to run the backbone on tokens described by rows (see dualcast.ops.decoder), and the choice of one."""

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from dualcast.errors import BackendError
from dualcast.model.adapter import Adapter, with_lora
from dualcast.model.backbone import Backbone, first_layers
from dualcast.model.weights import Frozen
from dualcast.ops import backends
from dualcast.ops.decoder import Weights, run_layers, steps_for
from dualcast.ops.decoder_int8 import ROTATION, Int8Layers, Packed


class Runner(Protocol):
    name: str
    series_at_once: int
    """1 where a token's result would depend, in its last bits, on the other tokens of the call."""
    most_speculating: float
    """With more trajectories, a pass is bound by arithmetic, and lost drafts cost more than passes save."""

    def reserve(self, cells: int) -> None:
        """Start afresh with room for `cells` tokens."""

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Final states for embeddings [N, width] and rows [N, 4]: all, or those numbered `wanted`."""

    def adapted(self, adapter: Adapter | None) -> "Runner":
        """Another runner with its own cache, and the adapter as it is now. This one stays as it was."""


class Int8Runner:
    series_at_once = 16
    most_speculating = 12.0

    def __init__(self, weights: Weights) -> None:
        self.name = f"int8 ({backends.native().isa()})"
        self._weights, self._layers = weights, Int8Layers(weights)
        self._cache = self._layers.new_cache(0)

    def reserve(self, cells: int) -> None:
        if cells > self._cache.shape[3]:
            self._cache = self._layers.new_cache(cells)

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        return self._layers(embeddings, rows, self._cache, wanted)

    def adapted(self, adapter: Adapter | None) -> Runner:
        other = copy.copy(self)
        if adapter is not None:
            other._layers = self._layers.adapted(adapter.beside(self._weights, torch.float32))
        other._cache = self._layers.new_cache(0)
        return other


class LayerRunner:
    """Our layers in the weights' own precision, on torch or on Triton kernels inside CUDA graphs."""

    most_speculating = math.inf

    def __init__(self, weights: Weights, backend: str) -> None:
        self.name = backend
        self.series_at_once = 16 if backend == "triton" else 1
        self._weights, self._steps = weights, steps_for(backend)
        self._cells = -1

    def reserve(self, cells: int) -> None:
        # Graphs hold the cache's address, so theirs only grows. The reference reads all of its cache.
        if self.name == "triton" and cells <= self._cells:
            return
        self._cells = cells
        cache = self._weights.final_norm.new_zeros(self._weights.cache_shape(cells))
        run = partial(run_layers, weights=self._weights, cache=cache, steps=self._steps)
        self._run = Graphs(run) if cache.is_cuda and self.name == "triton" else run

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        states = self._run(embeddings, rows)
        return states if wanted is None else states[wanted]

    def adapted(self, adapter: Adapter | None) -> Runner:
        weights = self._weights
        return LayerRunner(
            adapter.beside(weights, weights.final_norm.dtype) if adapter else weights, self.name
        )


class TransformersRunner:
    """Any causal LM. It keeps embeddings, not keys and values, and runs each sequence from its start."""

    name = "transformers"
    series_at_once = 1
    most_speculating = math.inf

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def reserve(self, cells: int) -> None:
        table = self._backbone.get_input_embeddings().weight
        self._cells = table.new_zeros(cells, table.shape[1])

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        self._cells[rows[:, 2] + rows[:, 3]] = embeddings.to(self._cells.dtype)
        sequences: list[Tensor] = []
        owners: list[int] = []
        for (start, length, own), members in groupby(rows.tolist(), key=lambda row: row[:3]):
            lengths = [row[3] for row in members]
            owners += [len(sequences)] * len(lengths)
            parts = self._cells[start : start + length], self._cells[own : own + max(lengths) + 1]
            sequences.append(torch.cat(parts))
        # Padding follows every real token, so a causal model needs no mask.
        padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        states = self._backbone(inputs_embeds=padded, use_cache=False).last_hidden_state
        states = states[torch.tensor(owners, device=rows.device), rows[:, 1] + rows[:, 3]]
        return states if wanted is None else states[wanted]

    def adapted(self, adapter: Adapter | None) -> Runner:
        return TransformersRunner(self._backbone if adapter is None else with_lora(self._backbone, adapter))


def takes_int8(backbone: Frozen) -> bool:
    """Whether the native int8 layers can run this backbone on its device."""
    settings = backbone.settings
    if not backbone.is_plain or backbone.bits or backends.choose("decoder", backbone.device) != "cpp":
        return False
    width = settings["hidden_size"]
    sizes = (
        width,
        settings["intermediate_size"],
        settings.get("head_dim") or width // settings["num_attention_heads"],
    )
    return all(size % ROTATION == 0 for size in sizes)


def make_runner(backbone: Frozen, depth: int | None, positions: int, int8: bool) -> Runner:
    """The fastest runner of the first `depth` layers, for sequences of up to `positions` tokens."""
    if int8 and not takes_int8(backbone):
        raise BackendError(
            "int8 needs a CPU, the C++ extension, and a Llama or Qwen3 backbone whose widths are multiples "
            f"of {ROTATION}"
        )
    if not backbone.is_plain:
        return TransformersRunner(first_layers(backbone.model, depth))
    weights = backbone.weights(depth, positions)
    if int8:
        return Int8Runner(weights)
    on_triton = backends.choose("decoder", backbone.device) == "triton"
    return LayerRunner(weights, "triton" if on_triton and not backbone.bits else "torch")


def text_projection(backbone: Frozen, runner: Runner) -> Callable[[Tensor], Tensor]:
    """From states [N, width] to the text head's float32 logits, in the manner of `runner`."""
    weight = backbone.text_head[0]
    if isinstance(runner, Int8Runner):
        return Packed(weight)
    linear = steps_for(runner.name).linear
    return lambda states: linear(states.to(weight.dtype), weight, states.new_zeros(len(states), len(weight)))


class _Captured(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    embeddings: Tensor
    rows: Tensor
    states: Tensor


def graph_size(count: int) -> int:
    """Batch sizes share graphs: at most four sizes between one power of two and the next."""
    step = max(1, (1 << (count - 1).bit_length()) // 8)
    return -(-count // step) * step


def padded(values: Tensor, size: int) -> Tensor:
    """Repeat the last token. It writes the same keys and values to the same cell again, which is harmless."""
    return torch.cat([values, values[-1:].expand(size - len(values), -1)])


class Graphs:
    """A pass through the backbone as one launch, not several hundred: a CUDA graph for each batch size."""

    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._run = run
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[int, _Captured] = {}

    def __call__(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        count, size = len(rows), graph_size(len(rows))
        embeddings, rows = padded(embeddings, size), padded(rows, size)
        with torch.cuda.device(rows.device):
            if size not in self._captured:
                self._captured[size] = self._capture(embeddings, rows)
            captured = self._captured[size]
            captured.embeddings.copy_(embeddings)
            captured.rows.copy_(rows)
            captured.graph.replay()
        # The graphs share their memory, so the next replay overwrites this output.
        return captured.states[:count].clone()

    def _capture(self, embeddings: Tensor, rows: Tensor) -> _Captured:
        self._run(embeddings, rows)  # Triton compiles on first use, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            states = self._run(embeddings, rows)
        return _Captured(graph, embeddings, rows, states)
