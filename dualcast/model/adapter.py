"""What a writing slow path learns: LoRA on the frozen backbone, a tilt, and how far a reply counts."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from safetensors.numpy import save
from torch import Tensor, nn

from dualcast.config import ModelConfig, SlowConfig
from dualcast.errors import CheckpointError
from dualcast.model.backbone import Backbone, twin
from dualcast.model.head import Head
from dualcast.model.move import LARGEST_SHIFT
from dualcast.ops.decoder import Weights
from dualcast.validated import Validated

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_SCALE = 2
"""LoRA's alpha over its rank."""


class Adapter(nn.Module):
    def __init__(self, shapes: Mapping[str, tuple[int, int]], rank: int, tilt_width: int | None) -> None:
        """`shapes` gives the inputs and outputs of each adapted module, by its path in the backbone."""
        super().__init__()
        self.rank, self.paths = rank, list(shapes)
        self.down, self.up = nn.ParameterDict(), nn.ParameterDict()
        for path, (inputs, outputs) in shapes.items():
            self.down[_key(path)] = nn.Parameter((2 * torch.rand(rank, inputs) - 1) / inputs**0.5)
            self.up[_key(path)] = nn.Parameter(torch.zeros(outputs, rank))
        self.tilt = None if tilt_width is None else Tilt(tilt_width)

    @classmethod
    def new(cls, backbone: Backbone, config: SlowConfig) -> Self:
        """An adapter that changes nothing yet."""
        shapes = {
            path: (module.in_features, module.out_features)
            for path, module in backbone.named_modules()
            if path.rpartition(".")[2] in PROJECTIONS
        }
        if not shapes:
            raise CheckpointError(
                f"the slow path needs a backbone with modules named {', '.join(PROJECTIONS)}"
            )
        top = dict(list(shapes.items())[-len(PROJECTIONS) * (config.layers or len(shapes)) :])
        return cls(top, config.rank, backbone.get_input_embeddings().embedding_dim if config.tilt else None)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], config: SlowConfig) -> Self:
        """A frozen adapter. KeyError or ValueError if these are not the weights of one with such settings."""
        keys = [name.removeprefix("down.") for name in sorted(arrays) if name.startswith("down.")]
        shapes = {k.replace("-", "."): (arrays[f"down.{k}"].shape[-1], len(arrays[f"up.{k}"])) for k in keys}
        with torch.random.fork_rng(devices=[]):
            adapter = cls(shapes, config.rank, len(arrays["tilt.mean"]) if config.tilt else None)
        try:
            adapter.load_state_dict({name: torch.tensor(values) for name, values in arrays.items()})
        except RuntimeError as error:
            raise ValueError("these are not the shapes of the adapter's weights") from error
        return adapter.requires_grad_(False)

    def arrays(self) -> dict[str, np.ndarray]:
        """As they are saved."""
        return {name: values.half().cpu().numpy() for name, values in self.state_dict().items()}

    def as_peft(self, model: ModelConfig) -> tuple[bytes, bytes]:
        """The settings and the weights of its LoRA, as `peft.PeftModel.from_pretrained` reads them."""
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.backbone,
            "revision": model.revision,
            "r": self.rank,
            "lora_alpha": _SCALE * self.rank,
            "target_modules": sorted(self.paths),
        }
        arrays = self.arrays()
        weights = {
            f"base_model.model.model.{path}.{theirs}.weight": arrays[f"{ours}.{_key(path)}"]
            for path in self.paths
            for ours, theirs in (("down", "lora_A"), ("up", "lora_B"))
        }
        return json.dumps(settings, indent=2).encode(), save(weights)

    def factors(self, *paths: str) -> tuple[Tensor, Tensor] | None:
        """(down, up), whose product is added to the weights of `paths` stacked. None if those are frozen."""
        if _key(paths[0]) not in self.down:
            return None
        down = torch.cat([self.down[_key(path)] for path in paths])
        return down.detach(), _SCALE * torch.block_diag(*(self.up[_key(path)] for path in paths)).detach()

    def beside(self, weights: Weights, dtype: torch.dtype) -> Weights:
        """The same weights, with this adapter's factors as they are now beside them."""

        def update(index: int, names: tuple[str, ...]) -> tuple[Tensor, Tensor] | None:
            pair = self.factors(*(f"layers.{index}.self_attn.{name}" for name in names))
            return None if pair is None else (pair[0].to(dtype), pair[1].to(dtype))

        layers = [
            layer._replace(
                qkv_update=update(index, PROJECTIONS[:3]), out_update=update(index, PROJECTIONS[3:])
            )
            for index, layer in enumerate(weights.layers)
        ]
        return replace(weights, layers=layers)


def with_lora(backbone: Backbone, adapter: Adapter) -> Backbone:
    """A twin of the backbone with peft's LoRA layers, whose parameters are the adapter's own."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=adapter.rank, lora_alpha=_SCALE * adapter.rank, target_modules=adapter.paths)
    body: Backbone = inject_adapter_in_model(config, twin(backbone))
    for path in adapter.paths:
        layer = body.get_submodule(path)
        layer.lora_A["default"].weight = adapter.down[_key(path)]
        layer.lora_B["default"].weight = adapter.up[_key(path)]
    return body


def _key(path: str) -> str:
    return path.replace(".", "-")


_LIMIT = 3.0
"""Standard deviations at which a feature levels off, so that a tilt cannot favour the rarest tokens most."""
_WEIGHT_GAIN, _BIAS_GAIN = 6.0, 30.0
"""These let the tilt share LoRA's learning rate."""


class Tilt(Head):
    """A forecast head for small backbones: the fast path's own distributions, tilted by what was read.

    The fast heads were fitted on states that follow a financial token. After text they give nonsense, which
    an adapter must first undo. A tilt starts at the fast forecast and has only the news to learn.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, floor=0.1)
        self.weight = nn.Parameter(torch.zeros(4, width))
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, states: Tensor, anchor: Tensor, points: Tensor) -> Tensor:
        """Logits [N, patch, type, code] from replies' mean states [N, width].

        `anchor` holds the fast path's log probabilities, and `points` [code, 2] each summary token's
        standardised return and log volatility. The tilt moves the mean and the spread of both. Shape tokens
        keep the fast path's distribution.
        """
        inputs = (states - self.mean) * self.whitening / len(self.mean) ** 0.5
        # Sums over the last axis, unlike matrix products, do not depend on the rest of the batch.
        strengths = _WEIGHT_GAIN * (inputs[:, None] * self.weight).sum(-1) + _BIAS_GAIN * self.bias
        shares, values = anchor[:, :, 0, None].softmax(-1), points.T.contiguous()
        centred = values - (shares * values).sum(-1, keepdim=True)
        scores = centred * (shares * centred.square()).sum(-1, keepdim=True).add(1e-6).rsqrt()
        scores = _LIMIT * torch.tanh(scores / _LIMIT)
        lift = (torch.cat([scores, scores.square() / 2], -2) * strengths[:, None, :, None]).sum(-2)
        return anchor + nn.functional.pad(lift[:, :, None], (0, 0, 0, anchor.shape[2] - 1))


_LARGEST_LOG_FACTOR = np.log(4.0)
"""For as many as REVISED_STEPS bars."""


class Blend(Validated):
    """How a reply moves the fast paths. A weight of zero showed no detectable worth on validation.

    GRPO rewards a point error, so the slow path's own samples are too narrow to be a forecast. A reply only
    shifts the fast paths and scales them about their median.
    """

    drift_weight: float = 0.0
    volatility_weight: float = 0.0
    drift_centre: float = 0.0
    """The median signal, which moves nothing; likewise for volatility."""
    volatility_centre: float = 0.0

    def weighted(self, drift: np.ndarray | float, volatility: np.ndarray | float) -> tuple[Any, Any]:
        """The shift after REVISED_STEPS, in standard deviations, and the factor on volatility until then."""
        shift = np.clip(self.drift_weight * (drift - self.drift_centre), -LARGEST_SHIFT, LARGEST_SHIFT)
        scale = self.volatility_weight * (volatility - self.volatility_centre)
        return shift, np.exp(np.clip(scale, -_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR))
