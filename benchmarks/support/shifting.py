"""A workload that goes from coding to conversation and back."""

from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.workload import Workload

_PHASES = (Preset.CODING, Preset.CONVERSATION, Preset.CODING)


def shifting_workload(phase_requests: int, seed: int) -> Workload:
    phases = (
        preset_workload(preset, phase_requests, seed * len(_PHASES) + index)
        for index, preset in enumerate(_PHASES)
    )
    return Workload("shifting", [item for phase in phases for item in phase.items], seed=seed)
