"""Finds a model's files: in a folder, or in the Hugging Face cache after one download."""

import json
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError, first_line

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = [
    *TOKENIZER_FILES,
    WEIGHTS_INDEX_FILE,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
]


def is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def locate(model: str) -> Path:
    """Return a folder with the model's config and tokenizer, but perhaps not yet its weights."""
    if not is_path(model):
        return _download(model, _SMALL_FILES)
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise StartupError(f"{model} is not a folder. Give the folder that holds config.json.")
    return folder.resolve()


def pinned(model: str) -> str:
    """Name a hub model by its commit, so that a node which joins later gets the same one."""
    return model if is_path(model) else f"{model.partition('@')[0]}@{locate(model).name}"


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """Return the weights files of a located model, downloading those that the cache lacks."""
    index = folder / WEIGHTS_INDEX_FILE
    if index.exists():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    else:
        names = [WEIGHTS_FILE]
    files = [folder / name for name in names]
    if not all(map(Path.exists, files)) and not is_path(model):
        # The snapshot's folder is named after its commit, so weights and config belong together.
        _download(model, names, revision=folder.name)
    for file in files:
        if not file.exists():
            raise StartupError(
                f"{model} has no {file.name}. Weights must be safetensors files; "
                "to run on random weights, pass --load-format dummy."
            )
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _download(model: str, names: list[str], revision: str | None = None) -> Path:
    # Imported here so that a worker given a folder never pays for it.
    from huggingface_hub import close_session, errors, snapshot_download

    model, _, named_revision = model.partition("@")
    revision = revision or named_revision or None
    try:
        return Path(snapshot_download(model, allow_patterns=names, revision=revision))
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded from the Hugging Face hub. "
            f"Check the name and the network, and set HF_TOKEN if it is private. "
            f"({first_line(error)})"
        ) from None
    finally:
        close_session()  # Or the connection to the hub would stay open for as long as we serve.
