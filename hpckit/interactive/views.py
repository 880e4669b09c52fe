"""A network and a store as objects that a notebook shows."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpckit.api.run import SiteChoice, profile_of
from hpckit.backends import open_backend
from hpckit.model.errors import InputError, require, suggest
from hpckit.model.site import Node, Topology
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB, human_size, plural
from hpckit.placement.topology import parse_topologies
from hpckit.views import markup
from hpckit.views.pages import network_page
from hpckit.views.topology import draw_topology


@dataclass(frozen=True)
class Network:
    topology: Topology
    #: Empty for a captured network, and where the site hides its nodes.
    nodes: Mapping[str, Node] = field(default_factory=dict)

    def __repr__(self) -> str:
        return draw_topology(self.topology, self.nodes)

    def _repr_html_(self) -> str:
        return markup.card("Network", self.topology.kind, network_page(self.topology, self.nodes))


def topology(
    file: str | os.PathLike[str] | None = None,
    *,
    partition: str | None = None,
    name: str | None = None,
    site: SiteChoice = None,
) -> Network:
    """The cluster's network with its free GPUs, to print or to show in a notebook.

    Args:
        file: read the network from here instead: the output of `scontrol show topology`, a topology.conf or a
            topology.yaml.
        partition: the network and the nodes of this partition.
        name: chooses a topology, where there are several.
        site: a site profile, or its name or file.

    Example:
        print(hpckit.topology(partition="gpu"))
    """
    nodes: dict[str, Node] = {}
    if file:
        found = parse_topologies(read_text(Path(file), 64 * MIB), os.fspath(file))
    else:
        snapshot = open_backend("slurm", profile_of(site)).site()
        if partition and partition not in (known := [own.name for own in snapshot.partitions]):
            raise InputError(f"there is no partition '{partition}'", suggest(partition, known))
        found = [snapshot.topology(partition), *snapshot.topologies.values()]
        members = snapshot.partition(partition).nodes if partition else snapshot.nodes
        nodes = {node: snapshot.nodes[node] for node in members if node in snapshot.nodes}
        if snapshot.hides_nodes:
            nodes = {}  # what is free is not known
    if name and name not in (names := [own.name for own in found if own.name]):
        raise InputError(f"there is no topology '{name}'", suggest(name, names))
    return Network(next((own for own in found if not name or own.name == name), Topology()), nodes)


@dataclass(frozen=True)
class Store:
    """A Zarr store on disk. Showing it checks that no shard is missing.

    Args:
        path: the store's.

    Example:
        display(hpckit.Store("era5.zarr"))
    """

    path: str | os.PathLike[str]

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def to_xarray(self, **options: Any) -> Any:
        """The store as an xarray Dataset. One that lacks a shard is refused.

        Args:
            options: those of `xarray.open_zarr`.

        Example:
            hpckit.Store("era5.zarr").to_xarray(chunks=None).t2m.mean()
        """
        from hpckit.store.verify import open_store

        open_store(self.path)
        return require("xarray", "notebook").open_zarr(os.fspath(self.path), **options)

    def _repr_html_(self) -> str:
        from hpckit.store.verify import open_store, read_manifest, verify

        root, manifest = open_store(self.path, check=False), read_manifest(Path(self.path))
        members = root.members(max_depth=None) if hasattr(root, "members") else [("data", root)]
        arrays = sorted((member for member in members if hasattr(member[1], "shape")), key=lambda item: item[0])
        rows = [
            (name, _dims(array), array.dtype, _by(array.chunks), _by(array.shards or ()), _size(array))
            for name, array in arrays
        ]
        facts, damage = [("path", os.path.abspath(self.path))], verify(self.path, checksums=False) if manifest else []
        if manifest:
            size = human_size(sum(record.size for record in manifest.files.values()))
            facts.append(("on disk", f"{size} in {plural(len(manifest.files), 'file')}"))
        facts += (("damage", str(item)) for item in damage[:5])
        state = "damaged" if damage else "complete" if manifest else "no manifest"
        table = markup.table(("array", "shape", "type", "chunks", "shards", "size"), rows)
        return markup.card(f"Store {Path(self.path).name}", state, markup.facts(facts), table)


def _by(lengths: tuple[int, ...]) -> str:
    return " × ".join(map(str, lengths))


def _dims(array: Any) -> str:
    names = getattr(array.metadata, "dimension_names", None)
    return (
        ", ".join(f"{n}: {length}" for n, length in zip(names, array.shape, strict=True)) if names else _by(array.shape)
    )


def _size(array: Any) -> str:
    return human_size(math.prod(array.shape) * array.dtype.itemsize)
