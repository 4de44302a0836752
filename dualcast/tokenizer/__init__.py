"""Returns to tokens and back: patches, the summary codebook and AFE-RVQ."""

from dualcast.config import TokenizerConfig
from dualcast.ops.backends import needs_torch

with needs_torch("Tokenizer"):
    from dualcast.tokenizer.analysis import compare_afe, load_chart
    from dualcast.tokenizer.prices import patches_of, stream_prices, to_patches
    from dualcast.tokenizer.tokenizer import Tokenizer, TokenizerReport

__all__ = [
    "Tokenizer",
    "TokenizerConfig",
    "TokenizerReport",
    "compare_afe",
    "load_chart",
    "patches_of",
    "stream_prices",
    "to_patches",
]
