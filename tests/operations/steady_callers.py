"""A steady, bounded load of streams over HTTP and gRPC, from callers that never retry."""

import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from transformers import AutoTokenizer

from phasesplit import Client
from tests.support.cluster import eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.recovery import LETTERS

PROMPT, MODEL_NAME = random_prompt(20, 1), "llm"
# Without the bias, a random model's reply would not be valid UTF-8.
OPTIONS = {"temperature": 0, "max_tokens": 48, "ignore_eos": True, "logit_bias": LETTERS}
_MAX_CALLS_EACH, _MAX_S, _PAUSE_S = 5000, 280, 0.01


class Outcome(NamedTuple):
    api: str
    began_s: float
    ended_s: float
    text: str


class SteadyCallers:
    """Each caller keeps one connection, and sends the same greedy request again and again."""

    def __init__(self, grpc_address, http_address, callers_per_api=3):
        self.outcomes = []
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(2 * callers_per_api)
        callers = [("grpc", _grpc_caller, grpc_address), ("http", _http_caller, http_address)]
        self._loops = [self._pool.submit(self._loop, *each) for each in callers * callers_per_api]

    def wait_for_more(self, count=20):
        """Wait for this many more replies on each API, and raise the error of any failed call."""
        start = len(self.outcomes)

        def has_enough():
            for loop in self._loops:
                if loop.done():
                    loop.result()
            apis = [each.api for each in self.outcomes[start:]]
            return min(apis.count("grpc"), apis.count("http")) >= count

        eventually(has_enough, timeout_s=120)

    def _loop(self, api, open_caller, address):
        deadline_s = time.monotonic() + _MAX_S
        with open_caller(address) as call:
            for _ in range(_MAX_CALLS_EACH):
                if self._stop.wait(_PAUSE_S):
                    return
                began_s = time.monotonic()
                assert began_s < deadline_s, "The load ran out of time."
                text = call()
                self.outcomes.append(Outcome(api, began_s, time.monotonic(), text))
        raise AssertionError("The load ran out of calls.")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for loop in self._loops:
            loop.result()


@contextlib.contextmanager
def _grpc_caller(address):
    with Client(address, resume_for=0) as client:
        yield lambda: client.generate(PROMPT, timeout=60, **OPTIONS).text


@contextlib.contextmanager
def _http_caller(address):
    body = {"model": MODEL_NAME, "prompt": PROMPT, "stream": True, **OPTIONS}

    def call():
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        lines = response.read().splitlines()
        assert response.status == 200, lines
        *events, last = (each.removeprefix(b"data: ") for each in lines if each.startswith(b"data"))
        assert last == b"[DONE]"
        return "".join(json.loads(each)["choices"][0]["text"] for each in events)

    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        yield call


def expected_text(checkpoint):
    """transformers' reply to the callers' request."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    bias = [[[token_id], float(value)] for token_id, value in LETTERS.items()]
    reply_ids = checkpoint.greedy(PROMPT, OPTIONS["max_tokens"], sequence_bias=bias)
    return tokenizer.decode(reply_ids)
