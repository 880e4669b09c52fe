"""Units of length and of speed, as files spell them."""

from __future__ import annotations

import re

from hpckit.model.errors import InputError

_SYMBOLS = {
    "km": 1e3, "m": 1.0, "dm": 0.1, "cm": 0.01, "mm": 1e-3, "um": 1e-6, "µm": 1e-6, "μm": 1e-6, "nm": 1e-9,
    "pm": 1e-12, "å": 1e-10, "ft": 0.3048, "kft": 304.8, "us-ft": 1200 / 3937,
}  # fmt: skip
_PREFIXES = {"": 1.0, "kilo": 1e3, "deci": 0.1, "centi": 0.01, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
_NAMES = {
    **{prefix + metre: factor for prefix, factor in _PREFIXES.items() for metre in ("metre", "meter")},
    "micron": 1e-6,
    "angstrom": 1e-10,
    "foot": 0.3048,
    "feet": 0.3048,
    "us survey foot": 1200 / 3937,
    "us survey feet": 1200 / 3937,
    "mile": 1609.344,
    "nautical mile": 1852.0,
    "fathom": 1.8288,
}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("us", "µs", "μs", "microsecond"), 1e-6),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
}
_SPEED = re.compile(r"(.+?)(?:(?: ?/ ?| per )(\w+)|[ .*·]+(\w+?) ?(?:\^|\*\*)?[({]?-1[)}]?)", re.IGNORECASE)


def in_metres(units: str) -> float:
    """The metres in one unit of length.

    Args:
        units: metres with the usual prefixes, ångströms, feet, miles or fathoms. Any other text raises `InputError`.

    Example:
        hpckit.in_metres("km")  # 1000
    """
    text = _tidied(units)
    if text == "Mm":  # the one symbol here whose case matters
        return 1e6
    # GDAL and UDUNITS may put a number first, as in "1000 m".
    if multiple := re.fullmatch(r"(\d+(?:\.\d+)?) (\D+)", text):
        return float(multiple[1]) * in_metres(multiple[2])
    word = text.lower()
    factor = _SYMBOLS.get(word) or _NAMES.get(word.removesuffix("s"))
    if factor is None:
        raise InputError(f"'{units}' is not a known unit of length", "Give one such as m, km or ft.")
    return factor


def in_metres_per_second(units: str) -> float:
    """The m/s in one unit of speed.

    Args:
        units: a length by a time, such as "km/s" or "km.s-1". Any other text raises `InputError`.

    Example:
        hpckit.in_metres_per_second("km s-1")  # 1000
    """
    unknown = InputError(f"'{units}' is not a known unit of speed", "Give one such as m/s, km/s or ft/s.")
    match = _SPEED.fullmatch(_tidied(units))
    if not match:
        raise unknown
    try:
        return in_metres(match[1]) / _SECONDS[(match[2] or match[3]).lower()]
    except (InputError, KeyError):
        raise unknown from None


def _tidied(units: str) -> str:
    return " ".join(units.replace("_", " ").split()).strip("[]() ")
