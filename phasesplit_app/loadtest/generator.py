"""The load generator: sends a workload on schedule and records each request's timing."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence

from phasesplit.client.requests import Messages, Prompt
from phasesplit.core.host.machine import allow_many_files
from phasesplit_app.loadtest.metrics import percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.targets.interface import RequestFailed, StreamedReply, Target
from phasesplit_app.loadtest.workloads.conversations import History, previous_turn, requests_by_user
from phasesplit_app.loadtest.workloads.prompts import PromptGenerator
from phasesplit_app.loadtest.workloads.workload import Conversations, RequestSpec, Workload

MAX_STREAMS = 20_000
_SPARE_FILES = 64
_LAG_SAMPLE_S = 0.01
_WARM_UP_STREAMS = 8


def max_open_streams() -> int:
    return min(MAX_STREAMS, allow_many_files() - _SPARE_FILES)


class LoadGenerator:
    """Fills `run` as it goes, so that an interrupted run keeps its measurements."""

    def __init__(self, target: Target, run: Run, timeout_s: float) -> None:
        self._target = target
        self._run = run
        self._timeout_s = timeout_s
        self._clock_s = asyncio.get_running_loop().time
        self._began_s = self._clock_s()
        self._slots = asyncio.Semaphore(min(run.concurrency or MAX_STREAMS, max_open_streams()))

    async def send(self, workload: Workload, times_s: Sequence[float] | None) -> None:
        """Send request i at `times_s[i]` or, without times, as soon as a stream is free.

        A turn of a conversation also waits for its user's previous reply and the think time.
        """
        prompts = PromptGenerator(workload, self._target.vocab_size)
        self._run.interrupted = True
        shape = workload.conversations
        histories = await self._warm_up(workload, shape, prompts) if shape else {}
        self._began_s = self._clock_s()
        watching = asyncio.create_task(self._measure_loop_lag())
        try:
            if shape:
                await self._send_conversations(workload, shape, times_s, prompts, histories)
            else:
                await self._send_independent(workload, times_s, prompts)
            self._run.interrupted = False
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _send_independent(
        self, workload: Workload, times_s: Sequence[float] | None, prompts: PromptGenerator
    ) -> None:
        async with asyncio.TaskGroup() as group:
            for index, item in enumerate(workload.items):
                prompt = prompts.make(index, item)  # Before the wait, so it does not delay sending.
                record = await self._admit(item, times_s[index] if times_s else 0, bool(times_s))
                task = group.create_task(self._request(record, prompt))
                task.add_done_callback(lambda _: self._slots.release())

    async def _warm_up(
        self, workload: Workload, shape: Conversations, prompts: PromptGenerator
    ) -> dict[int, History]:
        """Send, unmeasured, the turn before each user's first, and return the histories by user.

        The server then has seen every live conversation, as it would have in a steady state.
        """
        firsts = enumerate(workload.items[: shape.live or 0])
        waiting = iter([(user, item) for user, item in firsts if item.turn > 1])
        histories = {}

        async def send_waiting() -> None:
            for user, item in waiting:
                history = histories[user] = self._new_history(shape, prompts)
                item = previous_turn(shape, item)
                prompt = history.next_prompt(len(workload.items) + user, item)
                await self._turn(RequestRecord(0, item.output_tokens, 0), prompt, item, history)
                self._run.warm_up_requests += 1

        async with asyncio.TaskGroup() as group:
            for _ in range(min(self._run.concurrency or MAX_STREAMS, _WARM_UP_STREAMS)):
                group.create_task(send_waiting())
        return histories

    async def _send_conversations(
        self,
        workload: Workload,
        shape: Conversations,
        times_s: Sequence[float] | None,
        prompts: PromptGenerator,
        histories: dict[int, History],
    ) -> None:
        async def converse(indexes: range, history: History, ready_s: float) -> None:
            for index in indexes:
                prompt = history.next_prompt(index, item := workload.items[index])
                due_s = max(ready_s, times_s[index]) if times_s else ready_s
                record = await self._admit(item, due_s, bool(times_s))
                await self._turn(record, prompt, item, history)
                self._slots.release()
                ready_s = (record.ended_s or 0) + shape.think_time_s

        users = requests_by_user(shape, len(workload.items))
        async with asyncio.TaskGroup() as group:
            for user, indexes in enumerate(users):
                # With no schedule, users start over one think time, and not in lockstep.
                start_s = times_s[indexes[0]] if times_s else shape.think_time_s * user / len(users)
                await asyncio.sleep(start_s - self._now_s())
                history = histories.pop(user, None) or self._new_history(shape, prompts)
                group.create_task(converse(indexes, history, start_s))
        if times_s and times_s[-1]:
            last_due_s = max(record.planned_s for record in self._run.records)
            self._run.rate_shortfall = 1 - times_s[-1] / last_due_s

    def _new_history(self, shape: Conversations, prompts: PromptGenerator) -> History:
        return History(prompts, self._target.history_format, shape.message_tokens)

    async def _turn(
        self, record: RequestRecord, prompt: Prompt | Messages, item: RequestSpec, history: History
    ) -> None:
        reply = await self._request(record, prompt) or StreamedReply(None)
        history.add_reply(item, reply.text, reply.token_ids)

    async def _admit(self, item: RequestSpec, due_s: float, is_open_loop: bool) -> RequestRecord:
        """Wait until a request is due, take a stream slot, and start the request's record.

        In an open loop, latency counts from `due_s`, so it includes any wait for a slot.
        """
        await asyncio.sleep(due_s - self._now_s())
        self._run.held_by_cap += is_open_loop and self._slots.locked()
        await self._slots.acquire()
        planned_s = due_s if is_open_loop else self._now_s()
        record = RequestRecord(item.prompt_tokens, item.output_tokens, planned_s, turn=item.turn)
        self._run.records.append(record)
        return record

    def _now_s(self) -> float:
        return round(self._clock_s() - self._began_s, 6)

    async def _request(
        self, record: RequestRecord, prompt: Prompt | Messages
    ) -> StreamedReply | None:
        """Send one request and fill in its record. Return the reply, or None if it failed."""
        last_s = record.sent_s = self._now_s()
        reply = None

        def on_tokens() -> None:
            nonlocal last_s
            now_s = self._now_s()
            if record.first_token_s is None:
                record.first_token_s = now_s
            else:
                record.gaps_s.append(round(now_s - last_s, 6))
            last_s = now_s

        try:
            async with asyncio.timeout(self._timeout_s):
                reply = await self._target.send(prompt, record.asked_output_tokens, on_tokens)
        except TimeoutError:
            record.failure, record.detail = (
                "timeout",
                f"The request took over {self._timeout_s:g} s.",
            )
        except RequestFailed as failure:
            began = record.first_token_s is not None
            record.failure, record.detail = "broken_stream" if began else failure.kind, str(failure)
        else:
            _record_reply(record, reply)
        record.ended_s = self._now_s()
        return reply

    async def _measure_loop_lag(self) -> None:
        """Record this process's CPU use and event-loop lag, which inflate measured latency."""
        delays_s, cpu_began_s = [], time.process_time()
        with contextlib.suppress(asyncio.CancelledError):
            while True:
                due_s = self._now_s() + _LAG_SAMPLE_S
                await asyncio.sleep(_LAG_SAMPLE_S)
                delay_s = self._now_s() - due_s
                # Weight a long stall by the number of samples that it displaced.
                delays_s += [delay_s] * (1 + int(max(0, delay_s) / _LAG_SAMPLE_S))
        # Divide by at least 1 s, so that a very short run does not look CPU-bound.
        self._run.harness_cpu_share = (time.process_time() - cpu_began_s) / max(1, self._now_s())
        self._run.harness_delay_p99_s = percentiles(delays_s).p99 or 0


def _record_reply(record: RequestRecord, reply: StreamedReply) -> None:
    """Add the token counts to a record, and remove the times of chunks that had no token."""
    if tokenless := reply.tokenless_chunks:
        all_s = itertools.accumulate(record.gaps_s, initial=record.first_token_s or 0)
        times_s = [time_s for chunk, time_s in enumerate(all_s) if chunk not in tokenless]
        record.first_token_s = round(times_s[0], 6)
        record.gaps_s = [round(after - before, 6) for before, after in itertools.pairwise(times_s)]
    record.prompt_tokens = record.asked_prompt_tokens
    record.output_tokens = len(record.gaps_s) + 1
    if usage := reply.usage:
        record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.output_tokens
        record.cached_tokens, record.timing = usage.cached_tokens, usage.timing
        record.counted_by_server = True
