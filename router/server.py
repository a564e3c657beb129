"""A router process: the service behind its port, with health checks and reflection."""

import asyncio

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phasesplit.core.errors import StartupError
from phasesplit.model import source
from phasesplit.rpc.channels import MAX_REQUEST_BYTES, open_server
from phasesplit.v1 import inference_pb2, inference_pb2_grpc
from router.grpc_front_end import GrpcFrontEnd
from router.policy import POLICIES
from router.service import RouterService
from router.settings import RouterSettings

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
_TICK_S = 0.25
_LATECOMERS_S = 5.0


class Router:
    def __init__(self, model: str, settings: RouterSettings, name: str | None = None) -> None:
        """`name` is what status calls the model, if `model` is only where its files are."""
        self._server, self.port = open_server(settings.host, settings.port, MAX_REQUEST_BYTES)
        self.service = RouterService(
            name or model, source.locate(model), POLICIES[settings.policy], settings.max_queued
        )
        self.links = self.service.links
        self._health = health.aio.HealthServicer()
        self._healthy: bool | None = None
        front_end = GrpcFrontEnd(self.service)
        inference_pb2_grpc.add_InferenceServicer_to_server(front_end, self._server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = (_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, self._server)

    async def run(self) -> None:
        """Serve until cancelled."""
        await self._update_health()
        await self._server.start()
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                await self._update_health()
                self.links.dispatcher.fail_stranded()
        finally:
            await self._server.stop(None)
            await self.links.close()

    async def wait_until_ready(self) -> None:
        """Wait for every worker, or for enough to serve and then a little for the others."""
        waited_s = 0.0
        while waited_s < _LATECOMERS_S:
            members = self.links.members.values()
            if refusals := [member.refusal for member in members if member.refusal]:
                raise StartupError(f"{refusals[0]} Start all workers alike.")
            if self.service.can_serve:
                if all(member.state == "ready" for member in members):
                    break
                waited_s += 0.02
            await asyncio.sleep(0.02)
        await self._update_health()

    async def _update_health(self) -> None:
        if self._healthy != self.service.can_serve:
            self._healthy = self.service.can_serve
            states = health_pb2.HealthCheckResponse
            for name in ("", _SERVICE):
                await self._health.set(
                    name, states.SERVING if self._healthy else states.NOT_SERVING
                )
