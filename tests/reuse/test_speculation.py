"""How drafts are proposed, and how long the scheduler makes them."""

import json
import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasesplit.core.events import Job, Release
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepLimits
from phasesplit.core.step_io import StepOutput
from phasesplit.engine.grammar_drafts import DraftRequest, GrammarDrafter
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.engine.scheduling.speculation.draft import NO_DRAFT, Draft
from phasesplit.engine.scheduling.speculation.speculator import MAX_DECODES, Speculator
from phasesplit.engine.scheduling.speculation.suffix_proposer import SuffixProposer
from phasesplit.model import source
from phasesplit.model.vocabulary import compile_grammar, load_vocabulary
from router.inputs import grammars
from tests.reuse.drafting import draft_from
from tests.support.agent_model import FORECAST, SECOND_THOUGHT, write_agent_model
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import REAL_MODEL

CPU = StepCostModel(0.01, 0.002, 1e-9, 0.002, 1e-9)
GPU = StepCostModel(0.005, 3e-5, 1e-10, 3e-5, 1e-9)
TEXT = random.Random(0).sample(range(10_000), 200)
COPY = TEXT + TEXT
"""A prompt of `TEXT`, and a reply that repeats it."""


def scheduler_for(texts, model=CPU, rules=CacheRules(), blocks=10_000, prompt_tokens=200):  # noqa: B008
    scheduler = Scheduler(blocks, 100_000, 256, rules)
    scheduler.cost_model, scheduler.speculator = model, Speculator(scheduler.kv, 10_000)
    for index, text in enumerate(texts):
        sampling, tenant = SamplingParams(len(text) - prompt_tokens), bytes([index])
        job = Job(index, text[:prompt_tokens], [], sampling, cache_scope=tenant, tenant=tenant)
        scheduler.admit(job)
    return scheduler


def run_step(scheduler, texts):
    """Run a model that writes each of `texts`, and return the step's draft lengths."""
    step, tokens = scheduler.plan(), []
    for chunk, given_chunk in zip(step, inputs_of(step), strict=True):
        text = texts[chunk.sequence.job.attempt_id]
        rows = given_chunk.sampling_rows
        tokens += [SampledToken(text[row.prompt_tokens + row.position]) for row in rows]
    scheduler.commit(step, StepOutput(tokens), None)
    return [len(chunk.draft.token_ids) for chunk in step]


def draft_lengths(texts, limits=StepLimits(), **options):  # noqa: B008
    scheduler, lengths = scheduler_for(texts, **options), []
    scheduler.apply(limits)
    while scheduler.sequences:
        lengths.append(run_step(scheduler, texts))
    assert not scheduler.pool.used_blocks
    return lengths


@given(st.lists(st.sampled_from([0, 1, 256, 65_536, 65_537]), min_size=1, max_size=60))
def test_the_proposal_follows_the_latest_longest_match(ids):
    """These ids also match at offsets that are no whole number of tokens."""
    matches = [
        (tokens, end)
        for tokens in range(2, 17)
        for end in range(tokens, len(ids))
        if ids[end - tokens : end] == ids[-tokens:]
    ]
    proposed = SuffixProposer().propose(array("i", ids), 1, 0).token_ids
    assert proposed == ([ids[max(matches)[1]]] if matches else [])


@pytest.mark.parametrize("rules", [CacheRules(), CacheRules((0, 20), True, 200)])
def test_a_copy_takes_a_fraction_of_the_steps(rules):
    assert len(draft_lengths([COPY], rules=rules)) < len(TEXT) / 5


def test_nothing_is_drafted_from_another_requests_text():
    other = TEXT[::-1] + TEXT  # Its reply is the first request's prompt, and is ahead of its reply.
    lengths = draft_lengths([TEXT + list(range(10_000, 10_200)), other])
    assert not any(map(any, lengths))


def test_drafts_that_keep_failing_stop_and_a_copy_starts_them_again():
    # Each pair of tokens has been seen, and is then followed by another token.
    misleading = [t for i in range(0, 200, 2) for t in (*TEXT[i : i + 2], 10_000 + i)]
    lengths = [each for (each,) in draft_lengths([TEXT + misleading + TEXT])]
    assert any(lengths[:20])
    assert not any(lengths[20:300])
    assert len(lengths) < 300 + len(TEXT) / 4


def test_drafts_shrink_to_nothing_as_the_batch_grows():
    chance = random.Random(0)
    edited = TEXT + [t if chance.random() > 0.2 else 10_000 + i for i, t in enumerate(TEXT)]
    drafted = [sum(map(sum, draft_lengths([edited] * n))) / n for n in (1, 8, 48)]
    assert drafted[0] > drafted[1] > drafted[2] * 5
    assert any(map(any, draft_lengths([COPY] * MAX_DECODES, model=GPU)))
    assert not any(map(any, draft_lengths([COPY] * 100, model=GPU)[5:100]))


def test_a_draft_keeps_its_step_within_the_itl_target():
    limit_s = (CPU.step_s + 4.5 * CPU.decode_sequence_s) * CPU.tail_factor
    assert max(draft_lengths([COPY], StepLimits(itl_s=limit_s))) == [3]


def test_a_step_with_a_prefill_has_no_draft():
    scheduler = scheduler_for([COPY])
    assert [run_step(scheduler, [COPY]) for _ in range(10)][-1] > [0]
    scheduler.admit(Job(1, TEXT, [], SamplingParams(1)))
    assert run_step(scheduler, [COPY, COPY]) == [0, 0]


def test_a_rejected_draft_leaves_nothing_in_the_cache():
    text = TEXT + TEXT[:37] + list(range(10_000, 10_100))
    scheduler = scheduler_for([text])
    sequence = scheduler.sequences[0]
    while len(sequence.token_ids) <= 237:
        (drafted,) = run_step(scheduler, [text])
    assert drafted > 3  # So it wrote past token 240, which is the end of a block.
    assert (sequence.num_computed_tokens, scheduler.pool.used_blocks) == (237, 15)
    scheduler.apply(Release(0))
    assert scheduler.pool.cached_blocks == 14


def test_a_draft_crosses_the_end_of_thinking_and_of_a_grammar(tmp_path, monkeypatch):
    properties = {"city": {"type": "string"}, "celsius": {"type": "integer"}}
    schema = {"name": "forecast", "schema": {"type": "object", "properties": properties}}
    body = {
        "messages": [
            {"role": "user", "content": "weather?"},
            {"role": "tool", "tool_call_id": "call_1", "content": "Oslo: 7 C"},
        ],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "temperature": 0,
        "logprobs": True,
    }
    model, texts = write_agent_model(tmp_path), []

    def reply_of(cluster):
        scheduler = cluster.workers["mixed-0"].engine.scheduler
        free = scheduler.kv.free
        scheduler.kv.free = lambda each: (texts.append(list(each.token_ids)), free(each))
        reply = json.loads(cluster.http("/v1/chat/completions", body)[2])
        return reply["choices"], reply["usage"]

    with FixedSplit(model, 0, 0, 1, speculation=False) as plain:
        expected = reply_of(plain)
    draft_from(monkeypatch, texts, wrong_every=1000)
    with FixedSplit(model, 0, 0, 1) as cluster:
        reply = reply_of(cluster)
        accepted_tokens = cluster.dispatcher.cluster.counts.accepted_draft_tokens
    assert reply == expected
    message = reply[0][0]["message"]
    assert (message["reasoning_content"], json.loads(message["content"])) == (
        SECOND_THOUGHT,
        FORECAST,
    )
    assert accepted_tokens > reply[1]["completion_tokens"] / 2


@pytest.fixture(scope="module")
def vocabulary():
    return load_vocabulary(source.locate(REAL_MODEL))


@pytest.fixture
def _unhurried(monkeypatch):
    monkeypatch.setattr("phasesplit.engine.grammar_drafts._MAX_DRAFTING_S", 60)


def matcher_for(vocabulary, schema):
    rule = grammars.json_rule(grammars.enforced(schema, is_strict=True))
    return compile_grammar(vocabulary, grammars.from_rules(f"start: {rule}"))


@pytest.mark.usefixtures("_unhurried")
def test_a_grammar_drafts_a_key_that_it_forces(vocabulary):
    schema = {"properties": {"favourite_colour": {"type": "integer"}}, "type": "object"}
    matcher = matcher_for(vocabulary, schema | {"required": ["favourite_colour"]})
    request = DraftRequest(NO_DRAFT, 15, 0.05)
    draft = GrammarDrafter(vocabulary, frozenset()).draft(
        matcher, matcher.compute_bitmask(), request
    )
    assert vocabulary.decode_str(draft.token_ids).startswith('{"favourite_colour"')


@pytest.mark.usefixtures("_unhurried")
def test_rejected_drafts_leave_no_trace_in_later_masks(vocabulary):
    """Among these, a draft of ` {"` is followed by ` ["`, which is inside a string too."""
    pieces = ('{"', ' {"', ' ["', '["', "a", '":', '",', ' "', '"]', '"}', "1", ",", "}", "]")
    token_ids, chance = [vocabulary.tokenize_str(each)[0] for each in pieces], random.Random(0)
    drafted_tokens = 0
    for _ in range(120):
        drafting, plain = (matcher_for(vocabulary, {"type": "object"}) for _ in range(2))
        drafter = GrammarDrafter(vocabulary, frozenset([vocabulary.eos_token]))
        for _ in range(25):
            mask = drafting.compute_bitmask()
            assert mask == plain.compute_bitmask()
            if not (allowed := [t for t in token_ids if mask[t // 8] >> t % 8 & 1]):
                break
            guess = Draft([chance.choice(allowed)], [1.0])
            drafted_tokens += len(
                drafter.draft(drafting, mask, DraftRequest(guess, 1, 0.5)).token_ids
            )
            drafter.observe(sampled := [chance.choice(allowed)])
            assert drafting.consume_tokens(sampled)
            assert plain.consume_tokens(sampled)
    assert drafted_tokens > 300


def test_catching_up_after_a_rejection_keeps_to_the_token_budget():
    text, rules = TEXT + TEXT[:50] + list(range(10_000, 10_100)), CacheRules((0,), True)
    scheduler = scheduler_for([text], rules=rules)
    sequence = scheduler.sequences[0]
    while len(sequence.token_ids) <= 250:
        run_step(scheduler, [text])
    assert sequence.num_schedulable_tokens > 4
    scheduler.step_tokens = 4
    assert [chunk.end - chunk.start for chunk in scheduler.plan()] == [4]
