"""Settings as checked, plain data: how they are read and identified, and those saved with a model."""

import json
import os
from collections.abc import Container, Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic.dataclasses

from dualcast.forecaster import Provenance
from dualcast.grammar import PATCH
from dualcast.seasonality_config import SeasonalityConfig
from dualcast.validated import Count, NonNegative, Positive, Range, Share, Validated, Whole

Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
MAY_CHANGE = {"may_change": True}
"""The metadata of a field that may change when a run resumes. `canonical` leaves it out."""


def canonical(value: object, keeping: Container[str] = ()) -> str:
    """Text that identifies settings by their values alone, whatever their classes and order of fields.

    Fields at their default are left out, so that a new field changes no identity. A released default
    must therefore never change: change the recipes instead. `keeping` names fields that count though they
    may change.
    """
    return json.dumps(_plain(value, keeping), sort_keys=True, separators=(",", ":"))


def _plain(value: Any, keeping: Container[str]) -> Any:
    if is_dataclass(value):
        kept = [own for own in fields(value) if own.metadata != MAY_CHANGE or own.name in keeping]
        pairs = ((own, _plain(getattr(value, own.name), keeping)) for own in kept)
        return {own.name: item for own, item in pairs if item != _plain(_default(own), keeping)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, keeping) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, keeping) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), keeping)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _default(own: Field[Any]) -> Any:
    return own.default if own.default_factory is MISSING else own.default_factory()


class TokenizerConfig(Validated):
    codes: int = 1024
    """Size of each of the four vocabularies: a power of two."""
    latent: Count = 16
    hidden: Count = 64
    candidates: Count = 8
    """First-level codewords tried per patch when encoding. 1 is the plain greedy search that fitting uses."""
    steps: Count = 4000
    """The fewest steps. A corpus with more batches than this is still read whole."""
    batch: Count = 4096
    reservoir: Count = 2**20
    """The patches kept, at 72 bytes each, for the steps after the corpus and for the summary codebook."""
    learning_rate: Positive = 1e-3
    commitment: NonNegative = 0.1
    ema_decay: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.99
    afe: bool = True
    afe_every: Count = 500
    afe_pool: Count = 64
    afe_low: NonNegative = 0.5
    """A codeword below this load may be moved. Equation 2 has 0.5, but on real prices none is so light."""
    afe_high: NonNegative = 2.0
    seed: Whole = 0

    def __post_init__(self) -> None:
        if self.codes < 4 or self.codes & (self.codes - 1):
            raise ValueError(f"codes must be a power of two from 4 up, not {self.codes}")
        if self.reservoir < self.codes:
            raise ValueError(f"reservoir must hold a patch for each code, not {self.reservoir}")
        if self.afe and not self.afe_low <= 1 <= self.afe_high:
            raise ValueError("afe_low must be 1 or less, and afe_high 1 or more")
        if self.candidates > self.codes:
            raise ValueError(f"candidates must lie between 1 and codes, not {self.candidates}")


class VocabularyConfig(Validated):
    free_rows: bool = False
    """Train every embedding and head row on its own, starting from the map of its codeword."""
    head_rank: Whole = 0
    """Width of the small network's output between the backbone and the head rows; 0 for no network."""
    embedding_scale: NonNegative = 1.0
    """Starting size of the financial embeddings, in units of the backbone's own."""
    drift_weight: Share = 1.0
    """The share kept, after training, of the summary head's preference for a rise over the same fall."""
    position: Literal["token", "patch"] = "token"
    """What takes one position in the backbone."""
    one_pass: bool = False
    """A head for each coming patch reads the last state, in place of trajectories through the backbone."""

    def __post_init__(self) -> None:
        if self.one_pass and self.position != "patch":
            raise ValueError("one_pass needs a position for each patch")
        if self.position == "patch" and (self.free_rows or not self.head_rank):
            raise ValueError("a position for each patch needs a head_rank, and no free_rows")


class TrendConfig(Validated):
    half_life: Positive = 48.0
    """Of the mean that gives the drift, in bars. A cash fund's yield changes over months."""
    drift_evidence: Range = (3.5, 5.5)
    """The standard errors from which it counts at all, and in full. A stock's best years stay below 3.5."""
    persistence_evidence: Range = (2.5, 4.5)
    most_persistence: Fraction = 0.9
    fewest_bars: Count = 64
    highest_yield: NonNegative = 0.005
    """Fewer bars prove only a drift as small as this: a new listing's run of limit moves soon ends."""


class BarConfig(Validated):
    rounding: Positive = 1.001
    """By this factor a close or an open may lie outside its bar."""
    enclosing_share: Share = 0.9
    """If fewer of a window's bars enclose their closes, its ranges are on another basis."""
    widest_range: Positive = 100.0
    """A range's variance is cut to this many times that of the recent closes."""
    volume_bars: Count = 64
    """The memory of the level that a volume is measured against."""
    still: Annotated[tuple[float, ...], pydantic.Field(min_length=PATCH, max_length=PATCH)] | None = None
    """What a model reads in place of a patch's unchanged closes, if it was not trained on any."""


class SamplingConfig(Validated):
    context_patches: Count = 6
    trajectories: Count = 8
    """Continuations that go through the backbone, unless the model needs only one pass."""
    paths: Count = 1024
    """Price paths behind the quantiles."""
    volatility_range: Range = (0.008, 0.03)
    """A history whose volatility per bar lies outside is scaled to the nearer end, and the forecast back."""
    rhythm: bool = False
    """Give each bar a scale from its time of day, the time since the bar before, and scheduled events."""
    follows_trends: bool = False
    """Follow a drift or a persistence that the history makes plain."""
    echo_share: Fraction = 0.0
    """The share of a bar's variance that follows the latest shocks."""
    echo_half_lives: Range = (4.0, 40.0)
    """In bars: of those shocks, and of the level that they are measured against."""
    leverage: Fraction = 0.0
    """How much more a fall counts in the volatility filter than the average shock, and a rise less."""
    range_share: Share = 0.0
    """How far a bar's range takes the place of its return in the filter, where it is known."""
    ceiling_ratio: Positive = 1.25
    ceiling_margin: Positive = 0.06
    """A path's volatility never passes the root sum of squares of this and that ratio times the volatility at
    the origin, in the units of `volatility_range`."""
    memory: Fraction = 0.6
    """In one pass, the correlation of a path's volatilities in neighbouring patches. With trajectories, the
    weight of a patch in a path's likeness to them, relative to the patch after it."""
    drift_likeness: NonNegative = 0.4
    """The weight of drift in that likeness, beside volatility, which says more about the next patch."""
    trends: TrendConfig = field(default_factory=TrendConfig)
    bars: BarConfig = field(default_factory=BarConfig)
    seasonality: SeasonalityConfig = field(default_factory=SeasonalityConfig)


class ReaderConfig(Validated):
    layer: Count | None = None
    """The layer whose states are read; by default the last."""
    items: Count = 8
    """The most that are read of one series."""
    hidden: Count = 32


class SlowConfig(Validated):
    rank: Count = 16
    layers: Count | None = None
    """How many of the top layers LoRA adapts; by default all."""
    tilt: bool = False
    """Write the forecast by tilting the fast path's distributions, not through the frozen heads."""
    greedy: bool = False
    """Show and reward against the greedy fast path, as the paper does, in place of the median."""
    history_patches: Count = 6
    recent_bars: Count = 5
    """News is recent for this many bars, and for at least a day."""
    news_tokens: Count = 512
    item_tokens: Count = 96
    rationale_tokens: Count = 192
    system: str = "You are an analyst."
    question: str = "What does this news mean for the price? Answer in one short paragraph."
    bridge: str = "Revised forecast:"
    """The text between the rationale and the forecast tokens."""
    dated: bool = False
    """The prompt names the series and the horizon, and says how fresh each item is."""
    teacher_prices: bool = False
    """In SFT the backbone writes its rationales from the prices too, given as text, as the paper's does."""
    blend: bool = True
    """Weigh the revision on validation. Otherwise the raw revision is the median, as in the paper."""
    reader: ReaderConfig | None = None
    """Read each item in one pass, and write no tokens. Of the keys above, only `recent_bars` and
    `item_tokens` then count."""

    def __post_init__(self) -> None:
        if self.reader and not self.blend:
            raise ValueError("a reader's revision is always weighed on validation, so blend must be true")

    @property
    def needs_heads(self) -> bool:
        """Whether the fast path's frozen heads write the reply."""
        return not (self.tilt or self.reader)


class ModelConfig(Validated):
    backbone: str
    revision: str | None = None
    name: str = "dualcast"
    vocabulary: VocabularyConfig = field(default_factory=VocabularyConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    int8: bool = False
    """Whether int8 weights passed this model's validation check, and so are its default on a CPU."""
    provenance: Provenance | None = None
    slow: SlowConfig = field(default_factory=SlowConfig)
    adapters: tuple[str, ...] = ()
    """The slow path's stages that are trained, in order. The last one forecasts."""
    bits: Literal[4, 8] | None = None
    """4 or 8 for a backbone that bitsandbytes quantises, in training and by default in forecasts."""
    backbone_mark: str | None = None
    """A hash of some of the backbone's weights, by which another backbone is refused."""
    exit_layer: Count | None = None
    """How many of the backbone's layers the fast path runs; by default all."""

    def __post_init__(self) -> None:
        if self.vocabulary.position == "patch" and self.adapters and self.slow.needs_heads:
            raise ValueError(
                "a position for each patch needs slow.reader or slow.tilt: its heads cannot write"
            )
        if self.adapters not in ((), ("sft",), ("sft", "grpo")):
            raise ValueError(f"adapters must be none, sft, or sft and grpo, not {self.adapters}")

    def on(self, backbone: str | os.PathLike[str]) -> Self:
        """The same model with its backbone somewhere else."""
        name = os.path.expanduser(backbone)
        return replace(self, backbone=os.path.abspath(name) if os.path.isdir(name) else name, revision=None)
