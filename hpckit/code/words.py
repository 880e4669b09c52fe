"""Works out the value of a shell word, where that needs nothing to be run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from hpckit.code.syntax import PLACEHOLDER, Command, end_of_substitution, parse

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[0\])?(%/\*|:-\$0)?\}")


def expand(word: str, variables: Mapping[str, str], folder: Path | None) -> str | None:
    """The word without its quotes, or None if it is not known. Placeholders stay. `folder` is the working directory."""
    value = ""
    quoted = False
    at = 0
    if word.startswith("~/"):
        value, at = os.path.expanduser("~"), 1
    while at < len(word):
        piece: str | None = word[at]
        end = at + 1
        placeholder = PLACEHOLDER.match(word, at)
        if placeholder:
            piece, end = placeholder[0], placeholder.end()
        elif piece == '"':
            piece, quoted = "", not quoted
        elif piece == "'" and not quoted:
            piece = word[end:].partition("'")[0]
            end += len(piece) + 1
        elif piece == "\\":
            piece, end = word[end : end + 1], end + 1
            if quoted and piece not in '"$`\\':
                piece = "\\" + piece
        elif word.startswith("$(", at):
            end = end_of_substitution(word, at)
            piece = _output(word[at + 2 : end - 1], variables, folder)
        elif piece == "`":
            inner = word[end:].partition("`")[0]
            piece, end = _output(inner, variables, folder), end + len(inner) + 1
        elif piece == "$":
            piece, end = _variable(word, at, variables, folder)
        elif piece in ("*", "?") and not quoted:
            return None
        if piece is None:
            return None
        value += piece
        at = end
    return value


def _variable(word: str, at: int, variables: Mapping[str, str], folder: Path | None) -> tuple[str | None, int]:
    match = _VARIABLE.match(word, at)
    if not match:
        return None, at
    name = match[1] or match[2]
    if name == "PWD" and folder:
        return str(folder), match.end()
    value = variables.get(name)
    if value and match[3] == "%/*":
        value = value.rpartition("/")[0] or value
    return value, match.end()


def _output(text: str, variables: Mapping[str, str], folder: Path | None) -> str | None:
    """What a substitution prints, if it is one of the ways in which a script finds its own folder."""
    output = None
    for command in parse(text):
        if not isinstance(command, Command) or not command.words:
            continue
        program, *rest = (word.text for word in command.words)
        operands = [expand(word, variables, folder) for word in rest if not word.startswith("-")]
        if program == "pwd" and folder:
            output = str(folder)
        elif len(operands) != 1 or operands[0] is None or not os.path.isabs(operands[0]):
            return None
        elif program == "dirname":
            output = os.path.dirname(operands[0])
        elif program in ("realpath", "readlink"):
            output = os.path.normpath(operands[0])
        elif program == "cd":
            folder = Path(os.path.normpath(operands[0]))
        else:
            return None
    return output
