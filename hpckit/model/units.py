"""Times and sizes, in Slurm's spellings and in human ones."""

from __future__ import annotations

import math
import re

MIB = 2**20
GIB = 2**30

_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_time(value: object) -> int:
    """Seconds. As in Slurm, a bare number is minutes, `10:30` is minutes and seconds, `1-12` is days and hours."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return math.ceil(float(text) * 60)
    if match := re.fullmatch(r"(\d{1,6})-(\d{1,6})(?::(\d{1,6}))?(?::(\d{1,6}))?", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return days * 86400 + hours * 3600 + minutes * 60 + seconds
    if match := re.fullmatch(r"(?:(\d{1,6}):)?(\d{1,6}):(\d{1,6})", text):
        hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return hours * 3600 + minutes * 60 + seconds
    if re.fullmatch(rf"(?:{_NUMBER} ?[a-z]+ ?)+", text):
        parts = re.findall(rf"{_NUMBER} ?([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            return math.ceil(sum(float(number) * _SECONDS[unit] for number, unit in parts))
    raise ValueError("a time, such as 90m, 2h, 12:00:00 or 1-00:00")


def parse_size(value: object) -> int:
    """The bytes of a size as a workflow writes it.

    Args:
        value: as in Slurm, a bare number is MiB, and `8G`, `8GB` and `8GiB` are all 8 x 2^30. Anything else raises
            `ValueError`.

    Example:
        hpckit.parse_size("2K")  # 2048
    """
    match = re.fullmatch(rf"{_NUMBER} ?(?:([kmgtp])(?:i?b|i)?)?", str(value).strip().lower())
    if not match:
        raise ValueError("a size, such as 500M, 8G or 8GiB")
    return math.ceil(float(match[1]) * (1 << 10 * " kmgtp".index(match[2] or "m")))


def parse_stripe_size(value: object) -> int:
    try:
        if 0 < (size := parse_size(value)) < 4 * GIB and not size % 2**16:
            return size
    except ValueError:
        pass
    raise ValueError("a multiple of 64K below 4G, such as 4M")


def slurm_time(seconds: int) -> str:
    minutes, second = divmod(seconds, 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def slurm_size(size: int) -> str:
    mib = math.ceil(size / MIB)
    return f"{mib // 1024}G" if mib and mib % 1024 == 0 else f"{mib}M"


def human_time(seconds: float) -> str:
    parts, rest = [], round(seconds)
    for unit in "dhms":
        count, rest = divmod(rest, _SECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2]) or "0s"


def human_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def plural(count: int, noun: str, several: str = "") -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"
