"""Published models' configs, and variations on them for checking kernels at chosen shapes."""

from dataclasses import replace
from pathlib import Path

CONFIGS = Path(__file__).parents[3] / "configs"


def reshaped(config, layer=0, **changes):
    """Keep one layer, and change fields of the model, its attention or its MLP by name."""

    def changed(part):
        return replace(part, **{name: changes.pop(name) for name in vars(part).keys() & changes})

    kept = config.layer_configs[layer]
    kept = replace(kept, attention=changed(kept.attention), mlp=changed(kept.mlp))
    return replace(config, layer_configs=(kept,), **changes)
