"""What the stages of one run share, and how the backbone is set up for gradients."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.checkpoint import checkpoint

from dualcast.distributed import World
from dualcast.errors import BackendError
from dualcast.model.backbone import Backbone
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.weights import Frozen
from dualcast.ops.backends import beside_torch
from dualcast.ops.decoder_int8 import gains_from_int8
from dualcast.pipeline.dualcast import DualCast
from dualcast.train import loop
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import ComputeConfig, Recipe

FLASH = "flash_attention_2"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    corpus: Corpus
    backbone: Backbone
    accelerator: Accelerator
    state: Path

    @property
    def world(self) -> World:
        return World.current()

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @cached_property
    def frozen(self) -> Frozen:
        return Frozen.of(self.backbone)

    @property
    def int8(self) -> bool:
        """Whether the backbone's products are quicker in int8 here."""
        return self.frozen.takes_int8 and gains_from_int8(self.device)

    def prepared(self, body: Backbone, masked: bool = False) -> Backbone:
        return prepare(body, self.recipe.compute, masked)

    def model(self, checkpoint: Checkpoint, precision: str = "auto") -> DualCast:
        """The checkpoint as it will forecast. A GPU has room for one backbone; a CPU needs it in float32."""
        if self.device.type == "cuda":
            return DualCast(checkpoint, self.frozen)
        return DualCast.from_checkpoint(checkpoint, self.device, precision)

    @beside_torch()
    def run(self, stage: loop.Stage) -> None:
        loop.run(stage, self.accelerator, self.state / f"{stage.name}.safetensors")


def attention_for(choice: str, device: torch.device, dtype: torch.dtype, masked: bool = False) -> str:
    """transformers' name for the attention to train with. flash-attn takes only the causal mask."""
    # FlashAttention-4 has the same module name, and transformers tells them apart.
    from transformers.utils import is_flash_attn_2_available

    suits_flash = device.type == "cuda" and dtype == torch.bfloat16
    if choice == "flash-attn" and not suits_flash:
        raise BackendError('flash-attn needs a CUDA device and bfloat16; set attention = "auto"')
    if choice == "flash-attn" and not is_flash_attn_2_available():
        raise BackendError(
            'attention = "flash-attn" needs FlashAttention-2, which is built against the installed torch: '
            "pip install flash-attn --no-build-isolation"
        )
    return (
        FLASH if choice != "sdpa" and suits_flash and not masked and is_flash_attn_2_available() else "sdpa"
    )


def prepare(body: Backbone, compute: ComputeConfig, masked: bool = False) -> Backbone:
    """Set the attention and the checkpointing of a twin of the backbone.

    transformers' own switch checkpoints only in training mode, which would turn dropout on. Without
    dropout nothing is random, so no generator's state is kept.
    """
    from transformers.modeling_layers import GradientCheckpointingLayer

    table = body.get_input_embeddings().weight
    body.set_attn_implementation(attention_for(compute.attention, table.device, table.dtype, masked))
    if compute.gradient_checkpointing:
        for layer in body.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )
    return body
