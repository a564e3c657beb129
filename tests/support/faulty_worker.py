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
    from phasesplit.engine.engine import Engine
    from phasesplit_app.cli.main import main

    orders, launch = Path(sys.argv.pop(1)), Engine._launch

    def launch_with_faults(self, runner_launch, step, argument):
        def faulty_launch(*arguments):
            fault, _, position = orders.read_text().partition(" ")
            if any(list(chunk.sequence.job.prompt_ids[:3]) == POISON for chunk in step):
                fail("SIGKILL")
            if fault and any(chunk.next_position == int(position) for chunk in step):
                orders.write_text("")
                fail(fault)
            return runner_launch(*arguments)

        return launch(self, faulty_launch, step, argument)

    Engine._launch = launch_with_faults
    main()
