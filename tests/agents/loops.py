"""Runs one framework's tool loop, as its own tutorial would, and prints what happened as JSON.

This runs in `.venv-agents`. The server is found through OPENAI_BASE_URL and nothing else.
"""

import asyncio
import json
import sys

from pydantic import BaseModel

QUESTION, TOO_LONG = "What is the weather in Oslo?", "word " * 5000
framework, model = sys.argv[1:]
cities_asked = []


class Forecast(BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Look up the weather in a city."""
    cities_asked.append(city)
    return f"{city}: 7 C"


def name_of_error(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]
    return []


def openai_agents():
    from agents import Agent, Runner, function_tool

    tools = [function_tool(get_weather)]
    agent = Agent("Weather", model=f"openai/{model}", tools=tools, output_type=Forecast)

    async def both():
        whole, streamed = await Runner.run(agent, QUESTION), Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    return asyncio.run(both()), []


def pydantic_ai():
    from pydantic_ai import Agent

    agent = Agent(f"openai:{model}", tools=[get_weather], output_type=Forecast)

    async def both():
        whole = await agent.run(QUESTION)
        async with agent.run_stream(QUESTION) as streamed:
            return [whole.output, await streamed.get_output()]

    return asyncio.run(both()), []


def langchain():
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{model}", tools=[get_weather], response_format=Forecast)
    question = {"messages": [("user", QUESTION)]}
    whole = agent.invoke(question)
    events = agent.stream(question, stream_mode=["messages", "values"])
    streamed = [state for mode, state in events if mode == "values"][-1]
    results = [each["structured_response"] for each in (whole, streamed)]
    return results, name_of_error(lambda: agent.invoke({"messages": [("user", TOO_LONG)]}))


def litellm():
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]

    def ask(messages, stream):
        options = {"tools": tools, "response_format": Forecast, "stream": stream}
        reply = litellm.completion(f"openai/{model}", messages, **options)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    def loop(stream):
        messages = [{"role": "user", "content": QUESTION}]
        messages.append(ask(messages, stream))
        for call in messages[-1].tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return Forecast.model_validate_json(ask(messages, stream).content)

    too_long = [{"role": "user", "content": TOO_LONG}]
    return [loop(False), loop(True)], name_of_error(lambda: ask(too_long, False))


def allow_only_loopback(event, arguments):
    """A release that adds telemetry then fails to send it."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"This test may not reach {arguments[0]}.")


sys.addaudithook(allow_only_loopback)
results, overflow = globals()[framework]()
assert all(isinstance(each, Forecast) for each in results), results
results = [each.model_dump() for each in results]
print(json.dumps({"results": results, "asked": cities_asked, "overflow": overflow}))
