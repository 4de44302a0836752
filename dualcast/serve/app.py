"""The routes and their OpenAPI description, and the server's life from its socket to its last answer."""

import asyncio
import base64
import hashlib
import logging
import signal
import socket
import time
from contextlib import suppress
from importlib.resources import files
from ipaddress import ip_address
from typing import Any

import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from python_multipart.multipart import parse_options_header
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from dualcast import __version__
from dualcast.errors import InputError
from dualcast.grammar import RISK_LEVELS, RISK_STEPS
from dualcast.serve import schema
from dualcast.serve.guard import (
    ASSETS,
    KEY_VARIABLE,
    PATIENCE,
    STREAM,
    Access,
    BodyReader,
    Guard,
    TimedProtocol,
    response_of,
)
from dualcast.serve.metrics import Metrics
from dualcast.serve.pool import Pool
from dualcast.serve.wire import (
    ARROW,
    ARROW_FILE,
    CSV,
    FORM,
    HTML,
    JSON,
    LONGEST_MESSAGE,
    STREAM_LOST,
    Call,
    RefusedError,
    Service,
)

_SHORTEST_KEY = 16
_KEEP_ALIVE = 75
"""Seconds. A client that asks once a minute keeps its connection, and a proxy's usual 60 ends first."""
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_REFUSALS = {
    401: "The API key is missing or wrong",
    403: "The Host or the Origin is not this machine",
    408: "The body did not arrive in time",
    413: "The body is too large, once decompressed",
    415: "The Content-Type or the Content-Encoding is not one of those taken",
    422: "The request cannot be used as given, or is past a limit",
    503: "The model is warming up, or the queue is full",
}
_ABOUT = """Calibrated price forecasts. The answers are those of the Python library.

A body is JSON, a form of files as a vendor wrote them, or an Arrow IPC table with the columns item_id,
timestamp and close, and any of open, high, low and volume. Arrow takes the JSON's other fields from the
query, or as JSON under the key `options` of its schema's metadata. Accept chooses the answer's format.

The WebSocket `/v1/stream` takes a `StreamStart` and then a `StreamUpdate` at each bar, and answers each."""

log = logging.getLogger("dualcast.serve")


def make_app(pool: Pool, metrics: Metrics, access: Access) -> FastAPI:
    app = FastAPIOffline(
        title="dualcast",
        version=__version__,
        description=_ABOUT,
        redoc_url=None,
        static_url=ASSETS,
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        # Its logs would hold requests' bodies.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    bodies, (html, policy) = BodyReader(pool.service.limits.body_bytes), _page()

    async def answer(route: str, request: Request, taken: tuple[str, ...]) -> Response:
        try:
            kind, parameters = parse_options_header(request.headers.get("content-type"))
            if (media := kind.decode("latin-1").lower()) not in taken:
                raise RefusedError(415, f"the Content-Type must be {' or '.join(taken)}")
            pool.admit()
            boundary = parameters.get(b"boundary", b"").decode("latin-1")
            query = tuple(request.query_params.multi_items()) if request.scope["query_string"] else ()
            async with bodies.body(request) as body:
                accept = _preferred(request.headers.get("accept", ""), route)
                call = Call(route, body, media, accept, boundary, query)
                reply = await pool.answer(call, request.receive)
        except RefusedError as error:
            reply = error.reply()
        metrics.count(reply.series)
        return response_of(reply)

    async def converse(client: WebSocket, number: int) -> None:
        """An answer to each message. One that is refused leaves the stream as it was."""
        route = "start"
        while True:
            async with asyncio.timeout(PATIENCE if route == "start" else None):
                message = await client.receive()
            if message["type"] == "websocket.disconnect":
                return
            text, started = message.get("text"), time.perf_counter()
            body, media = (message["bytes"], ARROW) if text is None else (text.encode(), JSON)
            try:
                reply = await pool.answer(Call(route, body, media, stream=number))
            except RefusedError as error:
                reply = error.reply()
            metrics.count(reply.series)
            metrics.requests.labels(STREAM, reply.status).inc()
            metrics.seconds.labels(STREAM).observe(time.perf_counter() - started)
            await client.send_text(f'{{"status":{reply.status},{reply.body[1:].decode()}')
            if reply.status == STREAM_LOST:
                return await client.close(1011)
            route = "update" if reply.status == 200 else route

    @app.websocket(STREAM)
    async def stream(client: WebSocket) -> None:
        with pool.stream() as number, suppress(WebSocketDisconnect):
            await client.accept()
            try:
                await converse(client, number)
            except TimeoutError:
                await client.close(1008, f"no history arrived within {PATIENCE} seconds")

    @app.post("/v1/forecast", **_operation(schema.ForecastBody, schema.ForecastForm, schema.ForecastAnswer))
    async def forecast(request: Request) -> Response:
        """Each series' median and quantiles at each step. A series that fails is named in `failures`."""
        return await answer("forecast", request, (JSON, ARROW, ARROW_FILE, FORM))

    @app.post("/v1/risk", **_operation(schema.RiskBody, schema.RiskForm, schema.RiskAnswer, HTML))
    async def risk(request: Request) -> Response:
        """Value at risk, expected shortfall and volatility: each series', and a portfolio's."""
        return await answer("risk", request, (JSON, ARROW, ARROW_FILE, FORM))

    @app.post("/v1/report", include_in_schema=False)
    async def report(request: Request) -> Response:
        """All that the page shows. It changes with the page."""
        return await answer("report", request, (FORM,))

    @app.post("/v1/kinds", include_in_schema=False)
    async def kinds(request: Request) -> Response:
        """What each file that was dropped on the page holds."""
        return await answer("kinds", request, (FORM,))

    @app.get("/health", responses={200: {"model": schema.Health}, 503: {"model": schema.Health}})
    async def health() -> Response:
        """200 once the model is loaded and warm, and 503 until then."""
        status = "ready" if pool.is_ready else "warming up"
        body = {"status": status, "model": pool.model, "version": __version__, "workers": len(pool.pids)}
        return JSONResponse(body, 200 if pool.is_ready else 503)

    @app.get(
        "/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def prometheus() -> Response:
        """Prometheus' text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})

    _describe(app.openapi(), access)
    return app


def _preferred(accept: str, route: str) -> str:
    """The format with the highest weight, and of those the first. JSON if none is named."""
    offers = []
    for kind, parameters in map(parse_options_header, accept.lower().split(",")):
        if (media := kind.decode("latin-1")) in (JSON, ARROW, CSV) or (media, route) == (HTML, "risk"):
            offers.append((parameters.get(b"q", b"1").ljust(2, b".").ljust(5, b"0"), media))
    weight, media = max(offers, key=lambda offer: offer[0], default=(b"0.000", JSON))
    return JSON if weight == b"0.000" else media


def _operation(
    body: type[BaseModel], form: type[BaseModel], answer: type[BaseModel], *texts: str
) -> dict[str, Any]:
    """A worker validates the body, so FastAPI is told its types here."""
    typed = {
        media: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}
        for media, model in ((JSON, body), (FORM, form))
    }
    responses = {status: {"model": schema.Problem, "description": why} for status, why in _REFUSALS.items()}
    return {
        "responses": {
            200: {"model": answer, "content": {ARROW: _BYTES} | {own: {} for own in (CSV, *texts)}},
            **responses,
        },
        "openapi_extra": {"requestBody": {"required": True, "content": typed | {ARROW: _BYTES}}},
    }


def _describe(document: dict[str, Any], access: Access) -> None:
    models = schema.ForecastBody, schema.ForecastForm, schema.RiskBody, schema.RiskForm
    _, found = models_json_schema(
        [(own, "validation") for own in (*models, schema.StreamStart, schema.StreamUpdate)],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= found["$defs"]
    if access.key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"], document["paths"]["/health"]["get"]["security"] = [{"key": []}], []


def _page() -> tuple[str, str]:
    """One document, and the policy under which it runs its own script and asks no other server."""
    folder = files("dualcast.serve") / "page"
    html, allowed = (folder / "page.html").read_text("utf-8"), ""
    listed = {"levels": RISK_LEVELS, "steps": RISK_STEPS, "horizon": [schema.DEFAULT_HORIZON]}
    html = html.format_map({name: ", ".join(map(str, own)) for name, own in listed.items()})
    for tag, names in ("style", ["page.css"]), ("script", ["chart.js", "results.js", "form.js"]):
        text = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        allowed += f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'; "
    rest = "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return html, f"default-src 'none'; {allowed}{rest}"


def serve(
    service: Service, host: str, port: int, key: str | None, hosts: tuple[str, ...], logs_requests: bool
) -> None:
    """Answer until SIGTERM or SIGINT, and then finish the requests in flight."""
    if key and (len(key) < _SHORTEST_KEY or not (key.isascii() and key.isprintable()) or " " in key):
        raise InputError(f"{KEY_VARIABLE} must have {_SHORTEST_KEY} or more ASCII characters, and no space")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        access = Access(ip_address(address[0]).is_loopback, key, tuple(name.lower() for name in hosts))
        if not (access.on_loopback or key):
            raise InputError(
                f"other machines can reach {host}, so it needs an API key: set {KEY_VARIABLE}, such as to "
                "the output of `openssl rand -hex 32`"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {reason}; see --host and --port") from None
    with listener:
        uvloop.run(_run(service, listener, access, logs_requests))


async def _run(service: Service, listener: socket.socket, access: Access, logs_requests: bool) -> None:
    metrics = Metrics()
    pool = Pool(service, metrics)
    config = uvicorn.Config(
        Guard(make_app(pool, metrics, access), access, metrics, logs_requests),
        http=TimedProtocol,
        ws=WebSocketsSansIOProtocol,
        ws_max_size=min(service.limits.body_bytes, LONGEST_MESSAGE),
        ws_per_message_deflate=False,
        lifespan="off",
        interface="asgi3",
        log_level="warning",
        access_log=False,  # It would hold the query.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
    )
    server = uvicorn.Server(config)
    # Once it has stopped, uvicorn raises the signal again, which must not end the process before its workers.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, server.handle_exit)
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    log.info("listening on %s, and loading the model", url)

    async def announce() -> None:
        await pool.warm.wait()
        log.info("%s is ready: open %s to try it, or %s/docs for the API", pool.model, url, url)

    workers, announcement = asyncio.create_task(pool.run()), asyncio.create_task(announce())
    workers.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        announcement.cancel()
        workers.cancel()
        await asyncio.wait([workers])
    if not workers.cancelled():
        workers.result()
