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
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"


@dataclass(frozen=True)
class _Spot:
    """Where a placeholder stands."""

    context: str
    before: str
    after: str
    terminator: str = ""


def fill_command(command: str, lookup: Lookup) -> str:
    """A bash script that does what `command` says."""
    parts = split(command)
    spots = iter(_scan("".join(part if isinstance(part, str) else _SLOT for part in parts)))
    assignments: list[str] = []
    body = ""
    for part in parts:
        if not isinstance(part, Placeholder):
            body += part
            continue
        spot, value = next(spots), part.value(lookup)
        if (pasted := _pasted(part.name, value, spot)) is not None:
            body += pasted
            continue
        variable = f"_hpckit_{len(assignments)}"
        if isinstance(value, list | tuple):
            assignments.append(f"{variable}=({' '.join(shlex.quote(as_text(item)) for item in value)})")
        else:
            assignments.append(f"{variable}={shlex.quote(as_text(value))}")
        body += _reference(variable, isinstance(value, list | tuple), spot)
    return "".join(f"{assignment}; " for assignment in assignments) + body


def _pasted(name: str, value: object, spot: _Spot) -> str | None:
    text = as_text(value)
    if spot.context == "verbatim":
        if spot.terminator in (spot.before + text + spot.after).replace("\t", "").split("\n"):
            cause = f"the value of {{{{ {name} }}}} would end the here-document '{spot.terminator}'"
            raise InputError(cause, "Choose another word to end it.")
        return text
    is_range = spot.context in ("code", "tick") and (spot.before.endswith("..") or spot.after.startswith(".."))
    if _INTEGER.fullmatch(text) and (is_range or spot.context == "math"):
        return text
    # In arithmetic, bash would run a command substitution that it finds in a variable's value.
    if spot.context == "math" or (_is_operand(spot) and not re.fullmatch(r"[\w .+-]*", text)):
        raise InputError(f"{{{{ {name} }}}} is {text!r} in shell arithmetic", "Give it a whole number.")
    return None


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
