"""The operators that can be timed, and the case of one at some shape. This imports nothing heavy."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from dualcast.ops.backends import needs_torch

OURS, REFERENCE = "dualcast", "torch reference"
FLOATS = ("float32", "bfloat16", "float16")


class Case(NamedTuple):
    contenders: dict[str, Callable[[], Any]]
    """OURS, its reference, and the peers that are installed, each on the same inputs."""
    agree: Callable[[Any, Any], bool]
    """Whether our result and another's differ by no more than rounding explains."""
    flops: float = 0

    def check(self) -> dict[str, bool]:
        """Whether each of the others agrees with us. It comes before any timing, since a fit learns."""
        ours = self.contenders[OURS]()
        return {name: bool(self.agree(ours, run())) for name, run in self.contenders.items() if name != OURS}


class Operator(NamedTuple):
    module: str
    """Where in this package a function of the operator's name makes its case."""
    family: str
    """Its name in `ops.backends.OPERATORS`."""
    shape: Mapping[str, int]
    """By default, the sizes of the bundled model."""
    dtypes: tuple[str, ...] = ("float32",)
    on_gpu: bool = True


_SEARCH = {"rows": 65_536, "levels": 3, "codes": 1024, "dim": 16}
_CODEC = {"rows": 4096, "codes": 1024, "dim": 16}
_HEAD = {"width": 576, "codes": 1024}
_LAYERS = {"layers": 30, "width": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "head_dim": 64}
_PATHS = {"series": 8, "paths": 1024, "steps": 64}
_REWARDS = Operator("rewards", "rewards", {"rows": 512}, ("float64",), on_gpu=False)

OPERATORS = {
    "rvq_encode": Operator("quantiser", "rvq_encode", _SEARCH, FLOATS),
    "codebook_stats": Operator("quantiser", "codebook_stats", _SEARCH, FLOATS),
    "afe_rebalance": Operator("quantiser", "afe_rebalance", _CODEC | {"rows": 262_144}),
    "encode": Operator("quantiser", "codec", _CODEC | {"candidates": 8}, ("float64",)),
    "decode": Operator("quantiser", "codec", _CODEC, ("float64",)),
    "fit_step": Operator("quantiser", "codec", _CODEC),
    "head_loss": Operator("network", "head_loss", {"rows": 256, **_HEAD, "words": 49_152}, FLOATS),
    "head_sample": Operator("network", "head_sample", {"rows": 8, **_HEAD}, FLOATS),
    "text_nats": Operator("network", "head_loss", {"rows": 64, "width": 576, "words": 49_152}, FLOATS),
    "dense": Operator("network", "paths", {"rows": 256, **_HEAD}, on_gpu=False),
    "decoder": Operator("network", "decoder", {"rows": 8, "context": 96, **_LAYERS}, FLOATS),
    "simulate": Operator("paths", "paths", _PATHS),
    "draw_paths": Operator("paths", "paths", _PATHS),
    "decode_paths": Operator("paths", "paths", _PATHS, on_gpu=False),
    "improvement_rewards": _REWARDS,
    "rank_rewards": _REWARDS,
    "format_rewards": _REWARDS._replace(shape={"rows": 512, "steps": 167}),
}


def build(name: str, shape: Mapping[str, int], dtype: str, device: Any) -> Case:
    """The same arguments give the same inputs. Sizes that `shape` lacks are the operator's defaults."""
    operator = OPERATORS[name]
    with needs_torch(name):
        make = getattr(import_module(f"dualcast.bench.{operator.module}"), name)
    sizes = {**operator.shape, **shape}
    if operator.module == "rewards":
        return make(**sizes)
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # The first argument of a case is a tensor whose dtype and device its inputs take.
        return make(torch.empty(0, dtype=getattr(torch, dtype), device=device), **sizes)


def within(tolerance: float) -> Callable[[Any, Any], bool]:
    """For arrays, tensors or tuples of them: the length of each difference, relative to the other's own."""

    def agree(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, tuple):
            return all(agree(*pair) for pair in zip(ours, theirs, strict=True))
        import numpy as np

        ours, theirs = (
            own.double().numpy(force=True) if hasattr(own, "double") else own for own in (ours, theirs)
        )
        return ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(
            theirs
        )

    return agree


def on_both(function: Callable[..., Any], *arguments: Any, reference: str = REFERENCE) -> dict[str, Any]:
    """The contenders of an operator that takes a `backend`."""
    return {OURS: lambda: function(*arguments), reference: lambda: function(*arguments, backend="torch")}
