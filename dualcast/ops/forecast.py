"""A one-pass model's paths and their quantiles, from tables that all series share.

At each patch a path draws its summary token's band of volatility, the token within that band, the group of
its shape, and one of that group's decoded shapes. Paths are sorted only at a few *knots*. Between two knots,
the returns of each rank are interpolated, which makes the fan smooth. The first step is summed over the
tokens and not drawn. All is in log returns since the origin. forecast_torch.py holds the reference.
"""

from typing import NamedTuple

import numpy as np

from dualcast.ops.backends import choose, native, thread_count
from dualcast.ops.dynamics import Array, Dynamics
from dualcast.ops.tables import Tables


class Simulated(NamedTuple):
    quantiles: Array
    """[series, step, level]"""
    rise: Array
    """[series, step]: the share of the paths that lie above the origin."""
    ordered: Array
    """[series, step, path]: each step's returns in rising order. Empty unless asked for, like `walks`."""
    walks: Array
    """[series, step, path]: the paths as they were drawn."""

    def paths(self) -> np.ndarray:
        """Each path with the return of its rank, so that the quantiles are exactly the paths'."""
        paths = np.empty_like(self.walks)
        np.put_along_axis(paths, self.walks.argsort(), self.ordered, -1)
        return paths


def simulate(
    tables: Tables,
    readouts: np.ndarray,
    dynamics: Dynamics,
    seed: int,
    paths: int,
    steps: int,
    levels: np.ndarray,
    *,
    whole: bool = False,
    backend: str | None = None,
) -> Simulated:
    """From readouts [series, bottleneck]. The dynamics reach `tables.ahead(steps)` or further."""
    marks, dynamics = tables.marks(seed, paths, steps), dynamics.take(slice(None), tables.ahead(steps))
    if (backend := choose("paths", "cpu", backend)) != "cpp":
        from dualcast.ops.forecast_torch import simulate_on_host

        return Simulated(
            *simulate_on_host(tables, readouts, dynamics, marks[..., :paths], steps, levels, backend)
        )
    question = marks, paths, steps, levels, whole, thread_count()
    return Simulated(*native().simulate_paths(tables.packed, readouts, *dynamics, *question))
