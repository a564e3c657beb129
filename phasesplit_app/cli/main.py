"""The entry point of the `phasesplit` command: registers the subcommands and prints errors."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from phasesplit.core.errors import PhasesplitError
from phasesplit_app.cli import admin, generate, loadtest, plan, status
from phasesplit_app.cli.config.command import ConfiguredCommand, with_config
from phasesplit_app.cli.groups import with_groups
from phasesplit_app.cli.servers import batch, serve, standalone
from phasesplit_app.cli.terminal import say
from phasesplit_app.logs import configure_logging

app = typer.Typer(
    help="An LLM server that runs prefill and decode on separate pools of workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("phasesplit"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in (
    serve.serve,
    generate.generate,
    generate.chat,
    status.status,
    batch.batch,
    admin.scale,
    admin.restart,
    admin.drain,
    loadtest.loadtest,
    loadtest.report,
    plan.profile,
    plan.plan,
    standalone.worker,
    standalone.router,
):
    app.command(cls=ConfiguredCommand)(with_groups(with_config(command)))


def main() -> None:
    configure_logging()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="phasesplit")
    except PhasesplitError as error:
        say(f"error: {error}", style="red")
        sys.exit(1)
