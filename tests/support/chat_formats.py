"""A small chat template and a sample reply for each reply format.

Each template has the markup of a published one, and its rules: what it refuses, and what it drops.
The published templates are tested too, if they are in ../shared/templates.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from router.outputs.parsing.reply_parser import ReplyParser

_PUBLISHED = Path(__file__).parents[3] / "shared" / "templates"

CITY = 'Zü "x" \\ {7}'
WEATHER = {"city": CITY, "zip": "007", "days": [1, 2], "metric": True}
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "zip", "days", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [("weather", WEATHER), ("time", {})]
_JSON = json.dumps(WEATHER, ensure_ascii=False)
_OBJECTS = [f'{{"name": "weather", "arguments": {_JSON}}}', '{"name": "time", "arguments": {}}']
_HERMES_CALLS = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _OBJECTS)
_DRAFT = 'Maybe <tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>? No.'

_ALTERNATE = """
{%- for m in turns if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Alternate') }}{% endif %}
{%- endfor %}"""
_FIRST_SYSTEM = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}"""
_CHAT_ML = """
{%- if tools %}<|im_start|>system {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} RULE
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for c in m.tool_calls %}<tool_call>{{ '\n' }}CALL{{ '\n' }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
  {{- '<think>\n\n</think>\n\n' if enable_thinking is false else OPENING }}
{%- endif %}"""
_XML_CALL = """<function={{ c.function.name }}>{{ '\n' }}
{%- for k, v in c.function.arguments | items %}<parameter={{ k }}>
  {{- '\n' + (v if v is string else v | tojson) + '\n</parameter>\n' }}
{%- endfor %}</function>"""
_SYSTEM_FIRST = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('') }}{% endif %}"

TEMPLATES = {
    "qwen3": _CHAT_ML.replace("CALL", "{{ c.function | tojson }}")
    .replace("RULE", "")
    .replace("OPENING", "':'"),
    "qwen3_6": _CHAT_ML.replace("CALL", _XML_CALL)
    .replace("RULE", _SYSTEM_FIRST)
    .replace("OPENING", "'<think>\n'"),
    "llama3_1": """
{%- if tools %}<|start_header_id|>user {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}:
  {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}
  {%- elif m.tool_calls %}{% set f = m.tool_calls[0].function %}
    {{- {'name': f.name, 'parameters': f.arguments} | tojson }}
  {%- else %}{{ m.content }}{% endif %}<|eot_id|>
{%- endfor %}<|start_header_id|>assistant:""",
    "mistral_nemo": _FIRST_SYSTEM
    + _ALTERNATE
    + """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in turns %}
  {%- for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id or 'a' * 9] %}
    {%- if id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}
  {%- endfor %}
  {%- if m.role == 'system' %}{{ raise_exception('One system message') }}
  {%- elif m.role == 'user' %}[INST]{{ system if loop.last }} {{ m.content }}[/INST]
  {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}
  {%- else %}{{ m.content }}</s>{% endif %}
{%- endfor %}""",
    "ministral3": _FIRST_SYSTEM
    + _ALTERNATE
    + """
{{- system or 'Think between [THINK] and [/THINK].' }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in turns %}
  {%- if m.role == 'system' or m.role == 'assistant' and not (m.content or m.tool_calls) %}
    {{- raise_exception('No such message') }}
  {%- endif %}({{ m.role }}){{ m.content }}
  {%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]
    {{- c.function.arguments | tojson }}
  {%- endfor %}
{%- endfor %}""",
    "gemma4": """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|turn>{{ m.role }}:
  {%- if m.reasoning_content %}<|channel>thought {{ m.reasoning_content }}<channel|>{% endif %}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}
    {{- c.function.arguments | tojson }}<tool_call|>
  {%- endfor %}{{ m.content }}<turn|>
{%- endfor %}<|turn>model:""",
    "granite3": """
{%- if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}
{%- if thinking %}Use <think></think> and <response></response>.{% endif %}
{%- for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{% endfor %}
{{- '<|start_of_role|>assistant<|end_of_role|>' }}""",
    "gptoss": _FIRST_SYSTEM
    + """Reasoning: {{ reasoning_effort or 'medium' }} {{ system }}
{%- for t in tools or [] %}{{ '// ' + t.function.description }} {{ t.function.name }}{% endfor %}
{%- for m in turns if m.role != 'system' %}
  {%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
    {%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
    <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
    {{- f.arguments | tojson }}<|call|>
  {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant""",
    "gemma3": _FIRST_SYSTEM
    + _ALTERNATE
    + """
{%- for m in turns %}
  {%- if m.role not in ['user', 'assistant'] %}{{ raise_exception('Alternate') }}{% endif -%}
  ({{ m.role }}){{ system if loop.first }} {{ m.content }}
{%- endfor %}(assistant)""",
    "r1_distill": """
{{- (messages | selectattr('role', '==', 'system') | list or [{}])[-1].content }}
{%- for m in messages if m.role != 'system' %}({{ m.role }}){{ m.content.split('</think>')[-1] }}
{%- endfor %}{{ '(assistant)<think>\n' }}""",
}
_SIMILAR = {"qwen2_5": "qwen3", "qwen3_5_think": "qwen3_6", "llama3_2": "llama3_1"}


@dataclass(frozen=True)
class Sample:
    reply: str
    reasoning: str = ""
    content: str = ""
    num_calls: int = 2
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()

    @property
    def parsed(self):
        return self.reasoning, self.content, CALLS[: self.num_calls]


_QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>")
SAMPLES = {
    "qwen3": Sample(
        f"<think>\n{_DRAFT}\n</think>\n\nLet me look.\n{_HERMES_CALLS}",
        _DRAFT,
        "Let me look.",
        added=_QWEN_TOKENS,
    ),
    "qwen3_6": Sample(
        "Two calls.\n</think>\n\n<tool_call>\n<function=weather>\n"
        f"<parameter=city>\n{CITY}\n</parameter>\n<parameter=zip>\n007\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n<parameter=metric>\ntrue\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
        "Two calls.",
        added=_QWEN_TOKENS,
    ),
    "llama3_1": Sample(
        "<|python_tag|>" + "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'),
        special=("<|python_tag|>", "<|eom_id|>"),
    ),
    "mistral_nemo": Sample(f"[TOOL_CALLS][{', '.join(_OBJECTS)}]", special=("[TOOL_CALLS]",)),
    "ministral3": Sample(
        f"[THINK]Two calls.[/THINK]Looking.[TOOL_CALLS]weather[ARGS]{_JSON}"
        "[TOOL_CALLS]time[ARGS]{}",
        "Two calls.",
        "Looking.",
        special=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    ),
    "gemma4": Sample(
        "<|channel>thought\nTwo calls.\n<channel|><|tool_call>call:weather"
        f'{{city:<|"|>{CITY}<|"|>,days:[1, 2],metric:true,zip:<|"|>007<|"|>}}<tool_call|>'
        "<|tool_call>call:time{}<tool_call|>",
        "Two calls.",
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        added=("<table>",),
    ),
    "granite3": Sample(
        f"<think>Two calls.</think><|tool_call|>[{', '.join(_OBJECTS)}]",
        "Two calls.",
        special=("<|tool_call|>",),
    ),
    "gptoss": Sample(
        "<|channel|>analysis<|message|>One call.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        "One call.",
        num_calls=1,
        special=("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
    ),
    "gemma3": Sample(_HERMES_CALLS),
    "r1_distill": Sample(f"Two calls.\n</think>\n\n{_HERMES_CALLS}", "Two calls."),
}
OWN = list(TEMPLATES)
PUBLISHED = [f"published {name}" for name in (*TEMPLATES, *_SIMILAR) if name != "granite3"]


def template_of(name):
    if name in TEMPLATES:
        return TEMPLATES[name]
    if not (path := _PUBLISHED / f"{name.split()[-1]}.jinja").exists():
        pytest.skip("The published templates are absent.")
    return path.read_text()


def sample_of(name):
    if (name := name.split()[-1]) == "qwen2_5":
        return Sample(_HERMES_CALLS, added=_QWEN_TOKENS[2:])
    return SAMPLES[_SIMILAR.get(name, name)]


def splits(text):
    """The text cut in two at each position, and cut at all of them."""
    return [*([text[:cut], text[cut:]] for cut in range(len(text) + 1)), [*text, ""]]


def parse(spec, pieces):
    """Return the reasoning, the content, and each call's name and arguments."""
    parser, last = ReplyParser(spec), len(pieces) - 1
    parts = [part for at, piece in enumerate(pieces) for part in parser.add(piece, at == last)]

    def joined(kind, index=0):
        return "".join(p.text for p in parts if (p.kind, p.call_index) == (kind, index))

    calls = [(p.name, json.loads(joined("arguments", p.call_index))) for p in parts if p.name]
    return joined("reasoning"), joined("content"), calls
