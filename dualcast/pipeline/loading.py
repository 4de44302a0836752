"""Loading a saved model of either kind."""

import os
from typing import Any

import torch

from dualcast.errors import InputError
from dualcast.model.checkpoint import kind_in, locate


def load_model(
    source: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device | None = None,
    precision: str = "auto",
    backbone: str | None = None,
) -> Any:
    """A DualCast or a TextMoE, whichever the folder or Hub id holds. None is the bundled dualcast-mini."""
    folder = locate(source)
    if kind_in(folder) != "TextMoE":
        from dualcast.pipeline.dualcast import DualCast

        return DualCast.from_pretrained(folder, device=device, precision=precision, backbone=backbone)
    if precision not in ("auto", "full") or backbone is not None:
        raise InputError(f"{source} is an FTS-Text-MoE, which has no backbone to choose or to quantise")
    from dualcast.pipeline.text_moe import TextMoE

    return TextMoE.from_pretrained(folder, device=device)
