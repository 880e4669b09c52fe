"""The account of one task, as `hpckit show` prints it: as JSON, or as text."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hpckit.model.numbers import spelled_json
from hpckit.model.template import as_text
from hpckit.model.units import human_time
from hpckit.model.values import as_argument
from hpckit.placement import hostlist
from hpckit.views.text import printable

#: The text shows this many lines of a list, and this many characters of a value. The JSON has it all.
MAX_LINES = 12
MAX_VALUE = 400
_LABEL = 11


@dataclass(frozen=True)
class AttemptAccount:
    """One attempt. `outcome` is that of its end, or else "running" or "pending"."""

    name: str
    outcome: str
    reason: str
    message: str
    #: Only in a loop, from 0.
    round: int | None
    #: False if it was made from another recipe or from other parents than the task has now.
    is_up_to_date: bool
    job: str | None
    nodes: list[str]
    started: float | None
    ended: float | None
    folder: str | None
    log: str | None
    #: The run that a reused result came from. The job, nodes, times and log are then those of that run.
    reused_from: str | None


@dataclass(frozen=True)
class ParentAccount:
    """A result that a task consumes. With no `attempt`, it is still to come."""

    step: str
    index: int
    params: dict[str, Any]
    attempt: str | None
    folder: str
    is_current: bool


@dataclass(frozen=True)
class CodeAccount:
    #: The run's copy, the files in it, and those of them that were edited in the project since.
    copy: str | None
    files: list[str]
    edited: list[str]
    commit: str | None


@dataclass(frozen=True)
class SoftwareAccount:
    python: str
    modules: list[str]
    container: str | None
    env: dict[str, str]
    versions: dict[str, str]
    conda: str | None = None


@dataclass(frozen=True)
class Account:
    """What a task did, or will do. A placeholder whose value is not known stands as it was written.

    Args:
        run, step, index: which task it is.
        params: its swept values.
        state: the task's state, or "replaced" for an attempt that is not its present one.
        message: why it waits or failed.
        directory: the folder that it starts in.
        command, call, stage: its bash, its function or its source. The other two are None.
        args: the arguments of the function, or the options of the stage.
        inputs: its inputs, by name.
        parents: the results that it consumes.
        outputs, published: the paths of its outputs and of their copies, by name.
        value: what it returned.
        code: its files of code, their copy, and which were edited since.
        software: its Python, modules, environment and container.
        attempt: the attempt that all of the above describes, if the task has one.
        attempts: all its attempts, oldest first.
        path, output: the file that was asked about, and the output that it belongs to.
        notes: what else a reader should know.

    Example:
        account = hpckit.show("results/rdf-300.png")
        print(account.step, account.params, account.command)
    """

    run: str
    step: str
    index: int
    params: dict[str, Any]
    state: str
    message: str
    directory: str
    command: str | None
    call: str | None
    stage: str | None
    args: dict[str, Any]
    inputs: dict[str, Any]
    parents: list[ParentAccount]
    outputs: dict[str, str]
    published: dict[str, str]
    value: Any
    code: CodeAccount
    software: SoftwareAccount
    attempt: AttemptAccount | None
    attempts: list[AttemptAccount]
    path: str | None = None
    output: str | None = None
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """What `hpckit show --json` prints.

        Example:
            json.dumps(run.show("train").to_json())
        """
        return asdict(self)

    def __str__(self) -> str:
        return describe_account(self)


def describe_account(account: Account) -> str:
    heading = f"{title(account.step, account.index, account.params)} of {account.run}: {account.state}"
    if account.message:
        heading += f": {account.message}"
    sections = {
        "file": _file(account),
        "inputs": _cut([f"{name}: {as_text(value)}" for name, value in account.inputs.items()]),
        "parents": _cut([_parent(parent) for parent in account.parents]),
        "outputs": [f"{name}: {path}" for name, path in account.outputs.items()],
        "published": [f"{name}: {path}" for name, path in account.published.items()],
        "value": _value(account.value),
        "code": _code(account),
        "software": _software(account),
        "attempts": _attempts(account),
        "notes": account.notes,
    }
    lines = [heading]
    for label, own in sections.items():
        for number, line in enumerate(own):
            lines.append(f"  {label if number == 0 else '':{_LABEL}}{line}")
    # The command is not indented, since that would change a here-document.
    return "\n".join([*map(printable, lines), "", printable(_action(account), keep="\n\t")])


def title(step: str, index: int, params: Mapping[str, Any]) -> str:
    if not params:
        return step
    return f"{step}[{index}] ({', '.join(f'{name}={as_text(value)}' for name, value in params.items())})"


def _action(account: Account) -> str:
    if account.command is not None:
        return f"cd {shlex.quote(account.directory)}\n{account.command}"
    arguments = [f"{name}={as_argument(value)!r}" for name, value in account.args.items()]
    if account.stage is not None:
        function, arguments = "stage", [repr(account.stage), *arguments]
    else:
        function = (account.call or "").replace(":", ".")
    return f"# in {printable(account.directory)}\n{function}({', '.join(arguments)})"


def _cut(lines: Sequence[str]) -> list[str]:
    if len(lines) <= MAX_LINES:
        return list(lines)
    return [*lines[:MAX_LINES], f"and {len(lines) - MAX_LINES:,} more; --json lists them"]


def _file(account: Account) -> list[str]:
    if account.path is None:
        return []
    if account.output is None:
        return [account.path]
    return [f"{account.path}, from the output {account.output}"]


def _value(value: Any) -> list[str]:
    if value is None:
        return []
    text = spelled_json(value, ", ", ": ")
    if len(text) > MAX_VALUE:
        return [f"{text[:MAX_VALUE]}…"]
    return [text]


def _parent(parent: ParentAccount) -> str:
    name = title(parent.step, parent.index, parent.params)
    if parent.attempt is None:
        return f"{name}: no result"
    if not parent.is_current:
        return f"{name}: attempt {parent.attempt}, replaced since"
    return f"{name}: attempt {parent.attempt}"


def _code(account: Account) -> list[str]:
    code = account.code
    lines = _cut([f"{name}, edited since" if name in code.edited else name for name in code.files])
    if code.copy:
        lines.append(f"copied to {code.copy}")
    if code.commit:
        lines.append(f"commit {code.commit}")
    return lines


def _software(account: Account) -> list[str]:
    software = account.software
    lines = [software.python]
    if software.versions:
        lines.append(", ".join(f"{name} {version}" for name, version in software.versions.items()))
    if software.modules:
        lines.append(f"module load {shlex.join(software.modules)}")
    if software.conda:
        lines.append(f"conda activate {shlex.quote(software.conda)}")
    if software.container:
        lines.append(f"container {software.container}")
    return lines + [f"{name}={value}" for name, value in software.env.items()]


def _attempts(account: Account) -> list[str]:
    """The latest ones, and the one that is described, which a star marks."""
    if not account.attempts:
        return ["none yet"]
    shown = [own for own in account.attempts[:-MAX_LINES] if own == account.attempt] + account.attempts[-MAX_LINES:]
    lines = []
    if len(shown) < len(account.attempts):
        lines.append(f"{len(account.attempts) - len(shown):,} earlier ones; --json lists them")
    for attempt in shown:
        lines.append(f"{'*' if attempt == account.attempt else ' '} {_attempt(attempt)}")
    if account.attempt and account.attempt.log:
        lines.append(f"log: {account.attempt.log}")
    return lines


def _attempt(attempt: AttemptAccount) -> str:
    parts = [attempt.name]
    if attempt.round is not None:
        parts.append(f"round {attempt.round}")
    if attempt.reused_from:
        parts.append(f"reused from {attempt.reused_from}")
    if attempt.job:
        parts.append(f"job {attempt.job}")
    if attempt.nodes:
        parts.append(f"on {hostlist.abridge(attempt.nodes)}")
    if attempt.started:
        parts.append(time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.started)))
    if attempt.started and attempt.ended:
        parts.append(human_time(max(attempt.ended - attempt.started, 0)))
    if not attempt.is_up_to_date:
        parts.append("no longer current")
    ending = attempt.outcome
    if attempt.message or attempt.reason:
        ending += f": {attempt.message or attempt.reason.replace('_', ' ')}"
    return f"{', '.join(parts)}: {ending}"
