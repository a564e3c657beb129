"""The request that ends start-up, and shows that both pools work."""

from typing import TYPE_CHECKING

from phasesplit import InvalidRequest, Options, Reply
from phasesplit.client.replies import ReplyBuilder
from phasesplit.client.requests import Messages, Prompt, build_request
from phasesplit.v1.inference_pb2 import GenerateResponse

if TYPE_CHECKING:
    from router.service import RouterService

_QUESTION = "What is the capital of France?"
OPENING = "The capital of France is"


async def send_first_request(service: "RouterService") -> tuple[str, Reply]:
    """Use the richest prompt that the model's tokenizer and length allow. Return it too."""
    try:
        return _QUESTION, await _ask(service, [{"role": "user", "content": _QUESTION}], 12)
    except InvalidRequest:
        try:
            return OPENING, await _ask(service, OPENING, 8)
        except InvalidRequest:
            return "[0]", await _ask(service, [0], 2)


async def _ask(service: "RouterService", prompt: Prompt | Messages, max_tokens: int) -> Reply:
    builder = ReplyBuilder()

    async def add(response: GenerateResponse) -> None:
        builder.add(response)

    options = Options(max_tokens=max_tokens, min_tokens=2, temperature=0)
    await service.generate(build_request(prompt, options), add)
    return builder.reply()
