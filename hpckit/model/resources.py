"""What a task asks for: `Resources` as it is written, `Needs` once it is filled in and parsed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from hpckit.model.units import parse_size, parse_time
from hpckit.model.where import Where, parse_count, parse_flag, parse_line, parse_whole

PLACEMENTS = ("any", "compact", "strict")

#: Flags that hpckit derives or depends on, and the key to use instead, if there is one.
_OWN_FLAGS = {
    **dict.fromkeys(("array", "dependency", "job-name", "output", "error", "wrap", "wait", "requeue", "chdir"), ""),
    **dict.fromkeys(("test-only", "parsable", "quiet", "kill-on-invalid-dep"), ""),
    **{name: name for name in ("nodes", "gpus", "time", "partition", "account", "qos", "constraint", "licenses")},
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "memory"),
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "processes"),
    "cpus-per-task": "cpus",
    "gpus-per-node": "gpus_per_node",
}


@dataclass(frozen=True, kw_only=True)
class Resources:
    """A step's `resources`. Any value may hold placeholders, and what is left out follows from the cluster.

    As in Slurm, a bare number is minutes or MiB.

    Args:
        gpus, gpus_per_node, nodes: any two give the third. By default, the fewest nodes that split the GPUs evenly.
        processes: ranks or Dask workers; by default one for each GPU.
        gpu_type: a model, such as "a100".
        gpu_memory: the least memory of each GPU.
        gpu_share: a part of one GPU, such as "1/4".
        cpus, memory: for each process.
        time: the limit for each task, such as "90m" or "12:00:00".
        placement: `any`, `compact` or `strict`.
        patience: how long a waiting job keeps its pool of free nodes.
        exclusive: take whole nodes.
        partition, account, qos, constraint, licenses: as for sbatch.
        sbatch: any other flags, as in `{"mail-type": "END"}`.

    Example:
        hpckit.Resources(gpus=8, memory="16G", time="2h")
    """

    gpus: int | str | None = None
    gpus_per_node: int | str | None = None
    nodes: int | str | None = None
    processes: int | str | None = None
    gpu_type: str | None = None
    gpu_memory: int | str | None = None
    gpu_share: float | str | None = None
    cpus: int | str | None = None
    memory: int | str | None = None
    time: int | str | None = None
    placement: str | None = None
    patience: int | str | None = None
    exclusive: bool | str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    licenses: str | None = None
    sbatch: Mapping[str, Any] | Sequence[str] | str | None = None

    def given(self) -> dict[str, Any]:
        """The keys that are set, with their values.

        Example:
            hpckit.Resources(gpus=8).given()  # {"gpus": 8}
        """
        return {name: value for name in RESOURCE_KEYS if (value := getattr(self, name)) is not None}


RESOURCE_KEYS = tuple(field.name for field in fields(Resources))


@dataclass(frozen=True)
class Needs:
    """Sizes are bytes and times are seconds. None leaves the choice to the planner."""

    gpus: int | None = None
    gpus_per_node: int | None = None
    nodes: int | None = None
    processes: int | None = None
    gpu_type: str | None = None
    gpu_memory: int | None = None
    gpu_share: float | None = None
    cpus: int | None = None
    memory: int | None = None
    time: int | None = None
    placement: str = "compact"
    patience: int = 300
    exclusive: bool = False
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    licenses: str | None = None
    #: Further flags, as (name, value); the value is "" for a switch.
    sbatch: tuple[tuple[str, str], ...] = ()
    #: The partitions in which Slurm refused the job when the run was planned.
    refused: tuple[str, ...] = ()


def parse_needs(values: Mapping[str, Any], where: Where) -> Needs:
    parsed: dict[str, Any] = {}
    for key, value in where.mapping(values, RESOURCE_KEYS).items():
        if value is None or value == "":
            continue
        if key == "placement":
            parsed[key] = (where / key).choice(value, PLACEMENTS)
        elif key == "sbatch":
            parsed[key] = parse_flags(value, where / key)
        else:
            parsed[key] = (where / key).parse(_PARSERS.get(key, parse_line), value)
    return Needs(**parsed)


def parse_flags(value: object, where: Where, any_flag: bool = False) -> tuple[tuple[str, str], ...]:
    """sbatch flags, from `{mail-type: END, hold: true}`, `[--mail-type=END, --hold]` or one such line."""
    if isinstance(value, Mapping):
        pairs = [(str(name), "" if item is True else item) for name, item in value.items() if item is not False]
    else:
        words = where.parse(_words, value) if isinstance(value, str) else where.texts(value)
        pairs = []
        for word in words:
            if not word.startswith("--"):
                raise where.expected("long flags, such as --mail-type=END", word)
            name, _, item = word.partition("=")
            pairs.append((name, item))
    flags = []
    for written, item in pairs:
        if (name := flag_name(written, where)) in _OWN_FLAGS and not any_flag:
            remedy = f"Use the key '{_OWN_FLAGS[name]}' of resources." if _OWN_FLAGS[name] else "Remove it."
            raise (where / written).error(f"hpckit sets --{name} itself", remedy)
        flags.append((name, "" if item in ("", None) else (where / written).parse(parse_line, item)))
    return tuple(flags)


def flag_name(written: str, where: Where) -> str:
    name = written.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise where.expected("a long flag's name, such as mail-type", written)
    return name


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise ValueError("flags whose quotes match") from None


def _share(value: object) -> float:
    text = str(value).strip()
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(%|/[1-9]\d{0,8})?", text):
        share = float(match[1]) / (100 if match[2] == "%" else int((match[2] or "/1")[1:]))
        if 0 < share <= 1:
            return share
    raise ValueError("a part of one GPU, such as 0.25, 1/4 or 25%")


def _positive(parser: Callable[[object], int]) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not (amount := parser(value)):
            raise ValueError("more than zero")
        return amount

    return parse


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "gpus": parse_whole,
    **dict.fromkeys(("gpus_per_node", "nodes", "processes", "cpus"), parse_count),
    **dict.fromkeys(("gpu_memory", "memory"), _positive(parse_size)),
    "gpu_share": _share,
    "time": _positive(parse_time),
    "patience": parse_time,
    "exclusive": parse_flag,
}
