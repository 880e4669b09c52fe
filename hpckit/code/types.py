"""What a step says about its code, and what is found."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

#: Gives the different texts that a template has in a step's tasks, or nothing if they are not known yet.
Values = Callable[[str], Sequence[str]]


def _as_written(template: str) -> Sequence[str]:
    if "{{" in template:
        return ()
    return (template,)


@dataclass(frozen=True)
class CodeRequest:
    """One step, as far as it bears on code."""

    #: The workflow's folder, in which a task starts.
    directory: Path
    #: The command of a `run` step, with its placeholders.
    command: str = ""
    #: The modules of a `call` step, and the templates of the texts among its args and any step's env.
    modules: Sequence[str] = ()
    args: Sequence[str] = ()
    #: The absolute paths under `code`.
    paths: Sequence[str] = ()
    #: Absolute paths and patterns that are tracked otherwise, such as those under `inputs`.
    inputs: Sequence[str] = ()
    #: The PYTHONPATH of the step's `env`, and the step's own `python`.
    python_path: str | None = None
    python: str | None = None
    #: The commands of the steps before this one. A file that they write is a result, and not code.
    earlier_commands: Sequence[str] = ()
    #: Files that hold secrets, and the workflow's own file, whose steps count one by one. Neither is code.
    private: frozenset[str] = frozenset()
    workflow: str = ""
    values: Values = _as_written
    #: Like `values`, but for a few tasks only, so that it is cheap in a sweep of any size.
    samples: Values = _as_written


@dataclass(frozen=True)
class Edit:
    """A span of a shell text, and what to put there so that the copy is run."""

    start: int
    end: int
    text: str
    #: Whether what it runs is under `code`.
    listed: bool = False


@dataclass(frozen=True)
class Code:
    """A step's code. Every name is a path in the copy."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    executable: frozenset[str] = frozenset()
    #: The version of each installed package that is called.
    versions: Mapping[str, str] = field(default_factory=dict)
    #: The files that came from a `code` key.
    listed: frozenset[str] = frozenset()
    #: The folders that go first on the import path. "" is the copy itself.
    import_roots: tuple[str, ...] = ()
    #: Sentences, each with a remedy, on what may change the result and is not tracked.
    unseen: tuple[str, ...] = ()
    #: The stamps of files that count, but are too large to copy.
    stamps: Mapping[str, str] = field(default_factory=dict)
    #: What is written in place of, or besides, `files`: shell scripts that were made to run other scripts' copies.
    rewritten: Mapping[str, str] = field(default_factory=dict)
    #: The changes to the step's command.
    edits: tuple[Edit, ...] = ()
    #: The live folder behind each folder of the copy. Its other entries are linked.
    folders: Mapping[str, Path] = field(default_factory=dict)
    #: The import roots in which a link must not hide an installed module.
    guarded: frozenset[str] = frozenset()
    #: The live files that get no link, and the copied files that only their owner may read.
    private: frozenset[str] = frozenset()
    owner_only: frozenset[str] = frozenset()

    @cached_property
    def digest(self) -> str | None:
        if not self.files and not self.stamps:
            return None
        digest = hashlib.sha256()
        for name in sorted(self.files):
            digest.update(os.fsencode(name) + b"\0%d\0" % len(self.files[name]))
            digest.update(self.files[name])
        for name, text in (*sorted(self.stamps.items()), *sorted(self.rewritten.items())):
            digest.update(os.fsencode(f"\0{name}\0{text}"))
        return digest.hexdigest()[:16]
