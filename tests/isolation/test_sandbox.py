"""Work before admission is bounded, runs outside the router, and stops when its caller leaves."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import grpc
import psutil
import pytest

from phasesplit import InvalidRequest
from phasesplit.v1.inference_pb2 import ChatMessage, ContentPart, GenerateRequest, Options
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from router import limits
from router.api.http import schemas
from router.inputs.grammars import Grammar
from router.inputs.prompts import load_encoder
from router.inputs.sandbox import Sandbox, TaskLimits
from tests.isolation import sandbox_tasks as tasks
from tests.support.cluster import eventually, run

LIMITS = TaskLimits(cpu_s=1, memory_bytes=100 << 20)
PATIENT = LIMITS._replace(cpu_s=20)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(partial(int, 40), [tasks.__name__])
    run(sandbox.run(partial(tasks.add_to_state, 0), PATIENT, "Starting"))
    yield sandbox
    sandbox.close()


def works(sandbox):
    return run(sandbox.run(partial(tasks.add_to_state, 2), PATIENT, "Adding")) == 42


def test_a_task_returns_or_raises_as_it_would_in_the_router(sandbox):
    assert works(sandbox)
    with pytest.raises(InvalidRequest, match=r"^No\.$"):
        run(sandbox.run(tasks.refuse, LIMITS, "It"))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(sandbox.run(tasks.have_a_bug, LIMITS, "It"))


@pytest.mark.parametrize("task", [tasks.segfault, tasks.spin, tasks.allocate])
def test_a_task_past_a_limit_costs_only_itself(sandbox, task):
    with pytest.raises(InvalidRequest, match=r"It went past a limit of 1 s .* 100 MiB"):
        run(sandbox.run(task, LIMITS, "It"))
    assert works(sandbox)


def test_cancelling_a_task_ends_its_process(sandbox, tmp_path):
    (path := tmp_path / "pid").touch()

    async def start():
        task = partial(tasks.write_pid_and_sleep, path)
        return asyncio.create_task(sandbox.run(task, PATIENT, "It"))

    task = run(start())
    child = psutil.Process(int(eventually(path.read_text)))
    task.get_loop().call_soon_threadsafe(task.cancel)
    eventually(lambda: not child.is_running())


def test_a_fork_server_that_was_killed_is_started_again(sandbox):
    sandbox._server.kill()
    sandbox._server.wait()
    assert works(sandbox)


def test_tokenizing_stops_soon_after_the_limit(tiny):
    encoder, lengths = load_encoder(tiny.folder, None), []
    encode = encoder.tokenizer.encode_batch_fast
    encoder.tokenizer = SimpleNamespace(
        encode_batch_fast=lambda texts, **rest: (
            lengths.append(len(texts[0])) or encode(texts, **rest)
        )
    )
    encoder._longest_token_chars = 80  # As in SmolLM2, where a count of characters proves nothing.
    with pytest.raises(InvalidRequest, match=r"3000000 characters.* limit of 131072 tokens"):
        encoder.encode_text("the " * 750_000, 131_072)
    assert sum(lengths) < 1.1 * 4 * 131_072
    assert max(lengths) <= 1 << 15


def test_a_long_text_within_the_limit_gets_the_tokenizers_own_ids(server, tiny):
    text = "the cat and é dog " * 20_000
    status, _, reply = server.http("/tokenize", {"prompt": text})
    assert status == 200
    assert json.loads(reply)["tokens"] == load_encoder(tiny.folder, None).tokenizer.encode(text).ids


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
def test_six_huge_prompts_are_refused_without_the_router_tokenizing_them(
    server, monkeypatch, route
):
    encoder, seen = server.router.front_end.service.validator.encoder, []
    encode = encoder.encode_text
    monkeypatch.setattr(encoder, "encode_text", lambda t, *rest: seen.append(t) or encode(t, *rest))
    with ThreadPoolExecutor(6) as pool:
        huge = [pool.submit(server.http, route, {"prompt": "the " * 750_000}) for _ in range(6)]
        assert server.client.generate("the " * 750, max_tokens=1).token_ids
    assert [each.result()[0] for each in huge] == [400] * 6
    assert all("3000000 characters" in each.result()[2] for each in huge)
    assert seen == ["the " * 750]


def test_small_calls_and_other_keys_do_not_wait_for_one_keys_large_ones(server, tmp_path):
    preprocessor, large_bytes = (
        server.router.front_end.service.preprocessor,
        limits.MAX_THREAD_BYTES + 1,
    )

    async def fill_the_slots_and_ask():
        stuck = partial(tasks.write_pid_and_sleep, tmp_path / "pid")
        waiting = [
            asyncio.create_task(preprocessor.run(stuck, large_bytes, b"a")) for _ in range(40)
        ]
        await asyncio.sleep(0)
        results = [
            await preprocessor.run(bool, size_bytes, tenant)
            for size_bytes, tenant in (
                (10, b"a"),
                (limits.MAX_THREAD_BYTES, b"a"),
                (large_bytes, b"b"),
            )
        ]
        return results, [task.cancel() for task in waiting]

    results, were_unfinished = run(fill_the_slots_and_ask())
    assert all(results)
    assert all(were_unfinished)


def test_a_large_body_gets_the_same_reply_as_a_small_one(server):
    body = {"prompt": "the cat", "max_tokens": 5, "seed": 1, "logprobs": 1, "echo": True, "n": 2}
    small = json.dumps(body).encode()
    replies = [server.http("/v1/completions", each) for each in (small, small.ljust(1 << 20))]
    first, second = (json.loads(text)["choices"] for _, _, text in replies)
    assert first == second
    assert len(first[1]["logprobs"]["tokens"]) > 5


def test_a_grammar_that_crashes_the_compiler_is_refused(server):
    # Past the checks on a schema's depth, as if they had missed this shape.
    chain = {f"d{i}": {"properties": {"p": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(20_000)}
    schema = {"$defs": chain | {"d20000": {}}, "$ref": "#/$defs/d0"}
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        run(
            server.router.front_end.service.preprocessor.check_grammar(
                Grammar(f"start: %json {json.dumps(schema)}", {}), b""
            )
        )
    assert server.client.generate([5], regex="[0-9]").text.isdigit()


TOO_MANY = {
    "logit_bias": (
        {"messages": HELLO, "logit_bias": dict.fromkeys(range(1_000_000), 1)},
        GenerateRequest(text="a", options=Options(logit_bias=dict.fromkeys(range(1_000_000), 1))),
        "1000000.* 4096",
    ),
    "parts": (
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 500_000}]},
        GenerateRequest(
            conversation={"messages": [ChatMessage(parts=[ContentPart(text="")] * 500_000)]}
        ),
        "500000 parts. The limit is 20000",
    ),
    "template arguments": (
        {"messages": HELLO, "chat_template_kwargs": {"a": "x" * 300_000}},
        GenerateRequest(conversation={"messages": HELLO, "chat_template_kwargs": " " * 300_008}),
        "300008 characters in chat_template_kwargs. The limit is 262144",
    ),
}


@pytest.mark.parametrize("name", TOO_MANY)
def test_both_apis_have_the_same_limits(server, name):
    body, request, message = TOO_MANY[name]
    status, _, text = server.http("/v1/chat/completions", body)
    assert status == 400
    assert re.search(message, text)
    with grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
            list(InferenceStub(channel).Generate(request))


def test_counts_are_checked_before_any_item_is_parsed():
    body = {"messages": [{"role": "user", "content": ["not a part"] * 20_001}]}
    with pytest.raises(InvalidRequest, match="20001 parts"):
        schemas.parse_body(schemas.Chat, bytearray(json.dumps(body).encode()))


def test_a_request_that_is_not_protobuf_is_invalid(server):
    with grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            list(channel.unary_stream("/phasesplit.v1.Inference/Generate")(b"\xff\xff\xff"))
