"""The public gRPC API."""

import grpc

from phasesplit.rpc.status_codes import errors_as_status
from phasesplit.v1.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    StatusRequest,
    StatusResponse,
)
from router.service import RouterService


class GrpcFrontEnd:
    def __init__(self, service: RouterService) -> None:
        self._service = service

    async def Generate(
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> None:
        # gRPC cancels this coroutine when the caller leaves or its deadline passes.
        async with errors_as_status(context):
            await self._service.generate(request, context.write)

    async def Status(self, request: StatusRequest, context: object) -> StatusResponse:
        return self._service.status()
