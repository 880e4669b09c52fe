"""`hpckit logs`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import click

from hpckit.api.run import Run, open_run
from hpckit.cli.choosing import open_with_step
from hpckit.cli.common import json_option, print_json_list, run_argument, say, site_option
from hpckit.engine.choice import Choice
from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.model.errors import InputError
from hpckit.records.logs import Log
from hpckit.views.functions import Functions
from hpckit.views.status import check_rank, explain
from hpckit.views.status_text import task_title
from hpckit.views.unfolding import each_log


@click.command()
@run_argument
@click.argument("step", required=False)
@click.option("--step", "named_step", help="Only this step.")
@click.option("--task", "tasks", type=int, multiple=True, metavar="INDEX", help="Only this task of each step.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Only this rank's lines, with no prefix.")
@click.option("--failed", is_flag=True, help="Only the tasks that failed, and then why each did.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@site_option
@json_option
def logs(
    run: str | None,
    step: str | None,
    named_step: str | None,
    tasks: tuple[int, ...],
    rank: int | None,
    failed: bool,
    follow: bool,
    site: str | None,
    as_json: bool,
) -> None:
    """Print what a run's tasks printed. A step's name alone means that step of the latest run.

    Example: hpckit logs simulate -f
    """
    handle, step = _open(run, step or named_step, site)

    def look(shared: bool) -> RunState:
        return handle.focus_on(tasks, shared)

    state = look(shared=False)
    if rank is not None:
        check_rank(state, [step] if step else state.tasks, rank)
    if as_json:
        chosen = _chosen(state, step, tasks, rank, failed)
        print_json_list(
            {"step": name, "index": index, "state": own, "logs": [str(log.path) for log in found]}
            for name, index, own, found in chosen
        )
        return
    printed: dict[tuple[str, int, int], int] = {}
    current = None
    while True:
        functions = Functions(state)
        for name, index, _, found in _chosen(state, step, tasks, rank, failed):
            for number, log in enumerate(found, 1):
                place = (name, index, number)
                for block in log.blocks(skip=printed.get(place, 0)):
                    if current != place:
                        title = task_title(name, index, functions.params(name, index))
                        say(f"==> {title}{f', attempt {number}' * (number > 1)} <==")
                    sys.stdout.buffer.write(block)
                    sys.stdout.flush()
                    current, printed[place] = place, printed.get(place, 0) + len(block)
        if not follow or state.finished or not state.records.has_plan:
            break
        time.sleep(1)
        state = look(shared=True)
    if not printed and rank is not None:
        say(f"rank {rank} has printed nothing")
    elif not printed:
        say(f"task {tasks[0]} has printed nothing" if len(tasks) == 1 else "no such task has printed anything")
    if failed:
        _say_causes(state, step, tasks)


def _say_causes(state: RunState, step: str | None, indices: tuple[int, ...]) -> None:
    """A task that was killed prints no cause itself."""
    for name, tasks in Choice([step] if step else (), indices).tasks(state).items():
        for task in tasks:
            if task.state is State.FAILED:
                say(f"{name}[{task.index}] failed: {explain(state, state.plan.steps[name], task)}")


def _open(run: str | None, step: str | None, site: str | None) -> tuple[Run, str | None]:
    try:
        return open_run(run, site=site), step
    except InputError:
        if step is not None:
            raise
    handle, _, step = open_with_step(run, None, site)
    return handle, step


def _chosen(
    state: RunState, step: str | None, indices: tuple[int, ...], rank: int | None, failed: bool
) -> Iterator[tuple[str, int, State, list[Log]]]:
    for name, tasks in Choice([step] if step else (), indices).tasks(state).items():
        wanted = (task for task in tasks if not failed or task.state is State.FAILED)
        yield from ((name, *own) for own in each_log(wanted, rank))
