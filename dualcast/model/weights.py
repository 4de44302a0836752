"""The frozen backbone as the runners read it.

A plain Llama or Qwen3 is read straight from its safetensors, a layer at a time, so a fast forecast never
touches the layers past its exit. Any other backbone comes from transformers. Only the members that give
tensors import torch.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from safetensors import SafetensorError

from dualcast.config import ModelConfig
from dualcast.distributed import ForkSafeLock
from dualcast.errors import BackendError
from dualcast.model.backbone_files import Safetensors, array_of, check_depth, check_mark, fetch, unloadable
from dualcast.ops.backends import choose, needs_torch
from dualcast.ops.decoder_int8 import BFLOAT16, ROTATION, Int8Layers, pack, widened

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from dualcast.model.backbone import Backbone
    from dualcast.ops.decoder import Layer, Weights

_TABLE, _TEXT_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PARTS = {
    "attention_norm": ("input_layernorm",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "query_norm": ("self_attn.q_norm",),
    "key_norm": ("self_attn.k_norm",),
    "out": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
"""Each weight of our layers, and the modules of transformers' layer that it joins."""
_READING = ForkSafeLock()


class Frozen:
    """Its weights never change, and are shared by every runner."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        source: Backbone | Safetensors,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        bits: int | None = None,
    ) -> None:
        """`settings` is what config.json holds. The weights are in files, or are those of a loaded model."""
        self.settings, self._device, self._dtype, self.bits = settings, device, dtype, bits
        self._files = source if isinstance(source, Safetensors) else None
        self.model: Backbone = None if self._files else source
        self.is_plain = _is_plain(settings)
        """Whether our own layers can run it."""
        self._layers: list[Layer] = []

    @classmethod
    def of(cls, model: Backbone) -> Self:
        """Around a loaded model, with no second copy of its weights."""
        from dualcast.model.backbone import bits_of

        settings = model.config.to_dict()
        if bits := bits_of(model):  # Our layers call bitsandbytes' modules as they are.
            settings.pop("quantization_config", None)
        return cls(settings, model, model.get_input_embeddings().weight.device, bits=bits)

    @classmethod
    def open(
        cls, config: ModelConfig, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
    ) -> Self:
        """Without a `dtype`, tensors keep the one that they were saved in."""
        try:
            settings = {} if config.bits else json.loads(fetch(config, "config.json").read_bytes())
            files = Safetensors(config) if _is_plain(settings) else None
        except (OSError, ValueError, SafetensorError) as error:
            if not find_spec("transformers"):
                raise unloadable(config, error) from error
            files = None  # transformers may know another place or format, and otherwise says what is wrong.
        if files is None or _TABLE not in files:
            with needs_torch(f"the backbone {config.backbone}"):
                import torch

                from dualcast.model.backbone import load_backbone

                return cls.of(load_backbone(config, torch.device(device), dtype or "auto"))
        check_mark(config, files[_TABLE])
        files.release()
        opened = cls(settings, files, device, dtype)
        if str(device) != "cpu":  # "cuda" means each thread's current GPU, so its number is settled here.
            opened._device = opened.device
        return opened

    @property
    def width(self) -> int:
        return int((self._files[_TABLE] if self._files else self._table).shape[1])

    @property
    def takes_int8(self) -> bool:
        """Whether the native int8 layers can run it on its device."""
        if not self.is_plain or self.bits or choose("decoder", self._device) != "cpp":
            return False
        sizes = self.width, self.settings["intermediate_size"], self._head_dim
        return all(size % ROTATION == 0 for size in sizes)

    def int8_layers(self, depth: int | None, positions: int) -> Int8Layers:
        """The first `depth` layers, by default all, for up to `positions` tokens."""
        if not self.takes_int8:
            raise BackendError(
                "int8 needs a CPU, the C++ extension, and a Llama or Qwen3 backbone whose widths are "
                f"multiples of {ROTATION}"
            )

        def packed(name: str) -> Any:
            layers = [list(map(self._array, self._paths(name, index))) for index in self._indices(depth)]
            if not layers[0]:
                return None
            whole = np.stack([widened(norm) for (norm,) in layers]) if name.endswith("norm") else pack(layers)
            if self._files:
                self._files.release()
            return whole

        cos, sin = self._rotations(positions)
        rest = {"final_norm": widened(self._array("norm")), "cos": cos, "sin": sin, **self._attention}
        return Int8Layers(**{name: packed(name) for name in _PARTS}, **rest)

    def keys_and_values(self) -> np.ndarray:
        """The first layer's projections to them, [output, width] in float32."""
        return np.vstack([widened(self._array(path)) for path in self._paths("qkv", 0)[1:]])

    def embeddings(self, ids: np.ndarray) -> np.ndarray:
        """Text tokens [...] to the float32 embeddings [..., width] of a plain backbone."""
        return widened(self._files[_TABLE][ids] if self._files else array_of(self._table[ids]))

    @cached_property
    def device(self) -> torch.device:
        import torch

        return torch.empty(0, device=self._device).device

    def embed(self, ids: Tensor) -> Tensor:
        """As `embeddings`, on the device and for any backbone."""
        if self.model is not None:
            return self.model.get_input_embeddings()(ids).float()
        return self._table[ids.to(self.device)].float()

    @property
    def start(self) -> Tensor:
        """The embedding [width] that comes before a history: that of bos_token_id, or else of token 0.

        Qwen3 puts no token before a text. Its bos_token_id is <|endoftext|>, which ends the text before.
        """
        import torch

        token = self.settings.get("bos_token_id") or 0
        token = token if token < len(self._files[_TABLE] if self._files else self._table) else 0
        if self._files:  # One row, so that a fast forecast does not bring the table to a GPU.
            return self._placed(self.embeddings(np.array(token)), None)
        return self.embed(torch.tensor(token, device=self.device))

    @cached_property
    def generation(self) -> Mapping[str, Any]:
        """How its makers say that it should write: what generation_config.json holds."""
        if self._files is None:
            return vars(self.model).get("generation", {})
        try:
            return json.loads(fetch(self._files.config, "generation_config.json").read_bytes())
        except (OSError, ValueError):
            return {}

    @cached_property
    def text_head(self) -> tuple[Tensor, Tensor | None]:
        """Its weight [word, width] and its bias."""
        if self._files is None:
            return self.model.text_head.weight.data, self.model.text_head.bias
        if _TEXT_HEAD in self._files:
            return self._placed(self._files[_TEXT_HEAD], self._dtype), None
        return self._table.to(self._dtype), None

    def weights(self, depth: int | None, positions: int) -> Weights:
        """As `int8_layers`, in tensors of the backbone's own precision."""
        from dualcast.ops.decoder import Layer, Weights

        with _READING:
            for index in self._indices(depth)[len(self._layers) :]:
                parts = {name: self._joined(self._paths(name, index)) for name in _PARTS}
                self._layers.append(Layer(**parts))
        cos, sin = (self._placed(values, None) for values in self._rotations(positions))
        return Weights(self._layers[:depth], self._joined(["norm"]), cos, sin, **self._attention)

    @property
    def _head_dim(self) -> int:
        return self.settings.get("head_dim") or self.width // self.settings["num_attention_heads"]

    @property
    def _attention(self) -> dict[str, Any]:
        kv_heads = self.settings.get("num_key_value_heads") or self.settings["num_attention_heads"]
        return {"kv_heads": kv_heads, "epsilon": self.settings.get("rms_norm_eps", 1e-6)}

    def _indices(self, depth: int | None) -> range:
        check_depth(depth, total := self.settings["num_hidden_layers"])
        return range(depth or total)

    def _paths(self, name: str, index: int) -> list[str]:
        absent = name in ("query_norm", "key_norm") and self.settings["model_type"] != "qwen3"
        return [] if absent else [f"layers.{index}.{part}" for part in _PARTS[name]]

    def _rotations(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines [position, head_dim], of angles that are rounded as transformers rounds them."""
        frequencies = np.tile(_frequencies(self.settings, self._head_dim), 2)
        angles = (np.arange(positions, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def _array(self, path: str) -> np.ndarray:
        if self._files:
            return self._files[f"model.{path}.weight"]
        return array_of(self.model.get_submodule(path).weight)

    def _placed(self, array: np.ndarray, dtype: torch.dtype | None) -> Tensor:
        import torch

        tensor = torch.from_numpy(array)
        return (tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor).to(self.device, dtype)

    @cached_property
    def _table(self) -> Tensor:
        if self._files:
            return self._placed(self._files[_TABLE], None)
        return self.model.get_input_embeddings().weight

    def _joined(self, paths: list[str]) -> Any:
        import torch

        if not paths:
            return None
        if self._files is None:
            return _fuse(*map(self.model.get_submodule, paths))
        parts = [self._placed(self._array(path), self._dtype) for path in paths]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has spelled these settings in two ways."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    return {
        "rope_theta": settings.get("rope_theta", 10_000),
        "rope_type": rope.get("type", "default"),
        **rope,
    }


def _is_plain(settings: Mapping[str, Any]) -> bool:
    """A Llama or Qwen3 with no biases, windows or unusual rotations."""
    return (
        settings.get("model_type") in ("llama", "qwen3")
        and not (
            settings.get("attention_bias") or settings.get("mlp_bias") or settings.get("use_sliding_window")
        )
        and not settings.get("quantization_config")
        and settings.get("hidden_act", "silu") == "silu"
        and _rope(settings)["rope_type"] in ("default", "linear", "llama3")
    )


def _frequencies(settings: Mapping[str, Any], head_dim: int) -> np.ndarray:
    """The angle by which each pair of a head's dimensions turns from one position to the next."""
    rope = _rope(settings)
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    plain = 1 / (np.float64(rope["rope_theta"]) ** exponents).astype(np.float32)
    if rope["rope_type"] != "llama3":
        return plain / rope.get("factor", 1) if rope["rope_type"] == "linear" else plain
    # Llama 3 slows the pairs that turn little within its original context, and leaves the quick ones.
    turns, low = plain * rope["original_max_position_embeddings"] / math.tau, rope["low_freq_factor"]
    kept = ((turns - low) / (rope["high_freq_factor"] - low)).clip(0, 1)
    return (1 - kept) * plain / rope["factor"] + kept * plain


def _fuse(*modules: Any) -> Any:
    """Join a loaded model's weights into one matrix, and make each module's weight a view of it.

    Quantised ones have no such matrix, and are joined as a function.
    """
    import torch

    from dualcast.model.backbone import bits_of

    if bits_of(modules[0]):
        return lambda inputs: torch.cat([module(inputs) for module in modules], -1)
    first = modules[0].weight.data
    if len(modules) == 1:
        return first
    joined = getattr(modules[0], "joined", None)
    if joined is None or joined.data_ptr() != first.data_ptr():
        joined = modules[0].joined = torch.cat([module.weight.data for module in modules])
        for module, part in zip(modules, joined.split([own.out_features for own in modules]), strict=True):
            module.weight.data = part
    return joined
