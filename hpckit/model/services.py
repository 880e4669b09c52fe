"""A step's `services`: programs that run beside its task."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from hpckit.model.units import parse_time
from hpckit.model.where import Where

#: What `{{ services.NAME.FIELD }}` may name.
SERVICE_FIELDS = ("address", "host", "port")
SERVICE_KEYS = ("run", "ready", "timeout")


@dataclass(frozen=True)
class Service:
    run: str
    #: A command that succeeds once the service is ready. With none, it is ready when its port takes a connection.
    ready: str | None = None
    #: Seconds that it may take to get there.
    timeout: int = 600


def plain_services(services: object, where: Where) -> dict[str, dict[str, str]]:
    """As they were written, with each command as text."""
    plain = {}
    for name, keys in where.mapping(services).items():
        at = where / name
        if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
            raise at.expected("a name of letters, digits and underscores", name)
        given = at.mapping({"run": keys} if isinstance(keys, str) else keys, SERVICE_KEYS)
        plain[name] = {key: (at / key).text(value) for key, value in given.items() if value is not None}
        if "run" not in plain[name]:
            raise at.error("this service has no command", "Give it `run`.")
    return plain


def parse_service(keys: dict[str, str], where: Where) -> Service:
    timeout = Service.timeout
    if "timeout" in keys:
        timeout = (where / "timeout").parse(parse_time, keys["timeout"])
    return Service(keys["run"], keys.get("ready"), timeout)


def service_named(placeholder: str, services: Collection[str]) -> tuple[str, str] | None:
    """The service and the field that a placeholder names. `services` may also be the name of a param."""
    match placeholder.split("."):
        case ["services", name, field] if name in services and field in SERVICE_FIELDS:
            return name, field
    return None
