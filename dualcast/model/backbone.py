"""The frozen language model as transformers has it, for training and for backbones of any kind."""

import copy
import logging
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dualcast.config import ModelConfig
from dualcast.devices import gpu_faults, usable_gpus
from dualcast.errors import BackendError, InputError
from dualcast.model.backbone_files import check_depth, check_mark, mark_of, unloadable
from dualcast.ops.backends import is_since_ampere, needs_torch, obstacle

Backbone = Any
"""A transformers model without its text head. Its attributes depend on the architecture."""

log = logging.getLogger("dualcast")


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or a GPU if a usable one is there."""
    if name is None:
        usable = usable_gpus() or ["cpu"]
        name = "cuda" if usable != ["cpu"] and f"cuda:{torch.cuda.current_device()}" in usable else usable[0]
    if str(name) in ("cpu", "cpu:0"):  # The second is Accelerate's name.
        return torch.device("cpu")
    faults = gpu_faults()
    if str(name) not in [*faults, *["cuda"] * bool(faults)]:
        raise InputError(f"there is no device {name}; this machine has {', '.join(['cpu', *faults])}")
    # Asking for the current GPU fails where none can start.
    current = 0 if all(faults.values()) else torch.cuda.current_device()
    if fault := faults.get(str(name), faults[f"cuda:{current}"]):
        raise BackendError(f"{name} cannot be used: {fault}")
    if reason := obstacle("triton", name):
        log.warning("%s runs on torch, which is slower than the triton back end: %s", name, reason)
    return torch.device(name)


@needs_torch("this backbone")
def load_backbone(config: ModelConfig, device: torch.device, dtype: torch.dtype | str) -> Backbone:
    """The causal LM, frozen and in evaluation mode. One that lacks the config's mark is refused."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import set_tqdm_hook

    options = {"revision": config.revision, "dtype": dtype, **_quantisation(config.bits, device, dtype)}
    # A bar only for a load that takes long enough to need one.
    earlier = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"delay": 2}))
    try:
        model = AutoModelForCausalLM.from_pretrained(config.backbone, **options)
    except Exception as error:
        raise unloadable(config, error) from error
    finally:
        set_tqdm_hook(earlier)
    backbone = without_text_head((model if config.bits else model.to(device)).eval().requires_grad_(False))
    for module in backbone.modules() if config.bits == 4 else ():
        # Otherwise bitsandbytes repacks the weights for a CPU kernel that passes no gradient back.
        module.support_avx512bf16_for_cpu = False
    check_mark(config, backbone.get_input_embeddings().weight)
    return backbone


def _quantisation(bits: int | None, device: torch.device, dtype: torch.dtype | str) -> dict[str, Any]:
    if bits is None:
        return {}
    if find_spec("bitsandbytes") is None:
        raise BackendError(
            f"a backbone of {bits} bits needs bitsandbytes: pip install 'dualcast[bitsandbytes]'"
        )
    from transformers import BitsAndBytesConfig

    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    settings = BitsAndBytesConfig(**four) if bits == 4 else BitsAndBytesConfig(load_in_8bit=True)
    return {"quantization_config": settings, "device_map": {"": device}}


def bits_of(module: nn.Module) -> int | None:
    """4 or 8 if bitsandbytes has quantised it."""
    kinds = {type(child).__name__ for child in module.modules()}
    return 4 if "Linear4bit" in kinds else 8 if "Linear8bitLt" in kinds else None


def without_text_head(model: Any) -> Backbone:
    """The body of a causal LM. Its `text_head` and `generation` settings are kept outside its modules."""
    vars(model.base_model)["generation"] = model.generation_config.to_diff_dict()
    vars(model.base_model)["text_head"] = model.get_output_embeddings()
    return model.base_model


def pinned(config: ModelConfig, backbone: Backbone) -> ModelConfig:
    """`config`, naming the very weights that were just loaded: a Hub commit, or an absolute folder."""
    from huggingface_hub import hf_hub_download

    config = replace(config, backbone_mark=mark_of(backbone.get_input_embeddings().weight))
    if Path(config.backbone).is_dir():
        return replace(config, backbone=str(Path(config.backbone).resolve()))
    cached = hf_hub_download(config.backbone, "config.json", revision=config.revision, local_files_only=True)
    return replace(config, revision=Path(cached).parent.name)


def training_dtype(device: torch.device, bfloat16: bool = True) -> torch.dtype:
    """bfloat16 where the hardware has it. Elsewhere it is emulated, many times slower than float32."""
    native = is_since_ampere(device) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native and bfloat16 else torch.float32


def forecast_dtype(device: torch.device) -> torch.dtype:
    """The same on a GPU. A CPU's forecasts do not depend on whether it has bfloat16."""
    return training_dtype(device, bfloat16=device.type == "cuda")


def twin(backbone: Backbone) -> Backbone:
    """New modules and settings around the same weights, so that a change to them leaves `backbone` alone."""
    held = (
        value
        for module in backbone.modules()
        for name, value in vars(module).items()
        # On its first pass, bitsandbytes moves a weight's scales into the module's state.
        if isinstance(value, Tensor) or name in ("state", "quant_state")
    )
    shared = chain(backbone.parameters(), backbone.buffers(), held, [vars(backbone).get("text_head")])
    return copy.deepcopy(backbone, {id(value): value for value in shared})


def first_layers(backbone: Backbone, depth: int | None) -> Backbone:
    """A twin that ends after `depth` layers, with the final norm."""
    body, total = twin(backbone), backbone.config.num_hidden_layers
    check_depth(depth, total)
    for module in list(body.modules()) if depth else ():
        if isinstance(module, nn.ModuleList) and len(module) == total:
            del module[depth:]
    return body
