"""Values that remember what JSON would lose, so that `3.10` reaches a command as 3.10 and a function as 3.1.

Each is a subclass of one of JSON's types, and compares and serialises as that type does.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

_INT = re.compile(r"[-+]?(0|[1-9]\d{0,30})")
_FLOAT = re.compile(r"[-+]?(?P<digits>(0|[1-9]\d{0,30})(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
#: Ends the place of a key, as opposed to that of its value.
_OF_KEY = "~key"
_encode = json.JSONEncoder(ensure_ascii=False).encode


class SpelledFloat(float):
    __slots__ = ("text",)
    text: str


class SpelledInt(int):
    text: str


Spelled = SpelledFloat | SpelledInt


class ArrayList(list[Any]):
    """The items of a NumPy array. `layout` is its dtype and shape, as in `<f4 2 3`."""

    def __init__(self, items: Iterable[Any] = (), layout: str = "") -> None:
        super().__init__(items)
        self.layout = layout


class JsonKey(str):
    """The JSON of a key that was a number, a boolean or None."""


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def spelled(number: float, text: str) -> float:
    """A plain number if that prints as `text` anyway."""
    if text == repr(number):
        return unspelled_number(number)
    written = SpelledInt(number) if isinstance(number, int) else SpelledFloat(number)
    written.text = text
    return written


def unspelled_number(number: float) -> float:
    if isinstance(number, int):
        return int(number)
    return float(number)


def text_of(number: float) -> str:
    if isinstance(number, Spelled):
        return number.text
    return str(number)


def read_number(text: str) -> float | None:
    """The number that a word stands for. None for `007`, and for `12E345`, which no float can hold."""
    if _INT.fullmatch(text):
        return spelled(int(text), text)
    match = _FLOAT.fullmatch(text)
    if match is None:
        return None
    number = float(text)
    if math.isinf(number) or (number == 0 and float(match["digits"]) != 0):
        return None
    return spelled(number, text)


def keep_apart(values: list[Any]) -> tuple[list[Any], bool]:
    """Turns the numbers of a list into their texts if two, such as 1.1 and 1.10, would reach a function as one.

    Gives the list, and whether it did so. 1 and 1.0 differ in their types, and stay numbers.
    """
    first_texts: dict[str, str] = {}
    for number in filter(is_number, values):
        text = text_of(number)
        if first_texts.setdefault(repr(number), text) != text:
            return [text_of(value) if is_number(value) else value for value in values], True
    return values, False


def unspelled(value: Any) -> Any:
    """A nested value of JSON's own types."""
    if isinstance(value, Spelled):
        return unspelled_number(value)
    if isinstance(value, Mapping):
        return {str(key): unspelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unspelled(item) for item in value]
    return value


def spelled_json(value: Any, comma: str = ",", colon: str = ":") -> str:
    """JSON in which a number keeps its spelling, where JSON allows that one."""
    if type(value) is int:
        return str(value)
    if isinstance(value, Spelled) and _JSON_NUMBER.fullmatch(value.text):
        return value.text
    if isinstance(value, Mapping):
        pairs = (_encode(str(key)) + colon + spelled_json(item, comma, colon) for key, item in value.items())
        return "{" + comma.join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + comma.join(spelled_json(item, comma, colon) for item in value) + "]"
    return _encode(value)


def spellings_of(value: Any) -> dict[str, str]:
    """What JSON would lose of a nested value, by its place: a number's text, an array's layout, a key's type."""
    return dict(_spellings(value, ""))


def respell(value: Any, spellings: Mapping[str, str], place: str = "") -> Any:
    """Undoes that loss."""
    if not spellings:
        return value
    if isinstance(value, Mapping):
        mapping = {}
        for key, item in value.items():
            below = _below(place, key)
            own_key = JsonKey(key) if below + _OF_KEY in spellings else key
            mapping[own_key] = respell(item, spellings, below)
        return mapping
    if isinstance(value, list | tuple):
        items = (respell(item, spellings, f"{place}/{index}") for index, item in enumerate(value))
        if place in spellings:
            return ArrayList(items, spellings[place])
        return type(value)(items)
    if place in spellings and is_number(value):
        return spelled(value, spellings[place])
    return value


def _spellings(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Spelled):
        yield place, value.text
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(key, JsonKey):
                yield _below(place, key) + _OF_KEY, "json"
            yield from _spellings(item, _below(place, key))
    elif isinstance(value, list | tuple):
        if isinstance(value, ArrayList):
            yield place, value.layout
        for index, item in enumerate(value):
            yield from _spellings(item, f"{place}/{index}")


def _below(place: str, key: object) -> str:
    """Escaped as in a JSON pointer, since a key may hold a slash."""
    return place + "/" + str(key).replace("~", "~0").replace("/", "~1")
