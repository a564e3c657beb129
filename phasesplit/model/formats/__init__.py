"""Readers for the formats in which checkpoints are published, and quantization at load time."""

from pathlib import Path

from phasesplit.core.sharding import Shard
from phasesplit.model import source
from phasesplit.model.formats.quantized_checkpoint import open_safetensors
from phasesplit.model.weights import Weights


def open_weights(model: str, folder: Path, shard: Shard | None = None) -> Weights:
    """Download a model's weights if need be, and open them with their format's reader."""
    return open_safetensors(source.fetch_weights(model, folder), folder, shard)
