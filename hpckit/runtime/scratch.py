"""A step's `scratch`: inputs are copied to each node's own disk once for a job, and outputs are copied back."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hpckit.backends.allocation import current_allocation, srun
from hpckit.model.errors import HpckitError
from hpckit.model.units import human_size, plural
from hpckit.node.children import supervise, wait_for
from hpckit.node.signals import fork
from hpckit.planning.transfers import locations
from hpckit.records.layout import Mark
from hpckit.runtime import launch
from hpckit.runtime.task import SCRATCH, Task, input_in_scratch

_THREADS = 8


def around(task: Task, play: launch.Play, act: Callable[[Task], int]) -> int:
    """Run `act` between the copies."""
    os.environ[SCRATCH] = _root(task)

    def on_every_node(role: str) -> int:
        if task.batch.shape.launch == "single":
            return play(role, task)
        return wait_for(fork(lambda: launch.run_on_nodes(task, role, play)))

    if code := on_every_node("fetch"):
        return code
    if not _outputs(task):
        return act(task)
    code = supervise([fork(partial(act, task))])
    try:
        return code if code or task.mark(Mark.FAULT).exists() else wait_for(fork(partial(on_every_node, "deliver")))
    finally:
        shutil.rmtree(task.scratch_directory, ignore_errors=True)


def fetch(task: Task) -> int:
    root = Path(os.environ[SCRATCH])
    with _in_words(f"cannot copy to scratch in {root.parent}", "Set the profile's `scratch`, or copy less."):
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EACCES, f"{root} belongs to someone else")
        for name in task.step.scratch:
            for path in locations(task.scope(name)) if not name.startswith("outputs.") else ():
                _fetch(path)
        for name in _outputs(task):
            own = Path(task.lookup(name))
            (own if own == task.scratch_directory else own.parent).mkdir(parents=True, exist_ok=True)
    return 0


def deliver(task: Task) -> int:
    """Each node gives what it has, so a folder gets the files of them all."""
    from hpckit.store import durable
    from hpckit.store.export import rounds
    from hpckit.store.parallel import each

    def copy(file: Path, target: Path) -> None:
        durable.copy_file(file, target)
        shutil.copymode(file, target)

    for name in _outputs(task):
        own, target = Path(task.lookup(name)), Path(task.scope(name))
        with _in_words(f"cannot copy {name} back from scratch", "Check the quota of the run's directory."):
            if own.is_file():
                copy(own, target)
            elif own.is_dir():
                files = {str(file.relative_to(own)): (file, new) for file, new in _mirror(own, target)}
                for keys in rounds(files):
                    list(each(lambda pair: copy(*pair), [files[key] for key in keys], _THREADS))
    return 0


def clear(task: Task, nodes: Sequence[str]) -> None:
    """At the end of a job, which holds `nodes`."""
    shutil.rmtree(root := _root(task), ignore_errors=True)
    if len(nodes) > 1:
        with tempfile.TemporaryDirectory() as folder:
            command, env = srun(nodes, 1, Path(folder, "hosts"), "none")
            subprocess.run([*command, "rm", "-rf", "--", root], env=env, check=False)


def _root(task: Task) -> str:
    """One path for all the job's nodes, so that a path which the driver hands to a worker holds there too."""
    base = os.path.expandvars(task.plan.profile.scratch or "") or tempfile.gettempdir()
    return os.path.join(base, f"hpckit-{task.batch.token}-{current_allocation().index}")


def _outputs(task: Task) -> list[str]:
    return [name for name in task.step.scratch if name.startswith("outputs.")]


def _fetch(path: str) -> None:
    """Locks serve here, on a node's own disk. A copy's users share one, so that only unused copies are evicted."""
    from hpckit.store.parallel import each

    base, folder = input_in_scratch(path)
    in_use = _lock(folder.with_suffix(".use"), fcntl.LOCK_SH)
    os.set_inheritable(in_use, True)  # it is held for as long as the task runs, through any exec
    copying = _lock(folder.with_suffix(".copy"), fcntl.LOCK_EX)
    try:
        if folder.exists():
            return
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        matches = [Path(match) for match in ([path] if os.path.exists(path) else glob.glob(path, recursive=True))]
        if not matches:
            raise FileNotFoundError(errno.ENOENT, "it is not there", path)
        pairs = [pair for match in matches for pair in _mirror(match, draft / match.relative_to(base))]
        size = sum(file.stat().st_size for file, _ in pairs)
        _make_room(folder.parent, size, path)
        list(each(lambda pair: shutil.copy2(*pair), pairs, _THREADS))
        draft.rename(folder)
        amount = f"{plural(len(pairs), 'file')}, {human_size(size)}"
        print(f"hpckit: copied {path} to scratch on {os.uname().nodename}: {amount}")
    finally:
        os.close(copying)


def _mirror(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Makes the folders, and gives each file with its copy's path."""
    if not source.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        yield source, target
        return
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        yield from _mirror(entry, target / entry.name)


def _make_room(root: Path, size: int, path: str) -> None:
    for lock in sorted(root.glob("*.use"), key=os.path.getmtime):
        if shutil.disk_usage(root).free >= size:
            return
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            unused = _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                shutil.rmtree(lock.with_suffix("").rename(lock.with_suffix(".evicted")))
            finally:
                os.close(unused)
    if (free := shutil.disk_usage(root).free) < size:
        raise OSError(errno.ENOSPC, f"it needs {human_size(size)}, and there is room for {human_size(free)}", path)


def _lock(file: Path, how: int) -> int:
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _in_words(cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"{error.filename}: " if error.filename else ""
        raise HpckitError(f"{cause} on {os.uname().nodename}: {what}{error.strerror or error}", remedy) from None
