"""Makes a CPU behave as a GPU does, for the code that the two share."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.runtime import Runtime
from phasesplit.kernels.cpu.backend import CpuKernels


class LateStream:
    """Does its work in order, but later and on another thread."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self._chance = random.Random(0)

    def submit(self, work):
        def later():
            time.sleep(self._chance.uniform(0, 0.002))
            work()

        return self._thread.submit(later)


class LateSignalStream(LateStream):
    """Does its work at once, and says so later."""

    def submit(self, work):
        work()
        return super().submit(lambda: None)

    def hold_until(self, event):
        self._thread.submit(event.wait)


class GpuLikeRuntime(Runtime):
    steps_in_flight = 2
    uses_graphs = True

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.compute, self.copy = LateSignalStream(), LateStream()
        self.staging_buffers = 2

    def host_buffer(self, size_bytes):
        return torch.full((size_bytes,), 0xFF, dtype=torch.uint8)


def gpu_like():
    return Backend(CpuKernels(torch.float32), GpuLikeRuntime())
