"""The interface that the load generator needs from a server, whatever its protocol."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from phasesplit import PhasesplitError, Timing
from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.records import FailureKind
from phasesplit_app.loadtest.workloads.conversations import HistoryFormat

# No API has an error code for a request that is too long, so this matches the messages of
# phasesplit, vLLM, SGLang and others.
_TOO_LONG = re.compile(
    r"context (size|length|window)|too (long|large)|limit (is|of) \d|holds \d|max\w*.len", re.I
)


class RequestFailed(PhasesplitError):
    """A request did not complete. `kind` is the category under which it is counted."""

    def __init__(self, kind: FailureKind, detail: str) -> None:
        super().__init__(" ".join(detail[:1000].split())[:300])
        is_too_long = kind in ("refused", "server_error") and _TOO_LONG.search(detail)
        self.kind: FailureKind = "too_long" if is_too_long else kind


@dataclass(frozen=True)
class ServerUsage:
    """A request's token counts and stage timing, as the server reported them."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    timing: Timing | None = None


@dataclass(frozen=True)
class StreamedReply:
    """What is known of a reply once its stream has ended."""

    usage: ServerUsage | None
    text: str = ""
    token_ids: Sequence[int] = ()
    """Empty if the protocol does not return them."""
    tokenless_chunks: frozenset[int] = frozenset()
    """The calls of `on_tokens`, counted from 0, that proved to be for no token. Never all."""


class Target(Protocol):
    url: str
    model: str
    vocab_size: int | None
    """None if the server does not accept prompts as token ids."""
    history_format: HistoryFormat

    async def connect(self) -> None:
        """Send a probe request and set the attributes above, or raise PhasesplitError."""

    async def send(
        self, prompt: Prompt | Messages, output_tokens: int, on_tokens: Callable[[], None]
    ) -> StreamedReply:
        """Stream one reply, calling `on_tokens` for each chunk, or raise RequestFailed."""

    async def close(self) -> None: ...
