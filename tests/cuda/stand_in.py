"""A stand-in for `torch.cuda`, on which the real `CudaRuntime` runs with CPU tensors.

Operations run at once, but they are reported to torch's CUDA sanitizer, which finds any two
accesses from different streams that no event orders. A graph records the calls made during its
capture, and replays them with the same arguments and without the Python code between them.
"""

import threading
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.cuda._sanitizer import EventHandler, zip_arguments
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from phasesplit.engine.execution import runtime

CPU = torch.device("cpu")


class Stream:
    def __init__(self, device=CPU, priority=0):
        self.device = device


_HOST = Stream()


class _ThreadState(threading.local):
    stream = None
    graph = None
    """The graph that this thread is capturing."""


class StandInCuda:
    def __init__(self, monkeypatch):
        self.races = []
        self.lag_s = 0
        """How long the device takes to reach an event. Once a race is found, it takes no time."""
        self.replays = 0
        self.streams_by_operation = defaultdict(set)
        self._found_race = threading.Event()
        self._sanitizer, self._lock, self._thread = EventHandler(), threading.Lock(), _ThreadState()
        self._sanitizer._handle_stream_creation(_HOST)
        self.Stream = self.default_stream = Stream
        self.set_device = self.empty_cache = self.graph_pool_handle = lambda *_: None
        self.mem_get_info = lambda device: (1 << 33, 1 << 33)
        self.memory_reserved = lambda device: 0

        def empty(*size, pin_memory=False, **options):
            return torch.empty(*size, **options)

        stand_in = SimpleNamespace(**vars(torch) | {"cuda": self, "empty": empty})
        monkeypatch.setattr(runtime, "torch", stand_in)
        # The host may write to the array that it gets from `numpy`.
        for name, is_write in (("tolist", False), ("numpy", True)):
            monkeypatch.setattr(torch.Tensor, name, self._host_access(name, is_write))

    @contextmanager
    def stream(self, stream):
        outer, self._thread.stream = self._thread.stream, stream
        try:
            with nullcontext() if outer else _Operations(self):
                yield
        finally:
            self._thread.stream = outer

    def synchronize(self, device):
        with self._lock:
            for stream in list(self._sanitizer.syncs.current_sync_states):
                self._sanitizer._handle_stream_synchronization(stream)

    def Event(self, blocking):
        event = object()

        def record(stream):
            with self._lock:
                self._sanitizer._handle_event_record(event, stream)

        def synchronize():
            self._found_race.wait(self.lag_s)
            with self._lock:
                self._sanitizer._handle_event_synchronization(event)

        return SimpleNamespace(record=record, synchronize=synchronize)

    def CUDAGraph(self):
        calls = []

        def capture_begin(pool, capture_error_mode):
            assert self._thread.graph is None, "another capture has not ended"
            self._thread.graph = calls

        def capture_end():
            assert self._thread.graph is calls
            self._thread.graph = None

        def replay():
            self.replays += 1
            for call in calls:
                call()

        return SimpleNamespace(capture_begin=capture_begin, capture_end=capture_end, replay=replay)

    def launch(self, name, work, arguments=(), written=(), regions=lambda: ((), ())):
        """Run `work` as one kernel on the current stream, and record it if a graph is capturing.

        `arguments` are the tensors that it uses, and `written` those that it changes. `regions`
        names what it reads and writes of a tensor that streams share, such as the KV cache.
        """
        with _disable_current_modes():
            result = work()
            reads, writes = regions()
        outputs = _tensors(result)
        is_view = not written and outputs and _storages(outputs) <= _storages(arguments)
        if is_view:
            return result
        if self._thread.graph is not None:

            def work_into_outputs():
                for output, new in zip(outputs, _tensors(work()), strict=True):
                    output.copy_(new)

            replayed = (name, work_into_outputs, arguments, [*written, *outputs], regions)
            self._thread.graph.append(lambda: self.launch(*replayed))
        elif stream := self._thread.stream:
            writes = {*writes, *_storages([*written, *outputs])}
            self._report(stream, name, {*reads, *_storages(arguments)} - writes, writes)
        return result

    def _report(self, stream, name, reads, writes):
        with self._lock:
            self.streams_by_operation[name].add(stream)
            launch = self._sanitizer._handle_kernel_launch
            self.races += launch(stream, reads, writes, set(), name, defaultdict(list))
            if stream is _HOST:  # What the host does is over before it queues anything else.
                self._sanitizer._handle_stream_synchronization(_HOST)
        if self.races:
            self._found_race.set()

    def _host_access(self, name, is_write):
        method = getattr(torch.Tensor, name)

        def access(tensor):
            storages = _storages([tensor])
            if not self._thread.stream:
                self._report(_HOST, name, *((set(), storages) if is_write else (storages, set())))
            return method(tensor)

        return access


class _Operations(TorchDispatchMode):
    """Makes each torch operation a launch."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        named = zip_arguments(function._schema, arguments, options)
        written = [value for each, value in named if each.alias_info and each.alias_info.is_write]
        used = _tensors((arguments, options))
        return self._cuda.launch(
            function.name(), lambda: function(*arguments, **options), used, _tensors(written)
        )


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _storages(tensors):
    """Weak references, since an address could be reused by a later tensor on another stream."""
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}
