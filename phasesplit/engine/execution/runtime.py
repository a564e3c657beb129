"""How work is ordered on a device: streams, events, pinned memory and graphs.

The engine uses only this interface, so its overlap, padding and staging also run on a CPU.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from phasesplit.core.host.topology import free_memory_bytes
from phasesplit.kv_transfer.frames import FRAME_BYTES, MAX_FRAME_BYTES

Work = Callable[[], object]
OnLayersStored = Callable[[int], None]
"""Called with a layer, once the work that stores its KV and all earlier layers' is queued."""
Forward = Callable[[OnLayersStored], None]

_CPU = torch.device("cpu")
_STAGING_BUFFERS = 4
# The CUDA context, and the code of cuBLAS and the kernels, which torch's allocator does not count.
_CUDA_CONTEXT_BYTES = 1 << 30
# For graphs, the staging ring and fragmentation.
_CUDA_MARGIN_SHARE = 0.06


class DeviceStream(Protocol):
    """An in-order queue of work on a device, such as a CUDA stream."""

    def submit(self, work: Work) -> Future[None]:
        """Have `work` queue its operations. The future ends when the device has done them."""


class _SynchronousStream:
    def submit(self, work: Work) -> Future[None]:
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._waiter = ThreadPoolExecutor(1, "cuda-events", torch.cuda.set_device, (stream.device,))

    def submit(self, work: Work) -> Future[None]:
        # Each thread starts on GPU 0, and would take memory there for a context.
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            work()
        # A blocking event sleeps where the default would spin. Both release the GIL.
        event = torch.cuda.Event(blocking=True)
        event.record(self._stream)
        return self._waiter.submit(event.synchronize)


class Runtime:
    """The runtime of a CPU, where every operation is synchronous. `CudaRuntime` overrides it."""

    steps_in_flight = 1
    """With 2, a step is launched before the previous step's tokens are read."""
    frame_bytes = FRAME_BYTES
    uses_graphs = False
    default_step_tokens = 512

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sampling_device = _CPU
        self.staging_buffers = 0 if device == _CPU else _STAGING_BUFFERS
        """The KV frames that can be on their way between the device and the host at once."""
        self.compute: DeviceStream = _SynchronousStream()
        self.copy: DeviceStream = _SynchronousStream()
        self.vision: DeviceStream = _SynchronousStream()

    def host_buffer(self, size_bytes: int) -> torch.Tensor:
        """Allocate bytes on the host that the device can copy to and from at full speed."""
        return torch.empty(size_bytes, dtype=torch.uint8)

    def capture(self, forward: Forward) -> Forward:
        """Return a quicker way to repeat a forward pass that always uses the same buffers."""
        return forward

    def free_bytes(self, share: float) -> int:
        """What is left for the KV pool of a worker that may use this share of the memory."""
        return int(free_memory_bytes() * share)


class CudaRuntime(Runtime):
    steps_in_flight = 2
    frame_bytes = MAX_FRAME_BYTES  # Each frame also costs launches and hand-overs between threads.
    default_step_tokens = 2048

    def __init__(self, device: torch.device, graphs: bool) -> None:
        self.device = self.sampling_device = device
        self.uses_graphs = graphs
        self.staging_buffers = _STAGING_BUFFERS
        self.compute = _CudaStream(torch.cuda.default_stream(device))
        # torch's own streams never wait for the default one. The priority lets a small copy
        # kernel in between the blocks of a long product.
        self.copy = _CudaStream(torch.cuda.Stream(device, priority=-1))
        # On the compute stream, every step would queue behind the image that is being encoded.
        self.vision = _CudaStream(torch.cuda.Stream(device))
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(device)

    def host_buffer(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def capture(self, forward: Forward) -> Forward:
        """Each call of the callback ends one graph and begins the next."""
        graphs: list[torch.cuda.CUDAGraph] = []
        layers: list[int] = []

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # All graphs share memory: one step runs at a time, and leaves no result in it.
            graphs[-1].capture_begin(self._graph_memory, capture_error_mode="thread_local")

        def next_graph(layer: int) -> None:
            graphs[-1].capture_end()
            layers.append(layer)
            begin_graph()

        def replay(on_layers_stored: OnLayersStored) -> None:
            for graph, layer in zip(graphs, layers, strict=False):
                graph.replay()
                on_layers_stored(layer)
            graphs[-1].replay()

        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._capture_stream):
            # Compiling a kernel and setting up cuBLAS cannot be captured, so run it once first.
            forward(lambda layer: None)
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # Graphs cannot use the memory that eager runs left cached.
            begin_graph()
            try:
                forward(next_graph)
            finally:
                graphs[-1].capture_end()
        return replay

    def free_bytes(self, share: float) -> int:
        # The allocator still holds the warm-up's peak, so a step's needs count as used.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        own_bytes = torch.cuda.memory_reserved(self.device) + _CUDA_CONTEXT_BYTES
        allowed_bytes = total_bytes * share
        left_bytes = min(free_bytes, allowed_bytes - own_bytes) - allowed_bytes * _CUDA_MARGIN_SHARE
        return max(0, int(left_bytes))


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it. CUDA promises that only from pinned memory."""
    tensor = torch.from_numpy(array)
    if device == _CPU:
        return tensor
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
