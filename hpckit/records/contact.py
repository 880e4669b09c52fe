"""The records by which the parts of an interactive Dask cluster find each other. They lie beside its keys."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hpckit.model.profile import Profile
from hpckit.records.batch import Shape

CONTACT = "contact.json"
#: Says that the scheduler has closed, so that no worker is started again.
CLOSED = "closed"
ELASTIC = "elastic.json"


def gave_up_mark(folder: Path, job: str) -> Path:
    """Says that an elastic cluster's job has ended because its workers cannot work."""
    return folder / f"{job}.gave-up"


@dataclass(frozen=True)
class Contact:
    scheduler: str
    #: The dashboard's host:port, and the token that it asks for.
    dashboard: str
    token: str


@dataclass(frozen=True)
class Elastic:
    """What every job of an elastic cluster is told."""

    scheduler: str
    shape: Shape
    profile: Profile
    directory: str
    #: Seconds before its time limit at which a job starts to hand its work on.
    drain: int
    #: The import path of the process that made the cluster.
    path: tuple[str, ...] = ()
