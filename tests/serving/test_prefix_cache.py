"""Prefix reuse and the policies, on real workers over real gRPC."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from phasesplit import Client, InvalidRequest, Timeout
from phasesplit.rpc.credentials import CallerAccess
from router.scheduling.policies import PolicyName
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.models.gpu_like import gpu_like

GREEDY = {"temperature": 0, "ignore_eos": True}
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, head size, float32.
RELAXED = {"policy": "adaptive", "prefix_cache": True, "slo": (100, 10)}


@pytest.fixture(scope="module")
def _shared(tiny):
    with Cluster(tiny, step_tokens=32, callers=CallerAccess(("one", "two")), **RELAXED) as cluster:
        yield cluster


@pytest.fixture
def cluster(_shared):
    eventually(_shared.is_idle)
    return _shared


def ask(cluster, prompt, max_tokens=4, **options):
    reply = cluster.client.generate(prompt, max_tokens=max_tokens, **GREEDY, **options)
    eventually(cluster.is_idle)
    return reply


@pytest.fixture(scope="module")
def conversations(tiny):
    """Three turns each, after one system prompt, with the replies that transformers gives."""
    talks = []
    for seed in range(5):
        text, turns = random_prompt(40, seed=99), []
        for turn in range(3):
            text = text + random_prompt(7 + 9 * seed, seed=10 * (seed % 4) + turn)
            turns.append((text, reply := tiny.greedy(text, 20)))
            text = text + reply
        talks.append(turns)
    return talks


@pytest.mark.parametrize(
    ("policy", "prefix_cache", "backend"),
    [
        *((policy, uses, None) for policy in PolicyName for uses in (True, False)),
        ("adaptive", True, gpu_like),
    ],
)
def test_tokens_match_transformers_under_every_policy_with_the_cache_on_or_off(
    tiny, conversations, policy, prefix_cache, backend
):
    def talk(turns):
        replies = [cluster.client.generate(text, max_tokens=20, **GREEDY) for text, _ in turns]
        assert [reply.token_ids for reply in replies] == [expected for _, expected in turns]
        return sum(reply.usage.cached_tokens for reply in replies)

    # The pools are too small for everything, so blocks are evicted and requests wait.
    options = {"policy": policy, "prefix_cache": prefix_cache, "backend": backend}
    with FixedSplit(tiny, 2, 2, kv_cache_tokens=320, step_tokens=24, **options) as cluster:
        with ThreadPoolExecutor(10) as pool:
            assert bool(sum(pool.map(talk, conversations * 2))) == prefix_cache


def test_a_new_prompt_is_split_and_its_next_turn_stays_with_the_history(cluster, tiny):
    first = ask(cluster, prompt := random_prompt(100, seed=1), max_tokens=40)
    second = ask(cluster, prompt := prompt + first.token_ids + [5, 6, 7])

    assert (first.route.reason, first.usage.cached_tokens) == ("split", 0)
    assert first.route.kv_bytes == 100 * TOKEN_BYTES
    assert (second.route.reason, second.route.prefill_worker) == ("history", "decode-0")
    assert (second.route.kv_bytes, second.usage.cached_tokens) == (0, 128)
    assert second.token_ids == tiny.greedy(prompt, 4)


def test_a_new_prompt_is_split_under_the_default_objective_too(tiny):
    with Cluster(tiny, policy="adaptive", prefix_cache=True) as cluster:
        routes = [ask(cluster, random_prompt(size, size)).route for size in (1, 20, 400, 30)]
        assert {route.reason for route in routes} == {"split"}


@pytest.mark.parametrize(("length", "cached", "moved"), [(64, 48, 0), (65, 64, 1), (79, 64, 15)])
def test_a_repeated_prompt_moves_only_what_decode_lacks(tiny, length, cached, moved):
    prompt = random_prompt(length)
    with FixedSplit(tiny, prefix_cache=True) as cluster:
        _, again = ask(cluster, prompt), ask(cluster, prompt)

    assert (again.usage.cached_tokens, again.route.kv_bytes) == (cached, moved * TOKEN_BYTES)
    assert again.token_ids == tiny.greedy(prompt, 4)


def test_cached_blocks_are_really_used(tiny):
    prompt = random_prompt(70)
    with FixedSplit(tiny, 0, 0, 1, prefix_cache=True) as cluster:
        ask(cluster, prompt)
        for layer in cluster.workers["mixed-0"].engine.runner.cache.pages.values():
            layer.values[:] = 0
        assert ask(cluster, prompt, 12).token_ids != tiny.greedy(prompt, 12)
        assert ask(cluster, prompt, 12, cache_salt="new").token_ids == tiny.greedy(prompt, 12)


def test_choices_share_one_prefill_even_across_two_prefill_workers(tiny):
    with Cluster(tiny, 2, 1, step_tokens=32, **RELAXED) as cluster, cluster.openai() as openai:
        asked = {"model": cluster.model, "prompt": random_prompt(200), "max_tokens": 2}
        cold = openai.completions.create(**asked, n=4, extra_body={"ignore_eos": True})
        workers = cluster.client.status().workers
        warm = openai.completions.create(**asked, n=4)

    assert sum(each.prompt_tokens - each.cached_tokens for each in workers) == 200 + 3 * 8
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm)] == [0, 192]


def test_keys_and_salts_share_nothing_over_either_api(cluster):
    prompt = random_prompt(50, seed=2)

    def over_http(key, **fields):
        body = {"prompt": prompt, "max_tokens": 2, **fields}
        usage = json.loads(cluster.http("/v1/completions", body, key)[2])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert ask(cluster, prompt).usage.cached_tokens == 0
    assert [over_http("one"), over_http("one", cache_salt="s"), over_http("two")] == [48, 0, 0]
    assert ask(cluster, prompt, cache_salt="s").usage.cached_tokens == 48
    with Client(cluster.address, api_key="two") as other:
        reply = other.generate(prompt, max_tokens=2, cache_salt="s", **GREEDY)
    assert (reply.usage.cached_tokens, reply.route.kv_bytes) == (0, 50 * TOKEN_BYTES)
    with pytest.raises(InvalidRequest, match=r"cache_salt is 1025\. .* 1024"):
        ask(cluster, prompt, cache_salt="s" * 1025)


def test_prompt_logprobs_bypass_the_cache(cluster, tiny):
    ask(cluster, prompt := random_prompt(40, seed=3))
    with cluster.openai("one") as openai:
        reply = openai.completions.create(
            model=cluster.model, prompt=prompt, max_tokens=0, echo=True, logprobs=0
        )

    expected = tiny.logits(prompt).log_softmax(-1)[range(39), prompt[1:]].tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_a_new_router_learns_what_the_workers_have_cached(tiny):
    with Cluster(tiny, 1, 2, **RELAXED) as cluster:
        first = ask(cluster, prompt := random_prompt(50), max_tokens=30)
        cluster.stop("router")
        cluster.start_router()
        workers = cluster.dispatcher.cluster.workers
        eventually(lambda: sum(len(each.short_hashes) for each in list(workers.values())) == 3 + 4)
        second = ask(cluster, prompt + first.token_ids)
    assert (second.route.reason, second.usage.cached_tokens) == ("history", 64)


@pytest.mark.parametrize("policy", ["splitwise", "adaptive"])
@pytest.mark.parametrize(("lost", "left"), [("prefill-0", "decode-0"), ("decode-0", "prefill-0")])
def test_with_a_pool_empty_the_other_serves_alone(tiny, policy, lost, left):
    with FixedSplit(tiny, policy=policy) as cluster:
        cluster.stop(lost)
        eventually(lambda: cluster.state_of(lost).state != "ready")
        cluster.gates[left].close()
        stream = cluster.client.stream(prompt := random_prompt(30), max_tokens=5, **GREEDY)
        eventually(lambda: cluster.state_of(left).borrowed)
        cluster.gates[left].open()
        list(stream)

        assert stream.reply.token_ids == tiny.greedy(prompt, 5)
        assert (stream.reply.route.reason, stream.reply.route.decode_worker) == ("pool_empty", left)
        assert (cluster.http("/ready")[0], cluster.state_of(left).borrowed) == (200, False)


def test_a_hopeless_deadline_is_refused_before_any_work(tiny):
    with FixedSplit(tiny, 0, 0, 1) as cluster:
        load, engine = (
            cluster.dispatcher.cluster.workers["mixed-0"],
            cluster.workers["mixed-0"].engine,
        )
        load.warm_up_cost_model = engine.scheduler.cost_model = (
            engine.scheduler.cost_model._replace(step_s=10)
        )
        eventually(lambda: load.cost_model.step_s == 10)
        with pytest.raises(Timeout, match=r"refused, as it would take about 200 s .* leaves \d"):
            ask(cluster, [5], max_tokens=20, timeout=60)
        assert load.prompt_tokens == 0
        assert cluster.client.generate(
            [5], max_tokens=20, timeout=60
        ).token_ids  # It may stop early.


def test_status_and_metrics_show_hits_and_routes(tiny):
    with Cluster(tiny, **RELAXED) as cluster:
        first = ask(cluster, prompt := random_prompt(40), max_tokens=30)
        ask(cluster, prompt + first.token_ids)
        status, families = cluster.client.status(), cluster.http("/metrics")[2]

    assert (status.policy, status.ttft_s, status.token_gap_s) == ("adaptive", 100, 10)
    counts = [(w.prompt_tokens, w.cached_tokens, w.cached_blocks) for w in status.workers]
    assert counts == [(40, 0, 2), (70, 64, 4)]
    samples = {
        (sample.name.removeprefix("phasesplit_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(families)
        for sample in family.samples
    }
    expected = {
        ("cached_tokens_total",): 64,
        ("routes_total", "split"): 1,
        ("routes_total", "history"): 1,
        ("role_changes_total",): 0,
        ("worker_cached_blocks", "decode", "decode-0"): 4,
        ("worker_borrowed", "decode", "decode-0"): 0,
    }
    assert {name: samples[name] for name in expected} == expected
