"""Generates calls to every route of both APIs. A call depends only on the seed and its index."""

import base64
import gzip
import random
from dataclasses import dataclass, field

from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit.v1.inference_pb2 import GenerateRequest
from tests.isolation.fuzzer import values
from tests.isolation.fuzzer.values import dumps, size, text
from tests.support.models.checkpoints import VOCAB_SIZE
from tests.support.models.vision import file_of, picture

GENERATE = "/phasesplit.v1.Inference/Generate"
_GET_PATHS = ["/", "/health", "/ready", "/metrics", "/live", "/v1/models", "/v1/models/", "/v1/"]
_FLOAT_OPTIONS = {
    "temperature": 0.7,
    "top_p": 0.9,
    "min_p": 0.1,
    "presence_penalty": 1.0,
    "frequency_penalty": -1.0,
    "repetition_penalty": 1.2,
}
_INTEGER_OPTIONS = {"top_k": 5, "seed": 1, "min_tokens": 1}
_TEMPLATE_VARIABLES = ["enable_thinking", "bos_token", "tools", "messages", "raise_exception", "m"]


@dataclass
class Call:
    method: str
    """An HTTP method, or "gRPC"."""
    path: str
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    leave_after_s: float | None = None
    """When the caller disconnects, if it does not wait for the reply."""

    def __str__(self):
        return f"{self.method} {self.path} {self.headers} {len(self.body)} bytes {self.body[:400]}"


def generate_call(seed, index):
    rng = random.Random(f"{seed} {index}")
    kinds = {_chat: 6, _completion: 4, _tokenize: 1, _other_http: 1, _generate: 7, _other_grpc: 1}
    kinds[_response] = 3
    (kind,) = rng.choices(list(kinds), list(kinds.values()))
    call = kind(rng)
    if rng.random() < 0.1:
        call.body = _damaged(rng, call.body)
    if call.method == "POST" and rng.random() < 0.04:
        call.headers["Content-Encoding"] = rng.choice(["gzip", "gzip", "deflate", "br", "zstd"])
        call.body = gzip.compress(call.body, 1, mtime=0)[: rng.choice([None, None, -9])]
    if rng.random() < 0.05:
        call.leave_after_s = rng.random() * 0.05
    return call


def _damaged(rng, data):
    start = rng.randint(0, len(data))
    if rng.random() < 0.5:
        return data[:start]
    return data[:start] + rng.randbytes(rng.randint(0, 4)) + data[start + rng.randint(0, 4) :]


def _some(rng, probability, **makers):
    """Call each maker with this probability, and return the results by name."""
    return {name: make() for name, make in makers.items() if rng.random() < probability}


def _token_ids(rng):
    ids = rng.choices(range(VOCAB_SIZE), k=size(rng, rng.choice([8, 8, 8, 5000])))
    return [*ids, rng.choice(values.INTEGERS)] if rng.random() < 0.15 else ids


def _choices(rng):
    if rng.random() < 0.8:
        return [text(rng) for _ in range(rng.randint(1, 4))]
    prefix = text(rng)[:20]
    return [f"{prefix}{index}" for index in range(size(rng, 100_000))]


def _image(rng):
    width, height = rng.choice([(60, 40), (1, 1), (1, 3000), (3000, 1), (500, 500)])
    file = file_of(picture(0, width, height), rng.choice(["PNG", "JPEG", "WEBP", "GIF", "BMP"]))
    return _damaged(rng, file) if rng.random() < 0.4 else file


def _sampling(rng):
    """The options that have the same name and type on both APIs."""
    options = {"max_tokens": rng.choice([1, 2, 8, 8, 40])}
    for usual, extremes in ((_FLOAT_OPTIONS, values.FLOATS), (_INTEGER_OPTIONS, values.INTEGERS)):
        for name, number in usual.items():
            if rng.random() < 0.1:
                options[name] = rng.choice([number, rng.choice(extremes)])
    return options | _some(
        rng,
        0.08,
        max_tokens=lambda: rng.choice(values.INTEGERS),
        stop=lambda: [text(rng) for _ in range(size(rng, 8))],
        stop_token_ids=lambda: _token_ids(rng),
        logit_bias=lambda: dict.fromkeys(_token_ids(rng), rng.choice(values.FLOATS)),
        ignore_eos=lambda: True,
        cache_salt=lambda: text(rng),
        skip_special_tokens=lambda: False,
        include_stop_str_in_output=lambda: True,
        truncate_prompt_tokens=lambda: rng.choice([-1, 3, rng.choice(values.INTEGERS)]),
    )


def _format(rng):
    """No structured output, or one kind of it, by its name in gRPC."""
    name, make = rng.choice(
        [("json_schema", values.schema)] * 3
        + [("regex", values.regex), ("choice", _choices)]
        + [(None, None)] * 4
    )
    return {name: make(rng)} if name else {}


def _http_options(rng):
    body = _sampling(rng) | _some(
        rng,
        0.25,
        stream=lambda: True,
        stream_options=lambda: {"include_usage": True, "continuous_usage_stats": True},
        n=lambda: size(rng, rng.choice([3, 3, 3, 300])),
    )
    for name, constraint in _format(rng).items():
        short = name.removesuffix("_schema")
        forms = [{f"guided_{short}": constraint}, {"structured_outputs": {short: constraint}}]
        if short == "json":
            wrapped = {"type": "json_schema", "json_schema": {"schema": constraint}}
            forms += [{"response_format": wrapped}, {"guided_json": dumps(constraint)}]
        body |= rng.choice(forms)
    return body


def _message(rng):
    def part():
        if rng.random() < 0.6:
            return {"type": "text", "text": text(rng)}
        url = f"data:image/png;base64,{base64.b64encode(_image(rng)).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    match rng.randrange(8):
        case 0:
            arguments = rng.choice([dumps(values.value(rng)), {"a": values.value(rng)}])
            call = {"id": text(rng), "function": {"name": text(rng), "arguments": arguments}}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        case 1:
            role = rng.choice(["system", "developer", "assistant", "tool", text(rng)])
            return {"role": role, "content": text(rng), "tool_call_id": "a", "name": text(rng)}
        case 2 | 3:
            return {"role": "user", "content": [part() for _ in range(rng.randint(0, 3))]}
        case _:
            return {"role": "user", "content": text(rng)}


def _conversation(rng):
    def tools():
        functions = (
            {"name": f"f{index}", "description": text(rng), "parameters": values.schema(rng)}
            for index in range(rng.randint(1, 2))
        )
        strict = {"strict": rng.random() < 0.5}
        return [{"type": "function", "function": function | strict} for function in functions]

    return {"messages": [_message(rng) for _ in range(size(rng, 3))]} | _some(
        rng,
        0.2,
        tools=tools,
        chat_template_kwargs=lambda: _template_arguments(rng),
        continue_final_message=lambda: True,
    )


def _template_arguments(rng):
    return {rng.choice([*_TEMPLATE_VARIABLES, text(rng)]): values.value(rng)}


def _post(rng, path, body):
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        values.mutate(rng, body)
    if rng.random() < 0.03:
        body[rng.choice(["model", "user", "best_of", text(rng)])] = values.value(rng)
    return Call("POST", path, dumps(body).encode())


def _chat(rng):
    body = _conversation(rng)
    if "tools" in body:
        named = {"type": "function", "function": {"name": "f0"}}
        body |= _sampling(rng) | {"tool_choice": rng.choice(["auto", "none", "required", named])}
    else:
        body |= _http_options(rng)
    if rng.random() < 0.2:
        body |= {"logprobs": True, "top_logprobs": rng.choice([0, 3, 20, 21])}
    return _post(rng, "/v1/chat/completions", body)


def _response(rng):
    def item():
        call = {"type": "function_call", "name": text(rng), "arguments": dumps(values.value(rng))}
        parts = [{"type": "input_text", "text": text(rng)}]
        return {"call_id": rng.choice("ab")} | rng.choice(
            [
                call,
                {"type": "function_call_output", "output": rng.choice([text(rng), parts])},
                {"type": "reasoning", "summary": parts},
                {"role": rng.choice(["user", "user", "assistant", "developer"]), "content": parts},
            ]
        )

    body = _sampling(rng) | {"input": [item() for _ in range(size(rng, 4))]}
    extras = _some(
        rng,
        0.3,
        stream=lambda: True,
        instructions=lambda: text(rng),
        reasoning=lambda: {"effort": rng.choice(["none", "high", text(rng)])},
        tools=lambda: [{"type": "function", "name": "f", "parameters": values.schema(rng)}],
        text=lambda: {"format": {"type": "json_schema", "schema": values.schema(rng)}},
    )
    return _post(rng, "/v1/responses", body | extras)


def _completion(rng):
    make = rng.choice([text, _token_ids])
    prompt = make(rng) if rng.random() < 0.8 else [make(rng) for _ in range(size(rng, 5))]
    extras = _some(rng, 0.25, echo=lambda: True, logprobs=lambda: rng.choice([0, 3, 20, 21]))
    return _post(rng, "/v1/completions", {"prompt": prompt, **_http_options(rng), **extras})


def _tokenize(rng):
    if rng.random() < 0.4:
        return _post(rng, "/detokenize", {"tokens": _token_ids(rng)})
    return _post(rng, "/tokenize", rng.choice([{"prompt": text(rng)}, _conversation(rng)]))


def _other_http(rng):
    path = rng.choice([*_GET_PATHS, "/v1/completions", "/tokenize"])
    path += rng.choice(["", "", "%00", "%ff%fe", "%ed%a0%80", "?a=%", "a" * size(rng, 20_000)])
    # A server that cannot read the request line answers even HEAD with a body.
    head = "HEAD" if len(path) < 8000 else "GET"
    method = rng.choice(["GET", "GET", "GET", head, "POST", "PUT", "DELETE", "OPTIONS"])
    headers = _some(rng, 0.2, Authorization=lambda: rng.choice(["", "Bearer", "Bearer é", "a b"]))
    return Call(method, path, dumps(values.value(rng)).encode(), headers)


def _valid_utf8(item):
    """Protobuf refuses to write a lone surrogate. `_damaged` sends invalid UTF-8 instead."""
    if isinstance(item, list):
        return list(map(_valid_utf8, item))
    return item.encode(errors="replace").decode() if isinstance(item, str) else item


def _generate(rng):
    def words():
        return _valid_utf8(text(rng))

    options = _sampling(rng) | _format(rng) | _some(rng, 0.2, logprobs=lambda: size(rng, 30))
    if "json_schema" in options:
        options["json_schema"] = dumps(options["json_schema"])
    request = GenerateRequest(options={name: _valid_utf8(each) for name, each in options.items()})
    match rng.randrange(6):
        case 0 | 1:
            request.text = words()
        case 2 | 3:
            request.tokens.ids.extend(_token_ids(rng))
        case 4:
            count, content = size(rng, rng.choice([3, 3, 30_000])), words()[:100]
            for _ in range(count):
                request.conversation.messages.add(role="user", content=content)
            if rng.random() < 0.3:
                schema, strict = dumps(values.schema(rng)), rng.random() < 0.5
                request.conversation.tools.add(name="f", parameters=schema, strict=strict)
            if rng.random() < 0.3:
                request.conversation.chat_template_kwargs = dumps(_template_arguments(rng))
        case _:
            message = request.conversation.messages.add(role=rng.choice(["user", "user", words()]))
            for _ in range(rng.randint(0, 3)):
                message.parts.add(**rng.choice([{"text": words()}, {"image": _image(rng)}, {}]))
    if rng.random() < 0.1:
        request.resume.generated_ids.extend(_token_ids(rng))
        request.resume.started.max_tokens = rng.choice([40, 40, 0, -1, 2**31 - 1])
        request.resume.started.seed = rng.choice(values.INTEGERS)
    return Call("gRPC", GENERATE, request.SerializeToString(deterministic=True))


def _other_grpc(rng):
    # No real worker is named, because after a drain UNAVAILABLE would be the right answer.
    drain = DrainRequest(worker=_valid_utf8(text(rng)), grace_s=rng.choice(values.FLOATS))
    path, message = rng.choice(
        [
            ("/phasesplit.v1.Inference/Status", drain),
            ("/phasesplit.v1.Admin/Drain", drain),
            ("/phasesplit.v1.Admin/Scale", PoolSizes(prefill=size(rng, 2**32 - 1))),
            ("/grpc.health.v1.Health/Check", drain),
            ("/phasesplit.v1.Inference/Nothing", drain),
            (GENERATE, drain),
        ]
    )
    return Call("gRPC", path, message.SerializeToString())
