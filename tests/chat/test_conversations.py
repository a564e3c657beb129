"""Any conversation that OpenAI accepts reaches the prompt whole, on any template."""

import json
import re
from functools import cache

import pytest
from hypothesis import example, given, settings, strategies
from transformers import PreTrainedTokenizerFast

from phasesplit.core.errors import InvalidRequest
from router.api.http import conversion, schemas
from router.inputs.chat.conversation import Conversation, message_of
from router.inputs.chat.template import ChatTemplate
from tests.support.chat_formats import OWN, PUBLISHED, TOOLS, template_of
from tests.support.models.checkpoints import sentencepiece_tokenizer

ASK = [{"role": "user", "content": "weather?"}]
TURNS = ["system", "developer", "user", "assistant", "empty", "call", "calls", "text and call"]
TURNS += ["broken arguments", "null result", "legacy call", "refusal"]


@cache
def loaded(name):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template_of(name)
    return tokenizer, ChatTemplate(tokenizer, needs_parts=False)


def render(name, messages, **fields):
    body = bytearray(json.dumps({"messages": messages, **fields}).encode())
    (conversation,), _ = conversion.from_chat(schemas.parse_body(schemas.Chat, body))
    return loaded(name)[1].render(conversation).text


def messages_of(turns):
    marks = (f"text-{number}-" for number in range(1000))
    for index, turn in enumerate(turns):
        if turn in ("system", "developer", "user", "assistant"):
            yield {"role": turn, "content": next(marks)}
        elif turn == "empty":
            yield {"role": "assistant", "content": ""}
        elif turn == "refusal":
            yield {"role": "assistant", "content": [{"type": "refusal", "refusal": next(marks)}]}
        elif turn == "legacy call":
            function = {"name": "weather", "arguments": json.dumps({"city": next(marks)})}
            yield {"role": "assistant", "function_call": function}
            yield {"role": "function", "name": "weather", "content": next(marks)}
        else:
            ids = [f"call_k2Jx81mQ0pTz{index}{n}" for n in range(1 + (turn == "calls"))]
            shape = "%s{" if turn == "broken arguments" else '{"city": "%s"}'
            calls = [
                {"id": each, "function": {"name": "weather", "arguments": shape % next(marks)}}
                for each in ids
            ]
            content = next(marks) if turn == "text and call" else None
            yield {"role": "assistant", "content": content, "tool_calls": calls}
            for each in reversed(ids):
                content = None if turn == "null result" else next(marks)
                yield {"role": "tool", "tool_call_id": each, "content": content}


@pytest.mark.parametrize("name", OWN + PUBLISHED)
@settings(max_examples=60)
@example(["system", "system", "user", "user"], False)
@example(["system", "assistant", "user"], True)
@example(["system", "user", "calls", "user"], True)
@example(["system", "user", "text and call", "assistant", "system", "user", "call"], True)
@example(["system"], True)
@given(
    strategies.lists(strategies.sampled_from(TURNS), min_size=1, max_size=7), strategies.booleans()
)
def test_every_text_reaches_the_prompt_once(name, turns, has_tools):
    messages = list(messages_of(turns))

    prompt = render(name, messages, tools=TOOLS * has_tools)

    def marks(text):
        return sorted(re.findall(r"text-\d+-", text))

    assert marks(prompt) == marks(str(messages))
    assert "time" in prompt or not has_tools


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_a_conversation_that_the_template_takes_is_rendered_as_by_transformers(name):
    messages = list(messages_of(["system", "user", "assistant", "user"]))

    expected = loaded(name)[0].apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )

    assert render(name, messages) == expected


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_results_follow_the_order_of_their_calls(name):
    prompt = render(name, list(messages_of(["user", "calls"])), tools=TOOLS)

    # The second call's result was sent first.
    assert prompt.index("text-1-") < prompt.index("text-2-")
    assert prompt.index("text-4-") < prompt.index("text-3-")


@pytest.mark.parametrize("name", ["published gptoss", "published gemma4"])
def test_a_schema_that_the_template_cannot_write_still_reaches_the_prompt(name):
    properties = {"level": {"type": "integer", "enum": [1, 2], "default": 1}, "anything": True}
    function = {"name": "set_level", "parameters": {"type": "object", "properties": properties}}

    prompt = render(name, ASK, tools=[{"type": "function", "function": function}])

    assert all(each in prompt for each in ("set_level", "anything"))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("published qwen3", "none", {"enable_thinking": False}),
        ("published gemma4", "low", {"enable_thinking": True}),
        ("granite3", "high", {"thinking": True}),
        ("gptoss", "minimal", {"reasoning_effort": "low"}),
        ("published gptoss", "high", {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_effort_sets_the_templates_own_variable(name, effort, variables):
    expected = loaded(name)[0].apply_chat_template(
        ASK, tokenize=False, add_generation_prompt=True, **variables
    )

    assert render(name, ASK, reasoning_effort=effort) == expected != render(name, ASK)


@pytest.mark.parametrize("name", ["qwen3", "published qwen3"])
@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_the_end_of_the_prompt_can_be_chosen(name, options):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]

    expected = loaded(name)[0].apply_chat_template(messages, tokenize=False, **options)

    assert render(name, messages, **options) == expected != render(name, messages)


@pytest.mark.parametrize("name", ["gemma3", "published gemma3", "published ministral3"])
def test_continuing_an_empty_message_begins_a_reply(name):
    messages = [*ASK, {"role": "assistant", "content": ""}]

    expected = loaded(name)[0].apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)

    assert render(name, messages, continue_final_message=True) == expected


def test_merged_messages_keep_their_texts_apart_beside_an_image():
    tokenizer = loaded("published gemma3")[0]
    messages = [message_of("user", "one"), message_of("user", ["two", b"image", "a", "b"])]
    parts = [{"type": "text", "text": "one\n\ntwo"}, {"type": "image"}]
    merged = [{"role": "user", "content": parts + [{"type": "text", "text": t} for t in "ab"]}]

    prompt = ChatTemplate(tokenizer, needs_parts=True).render(Conversation(messages)).text

    expected = tokenizer.apply_chat_template(merged, tokenize=False, add_generation_prompt=True)
    assert prompt == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "to be false"),
        ({"reasoning_effort": "huge"}, "'huge'. It must be one of none"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "rm"}}}, "'rm'"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InvalidRequest, match=message):
        render("qwen3", ASK, **options)
