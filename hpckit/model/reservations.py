"""Nodes that a site has set aside for some of its users, for a time."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reservation:
    name: str
    nodes: tuple[str, ...]
    #: Seconds since the epoch.
    start: float
    end: float
    #: The partition that its nodes were taken from; "" if it names none.
    partition: str = ""
    #: Whether this user's jobs may ask for it.
    is_usable: bool = False
