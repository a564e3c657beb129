"""Named keys on a running router: rate limits, and what a change of keys does to calls."""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from openai import RateLimitError

from phasesplit import Client, Overloaded, Timeout, Unauthenticated
from phasesplit.core.sampling import SamplingParams
from phasesplit.rpc.credentials import CallerAccess
from phasesplit.rpc.key_list import KeySettings, parse_keys
from phasesplit.v1.inference_pb2 import GenerateRequest, Options, TokenIds
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from router.api.quota import CallQuota, format_duration
from router.rate_limits import RateLimiter
from router.scheduling.request import Request
from tests.support.cluster import Cluster, eventually, run
from tests.support.front_ends import FrontEndCluster
from tests.support.models.checkpoints import random_prompt

_numbers = itertools.count()


class Clock:
    now_s = 1000.0

    def __call__(self):
        return self.now_s


@pytest.fixture(scope="module", params=[Cluster, FrontEndCluster])
def cluster(request, tiny):
    """Its rate limits refill only when a test moves `cluster.clock`."""
    clock = Clock()
    with pytest.MonkeyPatch.context() as patch:
        for module in ("router.server", "router.link.server"):
            patch.setattr(f"{module}.RateLimiter", lambda: RateLimiter(clock))
        cluster = request.param(tiny, 0, 0, 1, callers=CallerAccess(("unused",)))
    with cluster:
        cluster.clock = clock
        yield cluster


@pytest.fixture
def name():
    return f"team-{next(_numbers)}"


def set_keys(cluster, text):
    async def apply():
        for server in getattr(cluster, "front_ends", [cluster.router]):
            server.set_keys(CallerAccess(tuple(keys), key_settings=keys))

    keys = parse_keys(text.encode(), "keys", allows_settings=True)
    run(apply())


def complete(cluster, key, prompt_tokens=10, **options):
    """Each call is a new connection, so calls are spread over the front ends."""
    body = {"prompt": random_prompt(prompt_tokens), "max_tokens": 2, "temperature": 0, **options}
    status, headers, text = cluster.http("/v1/completions", body, key)
    eventually(cluster.is_idle)
    cluster.http("/metrics", key=key)
    return status, headers, text


def test_requests_per_minute_hold_for_the_whole_server_and_for_all_of_a_names_keys(cluster, name):
    set_keys(cluster, f"a,b name={name} rpm=12\nfree name=other")
    answers = [complete(cluster, key) for key in "ab" * 8]

    assert [status for status, _, _ in answers] == [200] * 12 + [429] * 4
    remaining = [int(headers["x-ratelimit-remaining-requests"]) for _, headers, _ in answers]
    assert remaining == [*range(11, -1, -1), 0, 0, 0, 0]
    assert answers[0][1]["x-ratelimit-reset-requests"] == "5s"
    _, headers, text = answers[-1]
    assert headers.get_all("Retry-After") == ["5"]
    assert headers["x-ratelimit-limit-requests"] == "12"
    assert headers["x-ratelimit-reset-requests"] == "1m0s"
    assert "x-ratelimit-limit-tokens" not in headers
    assert json.loads(text)["error"]["code"] == "rate_limit_exceeded"

    status, headers, _ = complete(cluster, "free")
    assert (status, "x-ratelimit-limit-requests" in headers) == (200, False)
    cluster.clock.now_s += 4.9
    assert complete(cluster, "a")[0] == 429
    cluster.clock.now_s += 0.2
    assert [complete(cluster, "a")[0] for _ in range(2)] == [200, 429]


def test_tokens_are_reserved_and_then_charged_as_they_were_used(cluster, name, tiny):
    set_keys(cluster, f"a name={name} tpm=120")
    first_token = tiny.greedy(random_prompt(10), 1)
    status, headers, _ = complete(cluster, "a", max_tokens=50, n=2, stop_token_ids=first_token)
    assert (status, headers["x-ratelimit-remaining-tokens"]) == (200, str(120 - 10 - 2 * 50))

    # That call used 10 + 2 tokens. A stream has the headers too.
    _, headers, _ = complete(cluster, "a", 50, max_tokens=8, ignore_eos=True, stream=True)
    assert headers["x-ratelimit-remaining-tokens"] == str(120 - 12 - 58)
    status, headers, text = complete(cluster, "a", 58)
    assert (status, headers["Retry-After"], headers["retry-after-ms"]) == (429, "5", "5000")
    assert "120 tokens per minute, and the request needs 60" in text
    cluster.clock.now_s += 5
    assert complete(cluster, "a", 58)[0] == 200


def test_a_reply_with_no_max_tokens_is_paid_for_afterwards(cluster, name):
    set_keys(cluster, f"a name={name} tpm=60")
    with Client(cluster.address, api_key="a") as client:
        reply = client.generate([5] * 10, min_tokens=70, logit_bias={7: 100}, stop_token_ids=[7])
    assert len(reply.token_ids) == 71
    eventually(cluster.is_idle)
    status, headers, _ = complete(cluster, "a")
    assert (status, headers["Retry-After"]) == (429, str(10 + 71 + 12 - 60))


def test_a_call_that_the_scheduler_refuses_gets_its_tokens_back(cluster, name):
    set_keys(cluster, f"a name={name} tpm=3000")
    with Client(cluster.address, api_key="a") as client, pytest.raises(Timeout):
        client.generate([5], max_tokens=2000, ignore_eos=True, timeout=0.1)
    eventually(cluster.is_idle)
    assert complete(cluster, "a")[1]["x-ratelimit-remaining-tokens"] == str(3000 - 12)


def test_openais_client_does_not_retry_a_request_that_can_never_fit(cluster, name):
    set_keys(cluster, f"a name={name} rpm=10 tpm=100")
    with cluster.openai("a") as openai, pytest.raises(RateLimitError, match="too large") as refusal:
        openai.with_options(max_retries=2).completions.create(model="", prompt=[5], max_tokens=100)
    assert refusal.value.response.headers["x-ratelimit-remaining-requests"] == "9"
    assert "retry-after" not in refusal.value.response.headers


def test_grpc_shares_the_limit_and_gives_the_headers_as_trailers(cluster, name):
    set_keys(cluster, f"a name={name} rpm=2")
    request = GenerateRequest(tokens=TokenIds(ids=[5]), options=Options(max_tokens=1))
    complete(cluster, "a")
    with grpc.insecure_channel(cluster.address) as channel:
        accepted = InferenceStub(channel).Generate(
            request, metadata=[("authorization", "Bearer a")]
        )
        list(accepted)
        with pytest.raises(grpc.RpcError) as refusal:
            list(InferenceStub(channel).Generate(request, metadata=[("authorization", "Bearer a")]))
    assert dict(accepted.trailing_metadata())["x-ratelimit-remaining-requests"] == "0"
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert dict(refusal.value.trailing_metadata())["retry-after"] == "30"
    with Client(cluster.address, api_key="a") as client, pytest.raises(Overloaded, match="in 30s"):
        client.generate([5])


def test_a_rotated_key_keeps_its_prefix_cache_and_what_it_has_used(cluster, name):
    def cached_tokens(key):
        usage = json.loads(complete(cluster, key, 65)[2])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    set_keys(cluster, f"old name={name} rpm=2")
    assert cached_tokens("old") == 0
    set_keys(cluster, f"new name={name} rpm=2\nother name={name}-2\n{name}-3")
    assert [cached_tokens(key) for key in ("new", "other", f"{name}-3")] == [64, 0, 0]
    assert [complete(cluster, key)[0] for key in ("old", "new")] == [401, 429]
    set_keys(cluster, f"new name={name} rpm=3")
    assert [complete(cluster, "new")[0] for _ in range(2)] == [200, 429]


def test_a_removed_keys_running_calls_finish(cluster, name, tiny):
    set_keys(cluster, f"old name={name} tpm=1000")
    options = {"max_tokens": 9, "temperature": 0, "ignore_eos": True}
    cluster.gates["mixed-0"].close()
    with ThreadPoolExecutor() as pool, Client(cluster.address, api_key="old") as client:
        try:
            over_grpc = pool.submit(client.generate, [5], **options)
            over_http = pool.submit(complete, cluster, "old", stream=True)
            eventually(lambda: len(cluster.dispatcher.active) + len(cluster.dispatcher.queue) == 2)
            set_keys(cluster, "new")
            with pytest.raises(Unauthenticated):
                client.generate([5])
        finally:
            cluster.gates["mixed-0"].open()
        assert over_grpc.result().token_ids == tiny.greedy([5], 9)
        assert over_http.result()[2].endswith("data: [DONE]\n\n")


def test_an_idle_key_saves_up_no_more_than_a_minutes_allowance():
    limiter, key = RateLimiter(clock := Clock()), KeySettings("a", tpm=600)
    limiter.charge_now(key, 0, 500)
    clock.now_s += 3600
    limiter.adjust("a", -400)
    accepted = [limiter.charge_now(key, 0, 100).is_accepted for _ in range(10)]
    assert accepted == [True] * 6 + [False] * 4


def test_durations_are_written_as_openai_writes_them():
    durations = list(map(format_duration, (0, 0.02, 1, 8.64, 59.9999, 360)))
    assert durations == ["0s", "20ms", "1s", "8.64s", "1m0s", "6m0s"]


def test_a_reservation_comes_back_if_the_caller_leaves_during_the_charge():
    limiter, key = RateLimiter(lambda: 0), KeySettings("a", tpm=1000)

    class Distant:
        adjust = limiter.adjust

        async def charge(self, *arguments):
            balance = limiter.charge_now(*arguments)
            reserving.cancel()
            await asyncio.sleep(0)
            return balance

    async def leave():
        nonlocal reserving
        request = Request([5], SamplingParams(900))
        reserving = asyncio.create_task(CallQuota(key, Distant()).reserve_tokens([request]))
        await asyncio.wait([reserving])
        await asyncio.sleep(0.01)

    reserving = None
    asyncio.run(leave())
    assert (reserving.cancelled(), limiter.charge_now(key, 0, 0).used_tokens) == (True, 0)


def test_a_resumed_reply_that_has_outgrown_the_limit_may_go_on():
    request = Request([5] * 100, SamplingParams(4000), resumed_ids=[7] * 950)
    request.is_open_ended = True
    quota = CallQuota(KeySettings("a", tpm=1000), RateLimiter(lambda: 0))
    asyncio.run(quota.reserve_tokens([request]))
    assert quota.headers["x-ratelimit-remaining-tokens"] == "900"
