"""Returns to tokens and back: patches, the summary codebook and AFE-RVQ."""

from dualcast.config import TokenizerConfig
from dualcast.ops.backends import needs_torch

with needs_torch("Tokenizer"):
    from dualcast.tokenizer.analysis import compare_afe, load_chart
    from dualcast.tokenizer.patches import to_patches
    from dualcast.tokenizer.tokenizer import Tokenizer, TokenizerReport

__all__ = ["Tokenizer", "TokenizerConfig", "TokenizerReport", "compare_afe", "load_chart", "to_patches"]
