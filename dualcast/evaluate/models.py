"""From what a user names to forecasters. This is the only module here that knows models by name."""

import inspect
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dualcast.errors import InputError
from dualcast.evaluate import peers
from dualcast.evaluate.baselines import Drift, Ewma, GarchT, NoChange
from dualcast.evaluate.controls import CONTROLS
from dualcast.forecaster import Forecaster

BUNDLED = "dualcast"
PROMPTED = "prompted"
REFERENCE = NoChange.name
DEFAULT = (BUNDLED, GarchT.name)
SIMPLE = {model.name: model for model in (NoChange, Drift, Ewma)}
BASELINES = {**SIMPLE, GarchT.name: GarchT}
PEERS = {model.name: model for model in (peers.Chronos2, peers.TimesFM)}

_CHECKPOINT_OPTIONS = ("mode", "decode", "adapter", "news", "precision", "backbone")
_SPEC = re.compile(r"(?P<source>.*?)(?P<options>(?:,\s*\w+=[^,]*)*)", re.DOTALL)
_IMPORT = re.compile(r"[\w.]+:[\w.]+")


def load_models(
    specs: Iterable[str | Path | Forecaster], seed: int = 0, device: str | None = None
) -> dict[str, Forecaster]:
    """The models by name: those given, in order, then the simple baselines.

    A spec is a forecaster, or text such as `garch-t`, `my_module:Model` or `runs/mini,decode=greedy`.
    """
    named: list[tuple[str, Forecaster]] = []
    for spec in specs:
        model: Any = spec
        name = None
        if isinstance(spec, str | Path):
            source, options = _parse(str(spec))
            name = options.pop("name", None)
            model = _load(source, options, seed, device)
        _check(model, spec)
        named.append((name or model.name, model))

    models: dict[str, Forecaster] = {}
    for name, model in named:
        if not name.strip() or not name.isprintable():
            raise InputError(f"a model's name must be printable text, not {name!r}")
        if name in models or (name in SIMPLE and type(model) is not SIMPLE[name]):
            raise InputError(f"two models are called {name!r}: rename one, as in --model SPEC,name=other")
        models[name] = model
    for name, baseline in SIMPLE.items():
        models[name] = models.pop(name, baseline())

    longest = max(model.context for model in models.values())
    for model in models.values():
        if isinstance(model, peers.Peer):
            model.context = longest
    return models


def _parse(spec: str) -> tuple[str, dict[str, str]]:
    match = _SPEC.fullmatch(spec.strip())
    assert match  # the source may be any text
    return match["source"], {
        key: value.strip() for key, value in re.findall(r"(\w+)=([^,]*)", match["options"])
    }


def _load(source: str, options: dict[str, str], seed: int, device: str | None) -> Any:
    known = source.lower()
    if known == PROMPTED:
        return _prompted(options, device)
    if known not in {*BASELINES, *PEERS} and not _IMPORT.fullmatch(source):
        return _checkpoint(source, options, seed, device)
    if options:
        raise InputError(f"{source} takes only name=, not {', '.join(options)}")
    if known in BASELINES:
        return BASELINES[known]()
    if known in PEERS:
        return PEERS[known](device=device)
    try:
        found = pkgutil.resolve_name(source)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {source}: {error}") from error
    if not callable(found) or (hasattr(found, "predict") and not isinstance(found, type)):
        return found
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{source} needs arguments: name a forecaster, or something that makes one"
        ) from error
    return found()


def _checkpoint(source: str, options: dict[str, str], seed: int, device: str | None) -> Forecaster:
    from dualcast.model.checkpoint import holds_model

    bundled = source.lower() in (BUNDLED, f"{BUNDLED}-mini") and not holds_model(Path(source))
    if not (bundled or "/" in source or (source and Path(source).is_dir())):
        choices = ", ".join([BUNDLED, *BASELINES, PROMPTED, *PEERS])
        raise InputError(f"unknown model {source!r}: give one of {choices}, a checkpoint or module:attribute")
    if unknown := options.keys() - {*_CHECKPOINT_OPTIONS}:
        known = ", ".join(f"{option}=" for option in _CHECKPOINT_OPTIONS)
        raise InputError(f"a checkpoint takes {known} and name=, not {', '.join(unknown)}")
    control = options.pop("news", None)
    if control not in (None, *CONTROLS):
        raise InputError(f"news must be one of {', '.join(CONTROLS)}; got {control!r}")

    from dualcast.pipeline.dualcast import DualCast

    model = _saved(None if bundled else source, options, device)
    if options and not isinstance(model, DualCast):
        raise InputError(f"{source} is an FTS-Text-MoE, which takes no {', '.join(options)}")
    forecaster = model.forecaster(seed=seed, **options)
    return forecaster if control is None else Controlled(forecaster, control)


def _saved(source: str | None, options: dict[str, str], device: str | None) -> Any:
    """Takes the options that say how to load it."""
    from dualcast.pipeline.loading import load_model

    return load_model(
        source,
        device=device,
        precision=options.pop("precision", "auto"),
        backbone=options.pop("backbone", None),
    )


def _prompted(options: dict[str, str], device: str | None) -> Forecaster:
    from dualcast.evaluate.prompted import Prompted
    from dualcast.pipeline.dualcast import DualCast

    model = _saved(options.pop("of", None), options, device)
    if options or not isinstance(model, DualCast):
        raise InputError(f"{PROMPTED} takes of= (a DualCast checkpoint), precision=, backbone= and name=")
    return Prompted(model)


class Controlled:
    """A forecaster that the runner shows a control in place of the real news."""

    def __init__(self, model: Any, word: str) -> None:
        self.control, self.name = CONTROLS[word], f"{model.name}, {CONTROLS[word]}"
        self.context, self.provenance, self.fingerprint = model.context, model.provenance, model.fingerprint
        self.predict = model.predict


def _check(model: Any, spec: Any) -> None:
    context = getattr(model, "context", 0)
    if not (
        isinstance(getattr(model, "name", None), str)
        and callable(getattr(model, "predict", None))
        and hasattr(context, "__index__")
        and context >= 1
    ) or isinstance(model, type):
        raise InputError(
            f"{spec!r} is not a forecaster: it must be an object with a name, a context (the most prices "
            "that it reads) and predict(histories, horizon, quantiles)"
        )
