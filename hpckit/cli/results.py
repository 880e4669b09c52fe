"""`hpckit results`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import click

from hpckit.cli.choosing import open_with_step
from hpckit.cli.common import json_list, json_option, run_argument, say, site_option
from hpckit.engine.state import RunState
from hpckit.model.errors import InputError
from hpckit.model.numbers import spelled_json
from hpckit.model.values import strict_json
from hpckit.views.results import Table, as_csv, cell_text, results_table
from hpckit.views.status import why_no_tasks
from hpckit.views.text import printable

#: The plain table cuts a longer cell short.
MAX_CELL = 60


@click.command()
@run_argument
@click.argument("step", required=False)
@click.option("--sort", multiple=True, metavar="COLUMN", help="Order the rows; -COLUMN puts the largest first.")
@click.option("--csv", "is_csv", is_flag=True, help="Print CSV.")
@site_option
@json_option
def results(
    run: str | None, step: str | None, sort: tuple[str, ...], is_csv: bool, site: str | None, as_json: bool
) -> None:
    """Print each task's swept names and value as a table. With no step, that is of all steps that give values.

    Example: hpckit results train --sort -accuracy --csv > results.csv
    """
    if is_csv and as_json:
        raise InputError("--csv and --json exclude each other", "Give one of them.")
    _, state, step = open_with_step(run, step, site)
    with results_table(state, step) as found:
        found.sort(sort)
        if not found:
            say(_why_empty(state, step))
        if as_json:
            _write(json_list(spelled_json(strict_json(row), ", ", ": ") for row in found.mappings()))
        elif is_csv:
            _write(as_csv(found))
        elif found:
            _write(_describe(found))


def _why_empty(state: RunState, step: str | None) -> str:
    if step in state.tasks:
        return f"{step} has no tasks: {printable(why_no_tasks(state, step))}"
    return "no task gives a value: a `call` returns one, and a command writes JSON to {{ task.value }}"


def _write(texts: Iterable[str]) -> None:
    """A file gets each character as it is, and a terminal none that it would act on."""
    is_terminal = sys.stdout.isatty()
    for text in texts:
        shown = printable(text.replace("\r\n", "\n"), keep="\n") if is_terminal else text
        sys.stdout.buffer.write(shown.encode(errors="backslashreplace"))


def _describe(found: Table) -> Iterator[str]:
    """Goes through the rows twice: for the columns' widths, and for the lines."""
    header = [printable(column) for column in found.columns]
    widths = [len(name) for name in header]
    for row in found:
        widths = list(map(max, widths, map(len, map(_short, row))))
    for cells in itertools.chain([header], (map(_short, row) for row in found)):
        yield "  ".join(map(str.ljust, cells, widths)).rstrip() + "\n"


def _short(cell: Any) -> str:
    text = printable(cell_text(cell))
    if len(text) > MAX_CELL:
        return "…" + text[1 - MAX_CELL :] if text.startswith("/") else text[: MAX_CELL - 1] + "…"
    return text
