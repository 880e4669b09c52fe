"""What a back end is asked, and what it answers."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hpckit.model.errors import InputError
from hpckit.records.queue import Job

if TYPE_CHECKING:
    from hpckit.model.accounting import Terms
    from hpckit.model.site import Site

#: Set by a back end in a job, and by the user's shell; a new job must get its own.
DEVICE_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"),
)
#: What a task's process is told of its own place. A job that it submits must get its own.
PLACE_VARIABLES = (
    *("HPCKIT_GPU", "HPCKIT_DEVICE", "HPCKIT_RANK", "HPCKIT_LOCAL_RANK", "HPCKIT_PROCESS"),
    *("HPCKIT_INTERFACE", "HPCKIT_ADDRESS", "HPCKIT_WORKER"),
)
#: Names the job, and its index, to the processes of one that runs inside a group's job.
INNER_JOB = "HPCKIT_INNER_JOB"
_TOKEN = re.compile(r"\.([0-9a-f]{10,})(?![0-9a-z])")


class RefusedError(InputError):
    """The back end certainly did not take the job. If `for_now`, the same job may be taken later."""

    for_now = False


class BusyError(RefusedError):
    for_now = True


class UserCapError(BusyError):
    """The user may have no more jobs queued."""


class EarlyError(RefusedError):
    """A trial cannot tell, because the job's reservation has not begun."""


class DeniedError(RefusedError):
    """The site does not let its users see or do this."""


class DependencyError(BusyError):
    """The job was to wait for one that the back end has forgotten."""


class NodesUnavailableError(RefusedError):
    """No nodes fit the job. They may be down for now, or there may be none."""


@dataclass(frozen=True)
class Directive:
    """An sbatch flag, and why it has this value."""

    name: str
    value: str = ""
    reason: str = ""


@dataclass(frozen=True)
class JobRequest:
    name: str
    #: Lines of bash.
    body: tuple[str, ...]
    directives: tuple[Directive, ...] = ()
    #: A job writes to this file, with its index in the array for `{index}` in the file's name.
    log: Path | None = None
    jobs: int = 1
    cpus: int = 1
    gpus: int = 0
    notes: tuple[str, ...] = ()
    #: How many of the jobs may run at once.
    throttle: int | None = None
    #: Whether its estimate is to have its terms. Slurm tells those only of a real job, so a held one comes and goes.
    asks_terms: bool = False


@dataclass(frozen=True)
class Submission:
    """A request, with all that differs from one submission of it to the next."""

    request: JobRequest
    #: Where the script is kept.
    script: Path
    #: Ends the job's name, and is the script's argument.
    token: str
    #: (kind, job id) with the kinds afterok, afternotok, afterany and aftercorr.
    waits: tuple[tuple[str, str], ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Estimate:
    """When and where a job would start if it were submitted now."""

    start: float
    nodes: tuple[str, ...]
    terms: Terms | None = None
    #: A submit filter may have chosen another than the job asks for.
    partition: str = ""


class Backend(Protocol):
    """Methods raise UnreachableError when there is no answer. After that, a submission's fate is unknown."""

    def site(self) -> Site: ...

    def estimate(self, request: JobRequest) -> Estimate | None:
        """Raises RefusedError for a job that would be refused."""

    def submit(self, submission: Submission) -> str:
        """Gives the job's id. A job whose dependency can no longer be met is cancelled."""

    def jobs(self, known: Collection[str] = (), expected: Mapping[str, str] | None = None) -> list[Job]:
        """The user's jobs, with those that ended lately.

        Args:
            known: ids, which say which clusters to ask.
            expected: by id, the tokens of jobs that have work left. Each is given with its token, whatever it has
                been renamed to, and is left out only if it has certainly gone.
        """

    def past(self, ids: Collection[str], since: float) -> list[Job]:
        """What is still known of jobs that `jobs` no longer gives; possibly nothing."""

    def failed_node(self, job: str, index: int | None) -> str | None:
        """The node whose failure has ended a job, if that is still known."""

    def memory(self) -> float:
        """Seconds for which `jobs` is sure to give a job that has ended."""

    def cancel(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        """Cancel (id, index) pairs; no index means the whole array. A job that has ended is no error."""

    def confine(self, job: str, exclude: str, switches: str | None = None) -> None:
        """Change the nodes that a waiting job may not use. Raises DeniedError at a site that forbids that."""

    def close(self) -> None:
        """Stop whatever cannot outlive this process."""


def token_of(job: Job) -> str:
    """A site's filter may have added to the job's name."""
    tokens = _TOKEN.findall(job.name)
    return str(tokens[-1]) if tokens else job.name.rpartition(".")[2]


def with_tokens(jobs: Iterable[Job], tokens: Mapping[str, str]) -> list[Job]:
    """Give the token of its id back to each job that was renamed.

    A job with another token keeps it: a controller that died before it had saved gives the same ids out again.
    """
    named = []
    for job in jobs:
        token = tokens.get(job.id)
        if token and token_of(job) != token and (token in job.name or not _TOKEN.search(job.name)):
            job = replace(job, name=f"{job.name}.{token}")
        named.append(job)
    return named
