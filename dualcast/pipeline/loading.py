"""Loading a saved model of either kind."""

import os
from typing import Any

from dualcast.model.checkpoint import kind_in, locate
from dualcast.ops.backends import needs_torch
from dualcast.pipeline.base import Pipeline


def load_model(source: str | os.PathLike[str] | None = None, **options: Any) -> Pipeline:
    """A DualCast or a TextMoE, whichever the folder or Hub id holds. The options are `from_pretrained`'s."""
    if kind_in(locate(source)) == "TextMoE":
        with needs_torch("FTS-Text-MoE"):
            from dualcast.pipeline.text_moe import TextMoE

        return TextMoE.from_pretrained(source, **options)
    from dualcast.pipeline.dualcast import DualCast

    return DualCast.from_pretrained(source, **options)
