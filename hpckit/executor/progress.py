"""An executor's progress in a notebook."""

from __future__ import annotations

from typing import Any

from hpckit.engine.state import RunState
from hpckit.executor.manager import Manager
from hpckit.views.pages import run_page
from hpckit.views.watching import in_notebook


def show(manager: Manager, text: str) -> None:
    """Display the run, and keep that up to date for as long as the executor lives, with no cell running."""
    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()
    shown = str(run_page(manager.run.glance(shared=True)))
    handle.display({"text/html": shown, "text/plain": text}, raw=True)

    def update(state: RunState) -> None:
        nonlocal shown
        page = str(run_page(state))
        if page != shown:
            shown = page
            handle.update({"text/html": page, "text/plain": text}, raw=True)

    if in_notebook():
        manager.watchers.append(update)


def show_if_unseen(manager: Manager, text: str) -> None:
    """For a cell that is about to wait."""
    if in_notebook() and manager.pending and not manager.watchers:
        manager.publish()
        show(manager, text)
