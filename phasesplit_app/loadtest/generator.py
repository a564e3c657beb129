"""The load generator: sends a workload on schedule and records each request's timing."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from phasesplit.client.requests import Messages, Prompt
from phasesplit.core.machine import allow_many_files
from phasesplit_app.loadtest.metrics import percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.targets.interface import RequestFailed, Target
from phasesplit_app.loadtest.workloads.prompts import PromptGenerator
from phasesplit_app.loadtest.workloads.workload import Workload

MAX_STREAMS = 20_000
_SPARE_FILES = 64
_LAG_SAMPLE_S = 0.01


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

    async def send(self, workload: Workload, times_s: Sequence[float] | None) -> None:
        """Send request i at `times_s[i]` or, without times, as soon as a stream is free."""
        run, prompts = self._run, PromptGenerator(workload, self._target.vocab_size)
        slots = asyncio.Semaphore(min(run.concurrency or MAX_STREAMS, max_open_streams()))
        watching = asyncio.create_task(self._measure_loop_lag())
        run.interrupted = True
        try:
            async with asyncio.TaskGroup() as group:
                for index, item in enumerate(workload.items):
                    # Made before the wait, so that it does not delay sending.
                    prompt = prompts.make(index, item)
                    await asyncio.sleep(times_s[index] - self._now_s() if times_s else 0)
                    run.held_by_cap += bool(times_s) and slots.locked()
                    await slots.acquire()
                    planned_s = times_s[index] if times_s else self._now_s()
                    record = RequestRecord(item.prompt_tokens, item.output_tokens, planned_s)
                    run.records.append(record)
                    task = group.create_task(self._request(record, prompt))
                    task.add_done_callback(lambda _: slots.release())
            run.interrupted = False
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    def _now_s(self) -> float:
        return round(self._clock_s() - self._began_s, 6)

    async def _request(self, record: RequestRecord, prompt: Prompt | Messages) -> None:
        last_s = record.sent_s = self._now_s()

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
                usage = await self._target.send(prompt, record.asked_output_tokens, on_tokens)
        except TimeoutError:
            record.failure, record.detail = (
                "timeout",
                f"The request took over {self._timeout_s:g} s.",
            )
        except RequestFailed as failure:
            began = record.first_token_s is not None
            record.failure, record.detail = "broken_stream" if began else failure.kind, str(failure)
        else:
            record.prompt_tokens = record.asked_prompt_tokens
            record.output_tokens = len(record.gaps_s) + 1
            if usage:
                record.prompt_tokens, record.output_tokens = (
                    usage.prompt_tokens,
                    usage.output_tokens,
                )
                record.cached_tokens, record.timing = usage.cached_tokens, usage.timing
                record.counted_by_server = True
        record.ended_s = self._now_s()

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
