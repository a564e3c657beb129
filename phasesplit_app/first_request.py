"""Sends one short request at the end of start-up, to prove that the server works end to end."""

from typing import TYPE_CHECKING

from phasesplit import InvalidRequest, Options, Reply
from phasesplit.client.replies import ReplyBuilder
from phasesplit.client.requests import Messages, Prompt, build_request
from phasesplit.v1.inference_pb2 import GenerateResponse

if TYPE_CHECKING:
    from router.api.grpc_api import GrpcApi

_QUESTION = "What is the capital of France?"
EXAMPLE_PROMPT = "The capital of France is"


async def send_first_request(front_end: "GrpcApi") -> tuple[str, Reply]:
    """Return the prompt that was sent, and its reply.

    It tries a chat message, then plain text (for a model with no chat template), then a single
    token id (for a model with no tokenizer or a very short context).
    """
    try:
        return _QUESTION, await _generate(front_end, [{"role": "user", "content": _QUESTION}], 12)
    except InvalidRequest:
        try:
            return EXAMPLE_PROMPT, await _generate(front_end, EXAMPLE_PROMPT, 8)
        except InvalidRequest:
            return "[0]", await _generate(front_end, [0], 2)


async def _generate(front_end: "GrpcApi", prompt: Prompt | Messages, max_tokens: int) -> Reply:
    """Call the router's API in this process, so that no key or TLS set-up is needed."""
    builder = ReplyBuilder()

    async def add(response: GenerateResponse) -> None:
        builder.add(response)

    options = Options(max_tokens=max_tokens, min_tokens=2, temperature=0)
    await front_end.generate(bytearray(build_request(prompt, options).SerializeToString()), add)
    return builder.reply()
