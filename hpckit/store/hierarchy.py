"""The documents of a store's groups and arrays, and the root's copy of them all. `verify` uses this, so no NumPy."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

ROOT = "zarr.json"

#: Each group's and array's document, by its path in the store. The root is "", and holds no copy of the others.
Nodes = dict[str, dict[str, Any]]


def document_key(name: str) -> str:
    return f"{name}/{ROOT}".lstrip("/")


def is_document(key: str) -> bool:
    return key.rpartition("/")[2] == ROOT


def encode_nodes(nodes: Mapping[str, Mapping[str, Any]], reorder: bool = True) -> dict[str, bytes]:
    """Each document by its key. The root repeats the others, to save a reader opens.

    hpckit 0.1.0 did not `reorder` them, which matters where its documents must be recognised.
    """
    names = [name for name in nodes if name]
    if reorder and is_scattered(names):
        names.sort(key=_parent)
    copies = {"kind": "inline", "must_understand": False, "metadata": {name: nodes[name] for name in names}}
    whole = {**nodes, "": {**nodes[""], "consolidated_metadata": copies}}
    return {document_key(name): json.dumps(node, indent=1).encode() for name, node in whole.items()}


def decode_nodes(root: bytes) -> Nodes:
    """From the root's document."""
    document = json.loads(root)
    copies = document.pop("consolidated_metadata", None) or {}
    return {"": document, **copies.get("metadata", {})}


def is_scattered(names: Iterable[str]) -> bool:
    """Whether zarr 3.1 fails on a root that lists its nodes in this order. It needs siblings side by side."""
    by_depth = sorted(names, key=lambda name: name.count("/"))
    parents = [parent for parent, _ in itertools.groupby(by_depth, _parent)]
    return len(parents) != len(set(parents))


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
