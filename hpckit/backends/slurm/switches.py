"""Keeps `--switches` from failing a trial."""

from __future__ import annotations

from dataclasses import replace

from hpckit.backends.base import JobRequest


def without_switch_wait(request: JobRequest) -> JobRequest:
    """The job as it will be when its wait for switches is over.

    A real job waits that long and then takes any nodes. In a trial no time passes, so Slurm refuses the job unless
    its greedy choice meets the count. The count itself stays, since it turns topology on at some sites.
    """
    directives = list(request.directives)
    for index, directive in enumerate(directives):
        if directive.name == "switches":
            directives[index] = replace(directive, value=f"{directive.value.partition('@')[0]}@0")
    return replace(request, directives=tuple(directives))
