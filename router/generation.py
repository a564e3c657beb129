"""One request as a front end sees it: chunks of text, and then a summary."""

import asyncio
from collections.abc import AsyncIterator

from tokenizers import Tokenizer

from phasesplit.core.sampling import FinishReason, Sampled
from phasesplit.rpc.link_messages import encode_logprob
from phasesplit.v1 import inference_pb2
from router.dispatcher import Dispatcher
from router.request import Request
from router.text import Detokenizer, StopStrings
from router.validation import ValidRequest

_MAX_CHUNK_TOKENS = 64


class Generation:
    """Entering it queues the request, and leaving it stops whatever work remains.

    Tokens wait in the request until they are read, so a slow caller holds up no one else.
    """

    def __init__(
        self, valid: ValidRequest, dispatcher: Dispatcher, tokenizer: Tokenizer | None
    ) -> None:
        self._dispatcher = dispatcher
        self._changed = asyncio.Event()
        self._request = Request(valid.prompt_ids, valid.sampling, self._changed.set)
        preceding_ids = valid.prompt_ids if valid.continues_prompt else []
        self._detokenizer = Detokenizer(tokenizer, preceding_ids) if tokenizer else None
        self._stops = StopStrings(valid.stop)
        self._read_tokens = 0
        self._finish_reason: FinishReason | None = None

    def __enter__(self) -> "Generation":
        self._dispatcher.submit(self._request)
        return self

    def __exit__(self, *exception: object) -> None:
        self._dispatcher.cancel(self._request)

    async def chunks(self) -> AsyncIterator[inference_pb2.Chunk]:
        request = self._request
        while not self._finish_reason:
            if self._read_tokens < len(request.tokens):
                yield self._next_chunk()
            elif request.error:
                raise request.error
            else:
                self._changed.clear()
                await self._changed.wait()

    def summary(self) -> inference_pb2.Finished:
        request, attempt = self._request, self._request.attempt
        assert attempt
        assert self._finish_reason
        return inference_pb2.Finished(
            finish_reason=self._finish_reason,
            usage=inference_pb2.Usage(
                prompt_tokens=len(request.prompt_ids), completion_tokens=self._read_tokens
            ),
            route=inference_pb2.Route(
                prefill_worker=attempt.prefill.name,
                decode_worker=attempt.decode.name,
                kv_bytes=attempt.kv_bytes,
                recoveries=request.recoveries,
            ),
            timing=inference_pb2.Timing(**request.seconds_in),
        )

    def _next_chunk(self) -> inference_pb2.Chunk:
        chunk = inference_pb2.Chunk()
        unread = self._request.tokens[self._read_tokens : self._read_tokens + _MAX_CHUNK_TOKENS]
        for token in unread:
            chunk.token_ids.append(token.token_id)
            if token.logprob:
                chunk.logprobs.append(encode_logprob(token.logprob))
            chunk.text += self._read(token)
            if self._finish_reason:
                self._dispatcher.cancel(self._request)
                break
        return chunk

    def _read(self, token: Sampled) -> str:
        request = self._request
        self._read_tokens += 1
        if self._read_tokens == len(request.tokens):
            self._finish_reason = request.finish_reason
        if self._detokenizer is None:
            return ""
        # The token that stops a reply is no part of its text.
        text = "" if self._finish_reason == "stop" else self._detokenizer.add(token.token_id)
        if self._finish_reason:
            text += self._detokenizer.flush()
        text = self._stops.add(text, may_stop=self._read_tokens > request.sampling.min_tokens)
        if self._stops.matched:
            self._finish_reason = "stop"
        return text + self._stops.flush() if self._finish_reason else text
