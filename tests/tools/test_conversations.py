"""The load tester's multi-turn and copy-and-edit workloads."""

import ast
import json
import os
import re
from itertools import combinations

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from typer import BadParameter

from phasesplit import InvalidRequest
from phasesplit_app.cli.groups import with_groups
from phasesplit_app.cli.load_options import ChosenLoad, chosen_workload
from phasesplit_app.loadtest.metrics import metrics_of
from phasesplit_app.loadtest.reporting.summary import all_warnings, verdict
from phasesplit_app.loadtest.result import as_json, describe, read_result
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.edits import EditKind, edit_workload
from tests.support.mock_openai import MockOpenAi
from tests.support.processes import phasesplit
from tests.tools.test_loadtest import measure

SIZES = {"prompt_tokens": 20, "message_tokens": 4, "output_tokens": 3}
REPLY_S = 0.3
"""How long the mock takes over a reply of three tokens."""


def from_flags(group, **flags):
    """Build what a group of flags gives its command. Flags that are left out have the defaults."""
    build = with_groups(group.build)
    defaults = {name: flag.default for name, flag in build.__signature__.parameters.items()}
    return build(**defaults | flags)


def load_of(**flags):
    return from_flags(ChosenLoad.__metadata__[0], **flags)


def conversations_seen(mock):
    """Group the mock's requests after the probe by their first 20 words, as request numbers."""
    grouped = {}
    for number, body in enumerate(mock.bodies[1:], 1):
        text = body.get("prompt") or body["messages"][0]["content"]
        grouped.setdefault(tuple(text.split()[:20]), []).append(number)
    return list(grouped.values())


def test_a_turn_has_the_history_and_comes_a_think_time_after_the_reply():
    mock = MockOpenAi()
    result = measure(mock, load_of(turns=3, requests=12, rate=6, think_time=2, **SIZES))

    conversations = conversations_seen(mock)
    assert [len(numbers) for numbers in conversations] == [3] * 4
    for first, second, third in conversations:
        for earlier, later in ((first, second), (second, third)):
            history = mock.prompts[earlier] + f" reply{earlier}" * 3
            assert re.fullmatch(re.escape(history) + r"( [a-z]+){4}", mock.prompts[later])
            assert mock.arrivals_s[later] - mock.arrivals_s[earlier] == approx(REPLY_S + 2)
    # 6 requests/s in conversations of 3 turns are 2 new conversations each second.
    assert mock.arrivals_s[conversations[-1][0]] - mock.arrivals_s[1] == approx(3 / 2)
    metrics = metrics_of(result.main_run)
    assert metrics.later_turn_ttft_s.p99 == approx(0.2)
    assert metrics.prompt_tokens == result.workload.prompt_tokens == 4 * (20 + 27 + 34)
    # The run is shorter than a conversation, so it never reaches its rate.
    assert ["more slowly than the rate" in each for each in all_warnings(result)] == [True]


def test_a_chat_only_server_gets_its_replies_back_as_assistant_messages():
    mock = MockOpenAi(has_completions=False)
    measure(mock, load_of(turns=2, requests=2, **SIZES))

    first, reply, second = mock.bodies[2]["messages"]
    assert [first] == mock.bodies[1]["messages"]
    assert reply == {"role": "assistant", "content": " reply1" * 3}
    assert (second["role"], len(second["content"].split())) == ("user", 4)


@pytest.mark.parametrize("flag", ["conversations", "concurrency"])
def test_a_closed_loop_keeps_that_many_conversations_live(flag):
    mock = MockOpenAi()
    result = measure(mock, load_of(turns=4, requests=24, think_time=1, **{flag: 4}, **SIZES))

    run = result.main_run
    # The four users begin at turns 1 to 4, so three of them need a history first.
    assert (run.warm_up_requests, len(run.records), len(mock.bodies)) == (3, 24, 1 + 3 + 24)
    assert [record.turn for record in run.records[:8]] == [1, 2, 3, 4, 2, 3, 4, 1]
    assert all(record.prompt_tokens == 13 + 7 * record.turn for record in run.records)
    for user in range(4):
        sent_s = [record.sent_s for record in run.records[user::4]]
        assert sent_s == approx(user / 4 + np.arange(6) * (REPLY_S + 1))
    assert result.workload.live_history_tokens == 23 + 30 + 37 + 44


def test_a_rate_paces_a_fixed_number_of_conversations():
    load = load_of(turns=4, conversations=16, requests=64, rate=2, think_time=0.5, **SIZES)
    run = measure(MockOpenAi(), load).main_run

    assert [record.sent_s for record in run.records] == approx(load.schedule.times_s(2), abs=1e-5)
    assert run.rate_shortfall == approx(0)
    assert sum(record.turn == 1 for record in run.records[:16]) == 4


def test_a_turns_latency_includes_its_wait_at_a_cap_but_not_its_wait_for_the_last_reply():
    flags = {"turns": 2, "conversations": 2, "requests": 4, "rate": 1e6, "think_time": 0, **SIZES}

    free = measure(MockOpenAi(), load_of(**flags)).main_run
    capped = measure(MockOpenAi(), load_of(**flags, concurrency=1)).main_run

    assert [record.ttft_s for record in free.records] == approx([0.2] * 4, abs=1e-4)
    assert [record.ttft_s for record in capped.records] == approx([0.2, 0.5, 0.5, 0.5], abs=1e-4)


def test_a_sweep_claims_no_rate_that_the_conversations_could_not_send(tmp_path):
    mock = MockOpenAi()
    load = load_of(turns=3, conversations=4, requests=48, rate=2, think_time=0.7, **SIZES)

    result = measure(mock, load, SloSpec(ttft_s=1), sweep=True)

    # Four users who take 1 s over each turn send at most 4 requests/s, and a run may be 10% short.
    assert 3 < result.goodput <= 4 * 47 / 44 / 0.9
    assert "at least" in verdict(result)
    assert "could not send the next rate" in " ".join(all_warnings(result))
    (saved := tmp_path / "saved.json").write_bytes(as_json(result))
    assert read_result(saved) == result
    # No conversation goes on into the next run, or begins as one of an earlier run did.
    assert max(map(len, conversations_seen(mock))) == 3


def test_a_failed_turn_is_counted_and_its_conversation_goes_on_at_the_planned_lengths():
    mock = MockOpenAi(faults={2: 503})
    result = measure(mock, load_of(turns=3, requests=3, **SIZES))

    assert metrics_of(result.main_run).failures == {"unavailable": 1}
    assert [len(prompt.split()) for prompt in mock.prompts[1:]] == [20, 27, 34]
    assert mock.prompts[3].startswith(mock.prompts[2])


def test_conversations_share_a_system_prompt_and_nothing_else():
    mock = MockOpenAi()
    load = load_of(turns=2, requests=4, shared_prefix_tokens=10, **SIZES)
    measure(mock, load)

    one, other = (mock.prompts[numbers[0]].split() for numbers in conversations_seen(mock))
    assert 10 <= len(os.path.commonprefix([one, other])) < 16
    assert describe(load).reusable_prefix_share == approx((10 + 2 * 23) / (2 * 20 + 2 * 27))


def test_later_turns_hit_a_real_servers_prefix_cache_replies_included(server):
    flags = "--turns 3 --conversations 3 --think-time 0 --json - "
    flags += "--prompt-tokens 48 --output-tokens 33 --message-tokens 15"

    done = phasesplit("loadtest", f"grpc://{server.address}", *flags.split())

    assert done.returncode == 0, done.stderr
    records = json.loads(done.stdout)["runs"][0]["records"]
    assert sorted(record["prompt_tokens"] for record in records) == [48] * 3 + [96] * 3 + [144] * 3
    assert all((record["cached_tokens"] > 0) == (record["turn"] > 1) for record in records)
    # Only a prompt that has the server's own reply can hit beyond the previous prompt.
    assert any(record["cached_tokens"] > record["prompt_tokens"] - 48 > 0 for record in records)
    assert re.search(r"of later turns.*Prefix hit rate +[1-9]", done.stderr, re.S)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"think_time": 0}, "need --turns"),
        ({"turns": 2, "preset": "coding"}, "--turns takes no"),
        ({"turns": 2, "prompt_scale": 2}, "instead of scaling"),
        ({"turns": 2, "conversations": 9, "requests": 8}, "9 conversations need at least"),
        ({"turns": 99, "message_tokens": 10**6}, "The limit is 10,000,000"),
        ({"edit": "code", "preset": "coding"}, "--edit takes no"),
        ({"edit": "code", "requests": 10**6}, "The limit is 100,000,000"),
    ],
)
def test_flags_that_do_not_fit_together_are_refused(flags, message):
    with pytest.raises((BadParameter, InvalidRequest), match=message):
        load_of(**flags)


@pytest.mark.parametrize(("flag", "value"), [("turns", 4), ("edit", "code")])
def test_a_plan_refuses_workloads_that_need_real_replies(flag, value):
    with pytest.raises(BadParameter, match=f"--{flag} needs a server"):
        from_flags(chosen_workload(100, samples_traces=True), **{flag: value})


@pytest.mark.parametrize("kind", EditKind)
@pytest.mark.parametrize("tokens", [128, 3000])
def test_edit_texts_follow_the_seed_and_differ_between_requests(kind, tokens):
    one, same, other = (edit_workload(kind, 20, tokens, None, seed).items for seed in (1, 1, 2))

    assert one == same != other
    prompts = [item.prompt[-1]["content"] for item in one]
    assert all(first != second for first, second in combinations(prompts, 2))
    assert all(4 * tokens < len(prompt) < 4.2 * tokens + 600 for prompt in prompts)
    assert {item.output_tokens for item in one} == {tokens * 3 // 4}


def test_the_code_to_edit_is_python_and_has_the_value_to_change():
    for item in edit_workload(EditKind.CODE, 30, 1500, None, 0).items:
        prompt = item.prompt[-1]["content"]
        statements = ast.parse(re.search(r"```python\n(.*)```", prompt, re.S)[1]).body

        (version,) = (each.value.value for each in statements if isinstance(each, ast.Assign))
        assert prompt.endswith(f"set `VERSION` to {version + 1}.")
