"""The command line. Exit status: 1 for a failed check or a missed bar, 2 for bad usage."""

import sys
from typing import Annotated

import typer

from glasshost import __version__
from glasshost.cli import bench, cache, check, explain, listing, tune
from glasshost.errors import Error, OpError

app = typer.Typer(
    help="Matrix products on a GPU or the CPU, with the fastest kernel that is right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS = (
    listing.devices,
    listing.candidates,
    explain.explain,
    tune.tune,
    check.check,
    bench.bench,
    cache.cache,
)
for command in _COMMANDS:
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"glasshost {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="glasshost")
    except Error as error:
        print(f"glasshost: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, OpError) else 1)
