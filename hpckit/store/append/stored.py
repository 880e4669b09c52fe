"""A store as one version of its manifest describes it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hpckit.model.errors import InputError, StoreError, suggest
from hpckit.model.secrets import redact_each
from hpckit.model.units import plural
from hpckit.store.changes import version_of
from hpckit.store.hierarchy import ROOT, Nodes, decode_nodes, is_document
from hpckit.store.layout import ArraySpec
from hpckit.store.manifest import MANIFEST, ROOT_DOCUMENTS, FirstPart, Growth, Manifest, parse_manifest
from hpckit.store.metadata import fill_value, read_spec
from hpckit.store.sources.base import Variable
from hpckit.store.sources.chunks import written_by_us
from hpckit.store.sources.mosaic import Tile
from hpckit.store.sources.parts import base_name
from hpckit.store.verify import read_manifest, require_intact


@dataclass(frozen=True)
class Stored:
    path: Path
    version: str
    manifest: Manifest
    growth: Growth

    @cached_property
    def nodes(self) -> Nodes:
        return decode_nodes(self.growth.root.encode())

    @cached_property
    def specs(self) -> Mapping[str, ArraySpec]:
        specs = {}
        for name, node in self.nodes.items():
            if node["node_type"] == "array":
                spec = read_spec(name, node)
                if spec is None:
                    raise InputError(f"another program laid out its array {name}", _COPY, str(self.path))
                specs[name] = spec
        return specs

    @property
    def dim(self) -> str:
        return self.growth.dim

    @cached_property
    def lengths(self) -> Mapping[str, int]:
        return {dim: n for spec in self.specs.values() for dim, n in zip(spec.dims, spec.shape, strict=True)}

    @property
    def length(self) -> int:
        """Along the dimension of growth."""
        return self.lengths[self.dim]

    @property
    def growing(self) -> list[ArraySpec]:
        return [spec for spec in self.specs.values() if self.dim in spec.dims]

    def tile(self, name: str) -> Tile:
        """The whole of one array."""
        spec = self.specs[name]
        folder = f"{self.path}/{name}/c{'/' if spec.shape else ''}"
        # xarray leaves out a chunk that holds nothing but the fill value.
        read = replace(written_by_us(spec, folder), fill=fill_value(spec.dtype))
        variable = Variable(name, spec.shape, spec.dtype, spec.dims, spec.attrs, spec.chunks or None, read=read)
        return Tile(variable, (0,) * len(spec.shape), str(self.path))


_COPY = "Copy it with `hpckit stage --append`, and append to the copy."


def exists(path: Path) -> bool:
    return any((path / name).exists() for name in (*ROOT_DOCUMENTS, MANIFEST))


def open_stored(path: Path, dim: str) -> Stored:
    """Refuses a store that is damaged, that hpckit did not write, or that cannot grow along `dim`."""
    try:
        text, written = (path / MANIFEST).read_bytes(), (path / MANIFEST).stat().st_mtime
    except FileNotFoundError:
        raise InputError("hpckit did not write this store", _COPY, str(path)) from None
    manifest = parse_manifest(text, str(path / MANIFEST))
    require_intact(path, manifest, filter(is_document, manifest.files))
    if ROOT not in manifest.files:
        raise StoreError("the manifest is damaged", "Write the store again.", str(path / MANIFEST))
    recipe = manifest.recipe or {}
    growth = manifest.growth or Growth(dim, recipe.get("options", {}), (path / ROOT).read_text())
    stored = Stored(path, version_of(text), manifest, growth)
    if growth.dim != dim:
        raise InputError(f"this store grows along {growth.dim}, not {dim}", f"Append along {growth.dim}.", str(path))
    if dim not in stored.lengths:
        raise InputError(f"this store has no dimension '{dim}'", suggest(dim, stored.lengths), str(path))
    check_can_grow(stored.growing, dim, str(path))
    if manifest.growth:
        return stored
    first = FirstPart(stored.length, written, manifest.source, manifest.recipe)
    return replace(stored, growth=replace(growth, first=first, unpacked=recipe.get("unpacked", ())))


def check_can_grow(specs: list[ArraySpec], dim: str, place: str) -> None:
    """`specs` are the arrays that have the dimension."""
    for spec in specs:
        if spec.dims.count(dim) > 1:
            raise InputError(f"{spec.name} has the dimension {dim} twice", "Leave it out with `variables`.", place)
        if spec.shape[spec.dims.index(dim)] != specs[0].shape[specs[0].dims.index(dim)]:
            cause = f"{spec.name} and {specs[0].name} differ in their length along {dim}, so they cannot grow together"
            raise InputError(cause, "Give each a store of its own, with `variables`.", place)


def refuse_to_lose_files(path: Path, members: Sequence[str]) -> None:
    """Before a store is overwritten from `members`. One that has grown may be the only copy of its files."""
    gone = files_kept_only_in(path, members)
    if gone:
        cause = f"this store would lose what it has from {plural(len(gone), 'file')} not among these, such as {gone[0]}"
        raise InputError(
            cause, "Give those too, or choose another destination. To lose them, delete the store.", str(path)
        )


def files_kept_only_in(path: Path, members: Sequence[str]) -> list[str]:
    """Those that a store has taken, and that are neither among `members` nor still in their places. Oldest first."""
    try:
        manifest = read_manifest(path)
    except StoreError:
        return []  # the remedy for a damaged manifest is to write the store again
    if not manifest or not manifest.growth:
        return []
    given = Counter(base_name(name) for name in redact_each(members))
    gone, seen = [], set()
    for file in reversed(manifest.growth.files):
        name = base_name(file.location)
        given[name] -= 1
        # Of the files that had one path in turn, only the last can be there still.
        if given[name] < 0 and (file.location in seen or not os.path.exists(file.location)):
            gone.append(file.location)
        seen.add(file.location)
    return gone[::-1]
