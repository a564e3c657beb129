"""The gRPC API for resizing and maintenance."""

import grpc

from phasesplit.rpc.status_codes import errors_as_status
from phasesplit.v1.admin_pb2 import DrainRequest, DrainResponse, PoolSizes
from router.scheduler import Scheduler


class AdminApi:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def Scale(
        self, request: PoolSizes, context: grpc.aio.ServicerContext[PoolSizes, PoolSizes]
    ) -> PoolSizes:
        async with errors_as_status(context):
            return await self._scheduler.scale(request)

    async def Drain(
        self, request: DrainRequest, context: grpc.aio.ServicerContext[DrainRequest, DrainResponse]
    ) -> DrainResponse:
        async with errors_as_status(context):
            return await self._scheduler.drain(request)
