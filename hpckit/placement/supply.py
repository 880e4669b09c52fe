"""Chooses a wide pool for a job that waits in a queue, from where nodes are likely to come free.

On a busy machine a job starts on whichever nodes come free when its turn comes, and those lie all over the network.
Nobody knows which they will be, since most jobs end well before their limits. So the pool keeps many ways to start,
and leaves out the worst: the few nodes that small or scattered jobs will free in each of many groups.

A *group* is a switch just below the top one. A pool delays a job by some minutes, which matters less the longer the
job has waited already, so the pool narrows with time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hpckit.placement.choose import Route

#: Seconds of waiting before a job gets a wide pool, at which the two sizes below hold, and at which it stops narrowing.
FIRST_WAIT = 600
USUAL_WAIT = 3600
LONGEST_WAIT = 4 * 3600
#: The pool's whole groups have this part of the supply, times the square root of the job's part of the machine.
SHARE = 2.0
#: A running job's nodes in any other group count if they are this part of the geometric mean of our job and a group.
PIECE = 0.14
#: The whole groups hold at least so many times the job's nodes, so that a few long jobs cannot block it.
LEAST_ROOM = 2
#: The supply is the nodes that are expected to come free in so many seconds.
HORIZON = 3600
#: The chance of that for a node whose job is hidden.
HIDDEN_CHANCE = 0.25


@dataclass(frozen=True)
class RunningJob:
    nodes: tuple[str, ...]
    #: Seconds until its time limit.
    remaining: float


def groups_of(part: Mapping[str, Route], nodes: Iterable[str]) -> dict[str, str]:
    """The group of each of these nodes that is in this part of the network; none if they share one leaf."""
    routed = {node: part[node] for node in nodes if node in part}
    for level, switches in enumerate(zip(*routed.values(), strict=True)):
        if len(set(switches)) > 1:
            return {node: route[level] for node, route in routed.items()}
    return {}


def has_choice(groups: Mapping[str, str], count: int) -> bool:
    """Whether a job is so small a part of the machine that it can do without some of the groups."""
    return SHARE**2 * count < len(groups)


def wide_pool(
    groups: Mapping[str, str], idle: Collection[str], running: Sequence[RunningJob], count: int, waited: float
) -> set[str]:
    """The nodes to confine a waiting job to; all of them if it is best left alone.

    Args:
        groups: the group of each node that can take the job.
        idle: those of them that have room for it now, even if Slurm plans to give them to another job.
        running: the jobs that this user may see.
        count: how many nodes the job needs.
        waited: seconds since it became ready.
    """
    if waited < FIRST_WAIT:
        return set(groups)
    tightness = math.sqrt(min(waited, LONGEST_WAIT) / USUAL_WAIT)
    share = SHARE * math.sqrt(count / len(groups)) / tightness
    remaining = _remaining_times(running)
    busy = [node for node in groups if node not in idle]
    if 2 * sum(node in remaining for node in busy) < len(busy):
        share *= 2  # most jobs are hidden, so the choice of groups is little better than a guess
    chances = {node: 1.0 if node in idle else _chance(remaining.get(node)) for node in groups}
    pool = _best_groups(groups, chances, share, LEAST_ROOM * count)
    group_size = len(groups) / len(set(groups.values()))
    smallest = PIECE * tightness * math.sqrt(count * group_size)
    for job in running:
        for piece in _by_group(groups, job.nodes).values():
            if len(piece) >= max(smallest, 2):
                pool.update(piece)
    return pool


def _remaining_times(running: Iterable[RunningJob]) -> dict[str, float]:
    """A node that jobs share comes free with the last of them."""
    remaining: dict[str, float] = {}
    for job in running:
        for node in job.nodes:
            remaining[node] = max(job.remaining, remaining.get(node, 0))
    return remaining


def _chance(remaining: float | None) -> float:
    """That a node comes free within the horizon. Its job is taken to end at any time up to its limit."""
    if remaining is None:
        return HIDDEN_CHANCE
    return HORIZON / max(remaining, HORIZON)


def _best_groups(groups: Mapping[str, str], chances: Mapping[str, float], share: float, least: int) -> set[str]:
    """The nodes of the fewest groups that have that share of the supply, and at least so many nodes."""
    members = _by_group(groups, groups)
    supply = {group: sum(chances[node] for node in nodes) for group, nodes in members.items()}
    lacking = share * sum(supply.values())
    pool: set[str] = set()
    for group in sorted(supply, key=lambda name: (-supply[name], name)):
        if lacking <= 0 and len(pool) >= least:
            break
        pool.update(members[group])
        lacking -= supply[group]
    return pool


def _by_group(groups: Mapping[str, str], nodes: Iterable[str]) -> dict[str, list[str]]:
    members = defaultdict(list)
    for node in nodes:
        if node in groups:
            members[groups[node]].append(node)
    return members
