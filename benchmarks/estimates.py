"""Repeats the fit behind `plan`'s estimates, on `perf_model.csv` from Splitwise's simulator."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.support.tables import table
from phasesplit_app.planner.timings.fit import (
    MEASURED_GPUS,
    MEASURED_MODELS,
    errors,
    fit,
    read_measurements,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    path = parser.parse_args().csv
    measured = {model: read_measurements(path, model) for model in MEASURED_MODELS}
    one, other = measured
    rows = [["Fitted on", "Tested on", "GPU", "Phase", "Median error", "Lowest", "Highest"]]
    for fitted_on, tested_on in (([one], [other]), ([other], [one]), ([one, other], [one, other])):
        efficiencies = fit([step for model in fitted_on for step in measured[model]])
        print(f"Fitted on {' and '.join(fitted_on)}: {efficiencies}")
        for gpu in MEASURED_GPUS:
            steps = [step for model in tested_on for step in measured[model] if step.gpu == gpu]
            for phase, is_decode in (("prefill", False), ("decode", True)):
                own = (step for step in steps if bool(step.work.num_decodes) == is_decode)
                found = errors(own, efficiencies)
                figures = (
                    f"{np.median(np.abs(found)):.0%}",
                    f"{min(found):+.0%}",
                    f"{max(found):+.0%}",
                )
                rows.append([", ".join(fitted_on), ", ".join(tested_on), gpu, phase, *figures])
    print(table(rows))


if __name__ == "__main__":
    main()
