"""What the conventions of netCDF say about the axes of an array in a store."""

from __future__ import annotations

from typing import Any

_UPWARD_NAMES = ("height", "altitude", "elevation", "radius")


def dimension_names(array: Any) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [name or "" for name in names or [""] * array.ndim]


def points_up(name: str, attrs: Any) -> bool:
    """Whether a vertical coordinate grows upwards."""
    return str(attrs.get("positive", "up" if name.lower() in _UPWARD_NAMES else "down")).lower() == "up"
