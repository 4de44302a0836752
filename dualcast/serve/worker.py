"""A worker process: it loads the model, warms it up, and then answers each lane's requests on a thread."""

import gc
import json
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

from dualcast.devices import usable_gpus
from dualcast.errors import CheckpointError, DualcastError
from dualcast.ops.backends import needs_torch, thread_count
from dualcast.serve.schema import EXAMPLE
from dualcast.serve.wire import ARROW, CSV, FORM, LENGTH, SLOW, Call, Limits, Reply, Service, framed

if TYPE_CHECKING:
    from dualcast.serve.engine import Engine

_SWITCH = 2e-4
"""Seconds. A forecast gives up the interpreter's lock dozens of times, and by default would wait 5 ms each
time for another lane to hand it back."""


def work(
    service: Service, number: int, control: socket.socket, lanes: Sequence[tuple[str, socket.socket]]
) -> None:
    """Tell `control` the model's name, or why it cannot be loaded. Then serve until the other end closes."""
    # A terminal or a service manager signals every process, and the requests in flight still need answers.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dualcast").setLevel(logging.INFO)
    try:
        engine = _load(service, number)
        warm_up(engine)
    except DualcastError as error:
        control.sendall(framed(error))
        return
    # From here on, a library's words may quote a request, also on threads that it starts itself.
    logging.getLogger("dualcast").addFilter(lambda record: False)
    warnings.simplefilter("ignore")
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # A full collection of the libraries' objects would stop every lane for up to a fifth of a second.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # A batch's rows alone are thousands of short-lived objects.
    sys.setswitchinterval(_SWITCH)
    for lane, connection in lanes:
        threading.Thread(target=_serve, args=(engine, lane, connection), name=lane, daemon=True).start()
    try:
        control.sendall(framed(engine.model.name))
        control.recv(1)
    finally:
        os._exit(0)


def _load(service: Service, number: int) -> "Engine":
    # Before NumPy or torch loads, since they read it once.
    os.environ["OMP_NUM_THREADS"] = str(max(thread_count() // service.workers, 1))
    from dualcast.pipeline.loading import load_model
    from dualcast.serve.engine import Engine

    with needs_torch("this model, with this device and precision,"):
        device = device_for(number, service.devices) if service.devices or _wants_gpu(service) else "cpu"
    model = load_model(service.model, device=device, precision=service.precision, backbone=service.backbone)
    return Engine(model, service.limits)


def _wants_gpu(service: Service) -> bool:
    """A model that the native call covers stays on the CPU unless it is told otherwise."""
    from dualcast import storage
    from dualcast.config import ModelConfig
    from dualcast.model.checkpoint import holds_model, locate
    from dualcast.runtime.cpu import runs_natively

    if service.precision in ("4bit", "8bit") or not holds_model(folder := locate(service.model)):
        return True
    config = storage.load_part(folder, "model", ModelConfig)[0]
    return not runs_natively(config) or (service.precision == "auto" and bool(config.bits))


def device_for(number: int, named: Sequence[str]) -> str:
    """Workers take the named devices in turn. With none named, or just "cuda", they take every usable GPU."""
    devices = (usable_gpus() if list(named) in ([], ["cuda"]) else []) or named or ["cpu"]
    return devices[number % len(devices)]


def warm_up(engine: "Engine") -> None:
    """Take each way through the code once, so that no client waits for an import, a table or a compiler."""
    from dualcast.serve.engine import Engine

    series = EXAMPLE["prices"]
    item = {"item_id": series[0]["item_id"], "timestamp": f"{series[0]['timestamp'][-1]}T23:00Z"}
    news = [item | {"text": "Acme raises its outlook"}]
    known = {"news": news, "events": [item], "horizon": 64, "calendar": "XNYS", "as_of": "open"}
    rows = [
        f"{own['item_id']},{day},{close}"
        for own in series
        for day, close in zip(own["timestamp"], own["close"], strict=True)
    ]
    parts = {'"weights"': "equal", '"prices"; filename="prices.csv"': "\n".join(["symbol,date,close", *rows])}
    form = "".join(
        f"--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n{text}\r\n"
        for name, text in parts.items()
    )
    calls = [
        Call("forecast", json.dumps(EXAMPLE).encode(), accept=ARROW),
        Call("forecast", json.dumps(EXAMPLE | known).encode(), accept=CSV),
        Call("risk", json.dumps(EXAMPLE | {"weights": "equal", "given": {"ACME": -0.01}}).encode()),
        Call("report", f"{form}--b--\r\n".encode(), FORM, boundary="b"),
    ]
    if getattr(engine.model.config, "adapters", ()):
        calls.append(Call("forecast", json.dumps(EXAMPLE | known | {"mode": "slow"}).encode()))
    for _, reply in chain(*Engine(engine.model, Limits()).answer(calls, SLOW)):
        if isinstance(reply, Reply) and reply.status == 500:
            raise CheckpointError("the model failed its warm-up, for the reason above")


def _serve(engine: "Engine", lane: str, connection: socket.socket) -> None:
    try:
        with connection.makefile("rb") as stream:
            while length := stream.read(LENGTH.size):
                for replies in engine.answer(pickle.loads(stream.read(*LENGTH.unpack(length))), lane):
                    connection.sendall(framed(replies))
    except ConnectionError:
        pass  # The server has gone.
    except BaseException as error:
        traceback.print_tb(error.__traceback__)
    # A worker without one of its lanes would leave requests waiting. The server starts another.
    os._exit(1)
