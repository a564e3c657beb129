"""Drives the scheduler and the executor.

All state belongs to the event loop, so nothing is locked. Only the executor runs on a thread of
its own, and admission, cancellation and transfers go on while it computes.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from llguidance import LLTokenizer

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import EndReason, Images, Job, Report
from phasesplit.core.fingerprint import Fingerprint
from phasesplit.engine.execution.model_runner import Launched, ModelRunner
from phasesplit.engine.execution.runtime import OnLayersStored
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.grammar_masks import GrammarMasks
from phasesplit.engine.host_resources import ThreadBudget
from phasesplit.engine.image_encoding import ImageEncoding
from phasesplit.engine.scheduling.batching import work_of
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence, Step
from phasesplit.engine.scheduling.thread_scaling import ThreadScaling
from phasesplit.engine.settings import Quantization
from phasesplit.engine.watchdog import Watchdog
from phasesplit.model.vision import VisionEncoder
from prefill_worker.progress import LayerProgress

Result = TypeVar("Result")


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        fingerprint: Fingerprint,
        threads: ThreadBudget,
        vocabulary: LLTokenizer | None,
        vision: VisionEncoder | None,
        thread: ThreadPoolExecutor,
    ) -> None:
        """`thread` is the one thread that launches steps."""
        self.scheduler = scheduler
        self.runner = runner
        self.staging = KvStaging(runner.cache, runner.runtime)
        self.fingerprint = fingerprint
        self.progress: dict[Sequence, LayerProgress] = {}
        """Of each hand-off that has not been cancelled."""
        self.watchdog = Watchdog()
        self.warm_up_cost_model = scheduler.cost_model
        self._step_began_s = 0.0
        self.threads = threads
        self._scaling = ThreadScaling(threads.guaranteed())
        self._step_thread_counts: set[int] = set()
        """Those that the step being timed has run on."""
        self._grammar_masks = GrammarMasks(vocabulary, self._reject, self._wake)
        self._images = vision and ImageEncoding(
            vision, runner.runtime, self._count_image_threads, self._fail, self._wake
        )
        self._transfers: dict[asyncio.Task[None], Sequence] = {}
        self._step_thread = thread
        self._has_work = asyncio.Event()
        self._has_report = asyncio.Event()

    def describe(self) -> str:
        kernels, tokens = self.runner.kernels, self.scheduler.pool.total_blocks * BLOCK_TOKENS
        dtype, quantization = self.fingerprint["dtype"], self.fingerprint["quantization"]
        weights = dtype if quantization == Quantization.NONE else quantization
        return f"{weights} on {kernels.device}, with KV for {tokens:,} tokens"

    def admit(self, job: Job) -> Sequence | None:
        sequence = self.scheduler.admit(job)
        if sequence and job.prefill_only:
            layers = self.runner.cache.shape.layers
            self.progress[sequence] = LayerProgress(layers, sequence.cached_tokens)
        if sequence and job.sampling.grammar:
            self._grammar_masks.add(sequence)
        self._wake()
        return sequence

    def receive_images(self, images: Images) -> None:
        if self._images and (sequence := self.scheduler.sequences.get(images.attempt_id)):
            self._images.add(sequence, list(images.files))

    def cancel(self, attempt_id: int) -> None:
        if sequence := self.scheduler.sequences.get(attempt_id):
            self._stop(sequence, EndReason.CANCELLED)

    def cancel_all(self) -> None:
        for attempt_id in list(self.scheduler.sequences):
            self.cancel(attempt_id)

    def start_transfer(
        self, sequence: Sequence, transfer: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        """Run `transfer`. A cancel stops it, and the sequence keeps its blocks until it stops."""
        task = asyncio.create_task(transfer)
        self._transfers[task] = sequence
        self.scheduler.begin_transfer(sequence)
        task.add_done_callback(self._finish_transfer)
        return task

    async def next_report(self, within_s: float) -> Report:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while not self.scheduler.has_report:
                    self._has_report.clear()
                    await self._has_report.wait()
        return self.scheduler.report()

    async def run(self) -> None:
        """Run steps until cancelled. An exception means that the engine is beyond use."""
        try:
            thread_id = await asyncio.wrap_future(self._step_thread.submit(threading.get_ident))
            async with asyncio.TaskGroup() as group:
                group.create_task(self.watchdog.watch(thread_id))
                group.create_task(self._run_steps())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._step_thread.shutdown(wait=False)

    async def _run_steps(self) -> None:
        launched: deque[Launched] = deque()
        while True:
            self._has_work.clear()
            await self._grammar_masks.refresh()
            guaranteed = self.threads.guaranteed()
            self.scheduler.cost_model = self._scaling.for_guaranteed(
                self.scheduler.cost_model, guaranteed
            )
            step = self.scheduler.plan()
            self._has_report.set()
            self.watchdog.is_busy = bool(step or launched)
            self.threads.set_busy(bool(step or launched or self._is_encoding_images))
            if step and not launched:
                self._step_began_s = time.monotonic()
            if any(chunk.lacks_mask for chunk in step):
                launched.append(await self._launch_around_masks(step, launched.popleft()))
            elif step:
                on_stored = self._progress_callback(step)
                launched.append(await self._on_thread(self.runner.launch, step, on_stored))
            if len(launched) >= (self.runner.runtime.steps_in_flight if step else 1):
                await self._collect(launched.popleft())
            elif not step:
                await self._has_work.wait()

    async def _launch_around_masks(self, step: Step, previous: Launched) -> Launched:
        """Launch a step whose grammar masks depend on the tokens of the step in flight.

        Only sampling needs the masks, so they are computed during the forward pass. A sequence
        whose mask is late gives up its token, so the others wait a few milliseconds at most.
        """
        on_stored = self._progress_callback(step)
        forward, done = await self._on_thread(self.runner.launch_forward, step, on_stored)
        await self._collect(previous)
        await self._grammar_masks.refresh(forward_done=done)
        step = [
            self.scheduler.roll_back_unsampled(chunk) if chunk.lacks_mask else chunk
            for chunk in step
        ]
        return await self._on_thread(self.runner.launch_sampling, step, forward)

    async def _on_thread(self, launch: Callable[..., Result], *arguments: object) -> Result:
        def run() -> Result:
            self._use_available_threads()
            return launch(*arguments)

        return await asyncio.wrap_future(self._step_thread.submit(run))

    def _use_available_threads(self) -> None:
        """Called before each step, and after each layer of a prefill, to return borrowed cores."""
        count = self.threads.available()
        if self._is_encoding_images:
            count -= count // 2  # The encoder has the other half.
        self._step_thread_counts.add(count)
        self.runner.kernels.use_threads(count)

    def _count_image_threads(self) -> int:
        count = self.threads.available()
        return max(1, count // 2) if self.watchdog.is_busy else count

    @property
    def _is_encoding_images(self) -> bool:
        return bool(self._images and self._images.is_busy)

    def _progress_callback(self, step: Step) -> OnLayersStored:
        """Tells the watchdog, and the step's hand-offs, of each layer that the device stores."""
        loop = asyncio.get_running_loop()
        watched = [
            (self.progress[chunk.sequence], chunk.end)
            for chunk in step
            if chunk.sequence in self.progress
        ]
        has_prompt = any(chunk.end - chunk.start > 1 for chunk in step)

        def advance(last_layer: int) -> None:
            self.watchdog.advance()
            for progress, end in watched:
                progress.advance(last_layer, end)

        def on_layers_stored(layer: int) -> None:
            self.watchdog.advance()
            if has_prompt:
                self._use_available_threads()
            if watched or has_prompt:
                # The layer has only been queued. It is news again once the device has run it.
                stored = self.runner.runtime.compute.submit(lambda: None)
                stored.add_done_callback(lambda _: loop.call_soon_threadsafe(advance, layer))

        return on_layers_stored

    async def _collect(self, launched: Launched) -> None:
        if not launched.done.done():
            await asyncio.wrap_future(launched.done)
        # A step that was launched early begins when the one before it ends.
        began_s, self._step_began_s = self._step_began_s, time.monotonic()
        scheduler, took_s = self.scheduler, self._step_began_s - began_s
        counts, self._step_thread_counts = self._step_thread_counts, set()
        is_typical = counts <= {self.threads.guaranteed()}
        if not is_typical and len(counts) == 1:
            work = work_of(launched.step)
            scheduler.cost_model = self._scaling.after_step(
                scheduler.cost_model, counts.pop(), work, took_s
            )
        scheduler.commit(launched.step, launched.collect(), took_s if is_typical else None)
        self._has_report.set()
        for chunk in launched.step:
            if progress := self.progress.get(chunk.sequence):
                progress.notify()

    def _reject(self, sequence: Sequence, detail: str) -> None:
        self._stop(sequence, EndReason.INVALID_GRAMMAR, detail)

    def _fail(self, sequence: Sequence, detail: str) -> None:
        self._stop(sequence, EndReason.FAILED, detail)

    def _stop(self, sequence: Sequence, reason: EndReason, detail: str = "") -> None:
        self.scheduler.end(sequence, reason, detail)
        self.progress.pop(sequence, None)
        for task, owner in self._transfers.items():
            if owner is sequence:
                task.cancel()
        self._wake()

    def _finish_transfer(self, task: asyncio.Task[None]) -> None:
        self.scheduler.finish_transfer(self._transfers.pop(task))
        self._wake()

    def _wake(self) -> None:
        self._has_work.set()
        self._has_report.set()
