"""The cases that turn tokens' probabilities into price paths, on the bundled model's tables."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualcast.bench.case import Case, on_both, within
from dualcast.config import SamplingConfig
from dualcast.errors import InputError
from dualcast.grammar import MAX_HORIZON, MAX_PATHS, PATCH, TOKENS_PER_PATCH, patches_for
from dualcast.model.checkpoint import BUNDLED, Checkpoint
from dualcast.ops import forecast
from dualcast.ops import paths as drawing
from dualcast.ops.dynamics import Dynamics, VolatilityFilter
from dualcast.ops.forecast_torch import placed_tables, simulate_tensors
from dualcast.ops.paths import DecodingTables, Distributions, placed
from dualcast.ops.tables import Tables
from dualcast.runtime.trajectories import decoding_tables
from dualcast.tokenizer import Tokenizer

_LEVELS = np.arange(1, 10) / 10
_SOURCES = 8


def _dynamics(series: int, paths: int, steps: int) -> Dynamics:
    if steps > MAX_HORIZON or not 2 <= paths <= MAX_PATHS:
        raise InputError(f"a forecast has up to {MAX_HORIZON} steps, and 2 to {MAX_PATHS:,} paths")
    random = np.random.default_rng(0)
    start = random.uniform(
        [0, -0.2, -0.02, 1e-4, 1e-4, 0.05], [1e-3, 0.2, 0.02, 9e-4, 9e-4, 0.08], (series, 6)
    )
    scales = random.uniform(0.5, 2, (series, MAX_HORIZON))
    return Dynamics(
        scales.astype(np.float32), start.astype(np.float32), VolatilityFilter(0.4, 0.15, 0.02, 0.3)
    )


def _same_fan(paths: int) -> Any:
    """A draw on the very edge of a token may fall to its other side, which moves a quantile by one path."""
    return within(min(1e-3 + 2 / paths, 0.03))


def simulate(like: Tensor, series: int, paths: int, steps: int) -> Case:
    checkpoint, dynamics = Checkpoint.load(), _dynamics(series, paths, steps)
    arrays = checkpoint.arrays("vocabulary"), checkpoint.arrays("tokenizer")
    tables = Tables.of(*arrays, checkpoint.config.sampling.memory)
    readouts = torch.randn(series, tables.heads.readout.shape[1]) / 4

    def on_the_host(backend: str | None = None) -> np.ndarray:
        given = tables, readouts.numpy(), dynamics, 0, paths, steps, _LEVELS
        return forecast.simulate(*given, backend=backend).quantiles

    if like.is_cpu:
        return Case(on_both(on_the_host), _same_fan(paths))
    moves = placed(dynamics.take(slice(None), tables.ahead(steps)), like.device)
    draws = (
        torch.tensor(own).to(like.device) for own in (tables.marks(0, paths, steps)[..., :paths], _LEVELS)
    )
    there: Any = placed_tables(tables, like.device), readouts.to(like), moves, *draws
    run: Any = partial(simulate_tensors, *there)
    return Case(on_both(lambda backend=None: run(backend)[0]), _same_fan(paths))


def _trajectories(series: int, paths: int, steps: int) -> tuple[DecodingTables, Dynamics, int]:
    tokenizer, patches = Tokenizer.load(BUNDLED), patches_for(steps)
    tables = decoding_tables(
        tokenizer, torch.zeros(TOKENS_PER_PATCH, tokenizer.config.codes), SamplingConfig()
    )
    return tables, _dynamics(series, paths, steps).take(slice(None), patches * PATCH), patches


def draw_paths(like: Tensor, series: int, paths: int, steps: int) -> Case:
    tables, dynamics, patches = _trajectories(series, paths, steps)
    codes, uniforms = len(tables.points), torch.rand(patches, TOKENS_PER_PATCH, paths)

    def shares(rows: int) -> np.ndarray:
        return torch.randn(series, patches, rows, codes).softmax(-1).numpy()

    nodes, centres = tables.points[torch.randint(codes, (2, series, patches, _SOURCES)).numpy()]
    given = Distributions(shares(_SOURCES), nodes, shares(_SOURCES), centres, shares(2))

    def on_the_host(backend: str | None = None) -> np.ndarray:
        return drawing.draw_paths(
            tables, given, dynamics, uniforms.numpy(), steps, _LEVELS, backend=backend
        ).quantiles

    if like.is_cpu:
        return Case(on_both(on_the_host), _same_fan(paths))
    parts: list[Any] = [tables, given, dynamics]
    there: Any = (
        *(placed(own, like.device) for own in parts),
        uniforms.to(like),
        torch.tensor(_LEVELS).to(like.device),
    )
    run: Any = partial(drawing.draw_tensors, *there)
    return Case(on_both(lambda backend=None: run(backend)[2]), _same_fan(paths))


def decode_paths(like: Tensor, series: int, paths: int, steps: int) -> Case:
    tables, dynamics, patches = _trajectories(series, paths, steps)
    tokens = torch.randint(len(tables.points), (series, patches, TOKENS_PER_PATCH, paths)).numpy()
    return Case(on_both(drawing.decode_paths, tables, tokens.astype(np.uint16), dynamics), within(1e-4))
