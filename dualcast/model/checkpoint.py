"""A model on disk: one folder of JSON and safetensors, with a model card. The backbone is named, not held."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np

from dualcast import storage
from dualcast.config import ModelConfig, TokenizerConfig, canonical
from dualcast.errors import CheckpointError, InputError
from dualcast.files import PENDING, atomic_files, atomic_path, latest
from dualcast.model.reader import Reader, RevisionWeights
from dualcast.ops.backends import needs_torch

if TYPE_CHECKING:
    from dualcast.model.adapter import Adapter
    from dualcast.model.vocabulary import Vocabulary
    from dualcast.tokenizer import Tokenizer

BUNDLED = Path(__file__).parents[1] / "pretrained" / "dualcast-mini"
CARD = "README.md"
PEFT_FILES = "adapter_config.json", "adapter_model.safetensors"
"""A copy of a writer's last LoRA, as peft reads it. dualcast reads its own, which has a checksum."""
_PART = "model"
MARKERS = {"DualCast": f"{_PART}.json", "TextMoE": "moe.json"}
"""The file that says which kind of model a folder holds."""

Learned = TypeVar("Learned", "Adapter", Reader)
Fitted = TypeVar("Fitted")
Module = TypeVar("Module")


class Trained(NamedTuple, Generic[Learned, Fitted]):
    """One stage of the slow path: an Adapter and its Blend, or a Reader and its RevisionWeights."""

    adapter: Learned
    blend: Fitted


class _Saved:
    """A module as it was read from its files. A forecast without torch needs no more."""

    def __init__(self, config: Any, arrays: dict[str, np.ndarray], build: Callable[[], Any]) -> None:
        self.config, self._arrays, self._build = config, arrays, build
        self._module: Any = None

    def module(self) -> Any:
        if self._module is None:
            self._module = self._build()
        return self._module

    def arrays(self) -> dict[str, np.ndarray]:
        """Once it is built, the module may have been changed."""
        return self._arrays if self._module is None else self._module.arrays()


class _Part(Generic[Module]):
    """A field that takes a module, or a `_Saved` one that is built when it is first asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, checkpoint: object, owner: type) -> Module:
        if checkpoint is None:
            raise AttributeError(self._name)  # So the field has no default.
        held = vars(checkpoint)[self._name]
        return held.module() if isinstance(held, _Saved) else held

    def __set__(self, checkpoint: object, value: Module | _Saved) -> None:
        vars(checkpoint)[self._name] = value


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    config: ModelConfig
    tokenizer: "_Part[Tokenizer]" = _Part()
    vocabulary: "_Part[Vocabulary]" = _Part()
    card: str = ""
    adapters: dict[str, Trained[Any, Any]] = field(default_factory=dict)
    """One for each of `config.adapters`."""

    def arrays(self, part: Literal["tokenizer", "vocabulary"]) -> dict[str, np.ndarray]:
        return vars(self)[part].arrays()

    def write(self, folder: Path) -> None:
        """Write the files into `folder`. The one that marks it as a model comes last."""
        storage.save_part(
            folder, "tokenizer", asdict(vars(self)["tokenizer"].config), self.arrays("tokenizer")
        )
        for stage, (adapter, blend) in self.adapters.items():
            storage.save_part(folder, stage, asdict(blend), adapter.arrays())
        if self.adapters and not self.config.slow.reader:
            *_, (last, _) = self.adapters.values()
            for name, content in zip(PEFT_FILES, last.as_peft(self.config), strict=True):
                with atomic_path(folder / name) as file:
                    file.write_bytes(content)
        with atomic_path(folder / CARD) as card:
            card.write_text(self.card, encoding="utf-8")
        storage.save_part(folder, _PART, asdict(self.config), self.arrays("vocabulary"))

    @classmethod
    def load(
        cls, source: str | os.PathLike[str] | None = None, backbone: str | os.PathLike[str] | None = None
    ) -> Self:
        """From a folder, a Hub id, or the bundled model for None. `backbone` is where that lies now."""
        folder = locate_kind(source, "DualCast")
        config, arrays = storage.load_part(folder, _PART, ModelConfig)
        settings, words = storage.load_part(folder, "tokenizer", TokenizerConfig)
        tokenizer = _Saved(settings, words, partial(_tokenizer, folder, settings, words))
        vocabulary = _Saved(
            config.vocabulary, arrays, partial(_vocabulary, folder, config, arrays, tokenizer)
        )
        if not config.vocabulary.one_pass:
            vocabulary.module()
        elif not np.array_equal(arrays["points"], words["summary_codebook"]):
            raise _mismatch(folder)
        card = path.read_text("utf-8", "replace") if (path := latest(folder, CARD)).exists() else ""
        stages = {stage: _load_stage(folder, stage, config) for stage in config.adapters}
        return cls(config if backbone is None else config.on(backbone), tokenizer, vocabulary, card, stages)

    def digest(self) -> str:
        """A hash of all that decides the forecasts."""
        blends = [trained.blend for trained in self.adapters.values()]
        settings = canonical((self.config, vars(self)["tokenizer"].config, blends)).encode()
        arrays = [self.arrays("tokenizer"), self.arrays("vocabulary")]
        arrays += [trained.adapter.arrays() for trained in self.adapters.values()]
        return hashlib.sha256(b"".join([settings, *map(storage.serialise, arrays)])).hexdigest()


@needs_torch("this model's tokenizer")
def _tokenizer(folder: Path, config: TokenizerConfig, arrays: dict[str, np.ndarray]) -> "Tokenizer":
    from dualcast.tokenizer import Tokenizer

    return storage.fill(Tokenizer(config), arrays, folder).requires_grad_(False)


@needs_torch("this model")
def _vocabulary(
    folder: Path, config: ModelConfig, arrays: dict[str, np.ndarray], words: _Saved
) -> "Vocabulary":
    from dualcast.model.one_pass import vocabulary_class
    from dualcast.model.vocabulary import token_features

    features = token_features(words.module())
    if "features" not in arrays or "width" not in arrays:
        raise CheckpointError(f"{folder} is damaged: {_PART}.safetensors lacks tensors")
    if features.shape != arrays["features"].shape or not np.allclose(
        features.numpy(), arrays["features"], atol=1e-2
    ):
        raise _mismatch(folder)
    vocabulary = vocabulary_class(config.vocabulary)(config.vocabulary, features, int(arrays["width"]), 1.0)
    trained = {name: values for name, values in arrays.items() if not name.startswith("folded.")}
    return storage.fill(vocabulary, trained, folder).requires_grad_(False)


def _mismatch(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} is damaged: its model was trained with another tokenizer")


def _load_stage(folder: Path, stage: str, config: ModelConfig) -> Trained[Any, Any]:
    kind: Any = RevisionWeights
    build: Callable[[dict[str, np.ndarray]], Any] = Reader
    if not config.slow.reader:
        with needs_torch("a slow path that writes"):
            from dualcast.model.adapter import Adapter, Blend
        kind, build = Blend, partial(Adapter.from_arrays, config=config.slow)
    blend, arrays = storage.load_part(folder, stage, kind)
    try:
        return Trained(build(arrays), blend)
    except KeyError as error:
        raise CheckpointError(f"{folder} is damaged: {stage}.safetensors lacks tensors") from error
    except ValueError as error:
        raise CheckpointError(f"{folder} is damaged: its tensors do not fit its settings") from error


def holds_model(folder: Path) -> bool:
    return kind_in(folder) == "DualCast"


def save_model(
    folder: str | os.PathLike[str], kind: str, write: Callable[[Path], None], overwrite: bool
) -> None:
    path = Path(folder).expanduser()
    if not (path.is_dir() and any(path.iterdir())):
        with atomic_path(path) as scratch:
            write(scratch)
        return
    if not overwrite:
        raise InputError(f"{folder} is not empty; pass overwrite=True to write over the model in it")
    obsolete = [MARKERS[other] for other in MARKERS.keys() - {kind}] + [*PEFT_FILES] * holds_model(path)
    with atomic_files(path, obsolete) as scratch:
        write(scratch)


def kind_in(folder: Path) -> str | None:
    places = folder / PENDING, folder
    return next((kind for at in places for kind, marker in MARKERS.items() if (at / marker).exists()), None)


def locate_kind(source: str | os.PathLike[str] | None, kind: str) -> Path:
    folder = locate(source)
    if (found := kind_in(folder)) not in (kind, None):
        raise CheckpointError(f"{source or BUNDLED.name} holds a {found}, and this needs a {kind}")
    return folder


def locate(source: str | os.PathLike[str] | None) -> Path:
    if source is None:
        return BUNDLED
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if bundled := storage.bundled_folder(str(source)):
        return bundled
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_hub_id or folder.parent.is_dir():
        raise CheckpointError(f"there is no model folder {source}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors", CARD]))
    except Exception as error:
        raise CheckpointError(f"{source} is not a folder, and the Hub did not give it: {error}") from error
