"""A mock OpenAI-compatible server with known delays and injectable faults."""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class MockOpenAi:
    ttft_s: float = 0.2
    gap_s: float = 0.05
    prefill_s_per_token: float = 0
    """Prompts are prefilled one at a time, so this makes them queue."""
    stall: tuple[int, float] = (0, 0)
    """(position, seconds): an extra delay before the token at that position."""
    takes_token_ids: bool = True
    has_completions: bool = True
    gives_usage: bool = True
    buffers: bool = False
    """Send the whole reply in one chunk, at its end."""
    tokens_per_chunk: int = 1
    """After the first token, send this many at once, as a server that speculates does."""
    opens_blank: bool = False
    """Open each stream with a chunk that has empty text and no role."""
    blank_tokens: tuple[int, ...] = ()
    """The positions of tokens that have no text, as special tokens do."""
    tokens_per_word: int = 1
    context_tokens: int = 10**6
    faults: dict = field(default_factory=dict)
    """By request number (the probe is 0): an HTTP status, "cut", "quiet" or "error"."""
    delays_s: dict = field(default_factory=dict)
    """By request number: an extra delay before the first token."""
    bodies: list = field(default_factory=list)
    arrivals_s: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    max_open: int = 0
    open: int = 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._complete)
        if self.has_completions:
            app.router.add_post("/v1/completions", self._complete)
        self._prefill = asyncio.Lock()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def prompts(self):
        return [body.get("prompt") or json.dumps(body["messages"]) for body in self.bodies]

    async def _models(self, request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def _complete(self, request):
        body = await request.json()
        if isinstance(body.get("prompt"), list) and not self.takes_token_ids:
            return web.json_response({"error": {"message": "prompt must be text"}}, status=400)
        number = len(self.bodies)
        fault = self.faults.get(number)
        earlier = self.prompts
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.arrivals_s.append(asyncio.get_running_loop().time())
        prompt = self.prompts[-1]
        tokens = len(prompt.split()) * self.tokens_per_word if type(prompt) is str else len(prompt)
        alike = [each for each in earlier if type(each) is type(prompt) is list]
        cached = max((len(os.path.commonprefix([each, prompt])) for each in alike), default=0)
        if tokens + body["max_tokens"] > self.context_tokens:
            message = f"This model's maximum context length is {self.context_tokens} tokens."
            return web.json_response({"error": {"message": message}}, status=400)
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "no"}}, status=fault)
        self.open += 1
        self.max_open = max(self.max_open, self.open)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            try:
                await self._stream(request, response, body, number, tokens, cached // 16 * 16)
            finally:
                self.open -= 1
        return response

    async def _stream(self, request, response, body, number, prompt_tokens, cached_tokens):
        async def send(**event):
            await response.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

        async def send_text(text):
            await send(choices=[{"delta": {"content": text}} if is_chat else {"text": text}])

        is_chat, fault, unsent = "messages" in body, self.faults.get(number), ""
        await response.write(b": a comment\n\n")
        if is_chat:
            await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
        if self.opens_blank:
            await send_text("")
        await asyncio.sleep(self.delays_s.get(number, 0))
        async with self._prefill:
            await asyncio.sleep(prompt_tokens * self.prefill_s_per_token)
        for position in range(body["max_tokens"]):
            stall_s = self.stall[1] if position == self.stall[0] else 0
            await asyncio.sleep((self.gap_s if position else self.ttft_s) + stall_s)
            unsent += "" if position in self.blank_tokens else f" reply{number}"
            is_held = self.buffers or position % self.tokens_per_chunk
            if is_held and position + 1 < body["max_tokens"]:
                continue
            await send(choices=[{"delta": {}}])  # Some gateways keep a stream alive like this.
            await send_text(unsent)
            unsent = ""
            if fault == "cut":
                request.transport.abort()
            elif fault == "error":
                await send(error={"message": "the engine died"})
            if fault:
                return
        await send(choices=[{"delta": {}, "text": "", "finish_reason": "length"}])
        if self.gives_usage:
            counts = {"prompt_tokens": prompt_tokens, "completion_tokens": body["max_tokens"]}
            details = {"cached_tokens": cached_tokens}
            await send(choices=[], usage={**counts, "prompt_tokens_details": details})
        await response.write(b"data: [DONE]\n\n")
