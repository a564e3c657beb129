"""Terminal output. Results go to stdout; progress, notes and errors go to stderr."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from phasesplit import Reply
from phasesplit.core.host.machine import format_bytes

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_INTERVAL_S = 15

_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Remove control characters, so that untrusted text cannot send terminal escape codes."""
    return _CONTROL_CHARACTERS.sub("", text)


def say(text: str, style: str | None = None, end: str = "\n") -> None:
    """Print a line to stderr."""
    _stderr.print(printable(text), style=style, end=end)


def write_result(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], to_stderr: bool = False
) -> None:
    table = Table(box=None, pad_edge=False)
    for cell in header:
        table.add_column(Text(printable(cell)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(stderr=to_stderr)
    console.width = console.width if console.is_terminal else 200
    console.print(table, "")


def announce_ready(**addresses: str) -> None:
    """Print the ready line. Scripts parse it, so its format is public."""
    print("ready", *(f"{name}={address}" for name, address in addresses.items()), flush=True)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Announce a slow step, and print how long it took."""
    say(f"{description} ...")
    start_s = time.monotonic()
    yield
    say(f"  done in {time.monotonic() - start_s:.1f} s", style="dim")


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows progress: a live line on a terminal, else one every 15 s."""
    logged_at_s = time.monotonic()

    def show(text: str) -> None:
        nonlocal logged_at_s
        status.update(Text(text))
        if not _stderr.is_terminal and time.monotonic() - logged_at_s > _LOG_INTERVAL_S:
            logged_at_s = time.monotonic()
            say(text)

    with _stderr.status("") as status:
        yield show


def describe_reply(reply: Reply) -> str:
    """Summarize a reply in one line: its workers, its token counts and its timings."""
    route, timing, usage = reply.route, reply.timing, reply.usage
    path = route.prefill_worker
    if route.decode_worker != route.prefill_worker:
        path += f" -> {format_bytes(route.kv_bytes)} of KV -> {route.decode_worker}"
    else:
        path += f" ({route.reason.replace('_', ' ')})"
    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    stages = ", ".join(
        f"{name.removesuffix('_s')} {seconds * 1e3:.0f} ms"
        for name, seconds in vars(timing).items()
    )
    return (
        f"{path} | {usage.prompt_tokens} tokens in{cached}, {usage.completion_tokens} out "
        f"({reply.finish_reason}) | {stages}"
    )
