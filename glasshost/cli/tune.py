"""`glasshost tune`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from glasshost.cli.output import DeviceOption, JsonFlag, print_json
from glasshost.errors import OpError
from glasshost.progress import progress

_INTERRUPTED = 130


def tune(
    problems: Annotated[
        Path | None,
        typer.Argument(
            help="A file that a program wrote under GLASSHOST_RECORD=FILE. "
            "Default: the small squares from 3 to 64."
        ),
    ] = None,
    device: DeviceOption = "auto",
    table: Annotated[Path | None, typer.Option(help="Write here, not to the local table.")] = None,
    in_tree: Annotated[
        bool, typer.Option("--in-tree", help="Write to the plugin's shipped table.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check and time every candidate, and keep the winners. Status 1 if a problem has none."""
    from glasshost.dispatch import find_device
    from glasshost.tuning.recorded import recorded
    from glasshost.tuning.tuner import Tuner

    if table and in_tree:
        raise OpError("tune takes --table or --in-tree, not both")
    inspected = recorded(problems) if problems else []
    tuner = Tuner(inspected, find_device(device), table, in_tree)
    try:
        with progress("tuning", len(tuner.jobs)) as advance:
            tuner.run(advance)
    except KeyboardInterrupt:
        print("interrupted; the rows so far are kept", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        if as_json:
            print_json(tuner.report.to_dict())
        else:
            print(tuner.report)
    raise typer.Exit(0 if all(x.winner for x in tuner.report.outcomes) else 1)
