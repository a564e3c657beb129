"""What the harness asks of a server, whatever its protocol."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from phasesplit import PhasesplitError, Timing
from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.records import FailureKind

# No API has a code for this, so it is told by the wording of phasesplit, vLLM, SGLang and others.
_TOO_LONG = re.compile(
    r"context (size|length|window)|too (long|large)|limit (is|of) \d|holds \d|max\w*.len", re.I
)


class RequestFailed(PhasesplitError):
    def __init__(self, kind: FailureKind, detail: str) -> None:
        super().__init__(" ".join(detail[:1000].split())[:300])
        is_too_long = kind in ("refused", "server_error") and _TOO_LONG.search(detail)
        self.kind: FailureKind = "too_long" if is_too_long else kind


@dataclass(frozen=True)
class ServerUsage:
    """As the server gave them."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    timing: Timing | None = None


class Target(Protocol):
    url: str
    model: str
    vocab_size: int | None
    """None if the server takes no token ids."""

    async def connect(self) -> None:
        """Settle the two fields above, or raise an error that names the cause."""

    async def send(
        self, prompt: Prompt | Messages, output_tokens: int, on_tokens: Callable[[], None]
    ) -> ServerUsage | None:
        """Call `on_tokens` as each chunk of the reply arrives. Raise Failure unless it is whole."""

    async def close(self) -> None: ...
