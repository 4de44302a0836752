"""A model on disk: one folder of JSON and safetensors, with a model card. The backbone is named, not held."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from dualcast import storage
from dualcast.config import ModelConfig, canonical
from dualcast.errors import CheckpointError, InputError
from dualcast.files import PENDING, atomic_files, atomic_path, latest
from dualcast.model.adapter import Adapter, Blend
from dualcast.model.patchwise import vocabulary_class
from dualcast.model.reader import Reader, RevisionWeights
from dualcast.model.vocabulary import Vocabulary, token_features
from dualcast.tokenizer import Tokenizer

BUNDLED = Path(__file__).parents[1] / "pretrained" / "dualcast-mini"
CARD = "README.md"
_PART = "model"
MARKERS = {"DualCast": f"{_PART}.json", "TextMoE": "moe.json"}
"""The file that says which kind of model a folder holds."""

Learned = TypeVar("Learned", Adapter, Reader)
Fitted = TypeVar("Fitted")


class Trained(NamedTuple, Generic[Learned, Fitted]):
    """One stage of the slow path: an Adapter and its Blend, or a Reader and its RevisionWeights.

    Its weights are saved in half precision.
    """

    adapter: Learned
    blend: Fitted

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in self.adapter.arrays().items()}


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    card: str = ""
    adapters: dict[str, Trained[Any, Any]] = field(default_factory=dict)
    """One for each of `config.adapters`."""

    def write(self, folder: Path) -> None:
        """Write the files into `folder`. The one that marks it as a model comes last."""
        self.tokenizer.save(folder)
        for stage, trained in self.adapters.items():
            storage.save_part(folder, stage, asdict(trained.blend), trained.tensors())
        with atomic_path(folder / CARD) as card:
            card.write_text(self.card, encoding="utf-8")
        storage.save_part(folder, _PART, asdict(self.config), self.vocabulary.state_dict())

    @classmethod
    def load(cls, source: str | os.PathLike[str] | None = None) -> Self:
        """From a folder, a Hub id, or the bundled model for None."""
        folder = locate_kind(source, "DualCast")
        config, tensors = storage.load_part(folder, _PART, ModelConfig)
        tokenizer = Tokenizer.load(folder)
        features = token_features(tokenizer)
        if "features" not in tensors or "width" not in tensors:
            raise CheckpointError(f"{folder} is damaged: {_PART}.safetensors lacks tensors")
        if features.shape != tensors["features"].shape or not features.allclose(
            tensors["features"], atol=1e-2
        ):
            raise CheckpointError(f"{folder} is damaged: its model was trained with another tokenizer")
        vocabulary = vocabulary_class(config.vocabulary)(
            config.vocabulary, features, int(tensors["width"]), embedding_size=1.0
        )
        storage.fill(vocabulary, tensors, folder).requires_grad_(False)
        card = path.read_text("utf-8", "replace") if (path := latest(folder, CARD)).exists() else ""
        return cls(
            config, tokenizer, vocabulary, card, {s: _load_stage(folder, s, config) for s in config.adapters}
        )

    def digest(self) -> str:
        """A hash of all that decides the forecasts."""
        blends = [trained.blend for trained in self.adapters.values()]
        settings = canonical((self.config, self.tokenizer.config, blends)).encode()
        tensors = [self.tokenizer.state_dict(), self.vocabulary.state_dict()]
        tensors += [trained.tensors() for trained in self.adapters.values()]
        return hashlib.sha256(b"".join([settings, *map(storage.serialise, tensors)])).hexdigest()


def _load_stage(folder: Path, stage: str, config: ModelConfig) -> Trained[Any, Any]:
    kind: Any = RevisionWeights if config.slow.reader else Blend
    blend, tensors = storage.load_part(folder, stage, kind)
    arrays = {name: values.numpy() for name, values in tensors.items()}
    try:
        adapter: Any = Reader(arrays) if config.slow.reader else Adapter.from_arrays(arrays, config.slow)
    except KeyError as error:
        raise CheckpointError(f"{folder} is damaged: {stage}.safetensors lacks tensors") from error
    except ValueError as error:
        raise CheckpointError(f"{folder} is damaged: its tensors do not fit its settings") from error
    return Trained(adapter, blend)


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
    with atomic_files(path, obsolete=[MARKERS[other] for other in MARKERS.keys() - {kind}]) as scratch:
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
    if source == BUNDLED.name:
        return BUNDLED
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_hub_id or folder.parent.is_dir():
        raise CheckpointError(f"there is no model folder {source}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors", CARD]))
    except Exception as error:
        raise CheckpointError(f"{source} is not a folder, and the Hub did not give it: {error}") from error
