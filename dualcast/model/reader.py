"""What a reading slow path learns: from the backbone's states of news items to a shift and a scale.

The coming bars form three spans: the next bar, the rest of five, and the rest of REVISED_STEPS. A *signal* is
[span, 2]: the shift of each span's return, in its standard deviations, and the log of a factor on its spread.
"""

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from dualcast.grammar import REVISED_STEPS
from dualcast.model.move import LARGEST_LOG_FACTOR, LARGEST_SHIFT
from dualcast.validated import Validated

SPAN_ENDS = (1, 5, REVISED_STEPS)
SPANS = len(SPAN_ENDS)
CASES = tuple(
    f"{news}, {events}"
    for news in ("before the close", "since the close")
    for events in ("no events given", "no event due", "event due")
)
"""What is known of a forecast's news and of its next bar. An event that is due has widened that bar already,
so the same headline must add less, and each case has outputs and weights of its own."""
CONTEXT = 10
"""The numbers that come with each item: see `dualcast.news.items`."""
BUCKETS = 2**15
"""Words and pairs of words are hashed into these for the gate. Bucket 0 is padding."""
_OWN_SHARE = 0.5
"""A case's outputs are the shared ones plus this share of its own, so a rare case starts from the others."""
_DIRECTION_GAIN = 3.0
"""With less, the network learns a small set's wordings by heart before the direction has formed."""
_LIMITS = np.array([LARGEST_SHIFT, LARGEST_LOG_FACTOR])
_erf = np.vectorize(math.erf, [np.float32])  # NumPy has none, and SciPy's takes long to import.


def shapes_of(inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    """A reader's weights, by their saved names."""
    return {
        "mean": (inputs,),
        "whitening": (inputs,),
        "direction": (SPANS, inputs // 2),
        "topics": (hidden, inputs),
        "context.weight": (hidden, CONTEXT),
        "context.bias": (hidden,),
        "outputs": (1 + len(CASES), 2 * SPANS + 1, hidden + 1),
        # A weight for each bucket, each number of the context and each case, in that order.
        "gate": (BUCKETS + CONTEXT + len(CASES),),
    }


def item_signals(
    xp: ModuleType, erf: Callable[[Any], Any], w: Mapping[str, Any], states: Any, context: Any, cases: Any
) -> tuple[Any, Any]:
    """Each item's own signal [item, span, 2], and its weight [item] in a forecast's. `xp` is NumPy or torch.

    States [item, input] hold an item's mean state and then its prompt's last state. Direction is linear in
    the last alone, since returns are too noisy to teach more. A small network on both, and on the context
    [item, CONTEXT], decides how far that direction counts, the scale, and the item's weight.
    """

    def linear(values: Any, weight: Any) -> Any:
        return xp.einsum("ni,oi->no", values, weight)  # Unlike @, this wakes no threads in NumPy.

    size = len(w["mean"])
    inputs = (states - w["mean"]) * (w["whitening"] / size**0.5)
    hidden = linear(inputs, w["topics"]) + linear(context, w["context.weight"]) + w["context.bias"]
    hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2  # GELU
    by_case = w["outputs"][0] + _OWN_SHARE * w["outputs"][1:]
    outputs = xp.einsum("nh,coh->nco", hidden, by_case[..., :-1]) + by_case[..., -1]
    outputs = outputs[xp.arange(len(cases), device=cases.device), cases]
    reach, scale, interest = outputs[:, :SPANS], outputs[:, SPANS:-1], outputs[:, -1]
    lean = _DIRECTION_GAIN * linear(inputs[:, size // 2 :], w["direction"])
    return xp.stack([(1 + xp.tanh(reach / 2)) * lean, scale], -1), xp.exp(interest.clip(-20, 20))


class Reader:
    """A trained reader, on NumPy."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """KeyError or ValueError if these are not a reader's weights."""
        hidden, inputs = arrays["topics"].shape
        if {name: values.shape for name, values in arrays.items()} != shapes_of(inputs, hidden):
            raise ValueError("these are not the shapes of a reader's weights")
        self.weights = {name: values.astype(np.float32) for name, values in arrays.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        """As they are saved."""
        return {name: values.astype(np.float16) for name, values in self.weights.items()}

    def __call__(self, states: np.ndarray, context: np.ndarray, case: int) -> tuple[np.ndarray, np.ndarray]:
        """For one forecast's items: their own signals [item, span, 2], and their shares [item] in its."""
        alone, interest = item_signals(np, _erf, self.weights, states, context, np.full(len(states), case))
        return alone.astype(np.float64), interest / interest.sum(dtype=np.float64)

    def expected_move(self, words: np.ndarray, context: np.ndarray, case: int) -> np.ndarray:
        """The gate's guess, from buckets [item, word], at how far each item would move the forecast."""
        gate = self.weights["gate"]
        said = gate[words].sum(1) / np.sqrt(np.maximum((words > 0).sum(1), 1))
        return said + (context * gate[BUCKETS : BUCKETS + CONTEXT]).sum(1) + gate[BUCKETS + CONTEXT + case]


_Signal = tuple[tuple[float, float], tuple[float, float], tuple[float, float]]
_NOTHING = (((0.0, 0.0),) * 3,) * len(CASES)


class RevisionWeights(Validated):
    """How far a reader's signals move the fast paths. A weight of zero showed no worth on validation."""

    weights: tuple[_Signal, ...] = _NOTHING
    """By case."""
    centres: tuple[_Signal, ...] = _NOTHING
    """By case: the median signal, which moves nothing. So a gain comes from what the news says, and not from
    a bias of the fast path on the dates of the validation."""
    threshold: float = 0.2
    """The least expected move for which the backbone is run. On validation, less gains next to nothing."""
    bar_hours: tuple[float, float] = (0.0, 0.0)
    """The shortest and the longest bars that the weights were fitted on."""
    shared: bool = False
    """Whether they were fitted on news that many series share. A company's own news means far more."""

    def __post_init__(self) -> None:
        if not len(self.weights) == len(self.centres) == len(CASES):
            raise ValueError(f"weights and centres must each hold {len(CASES)} cases")

    def covers(self, hours: float) -> bool:
        """Whether the weights hold for bars of this length. A headline means less to a week than to a day."""
        return self.bar_hours[0] / 2 <= hours <= self.bar_hours[1] * 2

    def centred(self, signals: np.ndarray, cases: np.ndarray | int) -> np.ndarray:
        return signals - np.array(self.centres)[cases]

    def weighted(self, signals: np.ndarray, cases: np.ndarray | int) -> np.ndarray:
        return limited(np.array(self.weights)[cases] * self.centred(signals, cases))


def limited(signals: np.ndarray) -> np.ndarray:
    return signals.clip(-_LIMITS, _LIMITS)
