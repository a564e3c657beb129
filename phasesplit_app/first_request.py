"""The request that ends start-up, and shows that both pools work."""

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
    """Use the richest prompt that the model's tokenizer and length allow. Return it too."""
    try:
        return _QUESTION, await _generate(front_end, [{"role": "user", "content": _QUESTION}], 12)
    except InvalidRequest:
        try:
            return EXAMPLE_PROMPT, await _generate(front_end, EXAMPLE_PROMPT, 8)
        except InvalidRequest:
            return "[0]", await _generate(front_end, [0], 2)


async def _generate(front_end: "GrpcApi", prompt: Prompt | Messages, max_tokens: int) -> Reply:
    builder = ReplyBuilder()

    async def add(response: GenerateResponse) -> None:
        builder.add(response)

    options = Options(max_tokens=max_tokens, min_tokens=2, temperature=0)
    await front_end.generate(build_request(prompt, options), add)
    return builder.reply()
