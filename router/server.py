"""A router process: the gRPC and HTTP servers, health checks, and the periodic tick."""

import asyncio
import logging

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phasesplit.core.errors import StartupError
from phasesplit.core.machine import allow_many_files
from phasesplit.model import source
from phasesplit.rpc.channels import MAX_REQUEST_BYTES, open_server
from phasesplit.v1 import admin_pb2_grpc
from router.api.admin import AdminApi, Resize
from router.api.auth import auth_policy, grpc_interceptor
from router.api.grpc_api import GrpcApi
from router.api.grpc_reads import BoundedReads
from router.api.http.server import HttpServer
from router.api.service import RouterService
from router.settings import Ports, RouterSettings

_INFERENCE, _ADMIN = "phasesplit.v1.Inference", "phasesplit.v1.Admin"
_TICK_S = 0.25
_SLOW_WORKER_WAIT_S = 5.0
_REFUSAL_WAIT_S = 1.0
_POLL_S = 0.02

_log = logging.getLogger(__name__)


class Router:
    def __init__(
        self, model: str, settings: RouterSettings, name: str = "", resize: Resize | None = None
    ) -> None:
        """`name` is the model's name in `status`, for when `model` is only a local folder."""
        self.service = RouterService(name or model, source.locate(model), settings)
        self.registry = self.service.registry
        auth, identity = auth_policy(settings.callers, settings.host), settings.callers.identity
        interceptor = grpc_interceptor(auth, lambda: self.service.metrics.count("unauthenticated"))
        host, port = settings.host, settings.ports.grpc
        interceptors = [interceptor, BoundedReads(self.service.uploads, auth)]
        server, port = open_server(host, port, interceptors, identity, MAX_REQUEST_BYTES)
        self._preloads_sandbox = settings.preload_sandbox
        self._server = server
        self._http = HttpServer(self.service, settings, auth)
        self.ports = Ports(port, self._http.port)
        self._health = health.aio.HealthServicer()
        self._healthy: bool | None = None
        self.front_end = GrpcApi(self.service, auth)
        admin = AdminApi(self.registry, resize)
        self.front_end.add_to(server)
        admin_pb2_grpc.add_AdminServicer_to_server(admin, server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        services = (_INFERENCE, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)

    async def run(self) -> None:
        """Serve until cancelled."""
        allow_many_files()
        sandbox = self.service.preprocessor.sandbox
        if self._preloads_sandbox:
            sandbox.start()
        await self._update_health()
        await self._server.start()
        try:
            await self._http.start()
            while True:
                await asyncio.sleep(_TICK_S)
                await self._update_health()
                self.registry.tick()
                self.service.dispatcher.tick()
        finally:
            sandbox.close()
            await asyncio.gather(self._server.stop(None), self._http.stop())
            await self.registry.update([])

    async def finish_requests(self, timeout_s: float) -> None:
        """Refuse new calls, and wait up to `timeout_s` for those in flight."""
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(self._server.stop(timeout_s), self._http.finish_requests(timeout_s))

    async def wait_until_ready(self) -> None:
        """Wait for all workers, or for 5 s after there are enough to serve both phases."""
        if self._preloads_sandbox:
            await self.service.preprocessor.wait_for_sandbox()
        cluster, waited_s, refused_s = self.service.dispatcher.cluster, 0.0, 0.0
        while waited_s < _SLOW_WORKER_WAIT_S:
            connections = self.registry.connections.values()
            refused = [each for each in connections if each.state == "refused"]
            if cluster.prefill_pool and cluster.decode_pool:
                if all(each.state in ("ready", "refused") for each in connections):
                    break
                waited_s += _POLL_S
            elif refused and all(each.state in ("ready", "refused") for each in connections):
                # A refusal may be undone when the next worker changes the majority.
                refused_s += _POLL_S
                if refused_s > _REFUSAL_WAIT_S:
                    name, address = refused[0].spec.name, refused[0].spec.address
                    raise StartupError(f"Cannot use {name} at {address}: {refused[0].detail}.")
            await asyncio.sleep(_POLL_S)
        if self.service.status().ttft_s:  # Only the adaptive policy has one.
            _log.info("The SLO is a TTFT of %.3g s and an ITL of %.3g s.", *cluster.slo)
        await self._update_health()

    async def _update_health(self) -> None:
        if self._healthy != self.service.can_serve:
            self._healthy = self.service.can_serve
            states = health_pb2.HealthCheckResponse
            state = states.SERVING if self._healthy else states.NOT_SERVING
            for name in ("", _INFERENCE):
                await self._health.set(name, state)
