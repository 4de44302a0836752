"""The frozen backbone as the runners read it.

A plain Llama or Qwen3 is read straight from its safetensors, a layer at a time, so a fast forecast neither
imports transformers nor touches the layers past its exit. Any other backbone comes from transformers.
"""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dualcast.config import ModelConfig
from dualcast.distributed import ForkSafeLock
from dualcast.errors import CheckpointError
from dualcast.model.backbone import Backbone, bits_of, check_depth, check_mark, fetch, load_backbone
from dualcast.ops.decoder import Layer, Weights

_SINGLE, _TABLE = "model.safetensors", "model.embed_tokens.weight"
_READING = ForkSafeLock()


class Frozen:
    """Its weights never change, and are shared by every runner."""

    def __init__(self, settings: Mapping[str, Any], model: Backbone, files: "_Files | None") -> None:
        """`settings` is what config.json holds. The weights are those of a loaded `model`, or in `files`."""
        self.settings, self._files = settings, files
        self.model: Backbone = model
        self.bits = None if model is None else bits_of(model)
        self.is_plain = _is_plain(settings)
        """Whether our own layers can run it."""
        self._layers: list[Layer] = []

    @classmethod
    def of(cls, model: Backbone) -> Self:
        """Around a loaded model, with no second copy of its weights."""
        settings = model.config.to_dict()
        if bits_of(model):  # Our layers call bitsandbytes' modules as they are.
            settings.pop("quantization_config", None)
        return cls(settings, model, None)

    @classmethod
    def open(cls, config: ModelConfig, device: torch.device, dtype: torch.dtype | None) -> Self:
        """Without a `dtype`, the weights keep the one that they were saved in."""
        try:
            settings = {} if config.bits else json.loads(fetch(config, "config.json").read_bytes())
            files = _Files(config, device, dtype) if _is_plain(settings) else None
        except (OSError, ValueError, SafetensorError):
            files = None  # transformers may know another place or format, and otherwise says what is wrong.
        if files is None or _TABLE not in files.homes:
            return cls.of(load_backbone(config, device, dtype or "auto"))
        check_mark(config, files.read(_TABLE))
        return cls(settings, None, files)

    @cached_property
    def device(self) -> torch.device:
        return self._files.device if self._files else self._table.device

    def embed(self, ids: Tensor) -> Tensor:
        """Text tokens [...] to float32 embeddings [..., width]."""
        if self.model is not None:
            return self.model.get_input_embeddings()(ids).float()
        return self._table[ids.to(self.device)].float()

    @property
    def start(self) -> Tensor:
        """The embedding [width] that comes before a history: that of bos_token_id, or else of token 0.

        Qwen3 puts no token before a text. Its bos_token_id is <|endoftext|>, which ends the text before.
        """
        token, table = (
            self.settings.get("bos_token_id") or 0,
            self._files.read(_TABLE) if self._files else self._table,
        )
        token = token if token < len(table) else 0
        if self._files:  # One row, so that a fast forecast does not bring the table to a GPU.
            return table[token].to(self.device).float()
        return self.embed(torch.tensor(token, device=self.device))

    @cached_property
    def generation(self) -> Mapping[str, Any]:
        """How its makers say that it should write: what generation_config.json holds."""
        return self._files.generation() if self._files else vars(self.model).get("generation", {})

    @cached_property
    def text_head(self) -> tuple[Tensor, Tensor | None]:
        """Its weight [word, width] and its bias."""
        if self._files:
            is_own = "lm_head.weight" in self._files.homes
            return self._files.place("lm_head.weight") if is_own else self._table.to(self._files.dtype), None
        head = self.model.text_head
        return head.weight.data, head.bias

    def weights(self, depth: int | None, positions: int) -> Weights:
        """The first `depth` layers of a plain backbone, by default all, for up to `positions` tokens."""
        settings, total = self.settings, self.settings["num_hidden_layers"]
        check_depth(depth, total)
        with _READING:
            self._layers += map(self._layer, range(len(self._layers), depth or total))
        heads = settings["num_attention_heads"]
        head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
        angles = torch.arange(positions)[:, None] * _frequencies(settings, head_dim).repeat(2)
        cos, sin = (values.to(self.device) for values in (angles.cos(), angles.sin()))
        kv_heads, epsilon = settings.get("num_key_value_heads") or heads, settings.get("rms_norm_eps", 1e-6)
        return Weights(self._layers[:depth], self._joined("norm"), cos, sin, kv_heads, epsilon)

    @cached_property
    def _table(self) -> Tensor:
        if self._files:
            return self._files.read(_TABLE).to(self._files.device)
        return self.model.get_input_embeddings().weight

    def _layer(self, index: int) -> Layer:
        def part(*names: str) -> Any:
            return self._joined(*(f"layers.{index}.{name}" for name in names))

        has_norms = self.settings["model_type"] == "qwen3"
        return Layer(
            attention_norm=part("input_layernorm"),
            qkv=part("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            query_norm=part("self_attn.q_norm") if has_norms else None,
            key_norm=part("self_attn.k_norm") if has_norms else None,
            out=part("self_attn.o_proj"),
            mlp_norm=part("post_attention_layernorm"),
            gate_up=part("mlp.gate_proj", "mlp.up_proj"),
            down=part("mlp.down_proj"),
        )

    def _joined(self, *paths: str) -> Any:
        if self._files is None:
            return _fuse(*map(self.model.get_submodule, paths))
        parts = [self._files.place(f"model.{path}.weight") for path in paths]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Files:
    """A backbone's safetensors. They are mapped, so only what is used is read."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype | None) -> None:
        # "cuda" means each thread's current GPU, so its number is settled here.
        self.device, self.dtype, self._config = torch.empty(0, device=device).device, dtype, config
        try:
            paths = [fetch(config, _SINGLE)]
        except OSError:
            shards = json.loads(fetch(config, f"{_SINGLE}.index.json").read_bytes()).get("weight_map", {})
            paths = [fetch(config, name) for name in sorted(set(shards.values()))]
        opened = [safe_open(path, "pt") for path in paths]
        self.homes = {name: file for file in opened for name in list(file.keys())}

    def read(self, name: str) -> Tensor:
        if name not in self.homes:
            raise CheckpointError(f"the backbone {self._config.backbone} is damaged: it lacks {name}")
        return self.homes[name].get_tensor(name)

    def place(self, name: str) -> Tensor:
        return self.read(name).to(self.device, self.dtype)

    def generation(self) -> dict[str, Any]:
        try:
            return json.loads(fetch(self._config, "generation_config.json").read_bytes())
        except (OSError, ValueError):
            return {}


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


def _frequencies(settings: Mapping[str, Any], head_dim: int) -> Tensor:
    """The angle by which each pair of a head's dimensions turns from one position to the next."""
    rope = _rope(settings)
    plain = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] != "llama3":
        return plain / rope.get("factor", 1) if rope["rope_type"] == "linear" else plain
    # Llama 3 slows the pairs that turn little within its original context, and leaves the quick ones.
    turns, low = plain * rope["original_max_position_embeddings"] / math.tau, rope["low_freq_factor"]
    kept = ((turns - low) / (rope["high_freq_factor"] - low)).clamp(0, 1)
    return torch.lerp(plain / rope["factor"], plain, kept)


def _fuse(*modules: Any) -> Any:
    """Join a loaded model's weights into one matrix, and make each module's weight a view of it.

    Quantised ones have no such matrix, and are joined as a function.
    """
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
