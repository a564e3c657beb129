"""The public gRPC API."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.rpc.status_codes import FINAL_KEY, errors_as_status
from phasesplit.rpc.worker_messages import encode_logprob
from phasesplit.v1 import inference_pb2
from phasesplit.v1.inference_pb2 import GenerateRequest, GenerateResponse, StatusResponse
from router import limits
from router.api.auth import AuthPolicy
from router.api.grpc_reads import Context, parse_message, tenant_of
from router.api.service import RouterService
from router.inputs.options import RequestOptions
from router.inputs.prompts import Conversation, Prompt, check_message_count, content_of
from router.inputs.validation import CallContext, Validator, ValidCall

SERVICE_NAME = "phasesplit.v1.Inference"


class GrpcApi:
    def __init__(self, service: RouterService, auth: AuthPolicy) -> None:
        self._auth = auth
        self._service = service

    def add_to(self, server: grpc.aio.Server) -> None:
        """Unlike the generated code, leave Generate's request unparsed, since it may be large."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.unary_stream_rpc_method_handler(
                self._generate, None, GenerateResponse.SerializeToString
            ),
            "Status": grpc.unary_unary_rpc_method_handler(
                self._status,
                inference_pb2.StatusRequest.FromString,
                StatusResponse.SerializeToString,
            ),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, methods)]
        )

    async def generate(
        self,
        data: bytearray,
        send: Callable[[GenerateResponse], Awaitable[object]],
        tenant: bytes = b"",
        timeout_s: float | None = None,
    ) -> None:
        """Answer a serialized GenerateRequest."""
        with self._service.call("grpc", tenant, timeout_s) as call:
            await self._service.start(call, _parse, data)
            (generation,) = call.generations
            started = inference_pb2.Started(
                seed=generation.request.sampling.seed,
                request_id=call.id,
                max_tokens=generation.request.sampling.max_tokens,
                model_digest=self._service.registry.model_digest,
            )
            await call.write(send(GenerateResponse(started=started)))
            async for text, tokens in generation.deltas():
                response = GenerateResponse()
                chunk = response.chunk
                chunk.text = text
                for token in tokens:
                    chunk.token_ids.append(token.token_id)
                    if token.logprob:
                        chunk.logprobs.append(encode_logprob(token.logprob))
                await call.write(send(response))
            await call.write(send(GenerateResponse(finished=generation.summary())))

    async def _generate(self, data: bytearray, context: Context) -> None:
        async def send(response: GenerateResponse) -> None:
            if response.HasField("started"):
                context.set_trailing_metadata(((FINAL_KEY, "1"),))
            await context.write(response)

        # gRPC cancels this coroutine when the caller leaves or its deadline passes.
        async with errors_as_status(context):
            await self.generate(
                data, send, tenant_of(self._auth, context), context.time_remaining()
            )

    async def _status(self, request: object, context: object) -> StatusResponse:
        return self._service.status()


def _parse(validator: Validator, data: bytearray, context: CallContext) -> tuple[ValidCall, None]:
    request = parse_message(GenerateRequest.FromString, data)
    return validator.validate([_prompt(request)], _options(request), context), None


def _options(request: GenerateRequest) -> RequestOptions:
    values = {field.name: value for field, value in request.options.ListFields()}
    if request.HasField("resume"):
        started = request.resume.started
        values |= {"seed": started.seed, "resumed_max_tokens": started.max_tokens}
        values |= {"generated_ids": request.resume.generated_ids}
        values |= {"model_digest": started.model_digest}
    return RequestOptions(**values)


def _prompt(request: GenerateRequest) -> Prompt:
    if request.HasField("conversation"):
        check_message_count(len(messages := request.conversation.messages))
        limits.check_count("parts", sum(len(each.parts) for each in messages), limits.MAX_PARTS)
        arguments = _template_arguments(request.conversation.chat_template_kwargs)
        return Conversation(list(map(_turn, messages)), None, arguments)
    return request.tokens.ids if request.HasField("tokens") else request.text


def _turn(message: inference_pb2.ChatMessage) -> dict[str, Any]:
    if message.content and message.parts:
        raise InvalidRequest("A message has either content or parts.")
    parts = [part.image if part.HasField("image") else part.text for part in message.parts]
    return {"role": message.role, "content": message.content or content_of(message.role, parts)}


def _template_arguments(text: str) -> dict[str, Any]:
    name = "characters in chat_template_kwargs"
    limits.check_count(name, len(text), limits.MAX_TEMPLATE_ARGUMENT_CHARS)
    with contextlib.suppress(ValueError):
        if isinstance(arguments := from_json(text or "{}"), dict):
            return arguments
    raise InvalidRequest(f"chat_template_kwargs is {text[:100]!r}. It must be a JSON object.")
