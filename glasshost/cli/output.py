"""Tables and progress for people, JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, or a name such as cuda:0.")]

# In a pipe or a log nothing should be folded.
_UNLIMITED_WIDTH = 10_000


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(x, overflow="fold") for x in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    width = None if Console().is_terminal else _UNLIMITED_WIDTH
    Console(width=width, markup=False, highlight=False, emoji=False).print(table)


def print_reasons(reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        print(f"{name}: {reason}")
