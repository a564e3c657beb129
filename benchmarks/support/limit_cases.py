"""The cases of `make bench-limits`: inputs at and past each limit, and bursts of large calls."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.support.callers import GENERATE, Answer, Body, Caller
from phasesplit.rpc.channels import MAX_REQUEST_BYTES
from phasesplit.v1.inference_pb2 import GenerateRequest
from router import limits

CONTEXT_TOKENS = 131_072
_REPLY_TOKENS = 16
_LONGEST_PROMPT_TOKENS = CONTEXT_TOKENS - _REPLY_TOKENS
_TOKEN = " a"
"""Text that is one token, however often it is repeated."""
_ENVELOPE = 100
"""Room in a body for the fields beside the large one, in bytes or in JSON values."""
_HOLD_S = 5
_USER = {"role": "user", "content": "a"}

Send = Callable[[Caller], Awaitable[Answer]]


class Case(NamedTuple):
    name: str
    input: str
    expected: str
    prepare: Callable[[], Send]
    """Builds the bodies, so that building them is not timed."""


def _post(path: str, **fields: Any) -> Body:
    return Body(path, json.dumps(fields, separators=(",", ":")).encode())


def _completion(**fields: Any) -> Body:
    defaults = {"prompt": "a", "max_tokens": _REPLY_TOKENS, "stream": True}
    return _post("/v1/completions", **defaults | fields)


def _chat(**fields: Any) -> Body:
    defaults = {"messages": [_USER], "max_tokens": _REPLY_TOKENS, "stream": True}
    return _post("/v1/chat/completions", **defaults | fields)


def _generate(prompt: dict[str, Any] | None = None, **options: Any) -> Body:
    options = {"max_tokens": _REPLY_TOKENS, **options}
    request = GenerateRequest(**prompt or {"text": "a"}, options=options)
    return Body(GENERATE, request.SerializeToString())


def _padded_generate(size_bytes: int) -> Body:
    """Protobuf keeps the last value of a repeated scalar field, so the first is only padding."""
    return Body(GENERATE, _generate({"text": "a" * size_bytes}).data + _generate().data)


def _conversation(messages: list[Any], **fields: Any) -> Body:
    return _generate({"conversation": {"messages": messages, **fields}})


def _template_arguments(chars: int) -> dict[str, str]:
    return {"a": "a" * (chars - len(json.dumps({"a": ""})))}


def _tools(count: int) -> list[dict[str, Any]]:
    parameters = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    functions = ({"name": f"f{index}", "parameters": parameters} for index in range(count))
    return [{"type": "function", "function": function} for function in functions]


def _labels(count: int) -> list[str]:
    return [f"{index:07}" for index in range(count)]


def _chain(depth: int) -> dict[str, Any]:
    """Objects whose one property is a `$ref` to the next. Each link is two levels."""
    links = (depth - 2) // 2
    refs = [{"$ref": f"#/$defs/d{index}"} for index in range(links + 1)]
    definitions = {f"d{index}": {"properties": {"a": refs[index + 1]}} for index in range(links)}
    return {"$defs": {**definitions, f"d{links}": {"type": "null"}}, **refs[0]}


def _nested(depth: int) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def _pattern_properties(count: int) -> dict[str, Any]:
    return {"patternProperties": {f"^{label}$": True for label in _labels(count)}}


def _copies(expanded_chars: int) -> dict[str, Any]:
    """A literal of 10,000 characters, which is copied for each `$ref` with a keyword beside it."""
    copy = {"$ref": "#/$defs/text", "type": "string"}
    properties = dict.fromkeys(_labels(expanded_chars // 10_100 - 1), copy)
    return {"$defs": {"text": {"const": "a" * 10_000}}, "properties": properties}


Build = Callable[[int], Body]


def _option(name: str, make: Callable[[int], Any]) -> tuple[Build, Build]:
    """The builders, for HTTP and gRPC, of a call with one large option."""
    return (
        lambda size: _completion(**{name: make(size)}),
        lambda size: _generate(**{name: make(size)}),
    )


# The router compiles a grammar only once, so each API gets a different one.


def _schema(make: Callable[[int], dict[str, Any]]) -> tuple[Build, Build]:
    return (
        lambda size: _completion(guided_json=json.dumps(make(size))),
        lambda size: _generate(json_schema=json.dumps(make(size) | {"title": "gRPC"})),
    )


def _regex(unit: str) -> tuple[Build, Build]:
    return (
        lambda size: _completion(guided_regex=unit * size),
        lambda size: _generate(regex=unit.upper() * size),
    )


_LIMITS: dict[str, tuple[int, *tuple[Build, ...]]] = {
    "body-bytes": (
        MAX_REQUEST_BYTES - _ENVELOPE,
        lambda size: _completion(user="a" * size),
        _padded_generate,
    ),
    "body-values": (
        limits.MAX_BODY_VALUES - _ENVELOPE,
        lambda size: _completion(metadata=[0] * size),
    ),
    "n": (limits.MAX_CHOICES, lambda size: _completion(n=size)),
    "prompt-text": (
        _LONGEST_PROMPT_TOKENS,
        lambda size: _completion(prompt=_TOKEN * size),
        lambda size: _generate({"text": _TOKEN * size}),
    ),
    "prompt-ids": (
        _LONGEST_PROMPT_TOKENS,
        lambda size: _completion(prompt=[1000] * size),
        lambda size: _generate({"tokens": {"ids": [1000] * size}}),
    ),
    "call-prompt-tokens": (
        limits.MAX_CALL_PROMPT_TOKENS,
        lambda size: _completion(prompt=[_TOKEN * 100_000] * (size // 100_000)),
    ),
    "tokenize": (
        limits.MAX_TOKENIZED_TOKENS,
        lambda size: _post("/tokenize", prompt=_TOKEN * size),
    ),
    "detokenize": (
        limits.MAX_TOKENIZED_TOKENS,
        lambda size: _post("/detokenize", tokens=[1000] * size),
    ),
    "messages": (
        limits.MAX_MESSAGES,
        lambda size: _chat(messages=[_USER] * size),
        lambda size: _conversation([_USER] * size),
    ),
    "parts": (
        limits.MAX_PARTS,
        lambda size: _chat(messages=[_USER | {"content": [{"type": "text", "text": "a"}] * size}]),
        lambda size: _conversation([{"role": "user", "parts": [{"text": "a"}] * size}]),
    ),
    "tools": (limits.MAX_TOOLS, lambda size: _chat(tools=_tools(size), tool_choice="required")),
    "template-arguments": (
        limits.MAX_TEMPLATE_ARGUMENT_CHARS,
        lambda size: _chat(chat_template_kwargs=_template_arguments(size)),
        lambda size: _conversation(
            [_USER], chat_template_kwargs=json.dumps(_template_arguments(size))
        ),
    ),
    "stop-strings": (limits.MAX_STOP_STRINGS, *_option("stop", _labels)),
    "stop-chars": (
        limits.MAX_STOP_CHARS,
        *_option("stop", lambda size: ["a" * size] * limits.MAX_STOP_STRINGS),
    ),
    "stop-token-ids": (
        limits.MAX_STOP_TOKEN_IDS,
        *_option("stop_token_ids", lambda size: list(range(size))),
    ),
    "logit-bias": (
        limits.MAX_LOGIT_BIASES,
        *_option("logit_bias", lambda size: dict.fromkeys(range(size), 1)),
    ),
    "cache-salt": (limits.MAX_SALT_CHARS, *_option("cache_salt", lambda size: "a" * size)),
    "echo": (
        limits.MAX_ECHOED_VALUES,
        lambda size: _completion(
            prompt=[1000] * (size // limits.MAX_CHOICES), n=limits.MAX_CHOICES, echo=True
        ),
    ),
    "format-chars": (limits.MAX_FORMAT_CHARS, *_regex("a")),
    "choice-texts": (
        limits.MAX_CHOICE_TEXTS,
        lambda size: _completion(guided_choice=_labels(size)),
        lambda size: _generate(choice=_labels(size)[::-1]),
    ),
    "regex-operators": (limits.MAX_REGEX_OPERATORS, *_regex("[a-z]+ ")),
    "schema-depth": (limits.MAX_SCHEMA_DEPTH, *_schema(_nested)),
    "schema-ref-depth": (limits.MAX_SCHEMA_REF_DEPTH, *_schema(_chain)),
    "union-branches": (
        limits.MAX_SCHEMA_MEMBERS,
        *_schema(lambda size: {"anyOf": [{"const": label} for label in _labels(size)]}),
    ),
    "properties": (
        limits.MAX_PROPERTIES,
        *_schema(lambda size: {"properties": dict.fromkeys(_labels(size), True)}),
    ),
    "pattern-properties": (limits.MAX_PATTERN_PROPERTIES, *_schema(_pattern_properties)),
    "schema-expansion": (limits.MAX_EXPANDED_SCHEMA_CHARS, *_schema(_copies)),
}
"""For each limit: the largest legal size, and a builder for each API that has the limit."""


def _single(build: Callable[[], Body]) -> Send:
    return partial(Caller.send, body=build())


def _long_prompts() -> Send:
    """Six prompts of 3 MB, which must be refused, and one of 3,000 characters beside them."""
    long, short = (_completion(prompt=_TOKEN * (chars // 2)) for chars in (3_000_000, 3000))

    async def send(caller: Caller) -> Answer:
        refusals = [asyncio.create_task(caller.send(long)) for _ in range(6)]
        await asyncio.sleep(0.1)
        beside, answers = await caller.send(short), await asyncio.gather(*refusals)
        if beside.outcome != "accepted":
            return beside._replace(outcome="failed")
        worst = max(answers, key=lambda each: (each.outcome != "refused", each.seconds))
        return worst._replace(seconds=max(worst.seconds, beside.seconds))

    return send


def _stalled(body: Body, count: int, sent_bytes: int | None = None) -> Send:
    """Connections that stall for a while. The answer is that of an ordinary call after them."""

    async def send(caller: Caller) -> Answer:
        writers = [await caller.open_unread(body, sent_bytes) for _ in range(count)]
        try:
            await asyncio.sleep(_HOLD_S)
            return await caller.send(_completion())
        finally:
            for writer in writers:
                writer.transport.abort()

    return send


def cases() -> Iterator[Case]:
    for name, (legal, *builders) in _LIMITS.items():
        for api, build in zip(("HTTP", "gRPC"), builders, strict=False):
            for size, expected in ((legal, "accepted"), (10 * legal, "refused")):
                prepare = partial(_single, partial(build, size))
                yield Case(name, f"{size:,}, {api}", expected, prepare)

    many = partial(_completion, n=limits.MAX_CHOICES, max_tokens=1000)
    biased = partial(many, logit_bias=dict.fromkeys(range(limits.MAX_LOGIT_BIASES), 1))
    guided = partial(many, guided_choice=_labels(50_000))
    endless = _completion(logprobs=20, max_tokens=100_000, ignore_eos=True)

    def uploads() -> Send:
        return _stalled(_completion(user="a" * 16_000_000), 30, sent_bytes=15_000_000)

    yield Case("long-prompts", "6 x 3 MB, and 3,000 characters", "refused", _long_prompts)
    yield Case("n-with-biases", "256 x 4,096", "accepted", partial(_single, biased))
    yield Case("n-with-choices", "256 x 50,000", "accepted", partial(_single, guided))
    yield Case("unread-streams", "64, with logprobs", "accepted", partial(_stalled, endless, 64))
    yield Case("stalled-uploads", "30 x 15 MB", "accepted", uploads)
