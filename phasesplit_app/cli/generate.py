"""`phasesplit generate` and `phasesplit chat`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from phasesplit import Client, InvalidRequest, Options, Reply
from phasesplit.client.requests import Messages
from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import describe_reply, say, write_result

_DEFAULT_MAX_TOKENS = 256

MaxTokens = Annotated[
    int | None, Option(help="The most tokens to generate.", show_default=str(_DEFAULT_MAX_TOKENS))
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", show_default="the model's")]
TopK = Annotated[int | None, Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, Option(help="The threshold for nucleus sampling.")]
Seed = Annotated[int | None, Option(help="Makes the reply repeatable.")]
Stop = Annotated[list[str] | None, Option(help="A stop string. May be repeated.")]


def generate(
    prompt: Annotated[str, Argument(help="The text to continue, or - for standard input.")],
    *,
    client: access.ApiClient,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
) -> None:
    """Continue a text. To ask an instruction-tuned model a question, use chat."""
    options = Options(max_tokens=max_tokens, temperature=temperature, seed=seed)
    options |= Options(top_k=top_k, top_p=top_p, stop=stop)
    with client:
        _print_reply(client, sys.stdin.read() if prompt == "-" else prompt, options)


def chat(
    message: Annotated[str | None, Argument(help="Send only this message, and exit.")] = None,
    *,
    client: access.ApiClient,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    image: Annotated[
        list[Path] | None, Option(help="An image for the first message. May be repeated.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Chat with the model. Each line of input is one message."""
    options = Options(max_tokens=max_tokens, temperature=temperature, seed=seed)
    history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    opening_turns = len(history)

    def with_user_message(text: str) -> list[dict[str, Any]]:
        content = [*image, text] if image and len(history) == opening_turns else text
        return [*history, {"role": "user", "content": content}]

    with client:
        if message is not None:
            _print_reply(client, with_user_message(message), options)
            return
        say(f"Talking to {client.status().model}. Ctrl-D ends the chat.", style="dim")
        for messages in map(with_user_message, _input_lines()):
            try:
                reply = _print_reply(client, messages, options)
            except InvalidRequest as error:
                if not sys.stdin.isatty():
                    raise
                say(f"error: {error} The message was not added to the history.", style="red")
            else:
                history = [*messages, reply.message]


def _input_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _print_reply(client: Client, prompt: str | Messages, options: Options) -> Reply:
    if options["max_tokens"] is None:
        # Try the default first. If it does not fit the context, let the server choose the limit.
        with contextlib.suppress(InvalidRequest):
            return _print_reply(client, prompt, options | Options(max_tokens=_DEFAULT_MAX_TOKENS))
    stream = client.stream(prompt, **options)
    is_reasoning = False
    for chunk in stream:
        if chunk.reasoning_content:
            say(chunk.reasoning_content, style="dim", end="")
            is_reasoning = True
        if is_reasoning and chunk.text:
            say("\n")
            is_reasoning = False
        write_result(chunk.text)
    if is_reasoning:
        say("")
    write_result("\n")
    say(describe_reply(stream.reply), style="dim")
    return stream.reply
