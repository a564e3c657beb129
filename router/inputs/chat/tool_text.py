"""Writes tools, calls and results as plain text, for templates that cannot render them."""

import json

from router.inputs.chat.conversation import Message, Tool
from router.reply_formats import CallFormat

# The example has no made-up arguments, because small models copy them.
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, answer as below, with its name and a JSON object of its arguments:
{example}"""


def describe_tools(tools: list[Tool], calls: CallFormat) -> str:
    listed = "\n".join(_json(each.described()) for each in tools)
    return _INSTRUCTIONS.format(tools=listed, example=calls.write([("NAME", "{...}")]))


def with_calls_as_text(message: Message, calls: CallFormat) -> Message:
    functions = (call["function"] for call in message["tool_calls"])
    text = calls.write([(each["name"], _json(each["arguments"])) for each in functions])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], text]))}


def result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
