"""`phasesplit worker`, with an engine that obeys a file.

The first argument is a path. When a sequence gets its Nth token and the file reads "FAULT N", the
file is emptied and the fault happens. A prompt that begins with POISON always crashes it.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

POISON = [13, 13, 13]


def fail(fault):
    if fault == "hang":
        threading.Event().wait()
    elif fault == "device":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    elif fault == "compute":
        busy_until_s = time.monotonic() + 6
        while time.monotonic() < busy_until_s:
            pass
    else:
        os.kill(os.getpid(), signal.Signals[fault])


if __name__ == "__main__":
    from phasesplit.engine.execution.model_runner import ModelRunner
    from phasesplit_app.cli.main import main

    orders, launch = Path(sys.argv.pop(1)), ModelRunner.launch

    def faulty_launch(self, step, on_layer_stored):
        fault, _, position = orders.read_text().partition(" ")
        if any(list(chunk.sequence.job.prompt_ids[:3]) == POISON for chunk in step):
            fail("SIGKILL")
        is_warm_up = not any(step[0].sequence.job.prompt_ids)
        if fault and not is_warm_up and any(chunk.next_position == int(position) for chunk in step):
            orders.write_text("")
            fail(fault)
        return launch(self, step, on_layer_stored)

    ModelRunner.launch = faulty_launch
    main()
