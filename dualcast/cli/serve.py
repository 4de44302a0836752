"""`dualcast serve`: a resident process that answers forecasts over HTTP."""

import argparse
import os
import shutil
from dataclasses import fields

from dualcast.errors import BackendError
from dualcast.grammar import PRECISIONS
from dualcast.serve.wire import Limits, Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs DUALCAST_API_KEY (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--workers",
        type=_count,
        metavar="N",
        help="copies of the model (default: 2 on a CPU; on GPUs 1, or one for each that --device lists)",
    )
    add("--model", metavar="DIR", help="the checkpoint to serve, or its Hub id (default: dualcast-mini)")
    add(
        "--device",
        help="cpu, or GPUs like cuda:0,cuda:2 (default: cpu; a larger model's workers take the GPUs in turn)",
    )
    add("--precision", choices=PRECISIONS, default="auto", help="as for dualcast forecast")
    add("--backbone", metavar="DIR", help="as for dualcast forecast")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a Host that a proxy passes to loopback",
    )
    add("--access-log", action="store_true", help="log each request's sender, route, status and time")
    add = parser.add_argument_group("limits").add_argument
    for limit in fields(Limits):
        flag, about = f"--max-{limit.name.replace('_', '-')}", limit.metadata["about"]
        add(
            flag,
            type=_count,
            default=limit.default,
            metavar="N",
            help=f"{about} (default: {limit.default:,})",
        )


def run(args: argparse.Namespace) -> int:
    try:
        from dualcast.serve.app import serve
        from dualcast.serve.guard import KEY_VARIABLE
    except ModuleNotFoundError as error:
        raise BackendError(f"the server needs {error.name}: pip install 'dualcast[serve]'") from None

    limits = Limits(**{limit.name: getattr(args, f"max_{limit.name}") for limit in fields(Limits)})
    devices = tuple((args.device or "").replace(",", " ").split())
    workers = args.workers or usual_workers(devices, args.model)
    service = Service(args.model, devices, args.precision, args.backbone, workers, limits)
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    serve(service, args.host, args.port, key, tuple(args.allow_host), args.access_log)
    return 0


def usual_workers(devices: tuple[str, ...], model: str | None) -> int:
    """On two cores, two processes answer a quarter more small requests than one does with two threads.

    A GPU's memory may not hold a second copy. Asking torch whether there is one would take seconds.
    """
    on_cpu = devices == ("cpu",) or not (devices or (model and shutil.which("nvidia-smi")))
    return min(os.cpu_count() or 1, 2) if on_cpu else max(len(devices), 1)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError("must be a whole number from 0 to 65535")
    return int(text)
