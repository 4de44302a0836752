"""The float32 matrix product that is fastest on this CPU."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` for float32 CPU matrices, outside autograd and autocast."""
    if _prefers_onednn() and left.numel():
        product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]) if out is None else out)


@cache
def _prefers_onednn() -> bool:
    """torch's default, MKL, runs at under half of oneDNN's rate on AMD's Zen 5."""
    info = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and info.exists() and "AuthenticAMD" in info.read_text()
