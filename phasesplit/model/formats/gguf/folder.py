"""Converts a GGUF file's metadata, once, into a small model folder in the cache.

It has config.json, generation_config.json, the tokenizer's files and a link to the GGUF file.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from phasesplit.core.errors import StartupError, first_line
from phasesplit.core.host.machine import cache_folder
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.model.formats.gguf.architectures import convert_config
from phasesplit.model.formats.gguf.header import Header, damaged, read_header
from phasesplit.model.formats.gguf.tokenizer import convert_tokenizer
from phasesplit.model.source import GGUF_LINK

_SAMPLING_DEFAULTS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_folder(file: Path) -> Path:
    """Return the file's folder, writing it if need be. Several processes may call this at once."""
    folder = cache_folder("gguf") / _cache_key(file)
    if folder.exists():
        return folder
    header = read_header(file)
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            _write(header, draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # Otherwise another process finished first.
            raise StartupError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _cache_key(file: Path) -> str:
    """Changes with the file, and with the code that converts it."""
    status = file.stat()
    key = xxhash.xxh3_64(f"{status.st_size} {status.st_mtime_ns} ".encode() + bytes(file.resolve()))
    for module in sorted(Path(__file__).parent.glob("*.py")):
        key.update(module.read_bytes())
    return key.hexdigest()


def _write(header: Header, folder: Path) -> None:
    try:
        files = _convert(header)
    except StartupError:
        raise
    except Exception as error:  # A value of the wrong type. tokenizers raises even this class.
        raise damaged(header.path, f"its metadata is not valid ({first_line(error)})") from None
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")
    (folder / GGUF_LINK).symlink_to(header.path.resolve())
    try:
        read_config(folder)
        read_generation_defaults(folder)
    except StartupError as error:  # Name the user's file, and not one that they have never seen.
        message = str(error)
        for name in files:
            message = message.replace(str(folder / name), str(header.path))
        raise StartupError(message) from None


def _convert(header: Header) -> dict[str, str]:
    """Return the content of each of the folder's files."""
    config = convert_config(header)
    generation: dict[str, Any] = {
        option: header.metadata[key]
        for name, option in _SAMPLING_DEFAULTS.items()
        if (key := f"general.sampling.{name}") in header.metadata
    }
    files = {"config.json": json.dumps(config, indent=2)}
    if converted := convert_tokenizer(header):
        generation["eos_token_id"] = converted.eos_token_ids
        files["tokenizer.json"] = converted.tokenizer.to_str()
        files["tokenizer_config.json"] = json.dumps(converted.config, indent=2)
    return files | {"generation_config.json": json.dumps(generation, indent=2)}
