"""The public gRPC API."""

from collections.abc import Awaitable, Callable

import grpc

from phasesplit.rpc.link_messages import encode_logprob
from phasesplit.rpc.status_codes import FINAL_KEY, errors_as_status
from phasesplit.v1.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    Started,
    StatusRequest,
    StatusResponse,
)
from router.access import Locks
from router.prompts import Conversation, Prompt, check_message_count
from router.service import RouterService
from router.validation import Ask


class GrpcFrontEnd:
    def __init__(self, service: RouterService, locks: Locks) -> None:
        self._locks = locks
        self._service = service

    async def Generate(
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> None:
        async def send(response: GenerateResponse) -> None:
            if response.HasField("started"):
                context.set_trailing_metadata(((FINAL_KEY, "1"),))
            await context.write(response)

        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        tenant = self._locks.tenant_of(str(authorization))
        # gRPC cancels this coroutine when the caller leaves or its deadline passes.
        async with errors_as_status(context):
            await self.generate(request, send, tenant, context.time_remaining())

    async def Status(self, request: StatusRequest, context: object) -> StatusResponse:
        return self._service.status()

    async def generate(
        self,
        request: GenerateRequest,
        send: Callable[[GenerateResponse], Awaitable[object]],
        tenant: bytes = b"",
        timeout_s: float | None = None,
    ) -> None:
        with self._service.call("grpc", tenant, timeout_s) as call:
            await self._service.start(call, [_prompt(request)], _ask(request))
            (generation,) = call.generations
            started = Started(
                seed=generation.request.sampling.seed,
                request_id=call.id,
                max_tokens=generation.request.sampling.max_tokens,
                model_digest=self._service.membership.model_digest,
            )
            await send(GenerateResponse(started=started))
            async for text, tokens in generation.pieces():
                response = GenerateResponse()
                chunk = response.chunk
                chunk.text = text
                for token in tokens:
                    chunk.token_ids.append(token.token_id)
                    if token.logprob:
                        chunk.logprobs.append(encode_logprob(token.logprob))
                await send(response)
            await send(GenerateResponse(finished=generation.summary()))


def _ask(request: GenerateRequest) -> Ask:
    if not request.HasField("resume"):
        return Ask(request.options)
    started = request.resume.started
    request.options.seed, request.options.max_tokens = started.seed, started.max_tokens
    return Ask(request.options, resume=request.resume)


def _prompt(request: GenerateRequest) -> Prompt:
    if request.HasField("conversation"):
        check_message_count(len(messages := request.conversation.messages))
        return Conversation([{"role": each.role, "content": each.content} for each in messages])
    return request.tokens.ids if request.HasField("tokens") else request.text
