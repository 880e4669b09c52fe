"""Changes shell text so that it runs the copies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hpckit.code.types import Code, Edit

#: These stand for the copy and for the workflow's folder until they are written out, so that no digest holds a path.
COPY = "\0"
PROJECT = "\1"

#: `python -m` puts the working directory before PYTHONPATH, so the copy's module is started by this script instead.
RUNNER = ".hpckit-module.py"
RUNNER_SOURCE = """\
import os, runpy, sys

sys.path.append(os.getcwd())
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def use_copies(command: str, code: Code) -> str:
    """The command that `code` was gathered from, with each script that it runs replaced by the copy."""
    return apply_edits(command, code.edits).replace(COPY, "{{ task.code }}")


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start >= position:  # else it lies inside a word that was replaced whole
            pieces += [text[position : edit.start], edit.text]
            position = edit.end
    return "".join(pieces) + text[position:]


def fill_paths(script: str, copy: Path, project: Path) -> str:
    return script.replace(COPY, escape(str(copy))).replace(PROJECT, escape(str(project)))


def escape(text: str) -> str:
    """For use inside double quotes."""
    return re.sub(r'[\\"$`]', r"\\\g<0>", text)


def in_copy(name: str) -> str:
    """The shell word for a path of the copy."""
    return f'"{COPY}/{escape(name)}"'


def choice_of_copies(word: str, names: Mapping[str, str]) -> str:
    """The shell word for a script that differs from task to task. `names` has the copy's path for each value."""
    arms = "".join(f'("{escape(value)}") printf %s {in_copy(name)};; ' for value, name in names.items())
    return f'"$(case {word} in {arms}(*) printf %s {word};; esac)"'
