"""Options and output that several verbs share."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import click

from hpckit.model.errors import HpckitError, InputError
from hpckit.model.resources import RESOURCE_KEYS, Resources
from hpckit.model.values import strict_json

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
site_option = click.option("--site", metavar="PROFILE", help="A site profile, by name or by file.")
run_argument = click.argument("run", required=False, shell_complete=lambda _, __, begun: _run_names(begun))

_RESOURCE_HELP = {
    "gpus": "GPUs in all.",
    "gpus_per_node": "GPUs on each node.",
    "nodes": "Nodes.",
    "processes": "Processes in all; by default one for each GPU.",
    "gpu_type": "A GPU model, such as a100.",
    "gpu_memory": "The least memory of each GPU.",
    "gpu_share": "A part of one GPU, such as 1/4.",
    "cpus": "CPUs for each process.",
    "memory": "Memory for each process, such as 8G.",
    "time": "The time limit, such as 90m or 12:00:00.",
    "placement": "any, compact or strict.",
    "patience": "How long to wait for a compact place.",
}


def _stack(command: F, options: Iterable[Callable[[F], F]]) -> F:
    for option in reversed(list(options)):
        command = option(command)
    return command


def param_option(command: F) -> F:
    option = click.option(
        "-p", "--param", "params", multiple=True, metavar="KEY=VALUE", callback=_params, help="Set a param."
    )
    return option(command)


def workflow_options(command: F) -> F:
    return _stack(
        command,
        [
            click.argument("file", type=click.Path(readable=False)),
            param_option,
            click.option("--label", help="Name the run; by default its params do."),
            site_option,
            click.option("--local", is_flag=True, help="Use this machine, not Slurm."),
            click.option(
                "--due", metavar="TIME", callback=_due, help="The run.due of a run by hand, as 2026-03-01T02:00."
            ),
            click.option("--retry", is_flag=True, help="Run failed tasks again too."),
            click.option(
                "--reuse/--no-reuse", default=None, help="Take identical results from your other runs, or take none."
            ),
            click.option(
                "--resume",
                multiple=True,
                metavar="STEP",
                help="Go on from STEP's checkpoint although its recipe changed. STEP@N chooses among several.",
            ),
            click.option("--until", multiple=True, metavar="STEP", help="Run only STEP and what it needs."),
            click.option("--force", multiple=True, metavar="STEP", help="Run STEP again although it is up to date."),
            click.option("--together", is_flag=True, help="Run all steps in one group, which waits in the queue once."),
        ],
    )


def resource_options(command: F) -> F:
    def option(key: str) -> Callable[[F], F]:
        flag = f"--{key.replace('_', '-')}"
        if key == "exclusive":
            return click.option(flag, is_flag=True, default=None, help="Take whole nodes.")
        if key == "sbatch":
            return click.option(flag, multiple=True, metavar="--FLAG=VALUE", help="Any other sbatch flag.")
        return click.option(flag, metavar="VALUE", help=_RESOURCE_HELP.get(key, "As for sbatch."))

    return _stack(command, map(option, RESOURCE_KEYS))


def resources_from(options: dict[str, Any]) -> Resources:
    return Resources(**{key: value for key, value in options.items() if value not in (None, (), False)})


def _params(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise InputError("a param needs a value", f"Write -p {pair}=VALUE.", f"-p {pair}")
    return dict(pair.split("=", 1) for pair in pairs)


def _run_names(begun: str) -> list[str]:
    from hpckit.api.run import runs

    try:
        return [run.name for run in runs() if run.name.startswith(begun)]
    except HpckitError:
        return []


def _due(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        due = datetime.fromisoformat(text)
        due.astimezone()  # this fails in the first and last days that a date can have
    except (ValueError, OverflowError, OSError):
        raise InputError(f"got {text!r}", "Give a time such as 2026-03-01T02:00.", "--due") from None
    return due


def say(text: str) -> None:
    """Talk goes to stderr, so that stdout holds data alone."""
    click.echo(text, err=True)


def print_json(data: object) -> None:
    click.echo(json.dumps(strict_json(data), indent=2 if sys.stdout.isatty() else None))


def print_json_list(items: Iterable[object]) -> None:
    """As `print_json`, for more items than memory may hold. A terminal gets one on each line."""
    comma = ",\n " if sys.stdout.isatty() else ", "
    sys.stdout.writelines(json_list((json.dumps(strict_json(item)) for item in items), comma))


def json_list(items: Iterable[str], comma: str = ", ") -> Iterator[str]:
    """The parts of a line that has these JSON texts as a list."""
    yield "["
    for number, item in enumerate(items):
        yield comma + item if number else item
    yield "]\n"
