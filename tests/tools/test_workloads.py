import json
import os
from pathlib import Path

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from phasesplit import InvalidRequest
from phasesplit_app.files.lines import FileError
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, Schedule
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.prompts import PromptGenerator
from phasesplit_app.loadtest.workloads.traces import read_trace
from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload, synthetic
from tests.tools.trace_samples import (
    AZURE_FORMS,
    BURSTGPT,
    OPENAI_ROWS,
    ROWS,
    SHAREGPT,
    azure,
    jsonl,
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, requests=None):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, requests, default_output_tokens=77)

    return write_and_read


@pytest.mark.parametrize("form", AZURE_FORMS)
def test_a_trace_reads_the_same_however_it_was_saved(read, form):
    items = read(AZURE_FORMS[form]).items

    assert [(item.prompt_tokens, item.output_tokens) for item in items] == [r[1:] for r in ROWS]
    assert [item.arrival_s for item in items] == approx([row[0] for row in ROWS], abs=1e-5)


HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("TIMESTAMP,ContextTokens\n0,5\n", "line 2: there is no column or field GeneratedTokens"),
        (f"title\n{HEADER}0,5,5\n\n1,-5,5\n", "line 5: ContextTokens is '-5'. It must be"),
        (f"{HEADER}0,5.5,5\n", "line 2: ContextTokens is '5.5'"),
        (f"{HEADER}0,5\n", "line 2: GeneratedTokens is empty"),
        (f"{HEADER}0,4,808,10\n", "line 2: it has 4 cells, and the header has 3"),
        (f"{HEADER}0,5,5\n,5,5\n", "line 3: it has no timestamp"),
        (f"{HEADER}soon,5,5\n", "line 2: 'soon' is not a time"),
        (f"{HEADER}17:04.0,5,5\n", "line 2: .* lost its date and hour"),
        (f"{HEADER}01/02/2024 10:00,5,5\n01/03/2024 10:00,5,5\n", "line 2: .* day or the month"),
        (f"{HEADER}2024-01-02 10:00,5,5\n2024-01-02 10:00,5,6\n", "line 2: .* lost their seconds"),
        (f"{HEADER}23:59:59,5,5\n00:00:01,5,5\n", "line 3: .* on another day"),
        (f'{HEADER}0,5,5\n"1,500",5,5\n', "line 3: .* thousands or for decimals"),
        (f"{HEADER}5,5,5\n45,5,5\n3.600,5,5\n", "line 4: .* thousands or for decimals"),
        ('# Chats\n[\n{"prompt": "a"}]', "line 2: a JSON array must begin the file"),
        ('prompt,max_tokens\n"open,5\nnext,5\n', "unexpected end of data"),
        (HEADER, "holds no request"),
        ("a,b\n1,2\n", "no line .* header with any of ContextTokens"),
        (azure().encode("utf-16"), "line 1: it is not UTF-8"),
        (
            '{"input_length": 5, "output_length": 5}\n{"input_length": 5,\n',
            "line 2: it is not JSON",
        ),
        ('{"input_length": true, "output_length": 5}', "line 1: input_length is True"),
        ('{"input_length": 5, "output_length": 5, "hash_ids": [[1]]}', "line 1: hash_ids is"),
        ('{"a": ' + "[" * 100_000, "line 1: it is not JSON: recursion limit"),
        ('[\n{"prompt": "a"},\n', "line 3: the JSON array has no end"),
        ('[\n{"prompt": "a"},\n{"prompt":\n"b}]', "line 4: it is not JSON .Unterminated string"),
        ('[{"prompt": "a"}, 5]', "line 1: it has 5, not a JSON object"),
        ('[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more text after"),
        ('[{"prompt": "a"}, {"prompt": "b", "max_tokens": -1}]', "line 1: object 2: max_tokens"),
        ('[{"a": ' + "[" * 100_000, "line 1: .* nested too deeply"),
        (b'[\n{"prompt": "\xe9"}]', "line 2: it is not UTF-8"),
        ('[{"prompt": "' + "b" * (33 << 20), "line 1: .* over the limit of 16 MiB"),
        ("[]", "holds no request"),
        (f"{HEADER}0,5,0\n1,0,0\n", "line 2: GeneratedTokens is 0, and no other row is usable"),
        ('{"messages": [{"role": "user"}]}', "line 1: messages has {'role': 'user'}"),
        ('{"prompt": "' + "a" * (17 << 20), "line 1: it is over the limit of 16 MiB"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_bad_trace_is_refused_with_the_cause_and_the_line(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_times_with_three_decimals_are_not_thousands(read):
    items = read(f"{HEADER}0,5,5\n1.125,5,5\n2.375,5,5\n").items

    assert [item.arrival_s for item in items] == [0, 1.125, 2.375]


def test_only_the_rows_that_are_wanted_are_read(read):
    assert len(read(f"{HEADER}0,5,5\n1,5,5\nbroken\n", requests=2).items) == 2


def test_a_spreadsheet_of_prompts_may_have_one_column(read):
    items = read('Prompt\n"Well, hello"\n{braces}\n').items

    assert [item.prompt for item in items] == ["Well, hello", "{braces}"]


def test_real_prompts_and_conversations(read):
    asked = {"role": "user", "content": "Hi"}
    items = read(
        jsonl(
            {"prompt": "Once upon a time", "max_tokens": 9},
            {"messages": [asked]},
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "x" * 40},
                ]
            },
        )
    ).items

    assert [item.prompt for item in items] == ["Once upon a time", [asked], [asked]]
    assert [item.output_tokens for item in items] == [9, 77, 10]


@pytest.mark.parametrize("indent", [None, 2])
def test_sharegpt_is_read_as_published_and_its_unusable_rows_are_counted(read, indent):
    workload = read(json.dumps(SHAREGPT, indent=indent))

    assert [[turn["role"] for turn in item.prompt] for item in workload.items] == [
        ["user"],
        ["system", "user", "assistant", "user"],
        ["user"],
    ]
    assert [item.output_tokens for item in workload.items] == [10, 5, 77]
    assert workload.unusable_rows == 5
    assert workload.name == "trace, without 5 unusable rows"


def test_an_array_on_one_line_may_be_longer_than_the_limit_on_a_line(read):
    prompts = [f"{number} ]}}, " + "é" * 300_000 for number in range(60)]
    content = json.dumps([{"prompt": prompt} for prompt in prompts], ensure_ascii=False)

    assert [item.prompt for item in read(content).items] == prompts
    assert len(read(content[:1_000_000], requests=2).items) == 2


@pytest.mark.parametrize("content", ['\n[{"prompt": "a"}]', '\n{"prompt": "a"}', "\nprompt\na"])
def test_a_trace_may_come_from_a_pipe(content):
    reading, writing = os.pipe()
    os.write(writing, content.encode())
    os.close(writing)
    with os.fdopen(reading):
        assert read_trace(Path(f"/dev/fd/{reading}"), None, 1).items[0].prompt == "a"


def test_burstgpt_is_read_without_its_failed_requests(read):
    workload = read(BURSTGPT)

    requests = [(item.arrival_s, item.prompt_tokens, item.output_tokens) for item in workload.items]
    assert requests == [(0, 400, 20), (40, 1100, 250), (3595, 30, 7)]
    assert workload.unusable_rows == 2
    assert len(read(BURSTGPT, requests=3).items) == 3


def test_a_trace_over_the_limit_on_requests_is_cut_and_says_so(read, monkeypatch):
    monkeypatch.setattr("phasesplit_app.loadtest.workloads.traces.MAX_REQUESTS", 2)
    workload = read(azure())

    assert (len(workload.items), workload.name) == (2, "trace, up to the limit of 2")


def test_openai_rows_may_have_content_parts_tool_calls_and_max_completion_tokens(read):
    workload = read(jsonl(*OPENAI_ROWS))

    parts, tools, batch_line = workload.items
    assert parts.prompt == [{"role": "user", "content": "Compare\nthese."}]
    asked, called, answered = OPENAI_ROWS[1]["messages"]
    assert tools.prompt == [asked, called | {"content": ""}, answered]
    assert batch_line.prompt == [{"role": "user", "content": "Hi"}]
    assert [item.output_tokens for item in workload.items] == [300, 40, 9]
    assert workload.unusable_rows == 1


@pytest.mark.parametrize("scale", [1, 0.25, 0.1])
@pytest.mark.parametrize("as_csv", [False, True])
def test_mooncakes_equal_hashes_give_equal_prefixes(read, scale, as_csv):
    rows = [(1500, [0, 1, 2]), (1300, [0, 1, 3]), (600, [0, 4]), (900, [5, 6]), (1500, [0, 1, 2])]
    content = jsonl(*({"input_length": n, "output_length": 1, "hash_ids": h} for n, h in rows))
    if as_csv:
        content = "Input_Length;Output_Length;Hash_Ids\n" + "".join(f"{n};1;{h}\n" for n, h in rows)
    workload = read(content).scaled(scale, 1)

    prompts = PromptGenerator(workload, vocab_size=2**31)
    first, *others = (prompts.make(index, item) for index, item in enumerate(workload.items))

    shared = [sum(a == b for a, b in zip(first, other, strict=False)) for other in others]
    assert shared == [round(tokens * scale) for tokens in (1024, 512, 0, 1500)]
    assert workload.reusable_tokens() == sum(shared)
    assert [len(prompt) for prompt in (first, *others)] == [round(n * scale) for n, _ in rows]


@pytest.mark.parametrize(
    ("preset", "medians"), [(Preset.CODING, (1469, 13)), (Preset.CONVERSATION, (1020, 129))]
)
def test_presets_have_the_medians_of_the_published_traces(preset, medians):
    one, same, other = (preset_workload(preset, 101, seed).items for seed in (1, 1, 2))

    lengths = [(item.prompt_tokens, item.output_tokens) for item in one]
    assert tuple(np.median(lengths, axis=0)) == medians
    assert one == same != other


@pytest.mark.parametrize(("arrivals", "spread"), [(Arrivals.POISSON, 1), (Arrivals.BURSTY, 3)])
def test_inter_arrival_times_have_the_mean_and_the_spread_of_their_distribution(arrivals, spread):
    gaps_s = np.diff(Schedule(synthetic(50_000, 1, 1, 0), arrivals).times_s(rate=4))

    assert gaps_s.mean() == approx(0.25)
    assert gaps_s.std() / gaps_s.mean() == approx(spread, rel=0.05)


def test_a_short_trace_is_repeated_with_fresh_prefixes_and_cannot_be_replayed():
    workload = Workload("", [RequestSpec(8, 1, 0, (1,))], block_tokens=8).repeated_to(3)

    assert (len(workload.items), workload.reusable_tokens()) == (3, 0)
    with pytest.raises(InvalidRequest, match="a time for each"):
        Schedule(workload, Arrivals.REPLAY)
