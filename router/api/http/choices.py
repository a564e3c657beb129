"""Builds the choices of a completion or a chat. Each is a series of parts, streamed or joined."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from phasesplit.core.errors import PhasesplitError, codes_of
from phasesplit.core.sampling import TokenLogprob
from router.api.http import schemas
from router.inputs.validation import Validator
from router.outputs.generation import Generation
from router.outputs.parsing.reply_parser import ReplyPart

Part = dict[str, Any]
"""One entry of a streamed chunk's `choices`, without its index."""

_ECHO_GROUP_TOKENS = 128


@dataclass(frozen=True)
class ReplyOptions:
    """The parts of a request body that shape its response."""

    model: str | None
    stream: schemas.StreamOptions | None
    """None if the response is not streamed."""
    logprobs: bool
    echo: bool = False
    echo_only: bool = False
    """`max_tokens` is 0."""
    prompt_texts: Sequence[str | None] = ()
    """The text of each prompt of a completion, if `echo` or `logprobs` needs it."""


def error_body(error: PhasesplitError) -> dict[str, Any]:
    _, status, code, _ = codes_of(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


class Choice(Protocol):
    def parts(self) -> AsyncIterator[Part]: ...

    def join(self, whole: Part | None, part: Part) -> Part:
        """Add a part to those before it. Logprobs are left out of both."""


class TokenText:
    """The text of single tokens, for logprobs. A token may hold only part of a character."""

    def __init__(self, validator: Validator) -> None:
        self._vocabulary = validator.vocabulary
        self._encoder = validator.encoder

    def bytes_of(self, token_id: int) -> bytes:
        if self._vocabulary:
            return self._vocabulary.decode_bytes([token_id])
        return (self.decode([token_id]) or f"token_id:{token_id}").encode()

    def characters_in(self, token_id: int) -> int:
        # Count the bytes that start a UTF-8 character.
        return sum(byte >> 6 != 2 for byte in self.bytes_of(token_id))

    def text_of(self, token_id: int) -> str:
        try:
            return (spelled := self.bytes_of(token_id)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def decode(self, token_ids: list[int]) -> str:
        if self._encoder is None:
            return ""
        # The batch form releases the GIL.
        return str(self._encoder.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])


class ChatChoice:
    def __init__(
        self, options: ReplyOptions, generation: Generation, token_text: TokenText
    ) -> None:
        self._options = options
        self._generation = generation
        self._token_text = token_text

    async def parts(self) -> AsyncIterator[Part]:
        generation = self._generation
        # The role is sent with the first token. Some benchmarks time any first chunk as TTFT.
        opening: Part = {"role": "assistant", "content": ""}
        async for text, tokens, parsed in generation.deltas():
            reason = generation.finish_reason and generation.api_finish_reason
            delta = {"content": text} if parsed is None else _delta(parsed)
            logprobs = None
            if self._options.logprobs:
                entries = [self._entry(token.logprob) for token in tokens if token.logprob]
                logprobs = {"content": entries, "refusal": None}
            yield {"delta": opening | delta, "logprobs": logprobs, "finish_reason": reason}
            opening = {}

    def join(self, whole: Part | None, part: Part) -> Part:
        if whole is None:
            message = {"role": "assistant", "content": "", "refusal": None}
            whole = {"message": message}
        message = whole["message"]
        message["content"] += part["delta"].get("content", "")
        if reasoning := part["delta"].get("reasoning_content"):
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
        for call in part["delta"].get("tool_calls", ()):
            calls = message.setdefault("tool_calls", [])
            if call.pop("index") == len(calls):
                calls.append(call)
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        whole["finish_reason"] = part["finish_reason"]
        if part["finish_reason"] and "tool_calls" in message:
            message["content"] = message["content"] or None
        return whole

    def _entry(self, entry: TokenLogprob) -> Part:
        def described(token_id: int, logprob: float) -> Part:
            text, spelled = self._token_text.text_of(token_id), self._token_text.bytes_of(token_id)
            return {"token": text, "logprob": logprob, "bytes": list(spelled)}

        top = [described(*pair) for pair in entry.top.items()]
        return described(entry.token_id, entry.logprob) | {"top_logprobs": top}


class CompletionChoice:
    def __init__(
        self,
        options: ReplyOptions,
        generation: Generation,
        token_text: TokenText,
        prompt: str | None,
    ) -> None:
        self._options = options
        self._generation = generation
        self._token_text = token_text
        self._prompt = prompt
        self._offset = 0 if options.echo else len(prompt or "")

    async def parts(self) -> AsyncIterator[Part]:
        generation, must_echo = self._generation, self._options.echo
        async for text, tokens, _ in generation.deltas():
            if must_echo:
                must_echo = False
                async for part in self._echo(tokens[0].prompt_scores):
                    yield part
            if self._options.echo_only:
                generation.read_tokens = 0
                yield self._part("", (), "length")
            else:
                entries = ((token.token_id, token.logprob) for token in tokens)
                yield self._part(text, entries, generation.finish_reason)

    def join(self, whole: Part | None, part: Part) -> Part:
        if whole is None:
            return part
        whole["text"] += part["text"]
        whole["finish_reason"] = part["finish_reason"]
        return whole

    async def _echo(self, scores: bytes) -> AsyncIterator[Part]:
        first_id, *later_ids = prompt_ids = self._generation.request.prompt_ids
        text = self._prompt or ""
        if self._options.logprobs:
            # Tokens may begin with what the text lacks, such as BOS or SentencePiece's space.
            spelled = await asyncio.to_thread(sum, map(self._token_text.characters_in, prompt_ids))
            self._offset = len(text) - spelled
        yield self._part(text, [(first_id, None)], None)
        if not scores:
            return
        rows = np.frombuffer(scores, np.float32).reshape(len(later_ids), -1)
        top_n = rows.shape[1] // 2
        for start in range(0, len(later_ids), _ECHO_GROUP_TOKENS):
            group, entries = slice(start, start + _ECHO_GROUP_TOKENS), []
            for token_id, (own, *rest) in zip(later_ids[group], rows[group].tolist(), strict=True):
                top = dict(zip(map(int, rest[top_n:]), rest, strict=False))
                entries.append((token_id, TokenLogprob(token_id, own, top)))
            yield self._part("", entries, None)
            await asyncio.sleep(0)  # A long prompt must not pause the other streams.

    def _part(
        self, text: str, entries: Iterable[tuple[int, TokenLogprob | None]], reason: str | None
    ) -> Part:
        logprobs: dict[str, list[Any]] | None = None
        if self._options.logprobs:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            for token_id, entry in entries:
                spelled, top = self._token_text.text_of(token_id), None
                if entry:  # OpenAI lists the token itself beside the likeliest.
                    ranked = {**entry.top, token_id: entry.logprob}.items()
                    top = {self._token_text.text_of(id_): value for id_, value in reversed(ranked)}
                    top = dict(reversed(top.items()))
                values = (spelled, entry and entry.logprob, top, max(0, self._offset))
                for column, value in zip(logprobs.values(), values, strict=True):
                    column.append(value)
                self._offset += self._token_text.characters_in(token_id)
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}


def _delta(parts: Sequence[ReplyPart]) -> Part:
    delta: Part = {}
    for part in parts:
        if part.kind != "arguments":
            field = "content" if part.kind == "content" else "reasoning_content"
            delta[field] = delta.get(field, "") + part.text
            continue
        call: Part = {"index": part.call_index, "function": {"arguments": part.text}}
        if part.name:
            call |= {"id": part.call_id, "type": "function"}
            call["function"]["name"] = part.name
        delta.setdefault("tool_calls", []).append(call)
    return delta
