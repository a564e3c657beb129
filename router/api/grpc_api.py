"""The public gRPC API."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

import grpc
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest, RateLimited
from phasesplit.rpc.status_codes import FINAL_KEY, errors_as_status
from phasesplit.rpc.worker_messages import encode_logprob
from phasesplit.v1 import inference_pb2
from phasesplit.v1.inference_pb2 import GenerateRequest, GenerateResponse, StatusResponse
from router import limits
from router.api.auth import ANONYMOUS
from router.api.call import ApiCall
from router.api.grpc_reads import Context, RawRequest, parse_message
from router.api.service import RouterService
from router.inputs.chat import conversation as chat
from router.inputs.options import RequestOptions
from router.inputs.prompts import Prompt
from router.inputs.validation import CallContext, Validator, ValidCall
from router.outputs.parsing.reply_parser import ReplyPart

SERVICE_NAME = "phasesplit.v1.Inference"

_Send = Callable[[GenerateResponse], Awaitable[object]]


class GrpcApi:
    def __init__(self, service: RouterService) -> None:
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

    async def generate(self, data: bytearray, send: _Send) -> None:
        """Answer a serialized GenerateRequest from this process, which needs no key."""
        await self._answer(self._service.call("grpc", ANONYMOUS), data, send)

    async def _answer(self, call: ApiCall, data: bytearray, send: _Send) -> None:
        with call:
            await self._service.start(call, _parse, data)
            (generation,) = call.generations
            started = inference_pb2.Started(
                seed=generation.request.sampling.seed,
                request_id=call.id,
                max_tokens=generation.request.sampling.max_tokens,
                model_digest=self._service.scheduler.info.model_digest,
            )
            await call.write(send(GenerateResponse(started=started)))
            async for text, tokens, parts in generation.deltas():
                response = GenerateResponse()
                chunk = response.chunk
                if parts is None:
                    chunk.text = text
                else:
                    _add_parts(chunk, parts)
                for token in tokens:
                    chunk.token_ids.append(token.token_id)
                    if token.logprob:
                        chunk.logprobs.append(encode_logprob(token.logprob))
                await call.write(send(response))
            await call.write(send(GenerateResponse(finished=generation.summary())))

    async def _generate(self, request: RawRequest, context: Context) -> None:
        call = self._service.call("grpc", request.caller, context.time_remaining())

        async def send(response: GenerateResponse) -> None:
            if response.HasField("started"):
                context.set_trailing_metadata(((FINAL_KEY, "1"), *call.quota.headers.items()))
            await self._service.write_queue.track(context.write(response))

        # gRPC cancels this coroutine when the caller leaves or its deadline passes.
        async with errors_as_status(context):
            try:
                await self._answer(call, request.data, send)
            except RateLimited:
                context.set_trailing_metadata(tuple(call.quota.headers.items()))
                raise

    async def _status(self, request: object, context: Context) -> StatusResponse:
        async with errors_as_status(context):
            return await self._service.scheduler.get_status()


def _add_parts(chunk: inference_pb2.Chunk, parts: Sequence[ReplyPart]) -> None:
    for part in parts:
        if part.kind == "content":
            chunk.text += part.text
        elif part.kind == "reasoning":
            chunk.reasoning_content += part.text
        else:
            chunk.tool_calls.add(
                index=part.call_index, id=part.call_id, name=part.name, arguments=part.text
            )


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
        return _conversation(request.conversation)
    return request.tokens.ids if request.HasField("tokens") else request.text


def _conversation(given: inference_pb2.Conversation) -> chat.Conversation:
    chat.check_message_count(len(messages := given.messages))
    parts = sum(len(each.parts) + len(each.tool_calls) for each in messages)
    limits.check_count("parts", parts, limits.MAX_PARTS)
    limits.check_count("tools", len(given.tools), limits.MAX_TOOLS)
    limits.check_count("allowed tools", len(given.allowed_tools), limits.MAX_TOOLS)
    name, arguments = "characters in chat_template_kwargs", given.chat_template_kwargs
    limits.check_count(name, len(arguments), limits.MAX_TEMPLATE_ARGUMENT_CHARS)
    if (choice := given.tool_choice or "auto") not in ("none", "auto", "required"):
        raise InvalidRequest(f"tool_choice is {choice[:100]!r}. It must be none, auto or required.")
    adds_prompt = given.add_generation_prompt if given.HasField("add_generation_prompt") else None
    return chat.Conversation(
        list(map(_message, messages)),
        list(map(_tool, given.tools)),
        _json_object("chat_template_kwargs", arguments),
        cast(Any, choice),
        list(given.allowed_tools) or None,
        given.parallel_tool_calls or not given.HasField("parallel_tool_calls"),
        given.reasoning_effort or None,
        adds_prompt,
        given.continue_final_message,
    )


def _message(message: inference_pb2.ChatMessage) -> chat.Message:
    if message.content and message.parts:
        raise InvalidRequest("A message has either content or parts.")
    parts = [part.image if part.HasField("image") else part.text for part in message.parts]
    return chat.message_of(
        message.role,
        message.content or parts,
        reasoning=message.reasoning_content,
        tool_calls=[
            chat.call_of(each.id, each.name, each.arguments) for each in message.tool_calls
        ],
        tool_call_id=message.tool_call_id,
    )


def _tool(tool: inference_pb2.Tool) -> chat.Tool:
    if not re.fullmatch(chat.TOOL_NAME_PATTERN, tool.name):
        raise InvalidRequest(
            f"A tool's name is {tool.name[:200]!r}. It must match {chat.TOOL_NAME_PATTERN}."
        )
    parameters = _json_object(f"The schema of {tool.name}", tool.parameters)
    return chat.Tool(tool.name, tool.description or None, parameters or None, tool.strict)


def _json_object(name: str, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(text or "{}", allow_inf_nan=False), dict):
            return value
    raise InvalidRequest(f"{name} is {text[:100]!r}. It must be a JSON object.")
