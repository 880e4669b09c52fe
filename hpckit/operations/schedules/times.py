"""The times of a cron expression, in a time zone.

As in Debian's cron, a fixed time that a clock change skips comes right after the change, and one that it repeats comes
once. An expression with `*` for its hour or minute follows real time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from hpckit.model.errors import InputError, suggest

_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, within the month's length",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat",
}
_NICKNAMES = {
    "@hourly": "0 * * * *",
    **dict.fromkeys(("@daily", "@midnight"), "0 0 * * *"),
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    **dict.fromkeys(("@yearly", "@annually"), "0 0 1 1 *"),
}


def check_expression(expression: str) -> str:
    """Its five fields."""
    fields = _NICKNAMES.get(expression.strip().lower(), expression).split()
    if len(fields) != len(_FIELDS):
        remedy = f"Give {', '.join(_FIELDS)}, in quotes, as in '0 2 * * *'."
        raise InputError(f"{expression!r} has {len(fields)} fields, not five", remedy, "--cron")
    try:
        first = next(CronSim(" ".join(fields), datetime.now()), None)
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        cause = f"the {name} field is '{fields[list(_FIELDS).index(name)]}'"
        raise InputError(cause, f"Give {_FIELDS[name]}, with * , - and / as in cron.", "--cron") from None
    if first is None:
        raise InputError(f"{expression!r} never comes", "Change its day or its month.", "--cron")
    return " ".join(fields)


def check_zone(name: str | None) -> str:
    """By default this host's, which is then kept, since another login node or Slurm may use another."""
    try:
        return ZoneInfo(name or _own_zone()).key
    except (KeyError, ValueError, OSError):
        if name is None:
            raise InputError("this host's time zone has no name", "Give --timezone, such as Europe/Rome.") from None
        raise InputError(
            f"there is no time zone '{name}'", suggest(name, available_timezones()), "--timezone"
        ) from None


def times_after(expression: str, zone: str, moment: float) -> Iterator[datetime]:
    for due in CronSim(expression, datetime.fromtimestamp(moment, ZoneInfo(zone))):
        if due.timestamp() > moment:  # in a repeated hour, a later time of day may be an earlier moment
            moment = due.timestamp()
            yield due


def tick_minutes(expression: str) -> str:
    """Minutes at which a tick meets every due time in any zone, and comes at least four times an hour."""
    minutes = {
        (int(str(minute)) + shift) % 60
        for minute in CronSim(expression, datetime.now()).minutes
        for shift in range(0, 60, 15)
    }
    return "*" if len(minutes) == 60 else ",".join(map(str, sorted(minutes)))


def _own_zone() -> str:
    name = os.environ.get("TZ", "").lstrip(":") or "/etc/localtime"
    if not name.startswith("/"):
        return name
    if "zoneinfo/" in (target := os.path.realpath(name)):
        return target.rpartition("zoneinfo/")[2]
    return Path("/etc/timezone").read_text().strip() if os.path.exists(target) else "UTC"
