"""Reads a workload from a trace of lengths, or from a file of real prompts."""

import re
import reprlib
from dataclasses import replace
from pathlib import Path

from phasesplit_app.files.lines import FileError
from phasesplit_app.files.tables import TableRow, plain_keys, read_rows
from phasesplit_app.files.times import seconds_from_start
from phasesplit_app.loadtest.workloads.trace_prompts import (
    PROMPT_NAMES,
    UnusableRow,
    prompt_request,
)
from phasesplit_app.loadtest.workloads.workload import (
    MAX_REQUESTS,
    MAX_TOKENS,
    RequestSpec,
    Workload,
)

MOONCAKE_BLOCK_TOKENS = 512

_PROMPT_LENGTH = ("ContextTokens", "input_length", "prompt_tokens", "Request tokens")
_OUTPUT_LENGTH = (
    "GeneratedTokens",
    "output_length",
    "output_tokens",
    "Response tokens",
    "max_completion_tokens",
    "max_tokens",
)
_TIME = ("timestamp", "arrival_s")
_HASH_ID = re.compile(r"-?\d{1,40}")


def read_trace(path: Path, requests: int | None, default_output_tokens: int) -> Workload:
    """Read the first `requests` usable rows or, if it is None, as many as a test can take.

    `default_output_tokens` applies to real prompts whose rows give no output length.
    """
    items: list[RequestSpec] = []
    times: list[tuple[int, str]] = []
    unit_s, untimed, first_unusable, unusable_rows = None, None, None, 0
    for row in read_rows(path, (*_PROMPT_LENGTH, *_OUTPUT_LENGTH, *PROMPT_NAMES, *_TIME)):
        try:
            items.append(_request(row, default_output_tokens))
        except UnusableRow as reason:
            first_unusable = first_unusable or row.error(f"{reason}, and no other row is usable.")
            unusable_rows += 1
            continue
        if time_name := row.find(_TIME):
            times.append((row.line, str(row[time_name]).strip()))
            unit_s = unit_s or _time_unit_s(row)
        else:
            untimed = untimed or row
        if times and untimed:
            raise untimed.error("it has no timestamp, and other rows have one.")
        if len(items) == (requests or MAX_REQUESTS):
            break
    if not items:
        raise first_unusable or FileError(path, None, "it holds no request.")
    if times:
        timed = zip(items, seconds_from_start(path, times, unit_s), strict=True)
        in_order = sorted(timed, key=lambda pair: pair[1])
        items = [replace(item, arrival_s=arrival_s) for item, arrival_s in in_order]
    name = path.name + f", up to the limit of {MAX_REQUESTS:,}" * (len(items) == MAX_REQUESTS)
    name += f", without {unusable_rows:,} unusable row{'s' * (unusable_rows > 1)}" * bool(
        unusable_rows
    )
    return Workload(name, items, MOONCAKE_BLOCK_TOKENS, unusable_rows=unusable_rows)


def _time_unit_s(row: TableRow) -> float | None:
    """Return the unit of a numeric time: ms in Mooncake's traces, None in Azure's (dates)."""
    if not row.find(["timestamp"]):
        return 1
    return None if row.find(["ContextTokens"]) else 1e-3 if row.find(["input_length"]) else 1


def _request(row: TableRow, default_output_tokens: int) -> RequestSpec:
    if isinstance(body := row.values.get("body"), dict):  # A line of an OpenAI batch file.
        row = replace(row, values=plain_keys(body))
    has_prompt_column = not row.values.keys().isdisjoint(PROMPT_NAMES)
    if not (row.find(PROMPT_NAMES) if row.find(_PROMPT_LENGTH) else has_prompt_column):
        return _from_lengths(row)
    item = prompt_request(row, default_output_tokens)
    name = row.find(_OUTPUT_LENGTH)
    return replace(item, output_tokens=_length(row, name)) if name else item


def _length(row: TableRow, name: str) -> int:
    if tokens := row.count(name, MAX_TOKENS, lowest=0):
        return tokens
    raise UnusableRow(f"{name} is 0")  # Traces record a failed request like this.


def _from_lengths(row: TableRow) -> RequestSpec:
    prompt_tokens = _length(row, row.require((*_PROMPT_LENGTH, *PROMPT_NAMES)))
    output_tokens = _length(row, row.require(_OUTPUT_LENGTH))
    blocks = row["hash_ids"] if row.find(["hash_ids"]) else []
    if isinstance(blocks, str):  # In a CSV, the list is one cell of text.
        blocks = re.findall(r"[^][,;\s]+", blocks)
    ids = [str(block).removesuffix(".0") for block in blocks] if isinstance(blocks, list) else [""]
    if not all(map(_HASH_ID.fullmatch, ids)):
        raise row.error(f"hash_ids is {reprlib.repr(row['hash_ids'])}, not a list of numbers.")
    return RequestSpec(prompt_tokens, output_tokens, prefix_blocks=tuple(map(int, ids)))
