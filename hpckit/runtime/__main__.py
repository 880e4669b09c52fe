"""`python -m hpckit.runtime ROLE RUN ...`: what job scripts, and the processes that they start, run."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.model.errors import HpckitError, InputError
from hpckit.records.layout import RunDir

if TYPE_CHECKING:
    from hpckit.runtime.task import Task

#: How many arguments follow the directory, where that is not three. hpckit adds a job's last one as it submits.
_ARGUMENTS = {"mend": 0, "elastic": 1, "advance": 1, "debug": 1, "shell": 1}


def main(role: str = "", directory: str = "", *rest: str) -> int:
    if len(rest) != _ARGUMENTS.get(role, 3):
        raise _started_by_hand()
    if role == "elastic":
        from hpckit.runtime.elastic import run_elastic_job

        return run_elastic_job(Path(directory), rest[0])
    run = RunDir(Path(directory))
    if role == "job":
        from hpckit.runtime.job import run_job

        return run_job(run, rest[0], int(rest[1]), rest[2])
    if role == "mend":
        from hpckit.runtime.job import mend_from_job

        return mend_from_job(run)
    if role == "group":
        from hpckit.runtime.host import run_host

        return run_host(run, rest[0], int(rest[1]), rest[2])
    if role == "inner":
        from hpckit.runtime.inner import run_sent

        return run_sent(run, rest[0], int(rest[1]), rest[2])
    if role == "advance":
        from hpckit.runtime.job import advance_from_job

        return advance_from_job(run, now=float(rest[0]))
    if role in ("debug", "shell"):
        from hpckit.runtime.debug import run_debugged

        return run_debugged(run, rest[0], with_shell=role == "shell")
    if role == "attach":
        from hpckit.runtime.debug import run_attached

        run_attached(run, rest[0], int(rest[1]), int(rest[2]))
    from hpckit.runtime.roles import perform, play
    from hpckit.runtime.task import Task

    task = Task.open(run, rest[0], int(rest[1]), int(rest[2]))
    if role == "worker":
        return perform(_serve_warm, task)
    return play(role, task)


def _serve_warm(task: Task) -> int:
    """The import is in here so that its failure, in a step's own Python, is reported as the task's."""
    from hpckit.runtime.warm import serve

    return serve(task)


def _started_by_hand() -> InputError:
    return InputError(
        "a job's script cannot be started by hand, with bash or with sbatch: it is kept as a record",
        "Run its tasks with `hpckit submit` or `hpckit retry`. For a script of your own, see `hpckit script`.",
    )


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except HpckitError as error:
        print(f"hpckit: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        sys.exit(f"hpckit: {error}")
