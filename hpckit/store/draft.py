"""The folder in which a store grows, and the journal from which a writer that was killed goes on."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError, StoreError
from hpckit.store import durable
from hpckit.store.filesystem import Striping, set_striping
from hpckit.store.manifest import WORK, FileRecord
from hpckit.system.durable import remove_temporaries

FORMAT = 1
_HEADER = "draft.json"
_JOURNAL = threading.Lock()


@dataclass(frozen=True)
class Draft:
    folder: Path
    #: A digest of all that decides the files' bytes. A draft without one keeps no journal, and is never resumed.
    identity: str | None = None

    @property
    def work(self) -> Path:
        return self.folder / WORK

    def open(self, striping: Striping | None = None) -> None:
        """Keep what an earlier writer left if it had the same identity, and else start afresh."""
        self.check_free()
        if self.resumable():
            remove_temporaries(self.folder)
        else:
            self.clear()
        self.folder.mkdir(parents=True, exist_ok=True)
        if striping:
            try:
                set_striping(self.folder, striping)
            except InputError:
                with contextlib.suppress(OSError):  # one that is being resumed is not empty, and stays
                    self.folder.rmdir()
                raise
        self.work.mkdir(exist_ok=True)
        self._write_header([os.uname().nodename, os.getpid(), time.time()] if self.identity else None)

    def clear(self) -> None:
        """The records go last, so that a folder whose clearing was cut short is still known for a draft."""
        (self.work / _HEADER).unlink(missing_ok=True)
        for entry in (
            sorted(self.folder.iterdir(), key=lambda entry: entry == self.work) if self.folder.exists() else ()
        ):
            durable.remove(entry)
        durable.remove(self.folder)

    def check_free(self) -> None:
        try:
            names = os.listdir(self.folder)  # one look, since a rival may be making the folder
        except FileNotFoundError:
            names = []
        except NotADirectoryError:
            names = [self.folder.name] if os.path.lexists(self.folder) else []
        if names and WORK not in names:
            cause = "this is where the store would be written first, and hpckit did not make it"
            raise InputError(cause, "Move it away, or choose another destination.", str(self.folder))
        header = self._header()
        if "inode" in header and header["inode"] != self.folder.stat().st_ino:
            return  # this is a copy, and the owner writes the original
        host, pid, since = header.get("owner") or (None, 0, 0)
        if host == os.uname().nodename and pid != os.getpid() and _is_running(pid, since):
            raise InputError(f"process {pid} is writing this store", "Wait for it, or end it.", str(self.folder))

    def is_abandoned(self) -> bool:
        """Whether its writer is known to have ended."""
        header = self._header()
        if not header.get("owner"):
            return "owner" in header
        host, pid, since = header["owner"]
        return bool(host == os.uname().nodename and not _is_running(pid, since))

    def release(self) -> None:
        """For a writer that fails but lives on, as in a notebook."""
        if (self._header().get("owner") or [])[:2] == [os.uname().nodename, os.getpid()] and self.resumable():
            with contextlib.suppress(OSError):
                self._write_header(None)

    def resumable(self) -> bool:
        header = self._header()
        return self.identity is not None and (header.get("format"), header.get("identity")) == (FORMAT, self.identity)

    def recorded(self) -> dict[str, FileRecord]:
        """What the journal says was written. It is never synced: each file is checked before it is trusted."""
        records = {}
        for journal in sorted(self.work.glob("journal-*"), key=os.path.getmtime) if self.resumable() else ():
            for line in journal.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # a line that was torn
                    identity, *fields = json.loads(line)
                    if identity == self.identity:
                        records[fields[0]] = FileRecord(*fields)
        return records

    def commit(self, written: durable.Unsynced) -> FileRecord:
        try:
            written.sync()
            self.check_owner()
            if self.identity:
                # Each process has its own, because appends from several nodes overwrite each other on NFS.
                with _JOURNAL, (self.work / f"journal-{os.uname().nodename}-{os.getpid()}").open("a") as journal:
                    journal.write(f"\n{json.dumps([self.identity, *astuple(written.record)])}")
            written.rename()
        finally:
            written.discard()
        return written.record

    def check_owner(self) -> None:
        """A writer on another node cannot be seen to be alive. So the later one takes over, and the earlier stops."""
        if self.identity and not self.resumable():
            cause = "another writer has taken this store over, or it was removed"
            raise StoreError(cause, "Run one writer at a time.", str(self.folder))

    def _write_header(self, owner: list[Any] | None) -> None:
        header = {"format": FORMAT, "identity": self.identity, "owner": owner, "inode": self.folder.stat().st_ino}
        durable.write_file(self.work, _HEADER, [json.dumps(header).encode()])

    def _header(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.work / _HEADER).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return {}


def _is_running(pid: int, since: float) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        # One that began later only has the same number. A start time is known to the second.
        return process.create_time() <= since + 1 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
