"""The gRPC and HTTP servers with their health checks, in the router's process or in their own."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phasesplit.core.host.machine import allow_many_files
from phasesplit.rpc.channels import MAX_REQUEST_BYTES, open_server
from phasesplit.v1 import admin_pb2_grpc
from router.api.admin import AdminApi
from router.api.auth import AuthPolicy, grpc_interceptor
from router.api.grpc_api import SERVICE_NAME, GrpcApi
from router.api.grpc_reads import BoundedReads
from router.api.http.server import HttpServer
from router.api.service import RouterService
from router.rate_limits import RateLimits
from router.scheduler import TICK_S, Scheduler
from router.settings import Ports, RouterSettings

_ADMIN = "phasesplit.v1.Admin"


class FrontEnd:
    def __init__(
        self,
        model: str,
        folder: Path,
        settings: RouterSettings,
        scheduler: Scheduler,
        rate_limits: RateLimits,
    ) -> None:
        self.service = RouterService(model, folder, settings, scheduler, rate_limits)
        self._scheduler = scheduler
        self.auth = auth = AuthPolicy(settings.callers, settings.host)
        interceptor = grpc_interceptor(auth, partial(self.service.log.add_unauthenticated, "grpc"))
        host, port = settings.host, settings.ports.grpc
        interceptors = [interceptor, BoundedReads(self.service.uploads, auth, self.service.log)]
        server, port = open_server(
            host,
            port,
            interceptors,
            settings.callers.identity,
            MAX_REQUEST_BYTES,
            shares_port=bool(settings.frontends),
        )
        self._preloads_sandbox = settings.preload_sandbox
        self._server = server
        self.http = HttpServer(self.service, settings, auth)
        self.ports = Ports(port, self.http.port)
        self._health = health.aio.HealthServicer()
        self._healthy: bool | None = None
        self.listening = asyncio.Event()
        self.grpc_api = GrpcApi(self.service)
        self.grpc_api.add_to(server)
        admin_pb2_grpc.add_AdminServicer_to_server(AdminApi(scheduler), server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        services = (SERVICE_NAME, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)

    async def run(self, tick: Callable[[], None]) -> None:
        """Serve until cancelled, and call `tick` every `TICK_S`."""
        allow_many_files()
        sandbox = self.service.preprocessor.sandbox
        if self._preloads_sandbox:
            sandbox.start()
        await self.update_health()
        await self._server.start()
        try:
            await self.http.start()
            self.listening.set()
            while True:
                await asyncio.sleep(TICK_S)
                await self.update_health()
                tick()
        finally:
            sandbox.close()
            await asyncio.gather(self._server.stop(None), self.http.stop())
            await self.service.log.close()

    async def finish_requests(self, timeout_s: float) -> None:
        """Refuse new calls, and wait up to `timeout_s` for those in flight."""
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(self._server.stop(timeout_s), self.http.finish_requests(timeout_s))
        await self.service.log.close()  # Under Ray, the process is killed next.

    async def wait_for_sandbox(self) -> None:
        if self._preloads_sandbox:
            await self.service.preprocessor.wait_for_sandbox()

    async def update_health(self) -> None:
        if self._healthy != (is_healthy := not self._scheduler.unready_reason):
            self._healthy = is_healthy
            states = health_pb2.HealthCheckResponse
            state = states.SERVING if is_healthy else states.NOT_SERVING
            for name in ("", SERVICE_NAME):
                await self._health.set(name, state)
