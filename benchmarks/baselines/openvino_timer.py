"""Times OpenVINO, inside its own virtual environment.

For each input line of [prompts, steps], it prints [prefill seconds, decode seconds].
"""

import itertools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    folder, threads, kv_precision = sys.argv[1:]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = 4096  # So that the first step prefills every prompt.
    properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": kv_precision}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    request_ids = itertools.count()
    for line in sys.stdin:
        prompts, steps = json.loads(line)
        options = openvino_genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True)
        # Keep the handles: OpenVINO drops a request when its handle is freed.
        handles = [
            pipeline.add_request(next(request_ids), openvino.Tensor(np.array([prompt])), options)
            for prompt in prompts
        ]
        times_s = [time.perf_counter()]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            times_s.append(time.perf_counter())
        assert len(times_s) == 2 + steps, f"{len(handles)} streams took {len(times_s) - 1} steps"
        print(json.dumps([times_s[1] - times_s[0], times_s[-1] - times_s[1]]), flush=True)


if __name__ == "__main__":
    main()
