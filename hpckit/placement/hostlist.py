"""Slurm's host lists: `gpu[01-04],login1`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

MAX_HOSTS = 1_000_000
MAX_NAME = 255

_ITEM = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\])++")


def expand(text: str) -> list[str]:
    """Every name, in the order given."""
    count(text)
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(re.split(r"[\[\]]", item))]
        names += map("".join, itertools.product(*pieces))
    return names


def count(text: str) -> int:
    """How many names there are, without making them. Raises ValueError, as `expand` does."""
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ValueError(f"the brackets of '{text[:60]}' do not match")
    total = 0
    for item in _ITEM.findall(text):
        names, length = 1, 0
        for index, piece in enumerate(re.split(r"[\[\]]", item)):
            if index % 2 == 0:
                length += len(piece)
                continue
            ranges = _ranges(piece)
            names *= sum(last - first + 1 for first, last, _ in ranges)
            length += max(max(width, len(str(last))) for _, last, width in ranges)
            if total + names > MAX_HOSTS:
                raise ValueError(f"'{text[:60]}' names more than the limit of {MAX_HOSTS:,} hosts")
        if names > 1 and length > MAX_NAME:
            raise ValueError(f"the names of '{item[:60]}' are longer than the limit of {MAX_NAME} characters")
        total += names
    return total


def _ranges(text: str) -> list[tuple[int, int, int]]:
    """The first and last number of each, and the digits that it is padded to."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"'{part[:60]}' is not a number or a rising range")
        ranges.append((int(match[1]), int(match[2] or match[1]), len(match[1])))
    return ranges


def _numbers(text: str) -> list[str]:
    return [str(number).zfill(width) for first, last, width in _ranges(text) for number in range(first, last + 1)]


def compress(names: Iterable[str]) -> str:
    """The names in their order, as short as Slurm writes them."""
    groups: list[tuple[str, list[list[str]]]] = []
    for name in names:
        stem = name.rstrip("0123456789")
        number = name[len(stem) :]
        if not number or not groups or groups[-1][0] != stem or not groups[-1][1][-1][0]:
            groups.append((stem, [[number, number]]))
            continue
        run = groups[-1][1][-1]
        if number == str(int(run[1]) + 1).zfill(len(run[0])):
            run[1] = number
        else:
            groups[-1][1].append([number, number])
    return ",".join(_group(stem, runs) for stem, runs in groups)


def _group(stem: str, runs: list[list[str]]) -> str:
    ranges = ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
    return stem + ranges if ranges == runs[0][0] else f"{stem}[{ranges}]"


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts gpu2 before gpu10."""
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def abridge(names: Iterable[str], width: int = 44) -> str:
    """For people to read."""
    text = describe(names)
    return text if len(text) <= width else text[: width - 3] + "..."


def describe(names: Iterable[str]) -> str:
    return compress(sorted(names, key=natural))
