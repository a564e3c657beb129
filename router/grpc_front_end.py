"""The public gRPC API."""

import grpc

from phasesplit.core.errors import PhasesplitError
from phasesplit.rpc.status_codes import CODE_OF
from phasesplit.v1.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    Started,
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
        try:
            with await self._service.prepare(request) as generation:
                await context.write(GenerateResponse(started=Started(seed=generation.seed)))
                async for chunk in generation.chunks():
                    await context.write(GenerateResponse(chunk=chunk))
                await context.write(GenerateResponse(finished=generation.summary()))
        except PhasesplitError as error:
            await context.abort(CODE_OF[type(error)], str(error))

    async def Status(self, request: StatusRequest, context: object) -> StatusResponse:
        return self._service.status()
