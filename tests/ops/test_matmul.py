import pytest
import torch

from dualcast.ops import head as module


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(37, 50, 19), (1, 7, 1), (5, 1, 3), (0, 4, 3), (3, 0, 4)]
)
def test_both_libraries_multiply_any_layout(monkeypatch, onednn, rows, inner, columns):
    monkeypatch.setattr(module, "_prefers_onednn", lambda: onednn)
    left, right = torch.randn(inner, rows).T, torch.randn(inner, 2 * columns)[:, ::2]
    expected, out = left @ right, torch.full((rows, columns), torch.nan)
    with torch.autocast("cpu"):
        torch.testing.assert_close(module.matmul(left, right), expected)
        module.matmul(left.contiguous(), right.contiguous(), out)
    torch.testing.assert_close(out, expected)
