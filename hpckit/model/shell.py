"""Fills the placeholders of a bash command so that each value stays text.

A value is never pasted into the command. It is assigned to a variable, and the placeholder becomes a reference to
that variable in the spelling that its quoting needs. So bash does not parse a value even where this scanner misjudges
the quoting. Two places cannot take a reference and are checked instead: arithmetic, and a quoted here-document.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from functools import lru_cache

from hpckit.model.errors import InputError
from hpckit.model.numbers import SpelledInt, unspelled
from hpckit.model.template import Lookup, Placeholder, as_text, split

_SLOT = "\0"
_HEREDOC = re.compile(r"""<<-?[ \t]*(?:'([^']*)'|"([^"]*)"|\\([\w.-]+)|([\w.-]+))""")
_INTEGER = re.compile(r"-?\d+")
#: What opens each kind of context, longest first, and what closes it.
_OPENERS = {"$((": "math", "((": "math", "$(": "code", "(": "code", "${": "brace", "$'": "ansi", "'": "single"}
_CLOSERS = {
    "math": "))",
    "code": ")",
    "tick": "`",
    "brace": "}",
    "ansi": "'",
    "single": "'",
    "double": '"',
    "term": ")",
}
#: Says which line ended the script, and is silent where a failure ends nothing. In a function or a sourced file, the
#: line is that of the outermost call. Outside the script, it was the last command that gave the exit code.
_ON_ERROR = (
    "_hpckit_code=$? _hpckit_at=$LINENO; "
    "if [[ $- == *e* && $BASH_SUBSHELL == 0 ]]; then "
    '_hpckit_calls=(${BASH_LINENO[@]+"${BASH_LINENO[@]}"}); '
    "case ${#_hpckit_calls[@]} in 0) _hpckit_at=0;; 1) ;; *) _hpckit_at=${_hpckit_calls[-2]};; esac; "
    'printf "hpckit: exit code %s from %s\\n" $_hpckit_code "${_hpckit_lines[_hpckit_at]-the command}" >&2; '
    "fi"
)
_SYNTAX = re.compile(r"""[;&|<>()$`'"\\!]""")
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"


@dataclass(frozen=True)
class _Spot:
    """Where a placeholder stands."""

    context: str
    before: str
    after: str
    terminator: str = ""


def fill_command(command: str, lookup: Lookup, name_failed_line: bool = False, readable: bool = False) -> str:
    """A bash script that does what `command` says.

    Args:
        name_failed_line: a command of several lines then says which one failed. Run it with `script_arguments`.
        readable: for a person. A value then stands in its place, quoted, wherever that plainly means the same.
    """
    parts = split(command)
    spots = iter(_scan("".join(part if isinstance(part, str) else _SLOT for part in parts)))
    quote = _quote_visibly if readable else _quote
    assignments: list[str] = []
    body = ""
    # For each line of the script, its number in the command. A pasted value may add lines.
    origins = [1]
    for part in parts:
        if not isinstance(part, Placeholder):
            body += part
            origins += range(origins[-1] + 1, origins[-1] + 1 + part.count("\n"))
            continue
        spot, value = next(spots), part.value(lookup)
        pasted = _pasted(part.name, value, spot)
        if pasted is None and readable:
            pasted = _quoted_in_place(value, spot)
        if pasted is not None:
            body += pasted
            origins += [origins[-1]] * pasted.count("\n")
            continue
        variable = f"_hpckit_{len(assignments)}"
        if isinstance(value, list | tuple):
            assignments.append(f"{variable}=({' '.join(quote(as_text(item)) for item in value)})")
        else:
            assignments.append(f"{variable}={quote(as_text(value))}")
        body += _reference(variable, isinstance(value, list | tuple), spot)
    # A command that sets a trap of its own must not have it inherited by functions.
    if name_failed_line and "\n" in command.strip() and not re.search(r"\btrap\b.*\bERR\b", command, re.DOTALL):
        assignments.append(_error_trap(command, origins))
    return "".join(f"{assignment}; " for assignment in assignments) + body


def script_arguments(path: str) -> list[str]:
    """The arguments with which bash runs a filled command from a file."""
    # bash runs the script's trap for a failed last command, such as `a && b`, only if one was set before the script.
    return ["-euo", "pipefail", "-c", f"trap : ERR; . {shlex.quote(path)}"]


def _quote(text: str) -> str:
    """On one line, so that bash counts the script's lines as they stand in the command."""
    return shlex.quote(text).replace("\n", "'$'\\n''")


def _quote_visibly(text: str) -> str:
    """With an escape for each character that would not show on a terminal."""
    if text.isprintable():
        return shlex.quote(text)
    pieces = []
    for char in text:
        if char.isprintable() and char not in "'\\":
            pieces.append(char)
        else:
            pieces += (f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
    return f"$'{''.join(pieces)}'"


def _error_trap(command: str, origins: list[int]) -> str:
    lines = command.split("\n")
    last = len(command.rstrip().split("\n"))
    described = (_quote(f"line {number}: {lines[number - 1].strip()[:200]}") for number in (last, *origins))
    return f"_hpckit_lines=({' '.join(described)}); set -E; trap {shlex.quote(_ON_ERROR)} ERR"


def _pasted(name: str, value: object, spot: _Spot) -> str | None:
    text = as_text(value)
    if spot.context == "verbatim":
        if spot.terminator in (spot.before + text + spot.after).replace("\t", "").split("\n"):
            cause = f"the value of {{{{ {name} }}}} would end the here-document '{spot.terminator}'"
            raise InputError(cause, "Choose another word to end it.")
        return text
    is_range = spot.context in ("code", "tick") and (spot.before.endswith("..") or spot.after.startswith(".."))
    if isinstance(value, SpelledInt) and (spot.context == "math" or _is_operand(spot)):
        return as_text(unspelled(value))  # bash would read 010 as eight
    if isinstance(value, SpelledInt) and is_range:
        text = text.removeprefix("+")
    if _INTEGER.fullmatch(text) and (is_range or spot.context == "math"):
        return text
    # In arithmetic, bash would run a command substitution that it finds in a variable's value.
    if spot.context == "math" or (_is_operand(spot) and not re.fullmatch(r"[\w .+-]*", text)):
        raise InputError(f"{{{{ {name} }}}} is {text!r} in shell arithmetic", "Give it a whole number.")
    return None


def _quoted_in_place(value: object, spot: _Spot) -> str | None:
    """None for a value that bash could run, and where the text around it could give it a meaning, as in `{{ n }}>x`."""
    text = as_text(value)
    if not text.isprintable() or _SYNTAX.search(text) or re.search(r"(\$\w*|\\|[{~]\S*)$|\[\[", spot.before):
        return None
    is_bare = spot.context == "code" and not spot.after.startswith(("<", ">"))
    if isinstance(value, list | tuple):
        return shlex.join(map(as_text, value)) if is_bare else None
    if is_bare:
        return shlex.quote(text)
    return text if spot.context in ("single", "double") else None


@lru_cache(maxsize=1024)
def _is_operand(spot: _Spot) -> bool:
    """Whether bash reads this as arithmetic without any (( )): in [[ a -gt b ]], a subscript, an offset or `let`."""
    before, after = spot.before.rstrip("\"'"), spot.after.lstrip("\"'")
    if before.count("[[") > before.count("]]"):
        return bool(re.search(rf"{_COMPARISON}\s+\S*$", before) or re.match(rf"\S*\s+{_COMPARISON}\s", after))
    subscript = re.search(
        r"\$\{#?\w+(\[[^]]*|(\[.*\])?:([^-=?+}][^}]*)?)$|\$\[[^]]*$|\b(let|(declare|local) -i) [^;&|]*$", before
    )
    return bool(subscript or (re.search(r"\w\[[^]]*$", before) and re.match(r"[^[\s]*\]\+?=", after)))


def _reference(variable: str, is_list: bool, spot: _Spot) -> str:
    quote = {"double": '"', "single": "'", "ansi": "'"}.get(spot.context)
    alone = spot.context != "heredoc" and (not quote or (spot.before[-1:] == quote == spot.after[:1]))
    reference = f"${{{variable}{('[@]' if alone else '[*]') if is_list else ''}}}"
    if spot.context in ("double", "heredoc"):
        return reference
    reopen = {"single": "'", "ansi": "$'"}.get(spot.context)
    return f'\'"{reference}"{reopen}' if reopen else f'"{reference}"'


@lru_cache(maxsize=256)
def _scan(text: str) -> tuple[_Spot, ...]:
    spots: list[_Spot] = []
    stack = ["code"]
    heredocs: list[tuple[str, bool]] = []
    at = 0
    while at < len(text):
        context, char = stack[-1], text[at]
        is_code = context in ("code", "tick")
        if char == _SLOT:
            spots.append(_spot(text, at, "math" if _in_math(stack) else context))
            at += 1
        elif char == "\\" and context != "single":
            at += 1 if text[at + 1 : at + 2] == _SLOT else 2
        elif len(stack) > 1 and text.startswith(_CLOSERS[context], at):
            at += len(_CLOSERS[stack.pop()])
        elif context in ("single", "ansi"):
            at += 1
        elif is_code and char == "#" and text[max(at - 1, 0) : at] in " \t\n;&|(":
            end = _line_end(text, at)
            spots += [_spot(text, at, "code")] * text.count(_SLOT, at, end)
            at = end
        elif is_code and text.startswith("<<<", at):
            at += 3
        elif is_code and (match := _HEREDOC.match(text, at)):
            heredocs.append((match[match.lastindex or 0], match[4] is None))
            at = match.end()
        elif is_code and char == "\n" and heredocs:
            at = _scan_heredoc(text, at + 1, *heredocs.pop(0), spots)
        else:
            at += _open(text, at, stack)
    return tuple(spots)


def _in_math(stack: list[str]) -> bool:
    return next((context for context in reversed(stack) if context in ("math", "code", "tick")), "") == "math"


def _open(text: str, at: int, stack: list[str]) -> int:
    """Enter the context that starts here, if one does. Gives the characters consumed."""
    if text[at] == "(" and stack[-1] in ("math", "term"):
        stack.append("term")
        return 1
    for opener, context in (*_OPENERS.items(), ('"', "double"), ("`", "tick")):
        if text.startswith(opener, at) and (stack[-1] != "double" or opener in ("$((", "$(", "${", "`")):
            stack.append(context)
            return len(opener)
    return 1


def _scan_heredoc(text: str, at: int, terminator: str, verbatim: bool, spots: list[_Spot]) -> int:
    """Note the placeholders of a here-document. Gives the end of its last line."""
    while at < len(text):
        end = _line_end(text, at)
        if text[at:end].lstrip("\t") == terminator:
            return end
        for index in (index for index in range(at, end) if text[index] == _SLOT):
            before = text[at:index]
            in_math = before.count("$((") > before.count("))")
            spots.append(_spot(text, index, "verbatim" if verbatim else "math" if in_math else "heredoc", terminator))
        at = end + 1
    return at


def _line_end(text: str, at: int) -> int:
    return end if (end := text.find("\n", at)) >= 0 else len(text)


def _spot(text: str, at: int, context: str, terminator: str = "") -> _Spot:
    before, after = text[text.rfind("\n", 0, at) + 1 : at], text[at + 1 : _line_end(text, at)]
    return _Spot(context, before.replace(_SLOT, ""), after.replace(_SLOT, ""), terminator)
