"""Workloads with the lengths of the Azure LLM inference traces of 2023.

The tables are quantiles of AzureLLMInferenceTrace_code.csv and _conv.csv, from
github.com/Azure/AzurePublicDataset (CC BY 4.0; Patel et al., "Splitwise", ISCA 2024). Prompts and
outputs are drawn independently, since their correlation there is only 0.00 and -0.11.
"""

import random
from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload


class Preset(StrEnum):
    CODING = "coding"
    CONVERSATION = "conversation"


_PERCENTS = (0, 1, *range(5, 100, 5), 98, 99, 99.9, 100)
# fmt: off
_PROMPT_TOKENS = {
    Preset.CODING: (
        3, 17, 75, 147, 232, 386, 578, 770, 938, 1075, 1261, 1469, 1690,
        1909, 2164, 2433, 2745, 3192, 3919, 5186, 7302, 7436, 7436, 7437, 7437,
    ),
    Preset.CONVERSATION: (
        2, 29, 181, 207, 372, 387, 396, 403, 414, 703, 984, 1020, 1045,
        1071, 1097, 1130, 1189, 1315, 1876, 2734, 4083, 4098, 4142, 6212, 14050,
    ),
}
_OUTPUT_TOKENS = {
    Preset.CODING: (
        6, 6, 6, 7, 7, 8, 9, 9, 10, 11, 12, 13, 14,
        16, 18, 20, 24, 29, 39, 55, 90, 172, 252, 824, 1899,
    ),
    Preset.CONVERSATION: (
        7, 16, 41, 54, 67, 77, 85, 91, 96, 103, 113, 129, 151,
        177, 217, 384, 395, 400, 411, 424, 451, 540, 601, 954, 1000,
    ),
}
# fmt: on


def preset_workload(preset: Preset, requests: int, seed: int) -> Workload:
    generator = random.Random(f"lengths {seed}")

    def draw(quantiles: Sequence[int]) -> list[int]:
        # Shuffle evenly spaced quantiles, so that even a short test covers the distribution.
        percents = (np.arange(requests) + 0.5) * 100 / requests
        lengths = [round(length) for length in np.interp(percents, _PERCENTS, quantiles).tolist()]
        return generator.sample(lengths, requests)

    items = list(map(RequestSpec, draw(_PROMPT_TOKENS[preset]), draw(_OUTPUT_TOKENS[preset])))
    return Workload(f"the {preset} preset", items)
