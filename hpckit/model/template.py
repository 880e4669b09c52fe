"""`{{ name }}` placeholders. They are replaced once, and hold no logic."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hpckit.model.numbers import ArrayList, Spelled, spelled_json
from hpckit.model.where import Where

Lookup = Callable[[str], Any]

#: `file` gives the path of a file with one item on each line, and `json` the value as one word.
FILTERS = ("file", "json")
#: Ends a name for which a Lookup is to give that path.
AS_FILE = "|file"

_TOKEN = re.compile(
    r"""\{\{\s*(?:([^\W\d][\w-]*(?:\.[\w-]+|\[-?\d+\])*)(?:\s*\|\s*(\w+))?|(['"])\{\{\3)\s*\}\}|\{\{(?!\{)"""
)


@dataclass(frozen=True)
class Placeholder:
    #: With its fields, and an index as one of them: `best[0].lr` is `best.0.lr`.
    name: str
    filter: str = ""

    def value(self, lookup: Lookup) -> Any:
        if self.filter == "file":
            return lookup(self.name + AS_FILE)
        if self.filter == "json":
            return spelled_json(lookup(self.name))
        return lookup(self.name)


@lru_cache(maxsize=4096)
def split(text: str) -> tuple[str | Placeholder, ...]:
    """Literal text and placeholders, in order."""
    parts: list[str | Placeholder] = []
    literal, end = "", 0
    for match in _TOKEN.finditer(text):
        literal += text[end : match.start()]
        end = match.end()
        if match[1]:
            if match[2] not in (None, *FILTERS):
                raise ValueError(f"{' or '.join(FILTERS)} after the |; logic belongs in Python")
            parts += [literal, Placeholder(match[1].replace("[", ".").replace("]", ""), match[2] or "")]
            literal = ""
        elif match[3]:
            literal += "{{"
        else:
            raise ValueError("only a name between {{ and }}; logic belongs in Python, and {{ '{{' }} gives two braces")
    return tuple(part for part in (*parts, literal + text[end:]) if part != "")


def names_in(value: object, where: Where) -> Iterator[tuple[str, Where]]:
    """Every placeholder's name in a nested value, and where it stands."""
    if isinstance(value, str):
        yield from ((part.name, where) for part in where.parse(split, value) if isinstance(part, Placeholder))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from names_in(item, where / key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from names_in(item, where / index)


def as_text(value: object) -> str:
    if type(value) in (str, int):
        return str(value)
    if value is None:
        return ""
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, list | tuple):
        return " ".join(map(as_text, value))
    return value if isinstance(value, str) else spelled_json(value, ", ", ": ")


def fill_text(text: str, lookup: Lookup) -> str:
    return "".join(part if isinstance(part, str) else as_text(part.value(lookup)) for part in split(text))


def fill(value: Any, lookup: Lookup) -> Any:
    """Replace the placeholders in a nested value. A lone placeholder keeps its value's type."""
    if isinstance(value, str):
        parts = split(value)
        if len(parts) == 1 and isinstance(parts[0], Placeholder):
            return parts[0].value(lookup)
        return fill_text(value, lookup)
    if isinstance(value, Mapping):
        return {key: fill(item, lookup) for key, item in value.items()}
    if isinstance(value, ArrayList):
        return value
    if isinstance(value, list | tuple):
        return [fill(item, lookup) for item in value]
    return value
