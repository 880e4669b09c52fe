"""What every source format gives: arrays that can be read by region.

A reader holds no open file. So threads share it, a pattern may match countless files, and workers can be sent it.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpckit.model.errors import InputError, suggest
from hpckit.store.codec import Read
from hpckit.store.layout import Index, Region, Shape, blocks_under, cut, extent, overlap, region_of, within
from hpckit.store.metadata import plain
from hpckit.store.shapes import Outline

#: The filters of warnings are the whole process's, so a thread that leaves would undo those of another.
_FILTERS = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class Variable(Outline):
    read: Read
    #: Where there is no grain: a shorter run of bytes costs as much to read as one of this length.
    seek: int = 1
    #: How many times its size a region takes while it is read.
    copies: int = 1
    #: If its grain is large because the format cannot be streamed: why, and what the user can do about it.
    unstreamable: str = ""


@dataclass(frozen=True)
class Dataset:
    variables: Sequence[Variable]
    #: The attributes of each group; the root is "".
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The dimensions that the format lets grow.
    unlimited: tuple[str, ...] = ()
    #: For the user: what the file holds and the store will not, or what is uncertain.
    notes: tuple[str, ...] = ()
    #: Why some of the variables cannot be read. That is an error only if they are among those asked for.
    unreadable: Mapping[str, InputError] = field(default_factory=dict)
    #: The other files that its values come from.
    companions: tuple[str, ...] = ()


@contextlib.contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    """For a library's warnings about a file. One thread at a time is inside."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield


def held_variable(
    name: str, values: ArrayLike, dims: Sequence[str], attrs: Mapping[str, Any] | None = None
) -> Variable:
    """A small array that is already in memory, such as a coordinate."""
    array = np.asarray(values)
    return Variable(name, array.shape, array.dtype, tuple(dims), attrs or {}, read=partial(cut, array))


def gather(region: Region, grain: Shape, dtype: np.dtype[Any], block: Callable[[Index], Any]) -> NDArray[Any]:
    """A region of an array that is kept in blocks. `block` gives one, or the value that fills one which is absent."""
    out = None
    for index in blocks_under(region, grain):
        whole = region_of(index, grain, [part.stop for part in region])
        part, data = overlap(whole, region), block(index)
        if is_array := isinstance(data, np.ndarray) and data.ndim == len(region):
            data = cut(data, within(part, whole))
        if is_array and part == region:
            return np.asarray(data)
        out = np.empty(extent(region), dtype) if out is None else out
        out[within(part, region)] = data
    return np.empty(extent(region), dtype) if out is None else out


def select(variables: Sequence[Variable], wanted: Sequence[str]) -> Sequence[Variable]:
    """The wanted arrays, with those that describe them."""
    known = {variable.name: variable for variable in variables}
    pending, chosen = [name.strip("/") for name in wanted], set()
    while pending:
        if (name := pending.pop()) not in known:
            raise InputError(f"the source has no variable '{name}'", suggest(name, known))
        chosen.add(name)
        links = (plain(known[name].attrs.get(key, "")) for key in ("coordinates", "bounds", "grid_mapping"))
        words = [*known[name].dims, *(word.rstrip(":") for link in links for word in str(link).split())]
        folders = [name.rsplit("/", up)[0] + "/" for up in range(1, name.count("/") + 1)]
        pending += ({folder + word for word in words for folder in (*folders, "")} & known.keys()) - chosen
    return [variable for variable in variables if variable.name in chosen] if wanted else variables


def own_dims(name: str, axes: int) -> tuple[str, ...]:
    """Arrays that name no axes must not share names, because their lengths may differ."""
    return tuple(f"{name.rpartition('/')[2]}_dim_{axis}" for axis in range(axes)) if name != "data" else ()
