"""A store as it is now, under a second name. An append replaces files and edits none, so hard links are enough."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from hpckit.store import changes, durable
from hpckit.store.manifest import MANIFEST, parse_manifest


def snapshot(store: Path, target: Path, link: Callable[[Path, Path], None]) -> None:
    """`link` gives a file a second name. `target` appears only once it is whole, and holds one version of the store."""
    draft = target.with_name(f"{target.name}.hpckit-links")
    try:
        while not _link_all(store, draft, link):
            pass
        for folder in (draft, *(path for path in draft.rglob("*") if path.is_dir())):
            durable.sync_folder(folder)
        durable.replace_folder(draft, target)
    finally:
        durable.remove(draft)


def _link_all(store: Path, draft: Path, link: Callable[[Path, Path], None]) -> bool:
    """False if the store changed meanwhile."""
    durable.remove(draft)
    changes.finish(store)
    text = (store / MANIFEST).read_bytes()
    for key in (*parse_manifest(text, str(store / MANIFEST)).files, MANIFEST):
        (draft / key).parent.mkdir(parents=True, exist_ok=True)
        link(store / key, draft / key)
    return not changes.has_moved_on(store, changes.version_of(text))
