"""`make fuzz`: fuzzes a text model and then a vision model, and exits with 1 after any fault."""

import argparse
import itertools
import secrets
import sys
import tempfile

from tests.isolation.fuzzer.session import fuzz
from tests.support.models.checkpoints import write_checkpoint, write_tokenizer
from tests.support.models.vision import write_idefics


def _write_text_model(folder):
    write_tokenizer(folder)
    return write_checkpoint(folder)


MODELS = {"text": _write_text_model, "vision": write_idefics}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--seconds", type=float, default=600, help="for all models together")
    parser.add_argument("--model", choices=MODELS, help="fuzz only this model")
    parser.add_argument("--call", type=int, nargs="+", help="repeat these calls of the seed")
    arguments = parser.parse_args()
    names, num_faults = [arguments.model] if arguments.model else list(MODELS), 0
    for name in names:
        print(f"Fuzzing with --model {name} --seed {arguments.seed}", flush=True)
        indexes = arguments.call or itertools.count(list(MODELS).index(name) * 10**7)
        with tempfile.TemporaryDirectory() as folder:
            model = MODELS[name](folder)
            report = fuzz(model, arguments.seed, indexes, arguments.seconds / len(names))
        for line in (*report.tracebacks, *report.faults):
            print(line)
        for call, duration_s in report.durations_s.most_common(3):
            print(f"Slowest: {duration_s:.1f} s, {call}")
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(report.outcomes.items()))
        print(f"{report.outcomes.total()} calls, {len(report.faults)} faults: {counts}", flush=True)
        num_faults += len(report.faults)
    sys.exit(1 if num_faults else 0)


if __name__ == "__main__":
    main()
