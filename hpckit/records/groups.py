"""The records of a group's jobs.

A **host** is one Slurm job of a group. Batches are **posted** to it, and it runs their jobs as **inner jobs**. Postings
are numbered and claimed, and the host closes by claiming the next number itself. So it sees every batch that it got.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpckit.records import files
from hpckit.records.batch import Receipt, Shape
from hpckit.records.layout import BatchDir, RunDir
from hpckit.records.queue import JobState


@dataclass(frozen=True)
class Host:
    token: str
    #: One process on each node, with all the node's CPUs.
    shape: Shape
    #: The digest of what a batch must have in common with it, such as the partition and the account.
    terms: str
    #: The Slurm jobs that end before it starts.
    after: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    #: The markers of the credentials in its environment.
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Posting:
    """A batch that a host is to run. The one with no `step` closes the host."""

    step: str = ""
    number: int = 0
    #: That of its jobs, which ends with the batch's token.
    name: str = ""
    jobs: int = 0
    throttle: int | None = None


CLOSING = Posting()


@dataclass(frozen=True)
class InnerStates:
    """Those of a posting's jobs. Only the host writes them. It gives up a job whose parent failed as `cancelled`."""

    states: tuple[JobState, ...]
    #: The indices of the jobs that it gave up.
    unsatisfied: tuple[int, ...] = ()


@dataclass(frozen=True)
class Tenure:
    """From when the host has held its nodes, and until when at least."""

    began: float
    seen: float


@dataclass(frozen=True)
class HostDir(BatchDir):
    """Its script, receipt and log are named as a batch's are."""

    @property
    def group(self) -> str:
        return self.path.parent.name

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def record(self) -> Path:
        return self.path / "host.json"

    @property
    def tenure(self) -> Path:
        return self.path / "tenure.json"

    def posting(self, place: int) -> Path:
        return self.path / f"{place}.posting.json"

    def states(self, place: int) -> Path:
        return self.path / f"{place}.states.json"

    def cancellation(self, place: int, index: int | None) -> Path:
        """With no index, that of all the posting's jobs."""
        if index is None:
            return self.path / f"{place}.cancel"
        return self.path / f"{place}.{index}.cancel"

    def is_cancelled(self, place: int, index: int, names: set[str]) -> bool:
        """`names` are those in the folder."""
        return f"{place}.cancel" in names or f"{place}.{index}.cancel" in names

    def names(self) -> set[str]:
        return set(files.list_folder(self.path))

    def job(self) -> str | None:
        receipt = files.read_intact(self.receipt, Receipt)
        return receipt.job if receipt else None


def host_dir(run: RunDir, group: str, number: int) -> HostDir:
    return HostDir(run.path / "groups" / group / str(number))


def hosts_of(run: RunDir, group: str) -> list[HostDir]:
    """Oldest first."""
    names = files.list_folder(run.path / "groups" / group)
    return [host_dir(run, group, number) for number in sorted(int(name) for name in names if name.isdecimal())]


def all_hosts(run: RunDir) -> Iterator[HostDir]:
    for group in sorted(files.list_folder(run.path / "groups")):
        yield from hosts_of(run, group)


def read_postings(folder: HostDir, first: int = 0) -> list[Posting]:
    """From the place `first` on. A damaged one counts as the closing, so that what follows goes to another host."""
    names, postings = folder.names(), list[Posting]()
    while CLOSING not in postings[-1:] and folder.posting(first + len(postings)).name in names:
        postings.append(files.read_intact(folder.posting(first + len(postings)), Posting) or CLOSING)
    return postings


def post(folder: HostDir, posting: Posting) -> int | None:
    """Gives the posting's place, or None if the host has closed."""
    postings = read_postings(folder)
    while CLOSING not in postings[-1:]:
        if files.claim(folder.posting(len(postings)), posting):
            return len(postings)
        postings += read_postings(folder, len(postings))
    return None


def inner_id(host: str, place: int) -> str:
    """`1234/0` is the first posting to job 1234. The name of another cluster stays at the end."""
    number, separator, cluster = host.partition(";")
    return f"{number}/{place}{separator}{cluster}"


def is_inner(job: str) -> bool:
    return "/" in job


def slurm_id(job: str) -> str:
    """That of an inner job's host. Any other job's is its own."""
    number, separator, cluster = job.partition(";")
    return f"{number.partition('/')[0]}{separator}{cluster}"
