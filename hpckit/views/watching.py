"""Live progress, in a notebook, on a terminal, or as lines for a log."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.views.status import how_far, metrics_of

Watcher = Callable[[RunState], None]
#: Seconds between two lines of a step's metrics, where nothing can be redrawn.
METRICS_INTERVAL = 60
COLOURS = {
    **dict.fromkeys(("succeeded", "active"), "green"),
    **dict.fromkeys(("failed", "overdue", "disabled"), "red"),
    **dict.fromkeys(("blocked", "cancelled", "paused"), "yellow"),
    "running": "cyan",
}


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def watching(lines: bool = True) -> Iterator[Watcher]:
    """Where nothing can be redrawn, `lines` asks for one whenever a step's state changes."""
    if in_notebook():
        from hpckit.views.pages import run_page

        show = _notebook_display("text/html")
        yield lambda state: show(run_page(state))
    elif sys.stderr.isatty():
        with _terminal_display() as show:
            yield lambda state: show(_live_table(state))
    else:
        seen: dict[str, str] = {}
        told_at: dict[str, float] = {}

        def print_metrics(state: RunState) -> None:
            for name, tasks in state.tasks.items():
                running = next((task for task in tasks if task.state is State.RUNNING), None)
                if (
                    running
                    and time.monotonic() > told_at.get(name, -math.inf) + METRICS_INTERVAL
                    and metrics_of(running)
                ):
                    told_at[name] = time.monotonic()
                    print(f"{name}: {how_far(state, name)[1]}", file=sys.stderr)

        def print_changes(state: RunState) -> None:
            now = {name: state.state_of(name).value for name in state.tasks}
            now["Slurm"] = "does not answer; still trying" if state.queue.unreachable else "answers"
            for name, line in now.items():
                if lines and seen.get(name, "answers" if name == "Slurm" else "pending") != line:
                    print(f"{name}: {line}", file=sys.stderr)
            seen.update(now)
            if lines:
                print_metrics(state)

        yield print_changes


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """One line that says what is being waited for, and is gone afterwards."""
    if in_notebook():
        show = _notebook_display("text/plain")
        try:
            yield show
        finally:
            show("")
    elif sys.stderr.isatty():
        from rich.text import Text

        with _terminal_display() as show:
            yield lambda text: show(Text(text))
    else:
        told = {""}

        def print_once(text: str) -> None:
            if text not in told:
                told.add(text)
                print(text, file=sys.stderr)

        yield print_once


def _notebook_display(kind: str) -> Callable[[Any], None]:
    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()
    shown: list[str] = []

    def show(text: str) -> None:
        if shown != [text]:
            (handle.update if shown else handle.display)({kind: str(text)}, raw=True)
            shown[:] = [text]

    return show


@contextmanager
def _terminal_display() -> Iterator[Callable[[Any], None]]:
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        yield live.update


def _live_table(state: RunState) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for name, tasks in state.tasks.items():
        word, (done, note) = state.state_of(name), how_far(state, name)
        grid.add_row(
            name,
            Text(word, COLOURS.get(word, "dim")),
            ProgressBar(sum(task.size for task in tasks) or 1, done, width=24),
            Text(note),
        )
    if state.queue.unreachable:
        grid.add_row("", Text("Slurm does not answer; still trying", "yellow"))
    return grid
