"""What a follower does when rank 0 tells it to. Each public method is one command."""

from collections.abc import Sequence
from pathlib import Path

from phasesplit.core.host.machine import keep_freed_memory
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.settings import EngineSettings
from phasesplit.engine.startup.rank import MakeBackend, Rank
from phasesplit.engine.startup.warm_up import fill_with_noise


class Follower:
    """One rank after the first. A command that returns something other than None is answered."""

    def __init__(self, index: int, shared_memory: int) -> None:
        self._index, self._shared_memory = index, shared_memory

    def ping(self) -> bool:
        return True

    def open(
        self, folder: Path, settings: EngineSettings, make_backend: MakeBackend | None
    ) -> bool:
        self._rank = Rank(folder, settings, self._index, make_backend)
        return True

    def connect(self) -> bool:
        self._rank.connect(self._shared_memory)
        return True

    def load(self, threads: int) -> int:
        """Return this rank's part of the weights' digest."""
        with self._rank.explaining_out_of_memory():
            self._rank.load(threads)
        keep_freed_memory()
        return self._rank.weights.digest()

    def free_bytes(self) -> int:
        return self._rank.free_bytes()

    def use_threads(self, threads: int) -> None:
        self._rank.backend.kernels.use_threads(threads)

    def new_runner(self, blocks: int, state_slots: int) -> bool:
        rank = self._rank
        layout = rank.layout_of(self._index)
        with rank.explaining_out_of_memory():
            self.runner = ModelRunner(rank.decoder, rank.backend, layout, blocks, state_slots)
        return True

    def capture_graphs(self, step_tokens: int) -> None:
        with self._rank.explaining_out_of_memory():
            self.runner.capture_graphs(step_tokens)

    def fill_with_noise(self, blocks: int) -> None:
        fill_with_noise(self.runner, blocks)

    def forward(self, chunks: Sequence[ChunkInput]) -> None:
        self._forward, _ = self.runner.launch_forward(chunks, lambda layer: None)

    def logits(self, rows: Sequence[int]) -> None:
        """Take part in computing the logits of these rows of the last forward pass."""
        self.runner.runtime.compute.submit(lambda: self.runner.logits(self._forward.hidden, rows))
