"""Incremental detokenizing. Text is held back while a character or a stop string is incomplete."""

import bisect
import contextlib
from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8
_MAX_HELD_TOKENS = 32
"""Each token decodes all that are held, so an endless run of invalid bytes would be quadratic."""
_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, preceding_ids: Sequence[int], hidden_ids: Container[int] = ()
    ) -> None:
        """`preceding_ids` give context, so that a SentencePiece token keeps its leading space.

        `hidden_ids` are the special tokens that have no text in this reply.
        """
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        # The longest recent run of whole characters. Either end may fall inside one.
        recent = [each for each in preceding_ids[-_CONTEXT_TOKENS:] if each not in hidden_ids]
        runs = (recent[start:end] for end in range(len(recent), 0, -1) for start in range(end))
        self._context_ids = next((ids for ids in runs if _INCOMPLETE not in self._decode(ids)), [])
        self._held_ids: list[int] = []
        self._released_chars = 0
        """The characters at the start of the held tokens' text that have already been returned."""
        self._stream = DecodeStream(self._context_ids, skip_special_tokens=False)

    def add(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        self._held_ids.append(token_id)
        try:
            text: str | None = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # Invalid UTF-8 can change how earlier bytes decode. The library then raises a bare
            # Exception, and only a fresh stream can go on.
            text = self._decode(self._held_ids)
            self._stream = DecodeStream([token_id], skip_special_tokens=False)
        if not text:
            return self._release_oldest() if len(self._held_ids) == _MAX_HELD_TOKENS else ""
        text, self._released_chars = text[self._released_chars :], 0
        self._context_ids, self._held_ids = self._held_ids, []
        return text

    def _release_oldest(self) -> str:
        """Return the held text but for an incomplete last character, and hold only a few tokens."""
        text, recent_ids = self._held_text(), self._held_ids[1 - _MAX_CHARACTER_BYTES :]
        self._held_ids, self._released_chars = recent_ids, 0
        self._stream = DecodeStream(self._context_ids, skip_special_tokens=False)
        with contextlib.suppress(Exception):  # As in `add`, which then starts a fresh stream.
            self._stream.step(self._tokenizer, recent_ids)
        recent = self._held_text()
        incomplete = min(len(each) - len(each.rstrip(_INCOMPLETE)) for each in (text, recent))
        self._released_chars = len(recent) - incomplete
        return text[: len(text) - incomplete]

    def _held_text(self) -> str:
        known_chars = len(self._decode(self._context_ids)) + self._released_chars
        return self._decode(self._context_ids + self._held_ids)[known_chars:]

    def flush(self) -> str:
        """Return the text that was held back, without any incomplete last character."""
        return self._held_text().rstrip(_INCOMPLETE)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


class StopStrings:
    def __init__(
        self, stops: Sequence[str], includes_stop: bool = False, removed: Sequence[str] = ()
    ) -> None:
        """`removed` are the texts of special tokens, which may match but are never returned."""
        self.includes_stop = includes_stop
        self._stops = sorted(stops)
        self._removed = removed
        self._held = ""
        self.matched = False

    def add(self, new_text: str, may_stop: bool) -> str:
        """Return the text that is now sure to come before any stop string."""
        if not self._stops:
            return new_text
        text = self._held + new_text
        spans = [
            (start, start + len(stop))
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if spans and may_stop:
            self.matched, self._held = True, ""
            start, end = min(spans)
            return self._visible(text[: end if self.includes_stop else start])
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return self._visible(text[:safe])

    def flush(self) -> str:
        return self._visible(self._held)

    def _visible(self, text: str) -> str:
        for each in self._removed:
            text = text.replace(each, "")
        return text

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
