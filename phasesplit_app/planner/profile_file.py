"""The file that `phasesplit profile` writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from phasesplit_app.files.lines import FileError, text_lines
from phasesplit_app.planner.hardware import MAX_KV_TOKENS, Hardware
from phasesplit_app.planner.step_times import Sample, StepTimeModel

FORMAT_VERSION = 1
# About what a hand-off was measured at between CPUs, and the goal between GPUs.
_CPU_LINK_BYTES_PER_S, _GPU_LINK_BYTES_PER_S = 1e9, 4e9

Count = Annotated[int, Field(ge=1, le=MAX_KV_TOKENS)]
Pairs = Annotated[float, Field(ge=0, le=1e18)]
Seconds = Annotated[float, Field(ge=1e-6, le=1e4)]
Steps = Annotated[list[tuple[Count, Pairs, Seconds]], Field(min_length=1)]


@dataclass(frozen=True)
class Profile:
    model: str
    hardware: str
    on_gpu: bool
    engine_flags: list[str]
    """Names and values in turn, that make `serve`'s workers like the one that was measured."""
    context_tokens: Count
    """The longest that was measured."""
    max_model_len: Count
    step_tokens: Count
    kv_tokens: Count
    kv_token_bytes: Count
    prompt_steps: Steps
    """Each is a `Sample`."""
    stream_steps: Steps

    def as_json(self) -> bytes:
        return to_json({"format_version": FORMAT_VERSION, **vars(self)})

    def as_hardware(self) -> Hardware:
        return Hardware(
            self.hardware,
            self.model,
            StepTimeModel(
                map(Sample._make, self.prompt_steps), map(Sample._make, self.stream_steps)
            ),
            self.context_tokens,
            self.step_tokens,
            self.kv_tokens,
            self.kv_token_bytes,
            _GPU_LINK_BYTES_PER_S if self.on_gpu else _CPU_LINK_BYTES_PER_S,
            price_per_hour=1,
            max_model_len=self.max_model_len,
            serve_model=self.model,
            engine_flags=dict(zip(self.engine_flags[::2], self.engine_flags[1::2], strict=False)),
        )


def is_profile(path: Path) -> bool:
    return next(filter(str.strip, text_lines(path)), "").lstrip().startswith("{")


def read_profile(path: Path) -> Profile:
    try:
        saved = from_json("".join(text_lines(path)))
    except ValueError as error:
        raise FileError(path, None, f"it is not JSON: {error}.") from None
    if "format_version" not in saved or "prompt_steps" not in saved:
        raise FileError(path, None, "it is not from `phasesplit profile`, nor a CSV of timings.")
    if (version := saved["format_version"]) != FORMAT_VERSION:
        problem = f"its format_version is {repr(version)[:20]}, and this release reads 1. Upgrade."
        raise FileError(path, None, problem)
    try:
        return TypeAdapter(Profile).validate_python(saved)
    except ValidationError as error:
        first = error.errors()[0]
        raise FileError(
            path, None, f"{'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
