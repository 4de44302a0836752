"""Checks and conversions that keep native code inside its buffers."""

import math

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError


def check_shapes(**arguments: tuple[Tensor, str]) -> None:
    """Check tensors against one letter per axis, as in `codes=(codes, "NL")`, and that they share a device.

    Only the axis N may be empty.
    """
    sizes: dict[str, int] = {}
    device = None
    for name, (tensor, axes) in arguments.items():
        fits = tensor.ndim == len(axes) and all(
            sizes.setdefault(axis, size) == size and (size > 0 or axis == "N")
            for axis, size in zip(axes, tensor.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join(f"{axis}={sizes[axis]}" if sizes.get(axis) else axis for axis in axes)
            raise InputError(f"{name} must have shape [{wanted}] and not be empty; got {list(tensor.shape)}")
        device = device or tensor.device
        if tensor.device != device:
            raise InputError(f"{name} is on {tensor.device}, but {next(iter(arguments))} is on {device}")


def check_indices(name: str, indices: Tensor, size: int) -> None:
    """Check that `indices` are int64 in [0, size). On a GPU this waits for the device."""
    if indices.dtype != torch.int64:
        raise InputError(f"{name} must be int64; got {indices.dtype}")
    if indices.numel():
        lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
        if lowest < 0 or highest >= size:
            raise InputError(f"{name} must lie in 0..{size - 1}; got {lowest}..{highest}")


def check_finite(**arguments: Tensor) -> None:
    """Check that no value is NaN or infinite. On a GPU this waits for the device."""
    for name, tensor in arguments.items():
        if not math.isfinite(tensor.sum().item()):
            raise InputError(f"{name} must be finite in float32")


def product_dtype(left: Tensor, right: Tensor) -> torch.dtype:
    """What a Triton matrix product reads. Triton's interpreter gets bfloat16 arithmetic wrong."""
    narrow = left.is_cuda and left.dtype == right.dtype and left.dtype in (torch.bfloat16, torch.float16)
    return left.dtype if narrow else torch.float32


def dense(tensor: Tensor) -> Tensor:
    """Contiguous float32, outside autograd."""
    return tensor.detach().float().contiguous()


def buffer(tensor: Tensor) -> np.ndarray:
    """A CPU tensor as the extension takes it. Contiguous memory is shared, not copied."""
    return tensor.detach().contiguous().numpy()
