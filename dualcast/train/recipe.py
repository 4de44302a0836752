"""Recipes: TOML files that say what to train and how."""

import tomllib
from collections.abc import Sequence
from dataclasses import field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field

from dualcast.config import MAY_CHANGE, ModelConfig, TokenizerConfig
from dualcast.errors import InputError
from dualcast.grammar import REVISED_STEPS
from dualcast.moe.config import MoeConfig
from dualcast.validated import Count, NonNegative, Positive, Range, Share, Validated, Whole, parse

T = TypeVar("T")

BUILT_IN = Path(__file__).parent / "recipes"


def _iso_day(day: str) -> str:
    if day and date.fromisoformat(day).isoformat() != day:
        raise ValueError(f"write the date {day} as YYYY-MM-DD")
    return day


Day = Annotated[str, AfterValidator(_iso_day)]


class DataConfig(Validated):
    train_end: Day | None = None
    """Last training day. By default the last `validation_share` of the days is held out."""
    validation_end: Day | None = None
    validation_share: Share = 0.15
    exclude: tuple[str, ...] = ()
    """Series to leave out, as shell patterns."""
    calendar: str | None = None
    """The market whose closing times decide which news was known; by default each series' own."""
    jumps: Literal["adjust", "keep"] | None = None
    """What to do at a jump like a split. By default no window spans one."""
    flipped: Share = 0.5
    """Share of windows whose returns change sign. One half removes the drift of surviving stocks."""
    centred: bool = False
    """Take each series' mean return out. That too removes the survivors' drift, and keeps what falls do."""
    withheld: Share = 0.0
    """Share of windows that lose their events; likewise their ranges, and their volumes."""
    rescale: NonNegative = 0.25
    """Standard deviation of the log of the factor by which a window's returns are multiplied."""
    resampled: Share = 0.1
    """Share of windows that take every second to fifth bar."""
    stale: Share = 0.0
    """Share of windows in which closes go stale, or the price stands still for a while."""
    simulated: Share = 0.25
    simulated_volatility: Range = (0.007, 0.03)
    as_of: Literal["close", "open"] = "close"
    """Up to when a window knows the news: the end of its last bar, or 30 minutes before the next session."""


class ScheduleConfig(Validated):
    steps: Count
    batch: Count
    """Over all processes."""
    learning_rate: Positive = field(default=0.02, metadata=MAY_CHANGE)
    weight_decay: NonNegative = 0.0
    validate_every: Count = field(default=250, metadata=MAY_CHANGE)
    checkpoint_every: Count = field(default=25, metadata=MAY_CHANGE)
    micro_batch: Count | None = field(default=None, metadata=MAY_CHANGE)
    """The most of the batch that one process takes through the model at once. Gradients accumulate."""

    def parts(self, items: Sequence[T], accelerator: Any) -> list[Sequence[T]]:
        """This process's micro-batches of a whole batch."""
        return chunks(items[accelerator.process_index :: accelerator.num_processes], self.micro_batch)

    def at_once(self, processes: int) -> int:
        """The size of the largest of them."""
        return min(self.micro_batch or self.batch, -(-self.batch // processes))


def chunks(items: Sequence[T], size: int | None) -> list[Sequence[T]]:
    step = size or max(len(items), 1)
    return [items[first : first + step] for first in range(0, len(items), step)]


class FastConfig(Validated):
    embeddings: ScheduleConfig
    """Trains embeddings and heads together, through the backbone. Its batch counts windows."""
    heads: ScheduleConfig | None = None
    """Then trains the heads alone on stored states, which cost far less. Its batch counts patches."""
    head_windows: Count = 1000
    window_patches: Count = 10
    loss_weights: tuple[NonNegative, NonNegative, NonNegative, NonNegative] = (1.0, 0.5, 0.25, 0.125)
    validation_windows: Count = field(default=48, metadata=MAY_CHANGE)
    """Windows in the checks made while training."""

    def __post_init__(self) -> None:
        if self.window_patches < 2:
            raise ValueError("window_patches must be at least 2: the first patch is context only")


class SftConfig(Validated):
    schedule: ScheduleConfig
    examples: Count = 2400
    """The most that are built. Training passes over them as often as its steps need."""
    temperature: Positive = field(default=0.7, metadata=MAY_CHANGE)
    """At which the backbone writes their rationales."""
    trend_share: Share = 0.25
    """The share of rationales that begin by describing the recent trend."""
    silent_share: Share = 0.05
    """The share of examples whose news is withheld, so that a prompt without any is not strange."""
    rationale_weight: Share = 0.1
    """The weight of a rationale's mean loss, where a summary token's is 1."""
    half_life_years: Positive | None = None
    """A reader's example counts half as much for each such span before the newest, since feeds change."""
    passes: Count = 5
    """A reader's stages end early rather than pass over their examples more often."""


class GrpoConfig(Validated):
    schedule: ScheduleConfig
    """Its batch counts prompts."""
    prompts: Count = 2400
    """The most that are built."""
    group: Count = 8
    """Rollouts for each prompt."""
    reward_weights: tuple[NonNegative, NonNegative, NonNegative] = (1.0, 0.3, 0.1)
    """Of the improvement, rank and format rewards."""
    delta: Positive = 0.1
    clip: Positive = 0.2
    kl_weight: Share = 0.02
    score_weight: NonNegative = 0.0
    """Of a proper score of the whole revised distribution, which the paper lacks."""
    horizons: tuple[Annotated[int, Field(ge=1, le=REVISED_STEPS)], ...] = (REVISED_STEPS,)
    """Each prompt is rewarded at one of these, as in equation 8. A reader takes the ends of its spans."""
    normalise: bool = False
    """Divide each group's advantages by their standard deviation, as the paper's GRPO does."""

    def __post_init__(self) -> None:
        if self.group < 2:
            raise ValueError("group must be at least 2: a rollout is judged against the others of its group")
        if not self.horizons:
            raise ValueError("horizons must hold at least one")


class ComputeConfig(Validated):
    """How the work is done, which may change when a run resumes."""

    gradient_checkpointing: bool = False
    attention: Literal["auto", "sdpa", "flash-attn"] = "auto"
    bfloat16: bool = True
    """Where the hardware has it."""
    int8: bool = False
    """On a CPU, the slow path's examples and rollouts take the frozen products in int8, whatever the model's
    default. So do its gradients, where there is no bfloat16."""


class Recipe(Validated):
    model: ModelConfig
    fast: FastConfig
    fine_tune: FastConfig | None = None
    """Takes the place of `fast` in a run that starts from a checkpoint."""
    sft: SftConfig | None = None
    grpo: GrpoConfig | None = None
    seed: Whole = 0
    data: DataConfig = field(default_factory=DataConfig)
    compute: ComputeConfig = field(default_factory=ComputeConfig, metadata=MAY_CHANGE)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    tokenizer_patches: Count = 4_000_000
    report_windows: Count = field(default=1000, metadata=MAY_CHANGE)
    """Validation windows of each set behind the model card."""
    int8_windows: Count = field(default=200, metadata=MAY_CHANGE)
    news_windows: Count = 600
    """Validation windows with news, on which the revision's weights are fitted."""

    def __post_init__(self) -> None:
        if self.grpo and not self.sft:
            raise ValueError("[grpo] needs [sft], whose adapter it starts from")
        model = self.model
        if self.sft and model.vocabulary.position == "patch" and model.slow.needs_heads:
            raise ValueError(
                "a position for each patch needs model.slow.reader or model.slow.tilt: its heads cannot write"
            )
        if model.adapters or model.int8 or model.provenance:
            raise ValueError("model.adapters, model.int8 and model.provenance are for training to set")


class MoeRecipe(Validated):
    moe: MoeConfig
    schedule: ScheduleConfig
    """Its batch counts windows."""
    seed: Whole = 0
    data: DataConfig = field(default_factory=DataConfig)
    text_share: Share = 0.5
    """Share of the training windows that are drawn around a bar with text. The rest hold prices only."""
    text_noise: NonNegative = 1.0
    """Length of the random vector added in training to an item's embedding, whose own length is 1."""
    huber_delta: Positive = 2.0
    balance_weight: NonNegative = 0.02
    validation_windows: Count = 1000
    """Windows behind the bands. With up to as many again that end at text, they also fit the weights."""


def load_recipe(name: str) -> Recipe | MoeRecipe:
    """A built-in recipe by name, or a TOML file."""
    path = recipe_path(name)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return parse(MoeRecipe, table) if "moe" in table else parse(Recipe, table)
    except (ValueError, OSError) as error:
        raise InputError(f"recipe {name}: {error}") from error


def recipe_path(name: str) -> Path:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    path = built_in.get(name.lower(), Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"no recipe {name!r}: give a TOML file or one of {', '.join(sorted(built_in))}")
    return path


def recipe_for(model: ModelConfig) -> str:
    """The built-in recipe whose schedules suit a checkpoint."""
    if model.vocabulary.position == "patch":
        return "qwen3-8b-fast" if model.backbone == "Qwen/Qwen3-8B" else "mini"
    if not model.slow.blend:
        return "qwen3-8b-paper" if model.vocabulary.free_rows else "mini-paper"
    return "qwen3-8b" if model.vocabulary.free_rows else "mini-0.1"
