"""The format of a saved part of a model: NAME.json for its settings and NAME.safetensors for its tensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dualcast.errors import CheckpointError
from dualcast.files import atomic_files, latest
from dualcast.migrations import missing_keys, upgraded

if TYPE_CHECKING:
    from torch import nn
from dualcast.validated import parse

FORMAT_VERSION = 4

Config = TypeVar("Config")
Module = TypeVar("Module", bound="nn.Module")


def bundled_folder(name: str) -> Path | None:
    """That of a model which comes with dualcast, such as dualcast-mini."""
    folders = Path(__file__).with_name("pretrained").glob("dualcast-*")
    return next((own for own in folders if own.name == name.lower()), None)


def arrays_of(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From tensors on any device, or from arrays."""
    return {
        key: np.asarray(value if isinstance(value, np.ndarray) else value.numpy(force=True), order="C")
        for key, value in tensors.items()
    }


def serialise(tensors: Mapping[str, Any]) -> bytes:
    return save(arrays_of(tensors))


def _checksum(config: Mapping[str, Any]) -> str:
    """Of the settings as they were saved, so a key that a later release adds does not change it."""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def save_part(folder: Path, name: str, config: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    data = serialise(tensors)
    header = {
        "format_version": FORMAT_VERSION,
        "sha256": hashlib.sha256(data).hexdigest(),
        "config_sha256": _checksum(config),
        "config": config,
    }
    with atomic_files(folder) as scratch:
        (scratch / f"{name}.json").write_text(json.dumps(header, indent=1) + "\n", encoding="utf-8")
        (scratch / f"{name}.safetensors").write_bytes(data)


def load_part(folder: Path, name: str, kind: type[Config]) -> tuple[Config, dict[str, np.ndarray]]:
    folder = folder.expanduser()
    try:
        header = json.loads(latest(folder, f"{name}.json").read_bytes())
        version, saved = header["format_version"], header["config"]
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format {version} and this dualcast reads up to "
                f"{FORMAT_VERSION}: upgrade dualcast"
            )
        data = latest(folder, f"{name}.safetensors").read_bytes()
        if hashlib.sha256(data).hexdigest() != header["sha256"]:
            raise CheckpointError(f"{folder} is damaged: {name}.safetensors does not match its checksum")
        config = parse(kind, saved)
        if version < 4 and "config_sha256" not in header:
            if missing := list(missing_keys(name, version, saved, config)):
                raise CheckpointError(f"{folder} is damaged: {name}.json lacks {', '.join(missing)}")
        elif _checksum(saved) != header["config_sha256"]:
            raise CheckpointError(f"{folder} is damaged: the settings in {name}.json were changed")
        return config if version == FORMAT_VERSION else parse(kind, upgraded(name, version, saved)), load(
            data
        )
    except OSError as error:
        raise CheckpointError(f"cannot read the saved {name} {error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise CheckpointError(f"{folder} is damaged: {name}.json is not valid ({error})") from error


def fill(module: Module, tensors: Mapping[str, Any], folder: Path, *, assign: bool = False) -> Module:
    import torch

    try:
        module.load_state_dict({key: torch.as_tensor(value) for key, value in tensors.items()}, assign=assign)
    except RuntimeError as error:
        raise CheckpointError(f"{folder} is damaged: its tensors do not fit its settings") from error
    return module
