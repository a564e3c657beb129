"""The JSON file that `phasesplit profile` writes. Its keys are the fields of `Profile`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field
from pydantic_core import to_json

from phasesplit.core.sharding import MAX_DEGREE
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit.model.config import MAX_LAYERS
from phasesplit_app.files.lines import text_lines
from phasesplit_app.files.saved import read_saved
from phasesplit_app.planner.hardware import GPU_LINK_BYTES_PER_S, MAX_KV_TOKENS, Hardware
from phasesplit_app.planner.step_times import Sample, StepTimeModel

FORMAT_VERSION = 1
_CPU_LINK_BYTES_PER_S = 1e9
"""The default KV bandwidth, roughly as measured between CPU workers."""

Count = Annotated[int, Field(ge=1, le=MAX_KV_TOKENS)]
Pairs = Annotated[float, Field(ge=0, le=1e18)]
Seconds = Annotated[float, Field(ge=1e-6, le=1e4)]
Windows = Annotated[
    tuple[Annotated[int, Field(ge=0, le=1 << 31)], ...], Field(min_length=1, max_length=MAX_LAYERS)
]
Steps = Annotated[list[tuple[Count, Pairs, Seconds]], Field(min_length=1)]


@dataclass(frozen=True)
class Profile:
    model: str
    hardware: str
    on_gpu: bool
    engine_flags: list[str]
    """Alternating flags and values that configure `serve`'s workers like the profiled one."""
    context_tokens: Count
    """The longest context that was timed."""
    max_model_len: Count
    step_tokens: Count
    kv_tokens: Count
    kv_token_bytes: Count
    prompt_steps: Steps
    """Prefill steps, each with the fields of a `Sample`."""
    stream_steps: Steps
    """Decode steps, likewise."""
    kv_windows: Windows = (0,)
    """Each layer group's sliding window, or 0 for full attention."""
    state_bytes: Annotated[int, Field(ge=0, le=1 << 40)] = 0
    """The size of one sequence's recurrent state."""
    max_sequences: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = MAX_SEQUENCES
    tensor_parallel: Annotated[int, Field(ge=1, le=MAX_DEGREE)] = 1

    def as_json(self) -> bytes:
        return to_json({"format_version": FORMAT_VERSION, **vars(self)})

    def as_hardware(self) -> Hardware:
        prefills, decodes = (map(Sample._make, s) for s in (self.prompt_steps, self.stream_steps))
        flags = dict(zip(self.engine_flags[::2], self.engine_flags[1::2], strict=False))
        threads = flags.get("--threads", "")
        threads_per_rank = max(1, int(threads[:6])) if threads.isdecimal() else 1
        return Hardware(
            self.hardware,
            self.model,
            StepTimeModel(prefills, decodes, overlaps_launch=self.on_gpu),
            self.context_tokens,
            self.step_tokens,
            self.kv_tokens,
            self.kv_token_bytes,
            GPU_LINK_BYTES_PER_S * self.tensor_parallel if self.on_gpu else _CPU_LINK_BYTES_PER_S,
            price_per_hour=self.tensor_parallel,
            tensor_parallel=self.tensor_parallel,
            max_model_len=self.max_model_len,
            serve_model=self.model,
            engine_flags=flags,
            kv_windows=tuple(sorted(self.kv_windows)),
            state_bytes=self.state_bytes,
            max_sequences=self.max_sequences,
            cpu_threads=0 if self.on_gpu else threads_per_rank * self.tensor_parallel,
        )


def is_profile(path: Path) -> bool:
    return next(filter(str.strip, text_lines(path)), "").lstrip().startswith("{")


def read_profile(path: Path) -> Profile:
    expected = "from `phasesplit profile`, nor a CSV of timings"
    return read_saved(path, Profile, FORMAT_VERSION, "prompt_steps", expected)
