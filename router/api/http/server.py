"""The HTTP server: routes, API keys, error responses, and the pages for operators."""

import asyncio
import base64
import hashlib
import logging
import re
import ssl
import tempfile
import time
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from phasesplit.core import errors
from phasesplit.core.errors import PhasesplitError, Unauthenticated, Unavailable
from phasesplit.rpc.channels import listen
from phasesplit.rpc.credentials import Identity
from router import limits, shared_ports
from router.api.auth import AuthPolicy
from router.api.http.choices import error_body
from router.api.http.openai_api import CALL_ID, CALLER, QUOTA, OpenAiApi, json_response
from router.api.service import RouterService
from router.outputs.call_metrics import without_other_keys
from router.settings import RouterSettings

_OPEN_PATHS = ("/", "/health", "/ready")
_READ_PATHS = ("/metrics", "/live")
_BACKLOG = 2048

_log = logging.getLogger(__name__)


class HttpServer:
    def __init__(self, service: RouterService, settings: RouterSettings, auth: AuthPolicy) -> None:
        self._service = service
        self._scheduler = service.scheduler
        self._auth = auth
        self._tls = _tls_context(settings.callers.identity)
        open_socket = shared_ports.bind_shared if settings.frontends else listen
        self._socket = open_socket(settings.host, settings.ports.http, "--http-port")
        self.port: int = self._socket.getsockname()[1]
        self._in_flight: set[asyncio.Task[object] | None] = set()
        self._stopping = False
        api = OpenAiApi(service)
        app = web.Application(middlewares=[self._middleware])
        app.add_routes(
            [
                web.post("/v1/chat/completions", api.chat),
                web.post("/v1/completions", api.complete),
                web.post("/v1/responses", api.respond),
                web.get("/v1/models", api.models),
                web.get("/v1/models/{name:.+}", api.models),
                web.post("/tokenize", api.tokenize),
                web.post("/detokenize", api.detokenize),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
                web.get("/metrics", self._metrics),
                web.get("/live", self._live),
                web.get("/", _page),
            ]
        )
        app.on_response_prepare.append(_add_headers)
        # aiohttp would log a traceback for each malformed request, with the caller's bytes in it.
        quiet = logging.Logger("http", logging.CRITICAL)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=quiet,
            shutdown_timeout=0.1,
            keepalive_timeout=limits.HEADER_TIMEOUT_S,
        )

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(
            self._runner, self._socket, ssl_context=self._tls, backlog=_BACKLOG
        ).start()

    async def finish_requests(self, timeout_s: float) -> None:
        """Refuse new requests, and wait up to `timeout_s` for those in flight."""
        self._stopping, deadline_s = True, time.monotonic() + timeout_s
        while self._in_flight and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        await self._runner.cleanup()
        self._socket.close()

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_key(request)
            if request.method == "POST":
                if self._stopping:
                    raise Unavailable("The server is stopping.")
                # The task goes on past this function, to write the response.
                task = asyncio.current_task()
                assert task
                self._in_flight.add(task)
                task.add_done_callback(self._in_flight.discard)
            return await handler(request)
        except web.HTTPNotFound:
            error: PhasesplitError = errors.NotFound(_no_route(request.path[:200]))
        except web.HTTPMethodNotAllowed as refusal:
            error = errors.WrongMethod(f"Use {' or '.join(sorted(refusal.allowed_methods))}.")
        except PhasesplitError as raised:
            error = raised
            is_recorded = CALL_ID in request or isinstance(error, Unauthenticated)
            if request.method == "POST" and not is_recorded:
                self._service.log.add_refusal("http", request[CALLER], error)
        except Exception:
            _log.exception("An HTTP request failed")
            if request.writer.output_size:
                raise  # Too late for a status. The connection is closed.
            error = PhasesplitError("The server failed. Its log has the cause.")
        response = json_response(error_body(error), errors.codes_of(error).http_status)
        # A rate limit has a wait of its own, which `_add_headers` sends.
        if response.status in (429, 503) and not isinstance(error, errors.RateLimited):
            response.headers["Retry-After"] = "1"
        return response

    def _check_key(self, request: web.Request) -> None:
        keys = self._auth.monitor if request.path in _READ_PATHS else self._auth.generate
        authorization = _authorization(request)
        request[CALLER] = caller = self._auth.caller_of(authorization, request.headers)
        if keys and request.path not in _OPEN_PATHS and not keys.accepts(authorization):
            self._service.log.add_unauthenticated("http", caller)
            raise Unauthenticated("The API key is missing or wrong. Send it as a bearer token.")

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if (
            reason := "The server is stopping."
            if self._stopping
            else self._scheduler.unready_reason
        ):
            raise Unavailable(reason)
        return json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        body = await self._scheduler.get_metrics()
        if self._auth.generate and self._auth.generate.accepts(_authorization(request)):
            body = without_other_keys(body, request[CALLER].key.name)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._scheduler.get_live(), content_type="application/json")


def _authorization(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return f"{scheme.title()} {key}"


def _no_route(path: str) -> str:
    if not path.startswith("/v1/") or path.startswith("/v1/v1/"):
        return f"There is no {path}. The base URL for OpenAI's clients ends in /v1."
    if path.startswith("/v1/responses/"):
        return f"{path} is not supported. This server only creates responses, and stores none."
    return (
        f"{path} is not supported. Of OpenAI's API, this server has /v1/chat/completions, "
        "/v1/completions, /v1/responses and /v1/models."
    )


async def _page(request: web.Request) -> web.Response:
    page = resources.files(__package__).joinpath("live.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.S)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=page, content_type="text/html", headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Cache-Control"] = "no-store"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["X-Accel-Buffering"] = "no"  # Or nginx would hold a stream back.
    if CALL_ID in request:
        response.headers["X-Request-Id"] = request[CALL_ID]
        response.headers.update(request[QUOTA].headers)


def _tls_context(identity: Identity | None) -> ssl.SSLContext | None:
    if identity is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile() as file:  # The library reads keys only from files.
        file.write(identity.certificate + b"\n" + identity.key)
        file.flush()
        context.load_cert_chain(file.name)
    return context
