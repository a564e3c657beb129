"""Builds a response's output items from a reply, and the events that stream them."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from phasesplit.core.errors import PhasesplitError, codes_of
from router.api.call import ApiCall
from router.outputs.generation import OutputDelta
from router.outputs.parsing.reply_parser import ReplyPart

Json = dict[str, Any]

_TEXT_EVENTS = {
    "content": "response.output_text",
    "reasoning": "response.reasoning_text",
    "arguments": "response.function_call_arguments",
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseEvents:
    """One response. Its methods yield server-sent events, which an unstreamed reply discards."""

    def __init__(self, call: ApiCall, model: str, echoed_fields: bytes) -> None:
        self._call = call
        self._echoed_fields = echoed_fields
        self._output: list[Json] = []
        """The items that are done."""
        self._fields: Json = {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._first_part: ReplyPart | None = None
        """The first part of the item in progress."""
        self._texts: list[str] = []
        self._num_events = 0

    def body(self) -> bytes:
        return b"%b,%b}" % (to_json(self._fields)[:-1], self._echoed_fields)

    def begin(self) -> Iterator[bytes]:
        yield self._response_event("response.created")
        yield self._response_event("response.in_progress")

    def add(self, delta: OutputDelta) -> Iterator[bytes]:
        for part in [ReplyPart("content", delta.text)] if delta.parts is None else delta.parts:
            first = self._first_part
            if part.name or (part.text and (not first or first.kind != part.kind)):
                yield from self._close_item("completed")
                yield from self._open_item(part)
            if part.text:
                self._texts.append(part.text)
                yield self._text_event("delta", {"delta": part.text})

    def finish(self, is_cut_short: bool) -> Iterator[bytes]:
        status = "incomplete" if is_cut_short else "completed"
        if not self._first_part:  # Clients expect at least one item.
            yield from self._open_item(ReplyPart("content", ""))
        yield from self._close_item(status)
        self._fields |= {"status": status, "usage": self._usage()}
        if is_cut_short:
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._response_event(f"response.{status}")

    def failure(self, error: PhasesplitError) -> bytes:
        code = _ERROR_CODES.get(codes_of(error).http_status, "server_error")
        self._fields |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._response_event("response.failed")

    def _open_item(self, part: ReplyPart) -> Iterator[bytes]:
        self._first_part, self._texts = part, []
        added = {"output_index": len(self._output), "item": self._item("in_progress", None)}
        yield self._event("response.output_item.added", added)
        if part.kind != "arguments":
            fields = self._position() | {"part": self._content("")}
            yield self._event("response.content_part.added", fields)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not (first := self._first_part):
            return
        text = "".join(self._texts)
        if first.kind == "arguments":
            yield self._text_event("done", {"arguments": text, "name": first.name})
        else:
            yield self._text_event("done", {"text": text})
            fields = self._position() | {"part": self._content(text)}
            yield self._event("response.content_part.done", fields)
        done = {"output_index": len(self._output), "item": (item := self._item(status, text))}
        yield self._event("response.output_item.done", done)
        self._output.append(item)

    def _item(self, status: str, text: str | None) -> Json:
        first = self._first_part
        assert first
        item: Json = {"id": self._position()["item_id"], "status": status}
        if first.kind == "arguments":
            call = {"call_id": first.call_id, "name": first.name, "arguments": text or ""}
            return item | {"type": "function_call"} | call
        item["content"] = [] if text is None else [self._content(text)]
        if first.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _content(self, text: str) -> Json:
        assert self._first_part
        if self._first_part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _position(self) -> Json:
        assert self._first_part
        kind, index = self._first_part.kind, len(self._output)
        prefix = {"content": "msg", "reasoning": "rs", "arguments": "fc"}[kind]
        position = {"item_id": f"{prefix}_{self._call.id}_{index}", "output_index": index}
        return position if kind == "arguments" else position | {"content_index": 0}

    def _usage(self) -> Json:
        call = self._call
        return {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": {"cached_tokens": call.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": call.output_tokens,
            "output_tokens_details": {"reasoning_tokens": call.reasoning_tokens},
            "total_tokens": call.prompt_tokens + call.output_tokens,
        }

    def _text_event(self, suffix: str, fields: Json) -> bytes:
        assert self._first_part
        if (kind := self._first_part.kind) == "content":
            fields["logprobs"] = []
        return self._event(f"{_TEXT_EVENTS[kind]}.{suffix}", self._position() | fields)

    def _response_event(self, kind: str) -> bytes:
        return self._event(kind, {}, b',"response":' + self.body())

    def _event(self, kind: str, fields: Json, more_members: bytes = b"") -> bytes:
        data = to_json({"type": kind, "sequence_number": self._num_events, **fields})
        self._num_events += 1
        return b"event: %b\ndata: %b%b}\n\n" % (kind.encode(), data[:-1], more_members)
