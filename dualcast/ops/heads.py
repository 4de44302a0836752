"""The heads of a one-pass model: from the backbone's last state to the tokens of every coming patch.

Summary tokens stand in BANDS of volatility, each in the order of drift. Shapes stand in GROUPS, each a fixed
table of L0, L1 and L2. A head gives its patch's S, and the group of its shape given that S. So shapes can be
decoded once for all series.

The arithmetic takes NumPy arrays and tensors alike, and serves training and forecasts.
"""

from typing import NamedTuple

from dualcast.grammar import MAX_HORIZON, PATCH
from dualcast.ops.dynamics import Array

LEADS = MAX_HORIZON // PATCH
BANDS = GROUPS = 32  # As in csrc/forecast.h, like CLASSES.
GROUP_SIZE, CLASSES = 512, 5
"""A summary bears on its shape through two classes: of its drift, and of how surprising its volatility is."""
BARRED = -1e4
"""A logit that leaves no probability in float32."""


class Heads(NamedTuple):
    """Weights are [in, out], with the bias as their last row."""

    readout: Array
    """[width + 1, bottleneck]: all that the heads see of a state."""
    hidden: Array
    """[lead, bottleneck + 1, 2 * rank]: the first half is for S, and the second for the shape's group."""
    floor: Array
    """[2 * rank]: 0 for a rectified unit, and BARRED for a linear one."""
    summaries: Array
    """[rank + 1, code]"""
    groups: Array
    """[rank + 1, group]"""
    given: Array
    """[surprise class, drift class, group]: what a summary adds to the groups' logits."""

    def read(self, states: Array) -> Array:
        return affine(states, self.readout)

    def units(self, readouts: Array, patches: int) -> Array:
        """[series, patch, 2 * rank] from readouts [series, bottleneck]."""
        layers = self.hidden[:patches]
        return (readouts @ layers[:, :-1] + layers[:, -1:]).swapaxes(0, 1).clip(min=self.floor)

    def logits(self, units: Array) -> tuple[Array, Array]:
        """Those of S [..., code], and of the shape's group [..., group] before the summary is known."""
        rank = len(self.groups) - 1
        return affine(units[..., :rank], self.summaries), affine(units[..., rank:], self.groups)


def affine(inputs: Array, weight: Array) -> Array:
    return inputs @ weight[:-1] + weight[-1]
