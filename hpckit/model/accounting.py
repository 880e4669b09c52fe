"""The limits that Slurm's accounting puts on a user's jobs, through their accounts and QOS."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Limit(Enum):
    """On one job. Time is seconds, and memory is bytes."""

    TIME = auto()
    NODES = auto()
    CPUS = auto()
    GPUS = auto()
    MEMORY = auto()
    CPUS_PER_NODE = auto()
    GPUS_PER_NODE = auto()
    MEMORY_PER_NODE = auto()
    MIN_NODES = auto()
    MIN_CPUS = auto()
    MIN_GPUS = auto()


@dataclass(frozen=True)
class Cap:
    """A limit on the jobs that are queued or running at once."""

    #: What sets it, and whose jobs it counts, as in "the QOS debug" and "you".
    holder: str
    whose: str
    limit: int
    #: How many it counts now. None where that is the user's own jobs in the queue, or in its `partition`.
    used: int | None = None
    partition: str = ""

    def __str__(self) -> str:
        jobs = {0: "no jobs", 1: "1 job at once"}.get(self.limit, f"{self.limit:,} jobs at once")
        return f"{self.holder} lets {self.whose} queue {jobs}"


@dataclass(frozen=True)
class Qos:
    name: str
    limits: Mapping[Limit, int] = field(default_factory=dict)
    #: On the user's jobs, on each account's, and on everyone's.
    user_cap: Cap | None = None
    account_caps: Mapping[str, Cap] = field(default_factory=dict)
    group_cap: Cap | None = None
    #: The limits of a partition that do not hold for its jobs.
    lifts: frozenset[Limit] = frozenset()
    #: Whether its limits come before those of a partition's own QOS.
    overrides_partition: bool = False


@dataclass(frozen=True)
class Association:
    """The user's membership of one account, for one partition or for all."""

    #: The account, and then those above it.
    accounts: tuple[str, ...]
    partition: str = ""
    limits: Mapping[Limit, int] = field(default_factory=dict)
    user_cap: Cap | None = None
    group_caps: tuple[Cap, ...] = ()
    #: The user's jobs under it that are queued or running.
    queued: int = 0
    #: The QOS that it may use, and the one of a job that names none. Both are empty where the site does not tell.
    qos: tuple[str, ...] = ()
    default_qos: str = ""

    @property
    def account(self) -> str:
        return self.accounts[0]


@dataclass(frozen=True)
class Accounting:
    associations: tuple[Association, ...] = ()
    qos: Mapping[str, Qos] = field(default_factory=dict)
    default_account: str = ""
    #: False if the site hides part of it, so that a limit which is known may be lifted by what is not.
    is_complete: bool = True

    @property
    def accounts(self) -> list[str]:
        return sorted({association.account for association in self.associations})

    def association(self, account: str | None, partition: str) -> Association | None:
        """Slurm compares accounts in lower case, and takes the partition's own association before the general one."""
        wanted = (account or self.default_account).lower()
        found = {own.partition: own for own in self.associations if own.account == wanted}
        return found.get(partition) or found.get("")


@dataclass(frozen=True)
class Terms:
    """What Slurm has made of a job, once the site's submit filter has had its way."""

    partitions: tuple[str, ...]
    account: str
    qos: str
    time: int | None
    #: Whether it is to have whole nodes.
    is_exclusive: bool = False
