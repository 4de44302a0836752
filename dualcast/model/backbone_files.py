"""A backbone's files: where they are, their tensors as NumPy arrays, and the mark that identifies them."""

import hashlib
import json
import math
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants
from safetensors import safe_open

from dualcast.config import ModelConfig
from dualcast.errors import CheckpointError
from dualcast.ops.decoder_int8 import BFLOAT16, widened

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"BF16": BFLOAT16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_MARKED_ROWS = 64


def is_folder(config: ModelConfig) -> bool:
    """Whether the backbone is named by a folder, and not by a Hub id."""
    return (folder := Path(config.backbone)).is_dir() or folder.is_absolute()


def on_disk(config: ModelConfig, name: str) -> Path | None:
    """A file in the backbone's folder, or in the Hub's cache of its pinned commit.

    huggingface_hub can look there too, but importing that part of it takes longer than opening the backbone.
    """
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *config.backbone.split("/")]))
    folder = Path(config.backbone) if is_folder(config) else repository / "snapshots" / str(config.revision)
    return folder / name if (folder / name).is_file() else None


def fetch(config: ModelConfig, name: str) -> Path:
    """A file of the backbone, downloaded if need be. OSError if there is none."""
    if path := on_disk(config, name):
        return path
    if is_folder(config):
        raise FileNotFoundError(f"it has no {name}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(config.backbone, name, revision=config.revision))
    except Exception as error:
        raise OSError(first_line(error)) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def unloadable(config: ModelConfig, error: Exception) -> CheckpointError:
    gone = is_folder(config) and not Path(config.backbone).is_dir()
    cause = "there is no such folder; give its new place with --backbone" if gone else first_line(error)
    return CheckpointError(f"cannot load or download the backbone {config.backbone}: {cause}")


class Safetensors:
    """A backbone's weights. They are mapped, so only what is used is read."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._places: dict[str, tuple[mmap.mmap, int, dict[str, Any]]] = {}
        for path in _weight_files(config):
            safe_open(path, "np")  # It checks the header, but cannot give bfloat16 to NumPy.
            with path.open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            start = 8 + int.from_bytes(data[:8], "little")
            self._places |= {name: (data, start, entry) for name, entry in json.loads(data[8:start]).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._places and self._places[name][2].get("dtype") in _DTYPES

    def __getitem__(self, name: str) -> np.ndarray:
        """As saved, with no copy."""
        if name not in self:
            raise CheckpointError(f"the backbone {self.config.backbone} is damaged: it lacks {name}")
        data, start, entry = self._places[name]
        count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
        return np.frombuffer(data, _DTYPES[entry["dtype"]], count, offset).reshape(entry["shape"])

    def release(self) -> None:
        """Hand back the pages that have been read. They are read again if they are used again."""
        for data in {place[0] for place in self._places.values()}:
            data.madvise(mmap.MADV_DONTNEED)


def _weight_files(config: ModelConfig) -> list[Path]:
    if on_disk(config, _SINGLE) or not on_disk(config, _INDEX):
        with suppress(OSError):
            return [fetch(config, _SINGLE)]
    shards = json.loads(fetch(config, _INDEX).read_bytes()).get("weight_map", {})
    return [fetch(config, name) for name in sorted(set(shards.values()))]


def array_of(values: Any) -> np.ndarray:
    """An array as it is, or a tensor as `Safetensors` would give it."""
    if isinstance(values, np.ndarray):
        return values
    import torch

    values = values.detach().cpu().contiguous()
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()


def mark_of(table: Any) -> str:
    """A hash of embeddings from all over the table. It is the same in every precision that is offered."""
    bits = widened(array_of(table[:: max(len(table) // _MARKED_ROWS, 1)])).view(np.uint32)
    nearest_bfloat16 = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return hashlib.sha256(nearest_bfloat16.tobytes()).hexdigest()[:16]


def check_mark(config: ModelConfig, table: Any) -> None:
    if config.backbone_mark not in (None, mark_of(table)):
        raise CheckpointError(
            f"{config.backbone} is not the backbone that {config.name} was trained on: its weights differ"
        )


def check_depth(depth: int | None, total: int) -> None:
    if depth and depth > total:
        raise CheckpointError(f"the exit layer is {depth}, and the backbone has only {total} layers")
