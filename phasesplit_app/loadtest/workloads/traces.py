"""Reads a workload from a trace of lengths, or from a file of real prompts."""

import itertools
import re
import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from phasesplit_app.files.lines import FileError
from phasesplit_app.files.tables import TableRow, read_rows
from phasesplit_app.files.times import seconds_from_start
from phasesplit_app.loadtest.workloads.workload import (
    MAX_REQUESTS,
    MAX_TOKENS,
    RequestSpec,
    Workload,
)

MOONCAKE_BLOCK_TOKENS = 512

_PROMPT_LENGTH = ("ContextTokens", "input_length", "prompt_tokens")
_OUTPUT_LENGTH = ("GeneratedTokens", "output_length", "output_tokens", "max_tokens")
_PROMPT = ("prompt", "messages", "conversations")
_TIME = ("timestamp", "arrival_s")
_ROLES = {"human": "user", "gpt": "assistant"}
_CHARACTERS_PER_TOKEN = 4
_HASH_ID = re.compile(r"-?\d{1,40}")


def read_trace(path: Path, requests: int | None, default_output_tokens: int) -> Workload:
    """Read the first `requests` rows, or all of them if it is None.

    `default_output_tokens` applies to real prompts whose rows give no output length.
    """
    items: list[RequestSpec] = []
    times: list[tuple[int, str]] = []
    unit_s, untimed = None, None
    rows = read_rows(path, (*_PROMPT_LENGTH, *_OUTPUT_LENGTH, *_PROMPT, *_TIME))
    for row in itertools.islice(rows, requests):
        if len(items) == MAX_REQUESTS:
            raise row.error(f"a test takes {MAX_REQUESTS:,} requests at most. Pass --requests.")
        if time_name := row.find(_TIME):
            times.append((row.line, str(row[time_name]).strip()))
            unit_s = unit_s or _time_unit_s(row)
        else:
            untimed = untimed or row
        if times and untimed:
            raise untimed.error("it has no timestamp, and other rows have one.")
        has_prompt = row.find(_PROMPT)
        items.append(_from_prompt(row, default_output_tokens) if has_prompt else _from_lengths(row))
    if not items:
        raise FileError(path, None, "it holds no request.")
    if times:
        timed = zip(items, seconds_from_start(path, times, unit_s), strict=True)
        in_order = sorted(timed, key=lambda pair: pair[1])
        items = [replace(item, arrival_s=arrival_s) for item, arrival_s in in_order]
    return Workload(path.name, items, MOONCAKE_BLOCK_TOKENS)


def _time_unit_s(row: TableRow) -> float | None:
    """Return the unit of a numeric time: ms in Mooncake's traces, None in Azure's (dates)."""
    if not row.find(["timestamp"]):
        return 1
    return None if row.find(["ContextTokens"]) else 1e-3 if row.find(["input_length"]) else 1


def _from_lengths(row: TableRow) -> RequestSpec:
    prompt_tokens = row.count(row.require((*_PROMPT_LENGTH, *_PROMPT)), MAX_TOKENS)
    output_tokens = row.count(row.require(_OUTPUT_LENGTH), MAX_TOKENS)
    blocks = row["hash_ids"] if row.find(["hash_ids"]) else []
    if isinstance(blocks, str):  # In a CSV, the list is one cell of text.
        blocks = re.findall(r"[^][,;\s]+", blocks)
    ids = [str(block).removesuffix(".0") for block in blocks] if isinstance(blocks, list) else [""]
    if not all(map(_HASH_ID.fullmatch, ids)):
        raise row.error(f"hash_ids is {reprlib.repr(row['hash_ids'])}, not a list of numbers.")
    return RequestSpec(prompt_tokens, output_tokens, prefix_blocks=tuple(map(int, ids)))


def _from_prompt(row: TableRow, output_tokens: int) -> RequestSpec:
    """If a conversation ends with the assistant's turn, that turn sets the output length."""
    name = row.require(_PROMPT)
    prompt = row[name]
    if name == "prompt" and isinstance(prompt, str):
        characters = len(prompt)
    else:
        turns = prompt if isinstance(prompt, list) and prompt else [prompt]
        prompt = [_message(row, name, turn) for turn in turns]
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            output_tokens = _estimated_tokens(len(prompt.pop()["content"]))
        characters = sum(len(turn["content"]) for turn in prompt)
    if length := row.find(_OUTPUT_LENGTH):
        output_tokens = row.count(length, MAX_TOKENS)
    return RequestSpec(_estimated_tokens(characters), output_tokens, prompt=prompt)


def _message(row: TableRow, name: str, turn: Any) -> dict[str, str]:
    match {str(key).lower(): value for key, value in turn.items()} if type(turn) is dict else None:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            role = role.strip().lower()
            return {"role": _ROLES.get(role, role), "content": text}
    expected = "a list of messages, each with a role and text content"
    raise row.error(f"{name} has {reprlib.repr(turn)}. It must be {expected}.")


def _estimated_tokens(characters: int) -> int:
    return max(1, characters // _CHARACTERS_PER_TOKEN)
