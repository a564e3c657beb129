"""Readers for the formats in which checkpoints are published, and quantization at load time."""

from pathlib import Path
from typing import TYPE_CHECKING

from phasesplit.core.sharding import Shard
from phasesplit.model import source

if TYPE_CHECKING:
    from phasesplit.model.weights import Weights


def open_weights(model: str, folder: Path, shard: Shard | None = None) -> "Weights":
    """Download a model's weights if need be, and open them with their format's reader."""
    # The readers import torch, and the router imports this package for a GGUF file's metadata.
    files = source.fetch_weights(model, folder)
    if files == [folder / source.GGUF_LINK]:
        from phasesplit.model.config import read_config
        from phasesplit.model.formats.gguf.weights import GgufWeights

        return GgufWeights(files[0].resolve(), read_config(folder).head_size, shard)
    from phasesplit.model.formats.quantized_checkpoint import open_safetensors

    return open_safetensors(files, folder, shard)
