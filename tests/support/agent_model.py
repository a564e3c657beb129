"""A scripted reasoning model that calls a weather tool, and then reports the result."""

import json

from tests.support.chat_formats import TEMPLATES
from tests.support.models.scripted import write_scripted

FORECAST = {"city": "Oslo", "celsius": 7}
FIRST_THOUGHT, SECOND_THOUGHT = "I need the weather.", "Now it is known."

# The last token of the prompt picks the reply. Some frameworks take their result as one more call.
_CUE = """
{%- set names = (tools or []) | map(attribute='function.name') | list %}
{%- if messages[-1].role != 'tool' %}<|call|>
{%- elif 'Oslo: 7 C' not in messages[-1].content %}<|nothing|>
{%- elif 'final_result' in names %}<|final_result|>
{%- elif 'Forecast' in names %}<|Forecast|>
{%- else %}<|answer|>{% endif %}"""


def write_agent_model(folder):
    def call(thought, name, arguments):
        text = json.dumps({"name": name, "arguments": arguments})
        return f"<think>\n{thought}\n</think>\n\n<tool_call>\n{text}\n</tool_call>"

    replies = {
        "<|call|>": call(FIRST_THOUGHT, "get_weather", {"city": "Oslo"}),
        "<|answer|>": f"<think>\n{SECOND_THOUGHT}\n</think>\n\n{json.dumps(FORECAST)}",
        "<|final_result|>": call(SECOND_THOUGHT, "final_result", FORECAST),
        "<|Forecast|>": call(SECOND_THOUGHT, "Forecast", FORECAST),
    }
    return write_scripted(folder, TEMPLATES["qwen3"] + _CUE, replies)
