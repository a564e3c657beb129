"""The engine's loop: plan a step, run it on the model, and commit its tokens.

All state belongs to the event loop, so nothing is locked. Steps run on a thread of their own, so
that commands and KV transfers are handled while a step is being computed.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from llguidance import LLTokenizer

from phasesplit.core.errors import first_exception, first_line
from phasesplit.core.events import Cancel, Command, EndReason, Release, Report
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.engine.execution.model_runner import ModelRunner, PendingStep
from phasesplit.engine.execution.runtime import OnLayersStored
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.grammar_masks import GrammarMasks
from phasesplit.engine.host_resources import ThreadBudget
from phasesplit.engine.image_encoding import ImageEncoding
from phasesplit.engine.scheduling.batching import work_of
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence, Step, inputs_of
from phasesplit.engine.scheduling.thread_scaling import ThreadScaling
from phasesplit.engine.settings import Quantization
from phasesplit.engine.tier.block_copies import BlockCopier
from phasesplit.engine.tier.loader import TierLoader
from phasesplit.engine.tier.saver import TierSaver
from phasesplit.engine.tier.store import TierStore
from phasesplit.engine.watchdog import Watchdog
from phasesplit.model.vision import VisionEncoder

Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_LAUNCH_BOUND_SHARE = 0.1
"""A step is launch-bound if less than this share of its time comes after its launch."""


class _StepInFlight:
    """A launched step, which notes when the device finishes it. The loop may look much later."""

    def __init__(self, step: Step, pending: PendingStep) -> None:
        self.step, self.pending = step, pending
        self.launched_s = time.monotonic()
        self.finished_s: Future[float] = Future()
        self.finished_s.set_running_or_notify_cancel()
        pending.done.add_done_callback(lambda _: self.finished_s.set_result(time.monotonic()))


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
        tier_store: TierStore | None = None,
    ) -> None:
        """`thread` is the one thread that launches steps."""
        self.scheduler = scheduler
        self.runner = runner
        self.followers = runner.followers
        self.staging = KvStaging(runner.cache, runner.runtime)
        self.fingerprint = fingerprint
        self.on_kv_stored: Callable[[Step, int], None] = lambda step, last_layer: None
        """Called as a prefill step stores its KV up to each layer, and when it is committed."""
        self.watchdog = Watchdog()
        self.warm_up_cost_model = scheduler.cost_model
        self._step_began_s = 0.0
        self.threads = threads
        self._scaling = ThreadScaling(threads.guaranteed())
        self._step_thread_counts: set[int] = set()
        """The thread counts that the current step has run on."""
        self._grammar_masks = GrammarMasks(vocabulary, self.abort, self._wake, scheduler.speculator)
        self._images = vision and ImageEncoding(
            vision,
            runner.runtime,
            self._count_image_threads,
            self.abort,
            self._wake,
            self._wait_for_tier,
        )
        self._loader: TierLoader | None = None
        self._saver: TierSaver | None = None
        if tier_store and scheduler.tier:
            copier = BlockCopier(self.staging, self.followers.links)
            self._loader = TierLoader(scheduler, tier_store, copier)
            self._saver = TierSaver(scheduler.tier, tier_store, copier)
        self._transfers: dict[asyncio.Task[None], Sequence] = {}
        self._step_thread = thread
        self._has_work = asyncio.Event()
        self._has_report = asyncio.Event()

    def describe(self) -> str:
        kernels, cache = self.runner.kernels, self.scheduler.kv
        tokens = cache.pool.total_blocks // cache.rules.num_groups * BLOCK_TOKENS
        dtype, method = self.fingerprint["dtype"], self.fingerprint["quantization"]
        stored = self.runner.decoder.config.checkpoint_quantization
        weights = stored.name if stored else dtype if method == Quantization.NONE else method
        kv = "FP8 KV" if self.staging.layout.value_bytes == 1 else "KV"
        ranks = f" in {self.followers.degree} ranks" if self.followers else ""
        return f"{weights} on {kernels.device}{ranks}, with {kv} for {tokens:,} tokens"

    def apply(self, command: Command) -> Sequence | None:
        """Carry out one of the router's commands. Return the new sequence, if it admitted one."""
        sequence = self.scheduler.apply(command)
        if sequence and sequence.is_loading and self._loader:
            self._loader.load(sequence)
        if sequence and sequence.job.sampling.grammar:
            self._grammar_masks.add(sequence)
        elif isinstance(command, Cancel | Release):
            self._cancel_ended_transfers()
        self._wake()
        return sequence

    def add_images(self, attempt_id: int, files: list[bytes]) -> bool:
        """Start encoding a job's images. Return False if `files` is empty and they are needed."""
        sequence = self.scheduler.sequences.get(attempt_id)
        if sequence and self._images:
            return self._images.add(sequence, files)
        if sequence:
            self.abort(sequence, EndReason.FAILED, "The worker has no image encoder.")
        return True

    def abort(self, sequence: Sequence, reason: EndReason, detail: str) -> None:
        """End a sequence because of a failure on this worker."""
        self.scheduler.end(sequence, reason, detail)
        self._cancel_ended_transfers()
        self._wake()

    def cancel_all(self) -> None:
        for attempt_id in list(self.scheduler.sequences):
            self.apply(Cancel(attempt_id))

    def start_transfer(
        self, sequence: Sequence, transfer: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        """Run a KV transfer, which is cancelled if the sequence ends.

        The sequence keeps its blocks until the transfer has stopped.
        """
        task = asyncio.create_task(transfer)
        self._transfers[task] = sequence
        self.scheduler.begin_transfer(sequence)
        task.add_done_callback(self._finish_transfer)
        return task

    async def next_report(self, within_s: float) -> Report:
        """Wait for something to report. After `within_s`, return an empty report as a heartbeat."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while not self.scheduler.has_report:
                    self._has_report.clear()
                    await self._has_report.wait()
        return self.scheduler.report()

    async def run(self) -> None:
        """Run steps until cancelled. After an exception, the engine cannot be used again."""
        try:
            thread_id = await asyncio.wrap_future(self._step_thread.submit(threading.get_ident))
            async with asyncio.TaskGroup() as group:
                group.create_task(self.watchdog.watch(thread_id, self.followers.cpu_time_s))
                group.create_task(self.followers.watch())
                group.create_task(self._run_steps())
                if self._images:
                    group.create_task(self._images.watch())
                if self._loader and self._saver:
                    group.create_task(self._loader.run(on_loaded=self._wake))
                    group.create_task(self._saver.run())
        except BaseExceptionGroup as failures:
            raise first_exception(failures) from None
        finally:
            self._step_thread.shutdown(wait=False)

    async def _run_steps(self) -> None:
        scheduler, runner = self.scheduler, self.runner
        in_flight: deque[_StepInFlight] = deque()
        while True:
            self._has_work.clear()
            await self._grammar_masks.refresh()
            guaranteed = self.threads.guaranteed()
            scheduler.cost_model = self._scaling.for_guaranteed(scheduler.cost_model, guaranteed)
            step = scheduler.plan()
            if self._saver:
                self._saver.wake_if_unsaved()
            self._has_report.set()
            self.watchdog.is_busy = bool(step or in_flight)
            self.threads.set_busy(bool(step or in_flight or self._is_encoding_images))
            if step and not in_flight:
                self._step_began_s = time.monotonic()
            if any(chunk.lacks_mask for chunk in step):
                in_flight.append(await self._launch_before_masks(step, in_flight.popleft()))
            elif step:
                pending = await self._launch(runner.launch, step, self._on_layer(step))
                in_flight.append(_StepInFlight(step, pending))
            if scheduler.speculator and scheduler.speculator.is_drafting:
                while in_flight:
                    await self._commit(in_flight.popleft())
            elif len(in_flight) >= (runner.runtime.steps_in_flight if step else 1):
                await self._commit(in_flight.popleft())
            elif not step:
                await self._has_work.wait()

    async def _launch_before_masks(self, step: Step, previous: _StepInFlight) -> _StepInFlight:
        """Launch a step whose grammar masks depend on the tokens of the step in flight.

        Only sampling needs the masks, so they are computed during the forward pass. A sequence
        whose mask is late skips this step, so the others wait a few milliseconds at most.
        """
        forward, done = await self._launch(self.runner.launch_forward, step, self._on_layer(step))
        await self._commit(previous)
        await self._grammar_masks.refresh(forward_done=done)
        roll_back = self.scheduler.roll_back_unsampled
        step = [roll_back(chunk) if chunk.lacks_mask else chunk for chunk in step]
        return _StepInFlight(step, await self._launch(self.runner.launch_sampling, step, forward))

    async def _launch(self, launch: Callable[..., Result], step: Step, argument: object) -> Result:
        """Call one of the runner's launch methods on the step thread."""
        inputs = inputs_of(step)

        def run() -> Result:
            self._use_available_threads()
            return launch(inputs, argument)

        return await asyncio.wrap_future(self._step_thread.submit(run))

    def _use_available_threads(self) -> None:
        """Called before each step, and after each layer of a prefill, to return borrowed cores."""
        count = self.threads.available()
        if self._is_encoding_images:
            count -= count // 2  # The encoder has the other half.
        self._step_thread_counts.add(count)
        self.runner.use_threads(count)

    def _count_image_threads(self) -> int:
        count = self.threads.available()
        return max(1, count // 2) if self.watchdog.is_busy else count

    async def _wait_for_tier(self, sequence: Sequence) -> None:
        if self._loader:
            await self._loader.wait_for(sequence)

    @property
    def _is_encoding_images(self) -> bool:
        return bool(self._images and self._images.is_busy)

    def _on_layer(self, step: Step) -> OnLayersStored:
        """Return the callback that the runner calls on the step thread after each layer."""
        loop, has_prefill = asyncio.get_running_loop(), step[-1].is_prefill

        def on_device_done(layer: int) -> None:
            self.watchdog.advance()
            loop.call_soon_threadsafe(self.on_kv_stored, step, layer)

        def on_layers_queued(layer: int) -> None:
            self.watchdog.advance()
            if has_prefill:
                self._use_available_threads()
                # On a GPU the layer has only been queued. This marker ends when it has been run.
                marker = self.runner.runtime.compute.submit(lambda: None)
                marker.add_done_callback(lambda _: on_device_done(layer))

        return on_layers_queued

    async def _commit(self, launched: _StepInFlight) -> None:
        step, pending = launched.step, launched.pending
        if not launched.finished_s.done():
            await asyncio.wrap_future(launched.finished_s)
        # A step that was launched early begins when the previous one ends.
        began_s, self._step_began_s = self._step_began_s, launched.finished_s.result()
        took_s = max(self._step_began_s - began_s, 1e-6)
        was_launch_bound = self._step_began_s - launched.launched_s < took_s * _LAUNCH_BOUND_SHARE
        is_typical = not self._handle_atypical_time(step, took_s, was_launch_bound)
        self.scheduler.commit(step, pending.result(), took_s if is_typical else None)
        self._has_report.set()
        if step[-1].is_prefill:
            self.on_kv_stored(step, self.staging.layout.num_layers - 1)

    def _handle_atypical_time(self, step: Step, took_s: float, was_launch_bound: bool) -> bool:
        """Learn what can be learned from a step that the linear cost model does not describe.

        Return whether it was such a step.
        """
        scheduler, model = self.scheduler, self.scheduler.cost_model
        counts, self._step_thread_counts = self._step_thread_counts, set()
        if not counts <= {self.threads.guaranteed()}:
            if len(counts) == 1:
                measured = (counts.pop(), work_of(step), took_s)
                scheduler.cost_model = self._scaling.after_step(model, *measured)
            return True
        if self.runner.graphs and self._images and any(chunk.has_images for chunk in step):
            return True  # It ran without a graph, so its launch floor is not the model's.
        if was_launch_bound and model.launch_floor_s and step[-1].is_prefill:
            scheduler.cost_model = model.updated_by_launch(work_of(step), took_s)
            return True
        return False

    def _cancel_ended_transfers(self) -> None:
        for task, sequence in self._transfers.items():
            if sequence.ended:
                task.cancel()

    def _finish_transfer(self, task: asyncio.Task[None]) -> None:
        sequence = self._transfers.pop(task)
        error = None if task.cancelled() else task.exception()
        # A send is awaited by its gRPC handler, which passes an error on to the receiver. Nothing
        # awaits a fetch, so its sequence would wait for ever.
        if sequence.job.kv_source and (error or (sequence.awaiting_kv and not sequence.ended)):
            _log.error("Fetching KV failed", exc_info=error)
            cause = first_line(error) if error else "the fetch was cancelled"
            self.scheduler.end(sequence, EndReason.TRANSFER_FAILED, cause)
        self.scheduler.finish_transfer(sequence)
        self._wake()

    def _wake(self) -> None:
        self._has_work.set()
        self._has_report.set()
