"""A strict YAML reader that remembers lines.

Values are built from the parser's events, so no tag runs code, aliases are counted before they are expanded, and
only `true`, `false`, `null` and plain decimal numbers are anything but text: `no` is a word, `12:00:00` is a time.
A number keeps its spelling.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import read_number
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB
from hpckit.model.values import MAX_DEPTH
from hpckit.model.where import Keys, Where

MAX_BYTES = 1 * MIB
#: Characters, plus one for each value, once every alias is expanded.
MAX_EXPANDED = 2_000_000

_QUOTE_IT = 'Put a value that starts with a placeholder in quotes: "{{ name }}".'


def plain_value(text: str) -> str | int | float | bool | None:
    """What an unquoted word means."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return text.lower() == "true"
    number = read_number(text)
    return text if number is None else number


def read_yaml(path: Path) -> tuple[Any, Where]:
    return parse_yaml(read_text(path, MAX_BYTES), str(path))


def parse_yaml(text: str, file: str) -> tuple[Any, Where]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    builder = _Builder(YAML(typ="safe", pure=True).parse(text), file)
    try:
        return builder.document(), Where(file, (), builder.lines, builder.spellings)
    except YAMLError as error:
        raise _syntax_error(error, text, file) from None


def _syntax_error(error: Exception, text: str, file: str) -> InputError:
    mark = getattr(error, "problem_mark", None)
    lines = text.split("\n")
    number = min(mark.line if mark else text.count("\n", 0, getattr(error, "position", 0)), len(lines) - 1)
    cause = getattr(error, "problem", None) or str(error).splitlines()[0]
    if (opened := getattr(error, "context_mark", None)) and opened.line != number:
        cause += f" (in what starts on line {opened.line + 1})"
    if "\t" in lines[number]:
        remedy = "Indent with spaces, not tabs."
    elif "\u00a0" in "".join(lines[max(number - 1, 0) : number + 1]):
        remedy = "A no-break space stands there or just above, as text from a web page has. Type a plain one."
    elif text.lstrip().startswith("```"):
        remedy = "Remove the lines of ``` around the text."
    elif "{{" in lines[number]:
        remedy = "Put the whole value in quotes, or write it as a block after `|`."
    else:
        remedy = "Check the indentation, brackets and quotes there. Text that holds ': ' needs quotes."
    return InputError(f"not valid YAML: {cause}", remedy, f"{file}:{number + 1}")


class _Builder:
    def __init__(self, events: Iterator[Any], file: str) -> None:
        self.events = events
        self.file = file
        self.lines: dict[Keys, int] = {(): 1}
        self.spellings: dict[Keys, str] = {}
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.size = 0

    def document(self) -> Any:
        values: list[Any] = []
        for event in self.events:
            if _kind(event) == "DocumentStart":
                if values and values[0] is not None:
                    if self.value(next(self.events), ()) is not None:
                        raise self.error(event, "a second YAML document", "Remove the `---`, or split the file.")
                else:
                    values = [self.value(next(self.events), ())]
        return values[0] if values else None

    def error(self, event: Any, cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, f"{self.file}:{event.start_mark.line + 1}")

    def value(self, event: Any, keys: Keys) -> Any:
        if len(keys) > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels", "Flatten the value.")
        if _kind(event) == "Alias":
            return self.alias(event)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self.error(event, f"the tag {event.tag} is not supported", "Remove it, or put the value in quotes.")
        before = self.size
        self.size += 1
        build = {"Scalar": self.scalar, "SequenceStart": self.sequence, "MappingStart": self.mapping}[_kind(event)]
        value = build(event, keys)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - before
        return value

    def alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            remedy = f"Define &{event.anchor} above, or put text that starts with * in quotes."
            raise self.error(event, f"the alias *{event.anchor} has no finished anchor before it", remedy)
        value, size = self.anchors[event.anchor]
        self.size += size
        if self.size > MAX_EXPANDED:
            cause = f"aliases expand past the limit of {MAX_EXPANDED:,} characters"
            raise self.error(event, cause, "Nest fewer aliases; a sweep repeats a step without them.")
        return value

    def scalar(self, event: Any, keys: Keys) -> Any:
        self.size += len(event.value)
        value = event.value if event.style or event.tag else plain_value(event.value)
        if isinstance(value, bool):
            self.spellings[keys] = event.value
        return value

    def sequence(self, _: Any, keys: Keys) -> list[Any]:
        items: list[Any] = []
        while _kind(event := next(self.events)) != "SequenceEnd":
            self.lines[(*keys, len(items))] = event.start_mark.line + 1
            items.append(self.value(event, (*keys, len(items))))
        return items

    def mapping(self, _: Any, keys: Keys) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while _kind(event := next(self.events)) != "MappingEnd":
            if _kind(event) != "Scalar":
                raise self.error(event, "a key must be a word; YAML reads a bare {{ as a mapping", _QUOTE_IT)
            key = event.value
            self.size += len(key)
            if key in own:
                cause = f"duplicate key '{key}', first given on line {self.lines[(*keys, key)]}"
                raise self.error(event, cause, "Remove or rename one of them.")
            self.lines[(*keys, key)] = event.start_mark.line + 1
            value = self.value(next(self.events), (*keys, key))
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self.error(event, "`<<` merges mappings only", "Give it an alias of a mapping.")
                merged = source | merged
        return merged | own


def _kind(event: object) -> str:
    return type(event).__name__.removesuffix("Event")
