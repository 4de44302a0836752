"""`dualcast info`: what is installed, and what will run where."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from dualcast import __version__

_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "accelerate",
    "peft",
    "flash-attn",
    "bitsandbytes",
    "numpy",
    "pandas",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    from dualcast.display import terminal_table
    from dualcast.ops import backends

    lines = {"dualcast": __version__, "python": platform.python_version()}
    lines |= {name: _version(name) for name in _PACKAGES}
    if find_spec("torch") or args.device not in (None, "cpu"):
        with backends.needs_torch(f"the device {args.device}"):
            lines |= _with_torch(args.device)
    else:
        lines |= {"device": _cpu(), "decoder": f"cpp ({backends.native().isa()}) in int8"}
        lines["training"] = "needs pip install 'dualcast[torch]'"
    print(*terminal_table(lines.items(), left=(0, 1)), sep="\n")
    return 0


def _cpu() -> str:
    from dualcast.ops.backends import thread_count

    return f"cpu ({platform.machine()}, {thread_count()} threads)"


def _with_torch(name: str | None) -> dict[str, str]:
    import torch

    from dualcast.model.backbone import pick_device, training_dtype
    from dualcast.ops import backends
    from dualcast.ops.decoder_int8 import gains_from_int8
    from dualcast.train.job import FLASH, attention_for

    device = pick_device(name)
    lines = {
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else _cpu()
    }
    lines |= backends.describe(device)
    if gains_from_int8(device):
        lines["decoder"] += " in int8, torch in full precision"
    elif device.type == "cpu":
        lines["decoder"] = "torch"
    dtype = training_dtype(device)
    attention = attention_for("auto", device, dtype).replace(FLASH, "flash-attn (sdpa in GRPO)")
    return lines | {"training": f"{str(dtype).removeprefix('torch.')}, {attention}"}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
