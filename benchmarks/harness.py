"""`make bench-harness`: how much load `phasesplit loadtest` can generate from one core."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import grpc
from aiohttp import web

from phasesplit.v1 import inference_pb2, inference_pb2_grpc
from phasesplit_app.loadtest.workloads.traces import read_trace

STREAMS, ITL_S, OUTPUT_TOKENS = 1000, 0.1, 100


async def _ticks(tokens: int) -> AsyncIterator[None]:
    """Tick on a fixed schedule, so that ITL grows only if the load generator falls behind."""
    began_s = time.monotonic()
    for token in range(tokens):
        await asyncio.sleep(began_s + (token + 1) * ITL_S - time.monotonic())
        yield


class _GrpcMock:
    async def Status(self, request: object, context: object) -> inference_pb2.StatusResponse:
        return inference_pb2.StatusResponse(model="mock", vocab_size=32_000)

    async def Generate(self, request: inference_pb2.GenerateRequest, context: Any) -> None:
        chunk = inference_pb2.GenerateResponse(chunk={"text": " word", "token_ids": [5]})
        async for _ in _ticks(tokens := request.options.max_tokens):
            await context.write(chunk)
        usage = {"prompt_tokens": len(request.tokens.ids), "completion_tokens": tokens}
        await context.write(inference_pb2.GenerateResponse(finished={"usage": usage}))


async def _complete(request: web.Request) -> web.StreamResponse:
    def event(reason: str | None, **more: object) -> bytes:
        choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": reason}
        head = {"id": "cmpl-0", "object": "text_completion", "created": 0, "model": "mock"}
        return f"data: {json.dumps({**head, 'choices': [choice], **more})}\n\n".encode()

    body, response, chunk = await request.json(), web.StreamResponse(), event(None)
    await response.prepare(request)
    async for _ in _ticks(body["max_tokens"] - 1):
        await response.write(chunk)
    await asyncio.sleep(ITL_S)
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
    await response.write(event("length", usage=usage))
    return response


def _serve_mocks(cpu: int, targets: "multiprocessing.SimpleQueue[list[str]]") -> None:
    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "mock"}]})

    async def serve() -> None:
        server, app = grpc.aio.server(), web.Application()
        inference_pb2_grpc.add_InferenceServicer_to_server(_GrpcMock(), server)
        grpc_port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        app.router.add_get("/v1/models", models)
        app.router.add_post("/v1/completions", _complete)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        targets.put([f"grpc://127.0.0.1:{grpc_port}", f"http://127.0.0.1:{runner.addresses[0][1]}"])
        await asyncio.Future()

    os.sched_setaffinity(0, {cpu})
    asyncio.run(serve())


def hold_streams() -> None:
    spawn, cpus = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    targets: multiprocessing.SimpleQueue[list[str]] = spawn.SimpleQueue()
    mocks = spawn.Process(target=_serve_mocks, args=(min(cpus), targets), daemon=True)
    mocks.start()
    os.sched_setaffinity(0, {max(cpus)})
    # Slightly more than the rate that keeps STREAMS open. The steady state lasts two requests.
    rate = 1.05 * STREAMS / (OUTPUT_TOKENS * ITL_S)
    sizes = f"--prompt-tokens 128 --output-tokens {OUTPUT_TOKENS} --requests {3 * STREAMS}"
    print("| Protocol | Open streams | Tokens/s | ITL p99 (true: 100 ms) | Core used | Warnings |")
    for target in targets.get():
        flags = f"{target} {sizes} --rate {rate} --json -".split()
        command = [sys.executable, "-m", "phasesplit_app", "loadtest", *flags]
        saved = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        (run,) = saved["runs"]
        start_s, end_s = OUTPUT_TOKENS * ITL_S, 3 * STREAMS / rate
        tokens = open_s = 0.0
        for record in run["records"]:
            open_s += max(0, min(end_s, record["ended_s"]) - max(start_s, record["sent_s"]))
            at_s = record["first_token_s"]
            for gap_s in (0, *record["gaps_s"]):
                tokens += start_s <= (at_s := at_s + gap_s) < end_s
        # Nearly all CPU time goes on tokens, so scale it to the tokens of the steady state.
        share = run["harness_cpu_share"] * saved["duration_s"] / saved["output_tokens"] * tokens
        steady = (open_s, tokens, share * 100)
        streams, tokens_per_s, percent = (value / (end_s - start_s) for value in steady)
        print(
            f"| {target.partition(':')[0]} | {streams:,.0f} | {tokens_per_s:,.0f} | "
            f"{saved['token_gap_s']['p99'] * 1e3:.0f} ms | {percent:.0f}% | {saved['warnings']} |"
        )
    mocks.terminate()


def read_traces() -> None:
    def read_s(folder: str, rows: int, time_format: str) -> float:
        path, start = Path(folder, "trace.csv"), datetime(2023, 11, 16)
        times = ((start + timedelta(seconds=row / 7)).strftime(time_format) for row in range(rows))
        lines = (f"{when},1020,129\n" for when in times)
        path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines))
        began_s = time.process_time()
        read_trace(path, None, 1)
        return time.process_time() - began_s

    with tempfile.TemporaryDirectory() as folder:
        for time_format in ("%Y-%m-%d %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S %p"):
            small_s, large_s = (read_s(folder, rows, time_format) for rows in (20_000, 200_000))
            print(
                f"{time_format}: 200,000 rows in {large_s:.1f} s, {large_s / small_s:.1f} x 20,000"
            )


if __name__ == "__main__":
    hold_streams()
    read_traces()
