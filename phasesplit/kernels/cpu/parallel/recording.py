"""Records the launches of a forward pass once, and replays them for any batch that fits.

It is the CPU's counterpart of a CUDA graph. Activations have fixed buffers. What changes from step
to step, the number of rows and the batch's arrays, is patched into the launches before a replay.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from phasesplit.kernels.cpu.parallel import launch
from phasesplit.kernels.cpu.parallel.launch import LAUNCH_WORDS, Argument, Array, Grid
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.cpu.primitives import aligned_empty


class Recorder:
    """Collects launches instead of running them.

    `inputs` are the arrays that each replay replaces. A grid over any other array is assumed to be
    over activations, which have a whole number of rows for each token: one, or one for each of its
    experts. They are allocated for `max_tokens`, and the first input has a step's real count.
    """

    def __init__(self, inputs: Sequence[Array], max_tokens: int) -> None:
        self.inputs = inputs
        self._max_tokens = max_tokens
        self.launches: list[Array] = []
        self.scratch_floats = 0
        self.layer_ends: list[tuple[int, int]] = []
        """(layer, the number of launches after which that layer's KV is stored)."""
        self.patches: list[tuple[int, int, int]] = []
        """(word, source, factor). Source 2 * i is input i's address, and 2 * i + 1 its length."""
        self.keep_alive: list[object] = []
        """The memory that the launches point to."""
        self._input_indexes = {id(array): index for index, array in enumerate(inputs)}
        self._buffers: list[tuple[Array, weakref.ref[Array]]] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate activations, reusing a buffer that is no longer referenced if one fits."""
        for index, (buffer, user) in enumerate(self._buffers):
            if user() is None and (buffer.shape, buffer.dtype) == (shape, dtype):
                del self._buffers[index]
                break
        else:
            buffer = aligned_empty(shape, dtype)
        array = buffer.view()
        self._buffers.append((buffer, weakref.ref(array)))
        return array

    def add(self, function: Callable[..., None], grid: Grid, arguments: Sequence[Argument]) -> None:
        start, indexes = len(self.launches) * LAUNCH_WORDS, self._input_indexes
        self.launches.append(launch.encode(function, grid, arguments))
        self.scratch_floats = max(self.scratch_floats, grid.scratch_floats)
        factor = 1 if id(grid.over) in indexes else len(grid.over) // self._max_tokens
        self.patches.append((start + launch.ROWS, 2 * indexes.get(id(grid.over), 0) + 1, factor))
        for word, argument in launch.integer_words(arguments):
            if id(argument) in indexes:
                self.patches.append((start + word, 2 * indexes[id(argument)], 1))
            elif isinstance(argument, np.ndarray):
                self.keep_alive.append(
                    argument.view()
                )  # Keep a new view. Holding `argument` itself would stop `empty` from reusing it.

    def mark_layer_stored(self, layer: int) -> None:
        self.layer_ends.append((layer, len(self.launches)))


class Recording:
    def __init__(self, recorder: Recorder) -> None:
        self._launches = np.concatenate(recorder.launches)
        self._scratch_floats = recorder.scratch_floats
        self._layer_ends = recorder.layer_ends
        self._patched_words, self._sources, self._factors = np.array(recorder.patches).T.copy()
        self._keep_alive = recorder.keep_alive

    def replay(
        self,
        pool: ThreadPool,
        inputs: Sequence[Array],
        on_layer_stored: Callable[[int], None],
        layer_by_layer: bool,
    ) -> None:
        """Run the recorded launches on new inputs.

        With `layer_by_layer`, return to Python to report each layer as soon as its KV is stored.
        Otherwise make one native call, and report every layer after it.
        """
        values = np.array([(launch.address_of(array), len(array)) for array in inputs])
        self._launches.put(self._patched_words, values.take(self._sources) * self._factors)
        start = 0
        for layer, end in self._layer_ends if layer_by_layer else ():
            pool.run(self._launches[start:end], self._scratch_floats)
            on_layer_stored(layer)
            start = end
        pool.run(self._launches[start:], self._scratch_floats)
        for layer, _ in () if layer_by_layer else self._layer_ends:
            on_layer_stored(layer)
