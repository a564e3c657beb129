"""Sends load to a phasesplit server over gRPC, through the client library."""

from collections.abc import Callable
from dataclasses import dataclass

from phasesplit import AsyncClient, InvalidRequest, Overloaded, PhasesplitError, Unavailable
from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.records import FailureKind
from phasesplit_app.loadtest.targets.interface import RequestFailed, ServerUsage, StreamedReply
from phasesplit_app.loadtest.workloads.conversations import HistoryFormat

_KINDS: dict[type[PhasesplitError], FailureKind] = {
    InvalidRequest: "refused",
    Overloaded: "overloaded",
    Unavailable: "unavailable",
}


@dataclass
class GrpcTarget:
    url: str
    client: AsyncClient
    temperature: float
    model: str = ""
    vocab_size: int | None = None
    history_format: HistoryFormat = HistoryFormat.TOKEN_IDS

    async def connect(self) -> None:
        status = await self.client.status()
        self.model, self.vocab_size = status.model, status.vocab_size
        await self.send([0], 2, lambda: None)

    async def send(
        self, prompt: Prompt | Messages, output_tokens: int, on_tokens: Callable[[], None]
    ) -> StreamedReply:
        try:
            stream = self.client.stream(
                prompt, max_tokens=output_tokens, ignore_eos=True, temperature=self.temperature
            )
            async with stream:
                while await anext(stream, None):
                    on_tokens()
            reply, used = stream.reply, stream.reply.usage
        except PhasesplitError as error:
            raise RequestFailed(_KINDS.get(type(error), "server_error"), str(error)) from None
        counts = used.prompt_tokens, used.completion_tokens, used.cached_tokens
        return StreamedReply(ServerUsage(*counts, reply.timing), reply.text, reply.token_ids)

    async def close(self) -> None:
        await self.client.close()
