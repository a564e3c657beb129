"""Published models' configs, and variations on them for checking kernels at chosen shapes."""

from dataclasses import replace
from pathlib import Path

from phasesplit.model.layer_config import LayerConfig

CONFIGS = Path(__file__).parents[3] / "configs"


def reshaped(config, **changes):
    """Keep the first layer, and change fields of the model, its attention or its MLP by name."""

    def changed(part):
        return replace(part, **{name: changes.pop(name) for name in vars(part).keys() & changes})

    first = config.layer_configs[0]
    layer = LayerConfig(changed(first.attention), changed(first.mlp))
    return replace(config, layer_configs=(layer,), **changes)
