"""How layers are grouped in the cache, and what a scheduler holds and reuses for each kind."""

from pathlib import Path

import pytest

from phasesplit.core.events import Job, Release
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec, StateSpec
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_io import StepOutput
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.model.config import read_config
from tests.support.kv_sizes import hand_off_bytes

GEMMA = read_config(Path(__file__).parents[2] / "configs" / "gemma-3-1b")
HYBRID = CacheRules((0,), has_state=True)
REPLY_ID = 7


def run(scheduler, prompt, max_tokens=1, **job):
    """Run one job as far as it goes, and return its sequence and the most blocks in use."""
    sequence = scheduler.admit(
        Job(0, prompt, [], SamplingParams(max_tokens), cache_scope=b"a", **job)
    )
    peak_blocks = scheduler.pool.used_blocks
    while step := scheduler.plan():
        peak_blocks = max(peak_blocks, scheduler.pool.used_blocks)
        scheduler.commit(
            step, StepOutput([SampledToken(REPLY_ID) for c in step if c.samples]), None
        )
    return sequence, peak_blocks


def text(first, tokens):
    return list(range(first, first + tokens))


@pytest.mark.parametrize(
    ("full", "sliding", "planes", "groups"),
    [(32, 0, 32, 1), (12, 12, 12, 2), (4, 22, 4, 7), (8, 40, 8, 6), (10, 52, 11, 6), (1, 2, 1, 3)],
)
def test_groups_are_few_and_waste_at_most_a_tenth(full, sliding, planes, groups):
    layout = KvLayout([KvSpec(2, 16, 128)] * sliding + [KvSpec(2, 16)] * full, 2)
    assert (layout.planes, len(layout.groups)) == (planes, groups)
    assert planes * groups <= 1.1 * (full + sliding)
    assert layout.rules().windows[0] == 0


def test_layers_of_different_sizes_never_overlap_within_a_block():
    specs = [KvSpec(4, 32, 16), KvSpec(4, 32, 16), StateSpec(3, (20, 80)), KvSpec(1, 64), None] * 4
    layout = KvLayout(specs, 2)
    spans = [
        (group, plane, value)
        for spec, group, plane, page in layout.places.values()
        for value in range(page * spec.row_values, (page + 1) * spec.row_values)
    ]
    assert len(set(spans)) == len(spans) == 4 * (2 * 256 + 128)
    assert all(p < layout.planes and v < layout.plane_row_values for _, p, v in spans)
    assert layout.state_bytes == 4 * 300 * 4


@pytest.mark.parametrize("tokens", [4096, 4096 + 15, 4096 + 30])
def test_gemma_3_at_eight_windows_holds_and_moves_little_more_than_the_minimum(tokens):
    # Gemma 3 1B has 4 full layers and 22 with a window of 512, each with one KV head of 256.
    minimum_bytes = (4 * tokens + 22 * 512) * 2 * 256 * 2
    layout = KvLayout(GEMMA.layer_specs(32_768), 2)
    prefill, decode = (Scheduler(9000, 512, 1, layout.rules(512)) for _ in range(2))
    _, peak_blocks = run(prefill, text(0, tokens), max_tokens=600, prefill_only=True)
    job = Job(0, text(0, tokens), [], SamplingParams(600), kv_source="elsewhere")
    decode.receive_kv(decode.admit(job), SampledToken(0), 0)
    for held_blocks in (prefill.pool.used_blocks, decode.pool.used_blocks):
        assert minimum_bytes <= held_blocks * layout.block_bytes <= 1.2 * minimum_bytes
    assert minimum_bytes <= hand_off_bytes(layout, tokens) <= 1.05 * minimum_bytes
    # While it is computed, a prompt's windows also cover one step.
    assert peak_blocks <= prefill.kv.rules.blocks_needed(tokens)
    assert peak_blocks * layout.block_bytes <= 1.2 * (minimum_bytes + 22 * 512 * 2 * 256 * 2)


def test_a_model_with_only_windows_serves_a_request_longer_than_its_pool():
    scheduler = Scheduler(12, 32, 1, CacheRules((64,), max_inflight_tokens=32))
    sequence, peak_blocks = run(scheduler, text(0, 1000), max_tokens=500)
    assert (len(sequence.token_ids), peak_blocks) == (1500, 10)


def test_a_hit_needs_the_window_before_it_and_nothing_earlier():
    rules = CacheRules((0, 40), max_inflight_tokens=32)
    scheduler = Scheduler(rules.blocks_needed(330), 32, 1, rules)
    run(scheduler, text(0, 321))
    assert run(scheduler, text(0, 321))[0].cached_tokens == 320
    # The pool has reused the window blocks of the first tokens, but not their full-attention ones.
    assert run(scheduler, [*text(0, 100), 0])[0].cached_tokens == 0


def test_a_hybrids_next_turn_resumes_from_the_end_of_the_reply():
    scheduler = Scheduler(100, 64, 2, HYBRID)
    run(scheduler, prompt := text(100, 200), max_tokens=150)
    assert run(scheduler, prompt + [REPLY_ID] * 150 + text(0, 20))[0].cached_tokens == 336


def test_a_hybrid_resumes_from_the_prompt_if_the_template_rewrites_its_end():
    scheduler = Scheduler(100, 64, 2, HYBRID)
    run(scheduler, prompt := text(100, 193), max_tokens=150)
    assert run(scheduler, prompt[:-4] + text(0, 50))[0].cached_tokens == 176


def test_a_hybrid_saves_its_state_where_a_second_prompt_branches():
    scheduler, system = Scheduler(100, 64, 4, HYBRID), text(1000, 170)
    hits = [run(scheduler, system + text(100 * i, 90))[0].cached_tokens for i in range(3)]
    assert hits == [0, 0, 160]


def test_a_long_reply_leaves_one_saved_state():
    scheduler = Scheduler(100, 64, 8, HYBRID)
    run(scheduler, text(0, 5), max_tokens=500)
    scheduler.apply(Release(0))
    assert (scheduler.kv.states.pool.cached_blocks, scheduler.kv.states.pool.used_blocks) == (1, 0)


@pytest.mark.parametrize("window", [4096, 200])
def test_choices_share_their_windows_on_a_decode_worker(window):
    scheduler, used = Scheduler(2000, 64, 8, CacheRules((0, window))), []
    for attempt_id in range(3):
        job = Job(attempt_id, text(0, 2001), [], SamplingParams(9), kv_source="b", cache_scope=b"a")
        scheduler.receive_kv(sequence := scheduler.admit(job), SampledToken(0), 0)
        used.append(scheduler.pool.used_blocks)
    assert sequence.fetch_starts == [2000, 2000]
    assert used[2] - used[1] == used[1] - used[0] == 2  # The last block of each group.


def test_hybrid_prompts_that_arrive_together_compute_their_common_prefix_once():
    scheduler, computed_tokens = Scheduler(2000, 256, 8, HYBRID), 0
    for attempt_id in range(6):
        prompt = text(1000, 800) + text(100 * attempt_id, 50)
        scheduler.admit(Job(attempt_id, prompt, [], SamplingParams(1), cache_scope=b"a"))
    while step := scheduler.plan():
        computed_tokens += sum(chunk.end - chunk.start for chunk in step)
        scheduler.commit(step, StepOutput([SampledToken(0) for c in step if c.samples]), None)
    assert (computed_tokens, scheduler.sequences) == (800 + 6 * 50, {})
