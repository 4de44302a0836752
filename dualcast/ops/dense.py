"""Small float32 layers. On the host, their rows do not affect each other even in their last bits."""

import numpy as np

from dualcast.ops.backends import native, thread_count
from dualcast.ops.decoder_int8 import aligned
from dualcast.ops.dynamics import Array

COLUMNS = 64  # As in csrc/paths.h.

Panels = tuple[np.ndarray, np.ndarray]
"""A layer as C++ takes it: its weight [panel, in, COLUMNS], and its bias."""


def panels(weight: np.ndarray) -> Panels:
    """From [in + 1, out], whose last row is the bias."""
    whole = np.pad(weight.astype(np.float32), ((0, 0), (0, -weight.shape[1] % COLUMNS)))
    packed = aligned((whole.shape[1] // COLUMNS, len(whole) - 1, COLUMNS), np.float32)
    packed[:] = whole[:-1].reshape(len(whole) - 1, -1, COLUMNS).swapaxes(0, 1)
    return packed, whole[-1].copy()


class Dense:
    """For the torch runtime: C++ takes NumPy arrays, and torch takes tensors on the weight's device."""

    def __init__(
        self, weight: Array, bias: Array = None, *, rectified: int | None = None, softmax: bool = False
    ) -> None:
        """`weight` is a tensor [out, in]. Outputs from `rectified` on pass a ReLU; a `softmax` comes last."""
        self._tensors = weight.T, weight.new_zeros(len(weight)) if bias is None else bias
        self._panels = panels(np.vstack([part.detach().cpu().numpy() for part in self._tensors]))
        self._settings = len(weight), len(weight) if rectified is None else rectified, softmax

    def __call__(self, inputs: Array) -> Array:
        """[..., in] to [..., out]."""
        if isinstance(inputs, np.ndarray):
            return native().project(inputs, *self._panels, *self._settings, thread_count())
        (weight, bias), (_, rectified, softmax) = self._tensors, self._settings
        result = bias.addmm(inputs.flatten(0, -2), weight).unflatten(0, inputs.shape[:-1])
        result[..., rectified:].relu_()
        return result.softmax(-1) if softmax else result
