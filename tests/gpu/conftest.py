import pytest
import torch


@pytest.fixture
def machine():
    """The real GPUs if there are any, and otherwise the stand-in's two."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        from tests.gpu.real import Machine
    else:
        from tests.gpu.standin import Machine

    with Machine().installed() as installed:
        yield installed
