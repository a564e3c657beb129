"""Converts the commands of one link to protobuf messages, and back.

The choices of a request have the same prompt, grammar and bias, which may be large. Such a value
crosses the link once: the worker stores it in a numbered slot, and later jobs only name the slot.
The encoder chooses the slots, so the decoder must see every message, in order.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sized
from dataclasses import fields
from typing import Any

from phasesplit.core import events
from phasesplit.core.images import Tile
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.shared_values import SharedBias, SharedPrompt
from phasesplit.core.step_cost import StepLimits
from phasesplit.v1 import inference_pb2, worker_pb2

LinkCommand = events.Job | events.Cancel | events.Release | StepLimits

NUM_SLOTS = 32
MIN_SHARED_LENGTH = 64
"""A value with fewer items is sent with every job, so that it does not evict a large one."""

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_OPTIONS = _SAMPLING_FIELDS - {"grammar", "prompt_logprobs"}
"""The sampling parameters that travel in the public API's `Options` message."""
_JOB_FIELDS = {field.name for field in fields(events.Job)} - {"attempt_id", "sampling"}
_SHAREABLE: dict[str, Callable[[worker_pb2.Job], Sized]] = {
    "prompt_ids": lambda job: SharedPrompt(job.prompt_ids),
    "tiles": lambda job: [_decode_tile(tile) for tile in job.tiles],
    "grammar": lambda job: job.grammar,
    "logit_bias": lambda job: SharedBias(job.options.logit_bias),
    "stop_token_ids": lambda job: frozenset(job.options.stop_token_ids),
}
"""The fields that may be in a slot, and how to read each from a message."""


class CommandEncoder:
    def __init__(self) -> None:
        self._slots: OrderedDict[tuple[str, int], tuple[int, Sized]] = OrderedDict()
        """Each slot's number and value, by field and `id(value)`, least recently used first.

        Comparing values would cost as much as sending them. Holding one keeps its id from reuse.
        """

    def encode(self, commands: Iterable[LinkCommand]) -> worker_pb2.Commands:
        message = worker_pb2.Commands()
        for command in commands:
            match command:
                case StepLimits():
                    message.commands.add(limits=worker_pb2.StepLimits(**command._asdict()))
                case events.Job():
                    job = self._encode_job(command)
                    message.commands.add(attempt_id=command.attempt_id, job=job)
                case events.Release():
                    message.commands.add(attempt_id=command.attempt_id, release=True)
                case events.Cancel():
                    message.commands.add(attempt_id=command.attempt_id, cancel=True)
        return message

    def _encode_job(self, job: events.Job) -> worker_pb2.Job:
        values = {name: getattr(job, name) for name in _JOB_FIELDS}
        values |= {name: getattr(job.sampling, name) for name in _SAMPLING_FIELDS}
        stores, loads = {}, {}
        for name in _SHAREABLE:
            if (key := (name, id(values[name]))) in self._slots:
                self._slots.move_to_end(key)
                loads[name], values[name] = self._slots[key][0], None
            elif len(values[name]) >= MIN_SHARED_LENGTH:
                stores[name] = self._free_slot()
                self._slots[key] = stores[name], values[name]
        options = inference_pb2.Options(**{name: values.pop(name) for name in _OPTIONS})
        values["tiles"] = map(_encode_tile, values["tiles"] or ())
        return worker_pb2.Job(options=options, store_in_slot=stores, load_from_slot=loads, **values)

    def _free_slot(self) -> int:
        if len(self._slots) < NUM_SLOTS:
            return len(self._slots)
        _, (slot, _) = self._slots.popitem(last=False)
        return slot


class CommandDecoder:
    def __init__(self) -> None:
        self._slots: dict[int, Sized] = {}

    def decode(self, message: worker_pb2.Command) -> LinkCommand:
        if message.HasField("limits"):
            return StepLimits._make(getattr(message.limits, name) for name in StepLimits._fields)
        if message.HasField("job"):
            return self._decode_job(message.attempt_id, message.job)
        return (events.Release if message.release else events.Cancel)(message.attempt_id)

    def _decode_job(self, attempt_id: int, job: worker_pb2.Job) -> events.Job:
        options = job.options
        values = {name: _field_or_none(job, name) for name in _JOB_FIELDS}
        values |= {name: _field_or_none(options, name) for name in _OPTIONS}
        values |= {name: read(job) for name, read in _SHAREABLE.items()}
        values |= {name: self._slots[slot] for name, slot in job.load_from_slot.items()}
        self._slots |= {slot: values[name] for name, slot in job.store_in_slot.items()}
        values["kv_follower_ports"] = tuple(job.kv_follower_ports)
        values["generated_ids"] = list(job.generated_ids)
        values["prompt_logprobs"] = _field_or_none(job, "prompt_logprobs")
        sampling = SamplingParams(**{name: values.pop(name) for name in _SAMPLING_FIELDS})
        return events.Job(attempt_id, sampling=sampling, **values)


def _field_or_none(message: Any, name: str) -> Any:
    """An `optional` field that is not set was None."""
    is_optional = message.DESCRIPTOR.fields_by_name[name].has_presence
    return None if is_optional and not message.HasField(name) else getattr(message, name)


def _encode_tile(tile: Tile) -> worker_pb2.Tile:
    digest, number, span, bidirectional = tile
    return worker_pb2.Tile(
        digest=digest, number=number, start=span.start, stop=span.stop, bidirectional=bidirectional
    )


def _decode_tile(tile: worker_pb2.Tile) -> Tile:
    return Tile(tile.digest, tile.number, range(tile.start, tile.stop), tile.bidirectional)
