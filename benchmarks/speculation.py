"""`make bench-speculation`: decode speed through `serve`, with and without speculation."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.support.processes import running
from benchmarks.support.tables import summarize, table
from phasesplit import Client
from phasesplit_app.loadtest.workloads.edits import EditKind, edit_workload

_QUESTIONS = (
    "Why is the sky blue?",
    "How do I make a good omelette?",
    "Tell me about the history of the bicycle.",
    "What should I consider before adopting a dog?",
    "Explain inflation to a teenager.",
    "Write a short story about a lighthouse keeper.",
    "How does a vaccine work?",
    "Suggest a plan for a weekend in the mountains.",
)
_PEOPLE = (
    "Mara Lind, 34, is a nurse in Oslo. She is married, and speaks Norwegian and English.",
    "Tomas Reyes is a 51-year-old baker from Lima. He is single, and speaks Spanish.",
    "Aiko Mori, 28, works as an engineer in Osaka. She is single, and speaks Japanese and French.",
    "Sam Okafor is a teacher in Lagos. He is 45, married, and speaks English and Yoruba.",
)
_PERSON_FIELDS = {
    "first_name": {"type": "string"},
    "last_name": {"type": "string"},
    "age_in_years": {"type": "integer"},
    "occupation": {"type": "string"},
    "home_city": {"type": "string"},
    "is_married": {"type": "boolean"},
    "languages": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
_PERSON = {
    "type": "object",
    "properties": _PERSON_FIELDS,
    "required": list(_PERSON_FIELDS),
    "additionalProperties": False,
}


class Case(NamedTuple):
    prompts: Sequence[Any]
    options: dict[str, Any]
    streams: int = 1


def _edits(kind: EditKind, text_tokens: int) -> list[Any]:
    return [item.prompt for item in edit_workload(kind, 64, text_tokens, None, 0).items]


def _chats(texts: Sequence[str]) -> list[Any]:
    return [[{"role": "user", "content": text}] for text in texts]


def _cases() -> dict[str, Case]:
    greedy, sampled = {"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}
    extractions = _chats([f"{each}\n\nDescribe this person in JSON." for each in _PEOPLE])
    batch = {"max_tokens": 64, "ignore_eos": True}
    return {
        "code": Case(_edits(EditKind.CODE, 300), greedy | {"max_tokens": 225}),
        "prose": Case(_edits(EditKind.PROSE, 300), greedy | {"max_tokens": 225}),
        "json": Case(extractions, greedy | {"max_tokens": 128, "json_schema": _PERSON}),
        "chat": Case(_chats(_QUESTIONS), greedy | {"max_tokens": 96}),
        "sampled-chat": Case(_chats(_QUESTIONS), sampled | {"max_tokens": 96}),
        "16-chats": Case(_chats(_QUESTIONS), sampled | batch, 16),
        "16-edits": Case(_edits(EditKind.CODE, 100)[:16], greedy | batch, 16),
    }


def _decode(client: Client, case: Case, round_: int) -> tuple[float, list[list[int]]]:
    """Return the tokens per second after the streams' first tokens, and the replies."""

    def read(index: int) -> tuple[list[float], list[int]]:
        prompt, times_s = case.prompts[index % len(case.prompts)], []
        with client.stream(prompt, seed=index, **case.options) as stream:
            for chunk in stream:
                times_s += [time.perf_counter()] * len(chunk.token_ids)
        return times_s, stream.reply.token_ids

    indexes = range(round_ * case.streams, (round_ + 1) * case.streams)
    if case.streams > 1:  # With their prompts cached, the streams begin together.
        for prompt in case.prompts:
            client.chat(prompt, max_tokens=2)
    with ThreadPoolExecutor(case.streams) as pool:
        times_s, replies = zip(*pool.map(read, indexes), strict=True)
    took_s = max(each[-1] for each in times_s) - min(each[0] for each in times_s)
    return sum(len(each) - 1 for each in times_s) / took_s, list(replies)


def main() -> None:
    cases = _cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    arguments = parser.parse_args()
    rows: list[list[object]] = [["Tokens/s", "Off", "On", "On / off"]]
    with ExitStack() as stack:
        clients = []
        for flag in ("--no-speculation", "--speculation"):
            server = stack.enter_context(
                running("serve", arguments.model, flag, "--no-log-requests")
            )
            clients.append(stack.enter_context(Client(server.grpc)))
        for name in arguments.only:
            pairs = []
            for round_ in range(arguments.rounds):
                # The two take turns to go first, so that the machine's drift affects both equally.
                order = clients[:: -1 if round_ % 2 else 1]
                results = {client: _decode(client, cases[name], round_) for client in order}
                (off, expected), (on, replies) = (results[client] for client in clients)
                assert replies == expected, "speculation changed a reply"
                pairs.append((off, on, on / off))
            off_rates, on_rates, ratios = zip(*pairs, strict=True)
            rows.append([name, summarize(off_rates), summarize(on_rates), summarize(ratios, 2)])
    print(table(rows))


if __name__ == "__main__":
    main()
