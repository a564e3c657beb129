"""Names the resource that limits a layout, from the trial in which it missed the SLO."""

from enum import StrEnum

from phasesplit_app.loadtest.metrics import LATENCY_NAMES
from phasesplit_app.planner.search import Candidate
from phasesplit_app.planner.trial import Scenario, Trial

_NO_ROOM_SHARE = 0.5
_INTERFERENCE_SHARE = 0.1
"""Prefills limit the streams if they take this share of the streams' time."""


class Limit(StrEnum):
    """The members' names, in lower case, are values in saved plans."""

    PREFILL_COMPUTE = "prefill compute"
    DECODE_STEP_TIME = "decode step time"
    PREFILL_INTERFERENCE = "prefills in decode steps"
    KV_MEMORY = "KV memory"
    SEQUENCE_SLOTS = "sequence slots"
    KV_LINK = "the KV link"
    IDLE_LATENCY = "its latency when idle"


ADVICE = {
    Limit.PREFILL_COMPUTE: "More machines, faster ones or a looser TTFT would help.",
    Limit.DECODE_STEP_TIME: "More machines, faster memory or a looser ITL would help.",
    Limit.PREFILL_INTERFERENCE: "More machines, or a looser limit on the streams, would help.",
    Limit.KV_MEMORY: "More memory in each machine, or a smaller KV dtype, would help.",
    Limit.SEQUENCE_SLOTS: "Each worker holds as many sequences as it can. More workers would help.",
    Limit.KV_LINK: "A faster network, or a smaller KV dtype, would help.",
    Limit.IDLE_LATENCY: "More machines would not help. Loosen the SLO, or choose faster ones.",
}


def missed_trial(candidate: Candidate) -> Trial | None:
    return candidate.miss if candidate.rate else candidate.trial


def limit_of(scenario: Scenario, candidate: Candidate) -> Limit | None:
    """None if the layout met the SLO in every trial."""
    if not (trial := missed_trial(candidate)):
        return None
    # The search went to a far lower rate, or a far larger prefill pool.
    if not candidate.rate and trial.no_room_share <= _NO_ROOM_SHARE:
        return Limit.IDLE_LATENCY
    missed = [check.label for check in trial.checks if not check.met]
    decoding = tuple(LATENCY_NAMES[name] for name in ("token_gap_s", "tpot_s", "e2e_s"))
    if trial.no_room_share > _NO_ROOM_SHARE and not all(m.startswith(decoding) for m in missed):
        # Some slots are held by sequences that wait for their KV.
        slots = scenario.pools(candidate.layout)[-1][2].max_sequences
        return Limit.SEQUENCE_SLOTS if trial.max_decode_batch > 0.9 * slots else Limit.KV_MEMORY
    if not trial.limiting_check.label.startswith(decoding):
        return Limit.PREFILL_COMPUTE
    if trial.prefill_interference > _INTERFERENCE_SHARE:
        return Limit.PREFILL_INTERFERENCE
    # Unsplit, a few long steps are enough to miss a limit on p99 ITL.
    is_itl = trial.limiting_check.label.startswith(LATENCY_NAMES["token_gap_s"])
    if is_itl and not candidate.layout.chunked:
        return Limit.PREFILL_INTERFERENCE
    return Limit.DECODE_STEP_TIME
