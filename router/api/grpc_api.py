"""The public gRPC API."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.rpc.status_codes import FINAL_KEY, errors_as_status
from phasesplit.rpc.worker_messages import encode_logprob
from phasesplit.v1.inference_pb2 import (
    ChatMessage,
    GenerateRequest,
    GenerateResponse,
    Started,
    StatusRequest,
    StatusResponse,
)
from router.api.auth import AuthPolicy
from router.api.service import RouterService
from router.inputs.options import RequestOptions
from router.inputs.prompts import Conversation, Prompt, check_message_count, content_of

# Messages are converted on the event loop, so their size is limited.
MAX_PARTS = 20_000
MAX_TEMPLATE_ARGUMENT_CHARS = 1 << 18


class GrpcApi:
    def __init__(self, service: RouterService, auth: AuthPolicy) -> None:
        self._auth = auth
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
        tenant = self._auth.tenant_of(str(authorization))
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
            await self._service.start(call, [_prompt(request)], _options(request))
            (generation,) = call.generations
            started = Started(
                seed=generation.request.sampling.seed,
                request_id=call.id,
                max_tokens=generation.request.sampling.max_tokens,
                model_digest=self._service.registry.model_digest,
            )
            await send(GenerateResponse(started=started))
            async for text, tokens in generation.deltas():
                response = GenerateResponse()
                chunk = response.chunk
                chunk.text = text
                for token in tokens:
                    chunk.token_ids.append(token.token_id)
                    if token.logprob:
                        chunk.logprobs.append(encode_logprob(token.logprob))
                await send(response)
            await send(GenerateResponse(finished=generation.summary()))


def _options(request: GenerateRequest) -> RequestOptions:
    values = {field.name: value for field, value in request.options.ListFields()}
    if request.HasField("resume"):
        started = request.resume.started
        values |= {"seed": started.seed, "max_tokens": started.max_tokens}
        values |= {"generated_ids": request.resume.generated_ids}
        values |= {"model_digest": started.model_digest}
    return RequestOptions(**values)


def _prompt(request: GenerateRequest) -> Prompt:
    if request.HasField("conversation"):
        check_message_count(len(messages := request.conversation.messages))
        if (parts := sum(len(each.parts) for each in messages)) > MAX_PARTS:
            raise InvalidRequest(f"The messages have {parts} parts. The limit is {MAX_PARTS}.")
        arguments = _template_arguments(request.conversation.chat_template_kwargs)
        return Conversation(list(map(_turn, messages)), None, arguments)
    return request.tokens.ids if request.HasField("tokens") else request.text


def _turn(message: ChatMessage) -> dict[str, Any]:
    if message.content and message.parts:
        raise InvalidRequest("A message has either content or parts.")
    parts = [part.image if part.HasField("image") else part.text for part in message.parts]
    return {"role": message.role, "content": message.content or content_of(message.role, parts)}


def _template_arguments(text: str) -> dict[str, Any]:
    if len(text) > MAX_TEMPLATE_ARGUMENT_CHARS:
        raise InvalidRequest(
            f"chat_template_kwargs has {len(text)} characters. "
            f"The limit is {MAX_TEMPLATE_ARGUMENT_CHARS}."
        )
    with contextlib.suppress(ValueError):
        if isinstance(arguments := from_json(text or "{}"), dict):
            return arguments
    raise InvalidRequest(f"chat_template_kwargs is {text[:100]!r}. It must be a JSON object.")
