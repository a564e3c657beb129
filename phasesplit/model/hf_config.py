"""Reads config.json's settings, and refuses those that change the arithmetic and were not read.

Published configs carry many notes from training and export tools, so an unknown key is not an error
in itself. It is one if its name is about the forward pass and its value turns something on. So
implementing a setting takes only reading it, and a setting that a family gains later is refused.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError

_FORWARD_PASS_WORDS = frozenset(
    """
    act activation alibi attention attn bias clamp clip conv eps expert experts head heads
    intermediate kv layer layernorm layers logit logits mlp moe mrope multiplier norm qk qkv
    residual rope rotary router scalar scale scaling softcap softcapping sparse swiglu window
    """.split()  # noqa: SIM905
)
_TRAINING_AND_RUNTIME_WORDS = frozenset(
    {"aux", "dropout", "flash", "implementation", "init", "jitter", "loss", "pruned"}
)
_OTHER_ARCHITECTURES_KEYS = frozenset(
    {"activation_function", "layer_norm_eps", "layer_norm_epsilon"}
)
"""Left in by conversion scripts. No supported family reads them in transformers."""
_NEUTRAL_VALUES = {"is_causal": True, "partial_rotary_factor": 1}
"""Settings that are off at a value other than 0, false or null."""


class HfConfig(Mapping[str, Any]):
    """A config's settings over its family's defaults. It remembers which ones were read.

    An explicit null removes a default, as for Mistral's window.
    """

    def __init__(self, path: Path, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.path = path
        self._values = {k: value for k, value in {**defaults, **given}.items() if value is not None}
        self._unread = {name for name in given if name in self._values}

    def __getitem__(self, name: str) -> Any:
        self._unread.discard(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def size(self, name: str, default: int | None = None, maximum: int = 2**31) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 1 <= value <= maximum:
            raise StartupError(
                f"{self.path}: {name} must be a positive integer up to {maximum}, not {value!r}."
            )
        return value

    def factor(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise StartupError(f"{self.path}: {name} must be a positive number, not {value!r}.")
        return float(value)

    def require(self, name: str, *implemented: Any) -> None:
        """Refuse a setting that is given with any value but the implemented ones."""
        if (value := self.get(name, implemented[0])) not in implemented:
            raise StartupError(f"A model with {name} set to {value!r} is not supported.")

    def refuse_unread(self, without_effect: Collection[str]) -> None:
        for name in sorted(self._unread.difference(without_effect)):
            if _is_about_forward_pass(name):
                refuse_if_on(name, self._values[name])


def refuse_if_on(name: str, value: Any) -> None:
    """Refuse a setting that is not implemented, unless its value turns it off."""
    if value != _NEUTRAL_VALUES[name] if name in _NEUTRAL_VALUES else value:
        raise StartupError(
            f"A model with {name} set to {value!r} is not supported. If the setting has no effect "
            "on this model, serve a folder whose config.json leaves it out."
        )


def _is_about_forward_pass(name: str) -> bool:
    words = set(name.split("_"))
    is_note = name.startswith(("_", "output_")) or name in _OTHER_ARCHITECTURES_KEYS
    if is_note or words & _TRAINING_AND_RUNTIME_WORDS:
        return False
    return name in _NEUTRAL_VALUES or bool(words & _FORWARD_PASS_WORDS)
