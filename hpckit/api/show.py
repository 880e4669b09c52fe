"""Answers "what made this file?"."""

from __future__ import annotations

import os
from pathlib import Path

from hpckit.api.run import Run, SiteChoice, profile_of
from hpckit.records.finding import run_root
from hpckit.views.account import Account
from hpckit.views.explaining import account_of_file
from hpckit.views.origin import find_run_of, origin_in_run, origin_of_published


def show(path: str | os.PathLike[str], *, site: SiteChoice = None) -> Account:
    """The account of the attempt that made a file. It writes nothing.

    Args:
        path: in a task's folder under a run's `steps/` or `attempts/`, or published by a task.
        site: a site profile whose `run_root` holds the run that published it.

    Example:
        print(hpckit.show("results/rdf-300.png").command)
    """
    wanted = Path(os.path.abspath(path))
    run, publishing = find_run_of(wanted, run_root(profile_of(site)))
    state = Run(run).glance()
    if publishing:
        return account_of_file(state, origin_of_published(state, wanted, publishing))
    return account_of_file(state, origin_in_run(state, wanted))
