"""Learns what a site wants of a job, by trials of the requests that hpckit would really make."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpckit.backends.base import BusyError, DeniedError, JobRequest, RefusedError
from hpckit.backends.slurm.client import SlurmBackend
from hpckit.engine.boosts import try_request
from hpckit.model.accounting import Terms
from hpckit.model.errors import InputError
from hpckit.model.profile import Profile
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.units import GIB
from hpckit.model.where import Where
from hpckit.planning.directives import directives
from hpckit.planning.fit import fit
from hpckit.planning.place import Placement
from hpckit.planning.sizing import Fit

#: Each is one question to the controller.
MAX_TRIALS = 60
#: The seconds that a trial job asks for.
TRIAL_TIME = 300
#: A change to a key is tried sooner if the refusal has one of its words.
_WORDS = {
    "account": ("account", "assoc", "project"),
    "qos": ("qos",),
    "constraint": ("constraint", "feature"),
    "memory_flag": ("mem",),
    "gpu_flag": ("gpu", "gres"),
    "partitions": ("partition",),
    "drop": ("partition",),
}
_UNHINTED_COST = 3
#: Where the search begins at a site that hides its nodes and partitions.
LARGEST_NODE: Mapping[str, Any] = {"gpus_per_node": 16, "cores_per_node": 1024, "memory_per_node": 8192 * GIB}

Changes = Mapping[str, Any]


@dataclass(frozen=True)
class Trials:
    site: Site
    backend: SlurmBackend

    def under(self, changes: Changes) -> Trials:
        return replace(self, site=replace(self.site, profile=replace(self.site.profile, **changes)))

    @property
    def smallest(self) -> Needs:
        """One GPU, at a site that has any."""
        has_gpus = any(node.hardware.count() for node in self.site.nodes.values())
        return Needs(gpus=int(has_gpus), cpus=1, memory=GIB, time=TRIAL_TIME)

    def size(self, needs: Needs) -> Fit:
        return fit(needs, "single", self.site, Where())

    def request(self, sized: Fit) -> JobRequest:
        return JobRequest("doctor.trial", ("true",), directives(sized, Placement(), self.site))

    def refusal(self, needs: Needs) -> InputError | None:
        try:
            sized = self.size(needs)
            try_request(self.request(sized), sized, self.site, self.backend.estimate)
        except InputError as error:
            return error
        return None

    def terms(self, sized: Fit) -> Terms | None:
        """None if the queue has no room for a job just now."""
        try:
            estimate = self.backend.estimate(replace(self.request(sized), asks_terms=True))
        except RefusedError:
            return None
        return estimate.terms if estimate else None

    def gets_whole_nodes(self, sized: Fit) -> bool:
        terms = self.terms(sized)
        names = terms.partitions if terms else (sized.partition.name,)
        routed_to = (partition for partition in self.site.partitions if partition.name in names)
        return (terms is not None and terms.is_exclusive) or any(partition.whole_nodes for partition in routed_to)


def learn_dialect(trials: Trials) -> Changes:
    """The fewest changes to the profile with which the site takes a job. Raises the first refusal if none is found."""
    first, order = None, itertools.count()
    waiting: list[tuple[int, int, Changes]] = [(0, next(order), {})]
    tried: list[Changes] = []
    while waiting and len(tried) < MAX_TRIALS:
        cost, _, changes = heapq.heappop(waiting)
        if changes in tried:
            continue
        tried.append(changes)
        refusal = _judge(trials, changes)
        if refusal is None:
            return _fewest(trials, changes)
        first = first or refusal
        for key, value in _alternatives(trials, changes):
            is_hinted = any(word in refusal.cause.lower() for word in _WORDS[key])
            heapq.heappush(waiting, (cost + (1 if is_hinted else _UNHINTED_COST), next(order), {**changes, key: value}))
    assert first is not None
    raise first


def _judge(trials: Trials, changes: Changes) -> InputError | None:
    changed = trials.under(changes)
    refusal = changed.refusal(changed.smallest)
    if refusal or changes.get("gpu_flag") != "none" or changed.gets_whole_nodes(changed.size(changed.smallest)):
        return refusal
    return InputError("a job that asks for no GPU gets none")


def _fewest(trials: Trials, changes: Changes) -> Changes:
    for key in changes if len(changes) > 1 else ():
        others = {name: value for name, value in changes.items() if name != key}
        if _judge(trials, others) is None:
            changes = others
    return changes


def _alternatives(trials: Trials, changes: Changes) -> Iterator[tuple[str, Any]]:
    """What the profile says is the user's own choice, and is left alone."""
    site, blank = trials.site, Profile()
    accounting, account = site.accounting, changes.get("account") or site.profile.account
    associations = [own for own in accounting.associations if own.account == (account or accounting.default_account)]
    gpus = trials.smallest.gpus
    kinds = {node.hardware for node in site.nodes.values() if node.hardware.count() or not gpus}
    features = {feature for kind in kinds for feature in kind.features}
    values: dict[str, list[Any]] = {
        "account": list(dict.fromkeys(own.account for own in accounting.associations)),
        "qos": list(dict.fromkeys(name for own in associations for name in own.qos)),
        "constraint": sorted(features, key=lambda feature: (feature != "gpu", feature)),
        "memory_flag": ["mem-per-cpu", "none"],
        "gpu_flag": ["gres", "none"] if gpus else [],
        "partitions": _other_partitions(trials.under(changes)),
        "drop": [("partition",)],
    }
    for key, own in values.items():
        is_open = getattr(site.profile, key) == getattr(blank, key)
        if is_open and (key not in changes or key == "partitions"):
            yield from ((key, value) for value in own)


def _other_partitions(trials: Trials) -> list[tuple[str, ...]]:
    """All but the one that the job would go to."""
    site = trials.site
    try:
        chosen = trials.size(trials.smallest).partition.name
    except InputError:
        return []
    names = site.profile.partitions or [own.name for own in site.partitions if not (own.is_hidden or own.closed)]
    others = tuple(name for name in names if name != chosen)
    return [others] if others else []


def learn_node_size(trials: Trials) -> Changes:
    """What a job may have of a node, where that is less than Slurm lists."""
    small = trials.size(trials.smallest)
    kind = max(small.hardware, key=lambda own: own.count())
    if not kind.count():
        return {}
    least = replace(trials.smallest, gpus=kind.count(), partition=small.partition.name or None)
    if trials.refusal(least):
        return {}  # no job may have all of a node's GPUs, so none would ask for all of its cores
    learnt: dict[str, Any] = {}
    if trials.refusal(replace(least, memory=None)):
        most = _largest(kind.memory // GIB, lambda size: not trials.refusal(replace(least, memory=size * GIB)))
        learnt["memory_per_node"] = most * GIB
    cores = kind.cpus // kind.threads
    by_cores = replace(least, sbatch=(("threads-per-core", "1"),)) if kind.threads > 1 else least
    if trials.refusal(replace(least, cpus=None)):
        cores = learnt["cores_per_node"] = _largest(
            cores, lambda cpus: not trials.refusal(replace(by_cores, cpus=cpus))
        )
    if kind.threads > 1 and not trials.site.profile.threads_per_core:
        cores = min(cores, trials.size(replace(least, cpus=None)).shape.cpus)  # a QOS may allow fewer
        takes_threads = not trials.refusal(replace(least, cpus=cores * kind.threads))
        learnt["threads_per_core"] = kind.threads if takes_threads else 1
    return learnt


def learn_hidden_nodes(trials: Trials) -> Changes:
    """For a site that shows nothing of them, and is being tried as if it had the LARGEST_NODE."""

    def largest(key: str, most: int, unit: int = 1) -> int:
        def is_accepted(amount: int) -> bool:
            changes: dict[str, Any] = {key: amount * unit}
            return not trials.refusal(replace(trials.smallest, **changes))

        return _largest(most // unit, is_accepted) * unit

    return {
        "gpus_per_node": largest("gpus", LARGEST_NODE["gpus_per_node"]),
        "cores_per_node": largest("cpus", LARGEST_NODE["cores_per_node"]),
        "memory_per_node": largest("memory", LARGEST_NODE["memory_per_node"], GIB),
    }


def _largest(most: int, is_accepted: Callable[[int], bool]) -> int:
    """1 is known to be accepted."""
    accepted, refused = 1, most + 1
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if is_accepted(middle):
            accepted = middle
        else:
            refused = middle
    return accepted


def may_update_jobs(trials: Trials) -> bool | None:
    """Whether a waiting job's pool can be changed. None if the queue has no room for a job just now."""
    try:
        with trials.backend.held_job(trials.request(trials.size(trials.smallest))) as job:
            trials.backend.confine(job, "")
    except DeniedError:
        return False
    except BusyError:
        return None
    return True
