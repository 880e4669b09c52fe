"""Edits a schedule's own entry in the user's crontab or scrontab, and leaves every other byte alone."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from hpckit.backends.slurm.commands import clean_environment
from hpckit.model.errors import HpckitError, InputError, UnreachableError

COMMANDS = {"cron": "crontab", "scrontab": "scrontab"}
#: Slurm puts this before each line of an entry whose job was cancelled.
DISABLED = "#DISABLED: "


def entry(name: str, minutes: str, command: Sequence[str], via: str, options: Sequence[str] = (), log: str = "") -> str:
    """For scrontab, `options` are sbatch flags and `log` takes the output. cron mails it."""
    # The shell does that, because #SCRON --output cannot take a path with a space.
    line = shlex.join(command) + f" >>{shlex.quote(log)} 2>&1" * (via == "scrontab")
    if re.search(r"[\n\r]|\\%", line):
        raise InputError(f"{line!r} cannot stand in a crontab", "Use paths with no line break or backslash.")
    line = line.replace("%", r"\%") if via == "cron" else line  # to cron, a bare % is a line break
    lines = (*(f"#SCRON {option}" for option in options), f"{minutes} * * * * {line}")
    return "".join(
        f"{line}\n" for line in (f"# hpckit schedule {name}: begin", *lines, f"# hpckit schedule {name}: end")
    )


def find(table: str, name: str) -> str | None:
    return match[0] if (match := _pattern(name).search(table)) else None


def with_entry(table: str, name: str, new: str) -> str:
    """With no `new`, without it."""
    if find(table, name) is not None:
        return _pattern(name).sub(lambda _: new, table)
    return table + "\n" * bool(new and table and not table.endswith("\n")) + new


def read(via: str) -> str:
    result = _run(via, "-l")
    if result.returncode and "no crontab" not in (said := _said(result)).lower():
        # Going on would replace a table that could not be read.
        kind = UnreachableError if "contact" in said or "timed out" in said else InputError
        raise kind(f"cannot read your {COMMANDS[via]}: {said}", "Try the other of --via cron and --via scrontab.")
    return "" if result.returncode else result.stdout.decode(errors="surrogateescape")


def edit(via: str, name: str, new: str) -> None:
    before = read(via)
    if (after := with_entry(before, name, new)) == before:
        return
    with tempfile.NamedTemporaryFile() as file:
        file.write(after.encode(errors="surrogateescape"))
        file.flush()
        result = _run(via, file.name if after else "-r")
    if result.returncode or (find(read(via), name) is None) != (not new):
        raise InputError(f"{COMMANDS[via]} refuses the entry: {_said(result)}", "Set `scrontab` in the site profile.")


def choose() -> str:
    """cron where the user may have it, since its ticks wait in no queue."""
    problems = []
    for via in COMMANDS:
        try:
            read(via)
        except HpckitError as error:
            problems.append(error.cause)
        else:
            return via
    raise InputError("; ".join(problems), "Ask your site for one of them, or use --via none and run `hpckit tick`.")


def _pattern(name: str) -> re.Pattern[str]:
    mark = f"(?:{DISABLED})?# hpckit schedule {re.escape(name)}"
    # Only lines of hpckit's own shape lie between the marks, so a mark that was deleted takes no other line with it.
    own = rf"(?:(?:{DISABLED})?#SCRON .*\n)*(?:.* -m hpckit tick .*\n)?"
    return re.compile(rf"^{mark}: begin\n{own}(?:{mark}: end\n?)?", re.MULTILINE)


def _run(via: str, word: str) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which(command := COMMANDS[via]):
        raise InputError(f"there is no {command} here", "Try the other of --via cron and --via scrontab.")
    try:
        return subprocess.run(
            [command, word],
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"{command} gave no answer", "Try again later.") from None


def _said(result: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join((result.stderr + result.stdout).decode(errors="replace").split())
