"""A model's fingerprint: what two workers must have in common for one to use the other's KV."""

import hashlib
import json
from collections.abc import Mapping

Fingerprint = Mapping[str, str]


def digest(fingerprint: Fingerprint) -> str:
    return hashlib.sha256(json.dumps(sorted(fingerprint.items())).encode()).hexdigest()[:16]


def differences(expected: Fingerprint, actual: Fingerprint) -> str:
    """Name each field of `expected` that `actual` does not match. Empty if there is none."""
    return "; ".join(
        f"{name} is {actual.get(name)}, not {value}"
        for name, value in sorted(expected.items())
        if actual.get(name) != value
    )
