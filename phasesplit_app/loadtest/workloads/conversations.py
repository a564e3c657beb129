"""Multi-turn conversations, in which each prompt is the history so far and a new message.

The lengths of all turns are known in advance, so the workload lists them like any other requests.
Their content is not, because it includes the server's replies: `History` builds it during a run.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from phasesplit.client.requests import Messages, Prompt
from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.workloads.prompts import PromptGenerator
from phasesplit_app.loadtest.workloads.workload import (
    MAX_TOKENS,
    Conversations,
    RequestSpec,
    Workload,
)


class HistoryFormat(Enum):
    """How a history is sent, which depends on what the server accepts and returns."""

    TOKEN_IDS = auto()
    TEXT = auto()
    MESSAGES = auto()


def as_conversations(first_turns: Workload, shape: Conversations) -> Workload:
    """Make each request a turn. Every first turn has the size of the workload's first request."""
    first, requests = first_turns.items[0], len(first_turns.items)
    added_tokens = first.output_tokens + shape.message_tokens
    if (longest := first.prompt_tokens + (shape.turns - 1) * added_tokens) > MAX_TOKENS:
        raise InvalidRequest(f"The last turn has {longest:,} tokens. The limit is {MAX_TOKENS:,}.")
    turns = [
        replace(first, prompt_tokens=first.prompt_tokens + before * added_tokens, turn=before + 1)
        for before in range(shape.turns)
    ]
    if live := shape.live:
        if live > requests:
            raise InvalidRequest(f"{live} conversations need at least as many --requests.")
        # Conversations start at different turns, so first turns are spread over the whole run.
        offset = max(1, shape.turns // live)
        items = [turns[(n % live * offset + n // live) % shape.turns] for n in range(requests)]
    else:
        items = [turns[n % shape.turns] for n in range(requests)]
    name = (
        f"{shape.turns} turns: {first.prompt_tokens} tokens in, "
        f"then messages of {shape.message_tokens}, {first.output_tokens} out"
    )
    return replace(first_turns, name=name, items=items, conversations=shape)


def requests_by_user(shape: Conversations, requests: int) -> list[range]:
    """Return the indexes of the requests that each user sends, one after another.

    With a fixed number of live conversations, a user starts a new one after each last turn.
    Otherwise each user has a single conversation.
    """
    if shape.live:
        return [range(user, requests, shape.live) for user in range(shape.live)]
    starts = range(0, requests, shape.turns)
    return [range(start, min(start + shape.turns, requests)) for start in starts]


def previous_turn(shape: Conversations, item: RequestSpec) -> RequestSpec:
    prompt_tokens = item.prompt_tokens - shape.message_tokens - item.output_tokens
    return replace(item, prompt_tokens=prompt_tokens, turn=item.turn - 1)


def live_history_tokens(workload: Workload) -> int | None:
    """The mean size of all live histories together, if their number is fixed.

    A prefix cache needs about this many tokens to keep each history until its next turn.
    """
    if not (shape := workload.conversations) or not shape.live:
        return None
    item, shared_tokens = workload.items[0], round(workload.block_tokens)
    added_tokens = shape.message_tokens + item.output_tokens
    first_tokens = item.prompt_tokens + item.output_tokens - (item.turn - 1) * added_tokens
    mean_tokens = first_tokens + (shape.turns - 1) / 2 * added_tokens
    return round(shape.live * (mean_tokens - shared_tokens)) + shared_tokens


class History:
    """One user's current conversation. Call `next_prompt` and `add_reply` alternately."""

    def __init__(
        self, prompts: PromptGenerator, history_format: HistoryFormat, message_tokens: int
    ) -> None:
        self._prompts = prompts
        self._format = history_format
        self._message_tokens = message_tokens
        self._token_ids: list[int] = []
        self._texts: list[str] = []
        """The user's messages and the replies, alternately."""

    def next_prompt(self, index: int, item: RequestSpec) -> Prompt | Messages:
        """Add a message, and return the whole history. `index` seeds the message's content."""
        if item.turn == 1 or not (self._token_ids or self._texts):
            self._token_ids, self._texts = [], []
        else:
            item = RequestSpec(self._message_tokens, item.output_tokens)
        if self._format == HistoryFormat.TOKEN_IDS:
            self._token_ids += self._prompts.token_ids(index, item)
            return list(self._token_ids)
        self._texts.append(self._prompts.words(index, item))
        if self._format == HistoryFormat.TEXT:
            # A reply has its own leading space, if the model wrote one.
            spaced = (text if n % 2 else f" {text}" for n, text in enumerate(self._texts))
            return "".join(spaced)[1:]
        roles = ("user", "assistant")
        return [{"role": roles[n % 2], "content": text} for n, text in enumerate(self._texts)]

    def add_reply(self, item: RequestSpec, text: str = "", token_ids: Sequence[int] = ()) -> None:
        """Add the server's reply. If there is none, filler keeps later turns at their lengths."""
        filler = RequestSpec(item.output_tokens, 0)
        if self._format == HistoryFormat.TOKEN_IDS:
            self._token_ids += token_ids or self._prompts.token_ids(0, filler)
        else:
            self._texts.append(text or f" {self._prompts.words(0, filler)}")
