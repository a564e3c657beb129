"""The gRPC API for resizing and maintenance."""

import asyncio
from collections.abc import Callable, Mapping

import grpc

from phasesplit.core.errors import InvalidRequest
from phasesplit.rpc.status_codes import errors_as_status
from phasesplit.v1.admin_pb2 import DrainRequest, DrainResponse, PoolSizes
from router.scheduling.cluster_state import Role
from router.workers.registry import DRAIN_GRACE_S, WorkerRegistry

Resize = Callable[[Mapping[Role, int]], Mapping[Role, int]]
"""Takes new sizes for some pools, and returns the sizes of all."""

_MAX_GRACE_S = 86_400


class AdminApi:
    def __init__(self, registry: WorkerRegistry, resize: Resize | None) -> None:
        self._registry = registry
        self._resize = resize

    async def Scale(
        self, request: PoolSizes, context: grpc.aio.ServicerContext[PoolSizes, PoolSizes]
    ) -> PoolSizes:
        async with errors_as_status(context):
            if self._resize is None:
                raise InvalidRequest(
                    "This router was given a fixed list of workers. "
                    "Only `phasesplit serve` can start and stop them."
                )
            sizes = self._resize({Role(field.name): size for field, size in request.ListFields()})
        return PoolSizes(**{role.value: size for role, size in sizes.items()})

    async def Drain(
        self, request: DrainRequest, context: grpc.aio.ServicerContext[DrainRequest, DrainResponse]
    ) -> DrainResponse:
        grace_s = request.grace_s if request.HasField("grace_s") else DRAIN_GRACE_S
        async with errors_as_status(context):
            if not 0 <= grace_s <= _MAX_GRACE_S:
                raise InvalidRequest(
                    f"The grace is {grace_s} s. It must be from 0 to {_MAX_GRACE_S}."
                )
            connection = self._registry.drain(request.worker, None if request.undo else grace_s)
        while connection.state == "draining":
            await asyncio.sleep(0.05)
        return DrainResponse()
