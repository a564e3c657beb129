"""The `phasesplit` command."""

import sys

import typer

from phasesplit.core.errors import PhasesplitError
from phasesplit_app.cli import ask, serve, standalone, status
from phasesplit_app.cli.terminal import say
from phasesplit_app.logs import configure_logging

app = typer.Typer(
    help="An LLM server that runs prefill and decode on separate pools of workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve.serve,
    ask.generate,
    ask.chat,
    status.status,
    standalone.worker,
    standalone.router,
):
    app.command()(command)


def main() -> None:
    configure_logging()
    try:
        app(prog_name="phasesplit")
    except PhasesplitError as error:
        say(f"error: {error}", style="red")
        sys.exit(1)
