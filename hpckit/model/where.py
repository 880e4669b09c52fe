"""Where a value was written, so that an error can point at it; and checks of plain values that do so."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hpckit.model.errors import InputError, suggest
from hpckit.model.numbers import Spelled, is_number, text_of

T = TypeVar("T")
Keys = tuple[str | int, ...]

TRUE_WORDS = ("true", "yes", "on", "1")
FALSE_WORDS = ("false", "no", "off", "0")


@dataclass(frozen=True)
class Where:
    """A key in a file, or in a model built in Python. `where / "steps" / name` goes down."""

    file: str = ""
    keys: Keys = ()
    lines: Mapping[Keys, int] = field(default_factory=dict, repr=False, compare=False)
    #: Booleans as they were typed, for keys that want text.
    spellings: Mapping[Keys, str] = field(default_factory=dict, repr=False, compare=False)

    def __truediv__(self, key: str | int) -> Where:
        return Where(self.file, (*self.keys, key), self.lines, self.spellings)

    def __str__(self) -> str:
        known = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        line = next((self.lines[keys] for keys in known if keys in self.lines), None)
        file = f"{self.file}:{line}" if line else self.file
        return ": ".join(part for part in (file, ".".join(map(str, self.keys))) if part)

    def error(self, cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, str(self))

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Give this place to an error that has none."""
        try:
            yield
        except InputError as error:
            raise type(error)(error.cause, error.remedy, error.place or str(self)) from None

    def expected(self, wanted: str, value: object) -> InputError:
        shown = "nothing" if value is None else repr(value)
        if isinstance(value, Spelled):
            shown = value.text
        shown = shown if len(shown) <= 60 else shown[:57] + "..."
        return self.error(f"got {shown}", f"Give {wanted}.")

    def parse(self, parser: Callable[[Any], T], value: object) -> T:
        """Apply a parser whose ValueError says what it wants."""
        try:
            return parser(value)
        except ValueError as error:
            raise self.expected(str(error), value) from None

    def text(self, value: object) -> str:
        if is_number(value):
            return text_of(value)
        if isinstance(value, bool):
            return self.spellings.get(self.keys, str(value))
        if hasattr(value, "__fspath__"):
            return str(value)
        if not isinstance(value, str) or "\0" in value:
            raise self.expected("text", value)
        return value

    def texts(self, value: object) -> tuple[str, ...]:
        """One text or a list of them."""
        if isinstance(value, list | tuple):
            return tuple((self / index).text(item) for index, item in enumerate(value))
        return () if value is None else (self.text(value),)

    def mapping(self, value: object, known: Iterable[str] | None = None) -> dict[str, Any]:
        if value is None:
            return {}
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise self.expected("keys with values, as in {key: value}", value)
        if known is not None:
            known = list(known)
            for key in value:
                if key not in known:
                    raise (self / key).error(f"unknown key '{key}'", suggest(key, known))
        return dict(value)

    def choice(self, value: object, known: Iterable[str]) -> str:
        if value not in (known := list(known)):
            raise self.error(f"'{value}' is not one of {', '.join(known)}", suggest(str(value), known))
        return str(value)


def parse_count(value: object, least: int = 1) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not re.fullmatch(r"\d{1,9}", str(value).strip()) or int(str(value)) < least:
        raise ValueError(f"a whole number, {least} or more")
    return int(str(value))


def parse_whole(value: object) -> int:
    return parse_count(value, least=0)


def parse_stripe_count(value: object) -> int:
    try:
        return -1 if str(value).strip() == "-1" else parse_count(value)
    except ValueError:
        raise ValueError("a number of storage targets, or -1 for all of them") from None


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in (*TRUE_WORDS, *FALSE_WORDS):
        raise ValueError("true or false")
    return word in TRUE_WORDS


def parse_line(value: object) -> str:
    """Text for an #SBATCH line, where a line break cannot be escaped."""
    if not isinstance(value, str | int | float) or not str(value).strip() or not str(value).isprintable():
        raise ValueError("one line of text")
    if is_number(value):
        return text_of(value)
    return str(value)


def parsed_by(parser: Callable[[Any], T]) -> Callable[[Where, Any], T]:
    """For a table of keys: a check that applies `parser`, and names the value's place if that refuses it."""
    return lambda where, value: where.parse(parser, value)
