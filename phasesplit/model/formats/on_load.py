from phasesplit.model.weights import Weights


def quantize_on_load(weights: Weights, method: str) -> Weights:
    """`method` is a value of --quantization other than none."""
    raise NotImplementedError
