"""Callers that stop reading their replies, or stop sending their requests."""

import asyncio
import contextlib
import json
import socket
import threading

import grpc
import pytest
from tokenizers import Tokenizer, decoders, models

from phasesplit.core.errors import CallerTooSlow, Overloaded
from phasesplit.rpc.credentials import CallerAccess
from phasesplit.v1.inference_pb2 import GenerateRequest, Options, TokenIds
from router import limits
from router.api.uploads import UploadBudget
from router.outputs.detokenizer import Detokenizer
from router.scheduling.request import RequestState
from tests.support.cluster import Cluster, eventually, run

PROMPT = [5, 6, 7]
GENERATE = "/phasesplit.v1.Inference/Generate"


class Reader:
    """Calls the gRPC API in the router's process, and reads nothing until it is told to."""

    def __init__(self, server, **options):
        options = Options(temperature=0, ignore_eos=True, **options)
        data = GenerateRequest(tokens=TokenIds(ids=PROMPT), options=options).SerializeToString()
        self.token_ids, self.text, self._may_read = [], "", asyncio.Event()

        async def send(response):
            if response.HasField("started"):
                (self.request,) = server.dispatcher.active.values()
            await self._may_read.wait()
            self.token_ids += response.chunk.token_ids
            self.text += response.chunk.text

        async def start():
            self._task = asyncio.create_task(
                server.router.front_end.grpc_api.generate(bytearray(data), send)
            )

        run(start())
        eventually(lambda: hasattr(self, "request"))

    def wait(self, read):
        async def wait():
            if read:
                self._may_read.set()
            await self._task

        run(wait())


@pytest.fixture
def few_unread_tokens(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 20)
    monkeypatch.setattr(limits, "MIN_UNREAD_TOKENS", 20)


def test_an_unread_reply_is_paused_and_then_goes_on_unchanged(server, tiny, few_unread_tokens):
    reader = Reader(server, max_tokens=60, logprobs=5)
    eventually(lambda: reader.request.state is RequestState.PAUSED)
    eventually(server.is_idle)
    assert len(reader.request.tokens) == 20
    reader.wait(read=True)
    assert reader.token_ids == tiny.greedy(PROMPT, 60)
    assert not any(token.logprob for token in reader.request.tokens), "read logprobs are kept"


def test_a_reply_that_stays_unread_is_ended(server, few_unread_tokens, monkeypatch):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_S", 0.3)
    reader = Reader(server, max_tokens=1000)
    with pytest.raises(CallerTooSlow, match=r"unread for 0\.3 s"):
        reader.wait(read=False)
    assert reader.request.state is RequestState.INACTIVE


def test_a_stop_string_ends_the_work_before_it_is_read(server):
    reader = Reader(server, max_tokens=1000, logit_bias={3 + ord("x"): 100}, stop=["xxx"])
    eventually(lambda: reader.request.state is RequestState.INACTIVE)
    assert len(reader.request.tokens) == 3
    reader.wait(read=True)
    assert (reader.text, len(reader.token_ids)) == ("", 3)


def post_head(size_bytes, key=""):
    authorization = f"Authorization: Bearer {key}\r\n" if key else ""
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{authorization}"
    return f"{head}Content-Length: {size_bytes}\r\n\r\n".encode()


def connect(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.router.ports.http))
    return connection


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.slow
def test_an_http_caller_that_never_reads_is_disconnected(server, monkeypatch, stream):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_S", 0.5)
    # Over 10 MB of logprobs, which is more than the sockets' buffers hold.
    body = {"prompt": PROMPT, "n": 64, "max_tokens": 600, "logprobs": 20, "ignore_eos": True}
    if not stream:
        body |= {"prompt": PROMPT * 200, "max_tokens": 0, "echo": True}
    body = json.dumps(body | {"stream": stream}).encode()
    recent = server.router.service.call_metrics.recent
    recent.clear()
    with connect(server) as caller:
        caller.sendall(post_head(len(body)) + body)
        assert eventually(lambda: recent, 120)[0]["outcome"] == "cancelled"


def test_stalled_uploads_share_a_budget_and_time_out(tiny, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_S", 5.0)
    with (
        Cluster(tiny, 0, 0, 1, callers=CallerAccess(("a", "b"))) as cluster,
        contextlib.ExitStack() as stack,
    ):
        uploads = cluster.router.front_end.service.uploads
        callers = [stack.enter_context(connect(cluster)) for _ in range(30)]
        for caller in callers:
            caller.sendall(post_head(15 << 20, "a") + b"{" * 1000)
        # Half of 192 MiB holds six.
        eventually(lambda: uploads.total_bytes == 6 * (15 << 20))
        small = {"prompt": PROMPT, "max_tokens": 1}
        assert cluster.http("/v1/completions", small, "a")[0] == 200
        large = json.dumps(small).encode().ljust(15 << 20)
        assert cluster.http("/v1/completions", large, "b")[0] == 200
        statuses = sorted(int(caller.recv(100).split()[1]) for caller in callers)
        assert statuses == [408] * 6 + [429] * 24
        assert uploads.total_bytes == 0


@pytest.mark.parametrize("method", [GENERATE, "/grpc.health.v1.Health/Check"])
def test_grpc_calls_that_send_no_request_share_the_budget_and_time_out(server, monkeypatch, method):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_S", 3.0)
    done = threading.Event()

    def never():
        done.wait()
        yield from ()

    with grpc.insecure_channel(server.address) as channel:
        calls = [channel.stream_stream(method)(never()) for _ in range(10)]
        eventually(lambda: sum(call.done() for call in calls) >= 4)
        held_bytes = server.router.front_end.service.uploads.total_bytes
        assert server.client.generate(PROMPT, max_tokens=1).token_ids
        codes = sorted(call.code().name for call in calls)
        done.set()
    assert held_bytes == (6 * (16 << 20) if method == GENERATE else 0)
    assert codes == ["DEADLINE_EXCEEDED"] * 6 + ["RESOURCE_EXHAUSTED"] * 4


def test_two_keys_that_fill_the_upload_budget_do_not_lock_out_a_third():
    uploads = UploadBudget()
    with contextlib.ExitStack() as stack:
        for tenant in [b"a", b"b"] * 6 + [b"c"]:
            stack.enter_context(uploads.hold(tenant))(16 << 20)
        with pytest.raises(Overloaded):
            stack.enter_context(uploads.hold(b"c"))(16 << 20)


def test_a_long_run_of_tokens_that_all_end_inside_a_character_is_decoded_whole():
    # As byte-level tokens, these are the bytes E1 9E, 80 E1 9E and 80. U+1780 is E1 9E 80.
    tokenizer = Tokenizer(models.BPE({"áŀ": 0, "Ģáŀ": 1, "Ģ": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    detokenizer = Detokenizer(tokenizer, [])
    assert "".join(map(detokenizer.add, [0, *[1] * 99, 2])) == "\u1780" * 100


def test_half_sent_headers_are_disconnected(tiny, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_S", 0.3)
    with Cluster(tiny, 0, 0, 0) as cluster, connect(cluster) as caller:
        caller.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-")
        assert caller.recv(100) == b""


@pytest.mark.parametrize("token_id", [3 + 0xFF, 1], ids=["an invalid byte", "a special token"])
def test_the_detokenizer_holds_back_a_bounded_number_of_tokens(tiny, token_id):
    tokenizer = Tokenizer.from_file(f"{tiny}/tokenizer.json")
    detokenizer, text, held = Detokenizer(tokenizer, [], hidden_ids={1}), "", 0
    ids = [token_id] * 200 + tokenizer.encode("hello", add_special_tokens=False).ids
    for each in ids:
        text += detokenizer.add(each)
        held = max(held, len(detokenizer._held_ids))
    assert held <= 32
    assert text + detokenizer.flush() == tokenizer.decode(ids)
