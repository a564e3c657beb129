"""Sends load to any server with an OpenAI-compatible HTTP API."""

import asyncio
import itertools
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from phasesplit import PhasesplitError
from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.records import FailureKind
from phasesplit_app.loadtest.targets.interface import RequestFailed, ServerUsage, StreamedReply
from phasesplit_app.loadtest.workloads.conversations import HistoryFormat
from phasesplit_app.loadtest.workloads.prompts import DEFAULT_VOCAB_SIZE

_CONNECT_TIMEOUT_S = 10
_KINDS: dict[int, FailureKind] = {429: "overloaded", 502: "unavailable", 503: "unavailable"}
_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(eq=False)
class OpenAiTarget:
    url: str
    model: str = ""
    """If empty, `connect` asks the server, which must have exactly one."""
    api_key: str = field(default="", repr=False)
    tls: ssl.SSLContext | None = None
    vocab_size: int | None = DEFAULT_VOCAB_SIZE
    temperature: float = 0
    history_format: HistoryFormat = HistoryFormat.TEXT
    """Never token ids, because the API returns a reply only as text."""

    def __post_init__(self) -> None:
        self._options: dict[str, Any] = {"temperature": self.temperature, "stream": True}
        self._has_completions = True

    async def connect(self) -> None:
        """Probe for the form of request that gives the most exact measurements.

        Token ids are preferred to text, and text to chat. `ignore_eos`, and then the request for
        usage, are dropped only if the server refuses them.
        """
        self.model = self.model or await self._only_model()
        usage = {**self._options, "stream_options": {"include_usage": True}}
        option_sets = ({**usage, "ignore_eos": True}, usage, self._options)
        forms = ((True, self.vocab_size), (True, None), (False, None))
        refusals = []
        for self._options, form in itertools.product(option_sets, forms):
            self._has_completions, self.vocab_size = form
            try:
                prompt: Prompt = [self.vocab_size // 2] * 2 if self.vocab_size else "Hello"
                await self.send(prompt, 2, lambda: None)
                if not self._has_completions:
                    self.history_format = HistoryFormat.MESSAGES
                return
            except RequestFailed as failure:
                if failure.kind in ("unavailable", "overloaded"):
                    raise
                refusals.append(failure)
        clearest = next((each for each in refusals[::-1] if "404" not in str(each)), refusals[-1])
        raise PhasesplitError(f"{self.url} refused a small probe request: {clearest}")

    async def send(
        self, prompt: Prompt | Messages, output_tokens: int, on_tokens: Callable[[], None]
    ) -> StreamedReply:
        body = {"model": self.model, "max_tokens": output_tokens, **self._options}
        if isinstance(prompt, str) and not self._has_completions:
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt[0], dict)
        body["messages" if is_chat else "prompt"] = prompt
        path = "/chat/completions" if is_chat else "/completions"
        async with self._call("POST", path, to_json(body)) as response:
            try:
                return await _read_events(response.content, on_tokens)
            except (ValueError, TypeError, AttributeError, LookupError) as error:
                raise RequestFailed("broken_stream", f"An event is malformed: {error!r}") from None

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # A server may close an idle connection just as it is reused, which would fail a request.
        connector = aiohttp.TCPConnector(limit=0, ssl=self.tls or True, keepalive_timeout=1)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S)
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + path
        try:
            request = self._session.request(method, url, data=body, allow_redirects=False)
            async with request as response:
                if (status := response.status) != 200:
                    text = (await response.content.read(1000)).decode(errors="replace")
                    kind = _KINDS.get(status, "refused" if status < 500 else "server_error")
                    hint = " Set OPENAI_API_KEY, or pass --api-key-file." * (status == 401)
                    raise RequestFailed(kind, f"HTTP {status} from {path}.{hint} {text}")
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailed("unavailable", f"Cannot reach {url}: {error}") from None

    async def _only_model(self) -> str:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S), self._call("GET", "/models") as reply:
                names = [str(model["id"]) for model in from_json(await reply.read())["data"]]
        except (ValueError, TypeError, LookupError, TimeoutError):
            names = []
        if len(names) != 1:
            listed = ", ".join(names[:10]) or "none"
            raise PhasesplitError(f"Pass --model. The models at {self.url} are: {listed}.")
        return names[0]


async def _read_events(lines: aiohttp.StreamReader, on_tokens: Callable[[], None]) -> StreamedReply:
    """Read a stream of server-sent events."""
    usage, finished = None, False
    texts: list[str] = []  # One for each chunk.
    blank_chunks = []
    async for line in lines:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        event = from_json(data)
        if event.get("error"):
            raise RequestFailed("broken_stream" if texts else "server_error", str(event["error"]))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
            if reason in ("error", "abort"):
                raise RequestFailed("broken_stream", f"The finish reason is {reason}.")
            text = choice.get("text", delta.get("content"))
            has_output = text or any(map(delta.get, _OUTPUT_FIELDS))
            # A special token has empty text. So has a chunk with only a role, which is no token.
            is_blank = text == "" and not delta.get("role")
            if has_output or (not texts if reason else is_blank):
                on_tokens()
                if not has_output:
                    blank_chunks.append(len(texts))
                texts.append(text or delta.get("content") or "")
            finished = finished or bool(reason)
    if not finished:
        raise RequestFailed("broken_stream", "The stream ended with no finish reason.")
    counted = _server_usage(usage) if usage else None
    tokenless = _tokenless_chunks(blank_chunks, len(texts), counted)
    return StreamedReply(counted, "".join(texts), tokenless_chunks=frozenset(tokenless))


def _server_usage(usage: dict[str, Any]) -> ServerUsage:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    return ServerUsage(*tokens, None if cached is None else int(cached))


def _tokenless_chunks(blank_chunks: list[int], chunks: int, usage: ServerUsage | None) -> list[int]:
    """Decide which chunks with empty text only opened the stream or kept it alive.

    The others were special tokens or parts of a character. If there are more chunks than tokens,
    the earliest blank ones are the surplus. If the counts cannot tell, an opening blank chunk is
    dropped: that may add one ITL to TTFT, whereas keeping it could hide the whole prefill.
    """
    if usage and chunks >= usage.output_tokens:
        return blank_chunks[: chunks - max(1, usage.output_tokens)]
    return [0] if chunks > 1 and 0 in blank_chunks[:1] else []
