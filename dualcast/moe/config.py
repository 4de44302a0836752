"""The settings of FTS-Text-MoE that are saved with a model. The defaults are the paper's sizes."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from dualcast.forecaster import Provenance
from dualcast.grammar import PATCH
from dualcast.validated import Count, Validated, Whole

HEADS = (1, 8, 32, 64)
"""The steps that each head forecasts."""


class TextConfig(Validated):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model: a Hub id or a folder."""
    revision: str | None = None
    width: Count = 384
    """Of the encoder's embeddings. A learned map joins them to a decoder of any other width."""
    keep: Count = 2
    """The most items kept for a bar."""
    summary_characters: Count = 240
    training_items: Count | None = None
    """Embedding is slow, so past this many items, further series give only those that validation reads."""


class MoeConfig(Validated):
    name: str = "fts-text-moe"
    context: Annotated[Whole, Field(ge=PATCH)] = 512
    """The most returns that a forecast reads."""
    layers: Count = 12
    width: Count = 384
    attention_heads: Count = 12
    experts: Count = 8
    routed: Count = 2
    """The experts that each bar goes through, besides the shared one."""
    expert_width: Count = 768
    shared_width: Count = 1536
    text: TextConfig = field(default_factory=TextConfig)
    reads_news: bool = False
    """Whether training held any text. Training sets this and the provenance."""
    as_of: Literal["close", "open"] = "close"
    """With "open", a bar also holds the news until the next session, apart from the rest. Set by training."""
    provenance: Provenance | None = None

    @property
    def text_inputs(self) -> int:
        """A bar's text: the mean embedding of its items, and with "open" that of its fresh ones beside it."""
        return self.text.width * (1 + (self.as_of == "open"))

    def __post_init__(self) -> None:
        if self.routed > self.experts:
            raise ValueError(f"routed must lie between 1 and experts, not {self.routed}")
        if self.width % (2 * self.attention_heads):
            raise ValueError(f"width must be a multiple of twice attention_heads, not {self.width}")
