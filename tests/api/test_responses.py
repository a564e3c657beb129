"""The Responses API, through OpenAI's client and against its types."""

import asyncio
import json
import re

import pytest
from openai import BadRequestError, NotFoundError
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from phasesplit import Unavailable
from router import limits
from router.outputs.generation import Generation, OutputDelta
from tests.support.agent_model import FIRST_THOUGHT, FORECAST, SECOND_THOUGHT, write_agent_model
from tests.support.cluster import Cluster

EVENT = TypeAdapter(ResponseStreamEvent)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "get_weather", "parameters": PARAMETERS, "strict": True}
CHAT_TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}
ASK = [{"role": "user", "content": "Weather?"}]
CALL = {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "Oslo: 7 C"}


class Forecast(BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Cluster(write_agent_model(tmp_path_factory.mktemp("agent"))) as cluster:
        yield cluster


def events_of(cluster, **body):
    status, headers, text = cluster.http("/v1/responses", body | {"stream": True})
    assert (status, headers["Content-Type"]) == (200, "text/event-stream")
    named = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    events = [EVENT.validate_json(data, strict=True) for _, data in named]
    assert [each.type for each in events] == [name for name, _ in named]
    assert [each.sequence_number for each in events] == list(range(text.count("data: ")))
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_with_reasoning_and_a_typed_result(agent, streams):
    def respond(items):
        options = {"model": agent.model, "input": items, "tools": [TOOL], "text_format": Forecast}
        if not streams:
            return openai.responses.parse(**options)
        with openai.responses.stream(**options) as stream:
            return stream.get_final_response()

    with agent.openai() as openai:
        thought, call = respond(ASK).output
        second = respond([*ASK, thought, call, RESULT | {"call_id": call.call_id}])

    assert [thought.content[0].text, second.output[0].content[0].text] == [
        FIRST_THOUGHT,
        SECOND_THOUGHT,
    ]
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    assert second.output_parsed == Forecast(**FORECAST)


FORMAT = {"type": "json_schema", "name": "f", "schema": Forecast.model_json_schema()}
BODIES = {
    "a call": ({"input": "Weather?", "tools": [TOOL]}, "completed", ["reasoning", "function_call"]),
    "a named function": (
        {"input": ASK, "tools": [TOOL], "tool_choice": {"type": "function", "name": "get_weather"}},
        "completed",
        ["reasoning", "function_call"],
    ),
    "a call that is not allowed": (
        {"input": ASK, "tools": [TOOL], "tool_choice": "none", "metadata": {"a": "b"}},
        "completed",
        ["reasoning", "message"],
    ),
    "a format": (
        {"input": [*ASK, CALL, RESULT], "text": {"format": FORMAT}, "reasoning": {"effort": "low"}},
        "completed",
        ["reasoning", "message"],
    ),
    "cut short": ({"input": ASK, "max_output_tokens": 4}, "incomplete", ["reasoning"]),
    "empty": ({"input": [*ASK, CALL, RESULT | {"output": "?"}]}, "completed", ["message"]),
}


@pytest.mark.parametrize("case", BODIES)
def test_every_event_has_openais_type_and_the_deltas_add_up(agent, case):
    body, status, kinds = BODIES[case]

    whole = Response.model_validate_json(agent.http("/v1/responses", body)[2], strict=True)
    events = events_of(agent, **body)

    last = events[-1].response
    assert [events[0].type, events[-1].type] == ["response.created", f"response.{status}"]
    assert (whole.status, [item.type for item in whole.output]) == (status, kinds)
    assert without_ids(last) == without_ids(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.output
    for item in last.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(deltas) == text


def test_it_gets_the_prompt_and_the_usage_of_the_same_chat(agent):
    thought = {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm"}],
    }
    said = {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]}
    call = {"id": "c1", "function": {"name": "get_weather", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": "c1", "content": RESULT["output"]},
    ]

    with agent.openai() as openai:
        chat = openai.chat.completions.create(model="", messages=messages, tools=[CHAT_TOOL]).usage
        items = [*ASK, thought, said, CALL, RESULT]
        usage = openai.responses.create(input=items, instructions="Be brief.", tools=[TOOL]).usage

    assert (usage.input_tokens, usage.output_tokens) == (chat.prompt_tokens, chat.completion_tokens)
    # Only the same tokens can hit the prefix cache. Its blocks have 16.
    assert usage.input_tokens_details.cached_tokens >= usage.input_tokens - 16
    reasoning_tokens = usage.output_tokens_details.reasoning_tokens
    assert 0 < reasoning_tokens == chat.completion_tokens_details.reasoning_tokens


def test_a_stream_gets_comments_while_the_parser_holds_its_tokens_back(agent, monkeypatch):
    deltas = Generation.deltas

    async def holding_back(generation):
        for _ in range(300):  # As during a long JSON value in an XML call.
            generation.read_tokens += 1
            yield OutputDelta("1", (), [])
            await asyncio.sleep(0.001)
        monkeypatch.setattr(limits, "KEEP_ALIVE_S", 60)
        async for delta in deltas(generation):
            yield delta

    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(Generation, "deltas", holding_back)
    text = agent.http("/v1/responses", {"input": "Weather?", "stream": True})[2]

    assert text.count(": keep-alive\n\n") >= 2


def test_an_error_in_mid_stream_is_a_failed_response(agent, monkeypatch):
    deltas = Generation.deltas

    async def breaking(generation):
        yield await anext(deltas(generation))
        raise Unavailable("No worker is left.")

    monkeypatch.setattr(Generation, "deltas", breaking)
    failed = events_of(agent, input="Weather?")[-1]

    assert (failed.type, failed.response.error.message) == ("response.failed", "No worker is left.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported.*stores no"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"input": [{"id": "msg_1"}]}, "item_reference.*stores no items"),
        ({"tools": [{"type": "web_search"}]}, "web_search.*no hosted"),
        ({"background": True}, "background=True is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "0 messages"),
        ({"input": [{}] * (limits.MAX_MESSAGES + 1)}, "10001 items in input"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema is missing"),
        ({"input": "word " * 5000}, "maximum context length is 4096"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(agent, options, message):
    with agent.openai() as openai, pytest.raises(BadRequestError, match=message):
        openai.responses.create(**{"input": "Hello"} | options)


def test_openais_other_routes_say_that_they_are_not_supported(openai):
    with pytest.raises(NotFoundError, match="stores none"):
        openai.responses.retrieve("resp_1")
    with pytest.raises(NotFoundError, match="/v1/embeddings is not supported"):
        openai.embeddings.create(model="any", input="a")


def test_a_resumed_stream_goes_on_in_the_middle_of_reasoning_or_a_call(agent):
    whole = agent.client.chat(ASK, tools=[CHAT_TOOL])

    for cut in range(1, len(whole.token_ids)):
        stream = agent.client.stream(ASK, tools=[CHAT_TOOL], max_tokens=cut)
        before = list(stream)
        request = stream._request._request
        request.options.ClearField("max_tokens")
        request.resume.started.max_tokens = 100
        request.resume.generated_ids[:] = whole.token_ids[:cut]
        *chunks, last = agent.client._stub.Generate(request)

        pieces = [*before, *(each.chunk for each in chunks)]
        arguments = "".join(call.arguments for each in pieces for call in each.tool_calls)
        assert arguments == whole.tool_calls[0].arguments
        assert last.finished.usage.reasoning_tokens == whole.reasoning_tokens
        assert last.finished.finish_reason == "tool_calls"
