"""Who may ask, and what stops the server from starting. None of these needs a model."""

import asyncio
import socket
import subprocess
import sys
from functools import partial

import pytest
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.testclient import TestClient, WebSocketDenialResponse
from uvicorn.server import ServerState

from bench.load import started
from dualcast.cli import main
from dualcast.cli.serve import usual_workers
from dualcast.serve.app import make_app
from dualcast.serve.guard import Access, BodyReader, Guard, TimedProtocol
from dualcast.serve.metrics import Metrics
from dualcast.serve.pool import Pool
from dualcast.serve.wire import ARROW, CSV, JSON, RefusedError, Reply, Service

KEY = "k" * 16


def client_of(access):
    """The app in this process, with no socket, and a pool whose answer is the format asked for."""

    async def answer(call, leaves=None):
        return Reply(200, call.accept.encode() if leaves else b'{"notes":[]}')

    pool = Pool(Service(), metrics := Metrics())
    pool.answer, pool.pids[0] = answer, 0
    pool.warm.set()
    return TestClient(Guard(make_app(pool, metrics, access), access, metrics, False), "http://localhost")


@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("127.0.0.1:8000", None, True),
        ("LOCALHOST:9000", "http://localhost:9000", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("proxy.test", "https://proxy.test", True),
        ("", None, False),
        ("other.test:8000", "http://other.test:8000", False),
        ("127.0.0.1.other.test", None, False),
        ("localhost:8000@other.test", None, False),
        ("localhost:8000", "http://localhost:3000", False),
        ("localhost:8000", "http://other.test", False),
        ("localhost:8000", "null", False),
    ],
)
def test_loopback_checks_host_and_origin(host, origin, allowed):
    headers = Headers({"host": host} | ({"origin": origin} if origin else {}))
    try:
        Access(hosts=("proxy.test",)).check("/", headers)
    except RefusedError as error:
        assert (error.status, allowed) == (403, False)
    else:
        assert allowed


@pytest.mark.parametrize("on_loopback", [True, False])
def test_a_key_guards_all_but_the_pages_and_health(on_loopback):
    client = client_of(Access(on_loopback, KEY))
    for path in "/", "/health", "/docs", "/docs/assets/swagger-ui.css", "/openapi.json":
        assert client.get(path).status_code == 200
    assert client.get("/openapi.json").json()["security"] == [{"key": []}]
    for given, status in ("", 401), (f"Bearer {KEY}k", 401), (f"Basic {KEY}", 401), (f"bearer {KEY}", 200):
        headers = {"Authorization": given}
        answers = [client.post(f"/v1/{route}", json={}, headers=headers) for route in ("forecast", "risk")]
        answers += [
            client.post("/v1/report", files={"a": b""}, headers=headers),
            client.get("/metrics", headers=headers),
        ]
        assert {own.status_code for own in answers} == {status}
    foreign = client.get("/metrics", headers={"Authorization": f"Bearer {KEY}", "Host": "other.test"})
    assert foreign.status_code == (403 if on_loopback else 200)


def test_a_stream_needs_the_key_and_a_local_host():
    client, sound = client_of(Access(True, KEY)), {"Authorization": f"Bearer {KEY}", "Host": "localhost"}
    with client.websocket_connect("/v1/stream", headers=dict(sound)) as stream:
        stream.send_text("{}")
        assert stream.receive_json()["status"] == 200
    for wrong, status in (
        ({"Authorization": ""}, 401),
        ({"Host": "other.test"}, 403),
        ({"Origin": "null"}, 403),
    ):
        with (
            pytest.raises(WebSocketDenialResponse) as refusal,
            client.websocket_connect("/v1/stream", headers=sound | wrong),
        ):
            pass
        assert refusal.value.status_code == status


@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"GET / HTTP/1.1\r\n\r\n|\r\n"])
def test_a_connection_whose_head_never_ends_is_closed(sent):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.6)
        await Response("late")(scope, receive, send)

    async def heard():
        config = uvicorn.Config(
            slow, http=TimedProtocol, lifespan="off", timeout_keep_alive=0.5, log_config=None
        )
        config.load()
        protocol = partial(TimedProtocol, config, ServerState(), {})
        async with await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0) as server:
            first, _, second = sent.partition(b"|")
            (client := socket.create_connection(server.sockets[0].getsockname())).sendall(first)
            reader, writer = await asyncio.open_connection(sock=client)
            if second:  # A request that is being answered is not timed.
                await reader.readuntil(b"late")
                writer.write(second)
            try:
                return await asyncio.wait_for(reader.read(), 30)
            finally:
                writer.close()

    assert asyncio.run(heard()) == b""


def test_accept_chooses_the_format():
    client = client_of(Access())
    wanted = {
        "*/*": JSON,
        f"{CSV}, {JSON}": CSV,
        f"{CSV};q=0.5, {ARROW}": ARROW,
        f"{CSV};q=0": JSON,
        ";q=x": JSON,
    }
    assert {
        accept: client.post("/v1/risk", json={}, headers={"Accept": accept}).text for accept in wanted
    } == wanted


def test_large_bodies_are_limited_together_and_small_ones_still_come_in():
    intake = BodyReader(2**20)

    async def statuses(sizes):
        async def receive():
            return {"type": "http.request", "body": bytes(sizes[0])}

        try:
            async with intake.body(Request({"type": "http", "headers": []}, receive)):
                return [200, *(await statuses(sizes[1:]) if sizes[1:] else ())]
        except RefusedError as error:
            return [error.status, *(await statuses(sizes[1:]) if sizes[1:] else ())]

    for _ in range(2):
        assert asyncio.run(statuses([2**20] * 5 + [1000])) == [200] * 4 + [503, 200]


@pytest.mark.parametrize(
    ("host", "key", "words"),
    [
        ("0.0.0.0", "", "needs an API key"),
        ("::", " ", "needs an API key"),
        ("127.0.0.1", "short", "16 or more"),
    ],
)
def test_it_refuses_before_it_listens(host, key, words, monkeypatch, capsys):
    monkeypatch.setenv("DUALCAST_API_KEY", key)
    monkeypatch.setattr(socket, "create_server", lambda *given, **named: pytest.fail("it listened"))
    assert main(["serve", "--host", host]) == 1
    assert words in capsys.readouterr().err


def test_by_default_no_gpu_gets_a_second_copy_of_the_model(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    for driver, expected in (None, [2, 2, 1, 2]), ("nvidia-smi", [1, 2, 1, 2]):
        monkeypatch.setattr("shutil.which", {"nvidia-smi": driver}.get)
        named = [(), ("cpu",), ("cuda",), ("cuda:0", "cuda:1")]
        assert [usual_workers(devices, "runs/large") for devices in named] == expected
        assert usual_workers((), None) == 2, "the bundled model stays on the CPU"


def test_a_taken_port_is_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use; see --host and --port" in capsys.readouterr().err


def test_a_model_that_cannot_load_is_one_line(tmp_path):
    with started("--workers=1", "--model", str(tmp_path)) as server:
        assert server.process.wait(120) == 1
        _, error = server.log.read_text().splitlines()
    assert error.startswith("dualcast: error: ")
    assert str(tmp_path) in error


def test_the_http_process_needs_neither_torch_nor_pandas():
    script = "import sys, dualcast.serve.app; print({'torch', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
