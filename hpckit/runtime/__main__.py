"""`python -m hpckit.runtime ROLE RUN ...`: what job scripts, and the processes that they start, run."""

from __future__ import annotations

import sys
from pathlib import Path

from hpckit.model.errors import HpckitError
from hpckit.records.layout import RunDir


def main(role: str, directory: str, *rest: str) -> int:
    if role == "elastic":
        from hpckit.runtime.elastic import run_elastic_job

        return run_elastic_job(Path(directory), rest[0])
    run = RunDir(Path(directory))
    if role == "job":
        from hpckit.runtime.job import run_job

        return run_job(run, rest[0], int(rest[1]), rest[2])
    if role == "advance":
        from hpckit.runtime.job import advance_from_job

        return advance_from_job(run, now=float(rest[0]))
    from hpckit.runtime.roles import play
    from hpckit.runtime.task import Task

    return play(role, Task.open(run, rest[0], int(rest[1]), int(rest[2])))


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except HpckitError as error:
        print(f"hpckit: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        sys.exit(f"hpckit: {error}")
