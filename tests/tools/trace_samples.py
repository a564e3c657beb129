"""One small trace, in each of the forms in which users and spreadsheets save it."""

import json
from datetime import datetime, timedelta

import numpy as np

START = datetime(2023, 11, 12, 23, 59, 58)
ROWS = [(0, 4808, 10), (1.5, 31, 1200), (3.25, 110, 27)]


def azure(when="%Y-%m-%d %H:%M:%S.%f0", separator=",", number="{}"):
    lines = [("TIMESTAMP", "ContextTokens", "GeneratedTokens")]
    for seconds, *sizes in ROWS:
        lines.append(
            ((START + timedelta(seconds=seconds)).strftime(when), *map(number.format, sizes))
        )
    return "".join(separator.join(line) + "\r\n" for line in lines)


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


AZURE_FORMS = {
    "clean": azure(),
    "semicolons and decimal commas": azure("%d.%m.%Y %H:%M:%S,%f", ";"),
    "tabs": azure(separator="\t"),
    "BOM": "\ufeff" + azure(),
    "letter case": azure().lower().replace("tokens", " Tokens"),
    "American dates": azure("%m/%d/%Y %I:%M:%S.%f %p"),
    "month names": azure("%d-%b-%Y %H:%M:%S.%f"),
    "zones": azure("%Y-%m-%dT%H:%M:%S.%fZ"),
    "title": "sep=,\nAzure trace, November,\n,,\n" + azure(),
    "empty rows": azure().replace("\r\n", "\r\n,,\r\n\r\n"),
    "old Mac line ends": azure().replace("\r\n", "\r"),
    "thousands": azure(number='"{:,}"'),
    "exponents": azure(number="{:E}"),
    "floats": azure(number="{}.0"),
    "newest first": "".join(np.array(azure().splitlines(True))[[0, 3, 2, 1]]),
    "joined files": azure().replace("10\r\n", "10\r\nTIMESTAMP,ContextTokens,GeneratedTokens\r\n"),
    "spreadsheet days": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    + "".join(f"{45242.5 + s / 86400!r},{p},{o}\n" for s, p, o in ROWS),
    "a column's name in the title": "Timestamp:,2023-11-12\n" + azure(),
    "microseconds": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    + "".join(f"{int((1.7e9 + s) * 1e6)},{p},{o}\n" for s, p, o in ROWS),
    "Mooncake with thousands": "timestamp;input_length;output_length\n"
    + "".join(f"{int(s * 1000):,};{p};{o}\n" for s, p, o in ROWS),
    "Mooncake": jsonl(
        *({"timestamp": s * 1000, "input_length": p, "output_length": o} for s, p, o in ROWS)
    ),
}


BURSTGPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,400,20,420,Conversation log
45,GPT-4,1100,250,1350,Conversation log
45,ChatGPT,0,0,0,API log
1250,ChatGPT,90,0,90,API log
3600,ChatGPT,30,7,37,API log
"""


def _sharegpt(*turns):
    return {"id": "a_0", "conversations": [{"from": who, "value": text} for who, text in turns]}


SHAREGPT = [
    _sharegpt(("human", "Name a colour."), ("gpt", "x" * 40)),
    _sharegpt(),
    _sharegpt(("gpt", "The rest of an earlier answer.")),
    _sharegpt(
        ("system", "Be brief."),
        ("user", "Hi"),
        ("bing", "Hello"),
        ("human", "Bye"),
        ("chatgpt", "x" * 20),
    ),
    _sharegpt(("human", "Hi"), ("narrator", "Time passes."), ("gpt", "Hello")),
    _sharegpt(("human", None), ("gpt", "Hello")),
    _sharegpt(("human", "Half an emoji: \ud83d"), ("gpt", "Hello")),
    _sharegpt(("human", "Nobody answered this.")),
]


def _asking(*parts):
    return [{"role": "user", "content": list(parts)}]


_CALL = {"id": "call_1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
OPENAI_ROWS = [
    {
        "messages": _asking(*({"type": "text", "text": text} for text in ("Compare", "these."))),
        "max_completion_tokens": 300,
        "max_tokens": None,
    },
    {
        "messages": [
            {"role": "user", "content": "What time is it?"},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Noon"},
        ],
        "max_completion_tokens": 40,
    },
    {"messages": _asking({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}})},
    {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}},
]
