"""`dualcast info`: what is installed, and what will run where."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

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
    import torch

    from dualcast.display import terminal_table
    from dualcast.model.backbone import pick_device, training_dtype
    from dualcast.ops import backends
    from dualcast.ops.decoder_int8 import gains_from_int8
    from dualcast.train.job import FLASH, attention_for

    device = pick_device(args.device)
    lines = {"dualcast": __version__, "python": platform.python_version()}
    lines |= {name: _version(name) for name in _PACKAGES}
    threads = f"{platform.machine()}, {torch.get_num_threads()} threads"
    lines["device"] = f"{device} ({torch.cuda.get_device_name(device) if device.type == 'cuda' else threads})"
    lines |= backends.describe(device)
    if gains_from_int8(device):
        lines["decoder"] += " in int8, torch in full precision"
    elif device.type == "cpu":
        lines["decoder"] = "torch"
    dtype = training_dtype(device)
    attention = attention_for("auto", device, dtype).replace(FLASH, "flash-attn (sdpa in GRPO)")
    lines["training"] = f"{str(dtype).removeprefix('torch.')}, {attention}"
    print(*terminal_table(lines.items(), left=(0, 1)), sep="\n")
    return 0


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
