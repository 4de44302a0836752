"""Ways to run the backbone on tokens described by rows (see dualcast.ops.decoder), and the choice of one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from dualcast.decode.graphs import Eager, Graphs
from dualcast.model.adapter import Adapter, with_lora
from dualcast.model.backbone import Backbone, first_layers
from dualcast.model.backbone_files import array_of
from dualcast.model.weights import Frozen
from dualcast.ops import backends, text_logits
from dualcast.ops.decoder import Weights, run_layers
from dualcast.ops.decoder_int8 import pack
from dualcast.ops.linear_int8 import Packed

_CACHE_SHARE, _MOST_CELLS = 1 / 16, 2**15
"""Of a GPU's memory, for one runner's cache. For Qwen3-8B on 80 GB both come to about 5 GB."""


class Runner(ABC):
    name: str
    graphs: Eager
    """What runs the steps in which this runner is called."""
    series_at_once = 1
    """On a CPU, 1 where a token's result would depend, in its last bits, on the other tokens of the call."""
    most_speculating = math.inf
    """With more trajectories, a pass is bound by arithmetic, and lost drafts cost more than passes save."""
    cells = math.inf
    """The tokens that its cache holds without moving."""

    @abstractmethod
    def reserve(self, cells: int) -> None:
        """Start afresh with room for `cells` tokens."""

    @abstractmethod
    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Final states for embeddings [N, width] and rows [N, 4]: all, or those numbered `wanted`."""

    def read(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        """The same for prompts: rows that have no prefix, in the order of their cells."""
        return self(embeddings, rows, wanted)

    @abstractmethod
    def adapted(self, adapter: Adapter | None) -> "Runner":
        """Another runner with its own cache, and the adapter as it is now. This one stays as it was."""

    @abstractmethod
    def refresh(self, adapter: Adapter) -> None:
        """Take up the new values of the adapter that this runner was made with. Its cache and graphs stay."""


class Int8Runner(Runner):
    series_at_once = 16
    most_speculating = 12.0

    def __init__(self, backbone: Frozen, depth: int | None, positions: int) -> None:
        self._layers = backbone.int8_layers(depth, positions)
        self._weights = partial(backbone.weights, depth, positions)
        self.name, self.graphs = f"int8 ({backends.native().isa()})", Eager(backbone.device)
        self._cache = self._layers.new_cache(0)

    def reserve(self, cells: int) -> None:
        if cells > self._cache.shape[3]:
            self._cache = self._layers.new_cache(cells)

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        given = backends.buffer(embeddings.float()), backends.buffer(rows), self._cache
        return torch.from_numpy(self._layers(*given, None if wanted is None else wanted.numpy()))

    def adapted(self, adapter: Adapter | None) -> Runner:
        other = copy.copy(self)
        if adapter is not None:
            other.refresh(adapter)
        other._cache = self._layers.new_cache(0)
        return other

    def refresh(self, adapter: Adapter) -> None:
        layers = adapter.beside(self._weights(), torch.float32).layers
        self._layers = self._layers._replace(
            qkv=pack([[_updated(layer.qkv, layer.qkv_update)] for layer in layers]),
            out=pack([[_updated(layer.out, layer.out_update)] for layer in layers]),
        )


def _updated(weight: Tensor, update: tuple[Tensor, Tensor] | None) -> np.ndarray:
    return array_of(weight if update is None else torch.addmm(weight.float(), update[1], update[0]))


class LayerRunner(Runner):
    """Our layers on torch, in the weights' own precision."""

    name = "torch"

    def __init__(self, weights: Weights) -> None:
        self._weights, self.graphs = weights, Eager(weights.final_norm.device)
        # Each token scores the whole cache, so that work grows with the square of the batch.
        self.series_at_once = 8 if weights.final_norm.is_cuda else 1

    def reserve(self, cells: int) -> None:
        self._cache = self._weights.final_norm.new_zeros(self._weights.cache_shape(cells))

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        states = run_layers(embeddings, rows, self._weights, self._cache)
        return states if wanted is None else states[wanted]

    def adapted(self, adapter: Adapter | None) -> Runner:
        return LayerRunner(_beside(self._weights, adapter))

    def refresh(self, adapter: Adapter) -> None:
        self._weights = _beside(self._weights, adapter)


class TritonRunner(Runner):
    """Our layers on Triton kernels. Graphs hold the addresses of its cache and its LoRA, so neither moves."""

    name = "triton"
    most_speculating = 64.0  # 256 rows, about where an H100 takes as long to multiply as to read.

    def __init__(self, weights: Weights, capturable: bool) -> None:
        from dualcast.ops import decoder_triton

        like = weights.final_norm
        self._weights, self._capturable, self._run = weights, capturable, decoder_triton.run_layers
        self.graphs = (Graphs if capturable else Eager)(like.device)
        memory = torch.cuda.get_device_properties(like.device).total_memory if like.is_cuda else 0
        self._capacity = cache_cells(memory, math.prod(weights.cache_shape(1)) * like.itemsize)
        self.cells, self.series_at_once = self._capacity, min(max(self._capacity // len(weights.cos), 1), 64)
        self._cache = like.new_zeros(weights.cache_shape(0))

    def reserve(self, cells: int) -> None:
        outgrown = cells > self._cache.shape[3]
        if isinstance(self.graphs, Graphs) and (outgrown or self.graphs.is_crowded):
            self.graphs.forget()
        if outgrown:
            # The old cache goes first, so that there need not be room for both.
            self._cache = self._cache.new_zeros(self._weights.cache_shape(0))
            self._cache = self._cache.new_zeros(self._weights.cache_shape(cells + -cells % self._capacity))

    def __call__(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        return self._run(embeddings, rows, self._weights, self._cache, wanted, prompts=False)

    def read(self, embeddings: Tensor, rows: Tensor, wanted: Tensor | None = None) -> Tensor:
        return self._run(embeddings, rows, self._weights, self._cache, wanted, prompts=True)

    def adapted(self, adapter: Adapter | None) -> Runner:
        return TritonRunner(_beside(self._weights, adapter), self._capturable)

    def refresh(self, adapter: Adapter) -> None:
        fresh = _factors(_beside(self._weights, adapter))
        for factor, values in zip(_factors(self._weights), fresh, strict=True):
            factor.copy_(values)


def cache_cells(memory: int, cell_bytes: int) -> int:
    """The tokens in one runner's cache, on a GPU with that many bytes."""
    return min(max(int(_CACHE_SHARE * memory) // cell_bytes, 1), _MOST_CELLS)


def _beside(weights: Weights, adapter: Adapter | None) -> Weights:
    return weights if adapter is None else adapter.beside(weights, weights.final_norm.dtype)


def _factors(weights: Weights) -> list[Tensor]:
    return [
        part
        for layer in weights.layers
        for pair in (layer.qkv_update, layer.out_update)
        for part in pair or ()
    ]


class TransformersRunner(Runner):
    """Any causal LM. It keeps embeddings, not keys and values, and runs each sequence from its start."""

    name = "transformers"

    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self.graphs = backbone, Eager(backbone.get_input_embeddings().weight.device)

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

    def refresh(self, adapter: Adapter) -> None:
        """Its layers hold the adapter's own parameters."""


def make_runner(backbone: Frozen, depth: int | None, positions: int, int8: bool) -> Runner:
    """The fastest runner of the first `depth` layers, for sequences of up to `positions` tokens."""
    if int8:
        return Int8Runner(backbone, depth, positions)
    if not backbone.is_plain:
        return TransformersRunner(first_layers(backbone.model, depth))
    weights = backbone.weights(depth, positions)
    if backends.choose("decoder", backbone.device) != "triton":
        return LayerRunner(weights)
    # LLM.int8 asks the host which of its inputs are outliers, which no graph can.
    return TritonRunner(weights, capturable=backbone.device.type == "cuda" and backbone.bits != 8)


def text_projection(backbone: Frozen, runner: Runner) -> Callable[[Tensor], Tensor]:
    """From states [N, width] to the text head's float32 logits, in the manner of `runner`."""
    weight = backbone.text_head[0]
    return Packed(weight) if isinstance(runner, Int8Runner) else partial(text_logits, weight=weight)
