"""Writes a job request as an sbatch script that a person can read."""

from __future__ import annotations

import re
from pathlib import Path

from hpckit.backends.base import Directive, JobRequest
from hpckit.model.errors import InputError

#: Comments line up at this column, unless a directive is longer.
_COLUMN = 38


def directives_of(request: JobRequest) -> list[Directive]:
    directives = [Directive("job-name", request.name), *request.directives]
    if request.log:
        directives.append(Directive("output", _log_pattern(request.log, request.jobs)))
    return directives


def render(request: JobRequest) -> str:
    lines = ["#!/bin/bash", *(f"# {_one_line(note)}" for note in request.notes)]
    for directive in directives_of(request):
        line = f"#SBATCH --{directive.name}{f'={quote(directive.value)}' if directive.value else ''}"
        reason = f"# {_one_line(directive.reason)}"
        if not directive.reason:
            lines.append(line)
        elif len(line) < _COLUMN:
            lines.append(line.ljust(_COLUMN) + reason)
        else:
            lines += [reason, line]
    return "\n".join((*lines, "", *request.body, ""))


def quote(value: str) -> str:
    """sbatch is not a shell: it expands nothing, a backslash escapes even inside quotes, and `#` ends the line."""
    if re.search(r"[\n\r\0]", value):
        raise InputError(f"{value!r} cannot stand in an #SBATCH line", "Remove the line break from it.")
    return value if re.fullmatch(r"[\w@%+=:,./\[\]-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _log_pattern(log: Path, jobs: int) -> str:
    if "\\" in str(log):
        raise InputError(f"Slurm cannot write logs under {log.parent}", "Use a path with no backslash in it.")
    return f"{str(log.parent).replace('%', '%%')}/{log.name.format(index='%a' if jobs > 1 else 0)}"


def _one_line(text: str) -> str:
    return " ".join(text.split())
