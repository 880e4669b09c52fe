"""What the user asked of a run: its revisions, its plans and its cancels."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from pathlib import Path

from hpckit.model.errors import HpckitError
from hpckit.records import files, format1
from hpckit.records.batch import Batch
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import RunDir
from hpckit.records.plan import Head, RunPlan
from hpckit.records.recipe import Recipe
from hpckit.records.tasks import Expansion


def read_head(run: RunDir, damage: list[DamagedRecordError] | None = None) -> Head:
    """The latest revision. It is stored twice, and a damaged copy is added to `damage`.

    Raises DamagedRecordError if neither copy can be read. An older revision never stands in, since the results of
    its plan may be stale.
    """
    damage = [] if damage is None else damage
    copy = None
    try:
        copy = _read_copy(run)
    except DamagedRecordError as error:
        damage.append(error)
    latest = last_revision(run)
    if copy and copy.revision >= latest:
        return copy
    if latest:
        return files.read_existing(run.revision(latest), Head)
    raise damage.pop() if damage else DamagedRecordError(run.head, "missing")


def find_head(run: RunDir) -> Head | None:
    """None if there is no such run, or its head cannot be read, or is of a newer format."""
    try:
        return read_head(run)
    except HpckitError:
        return None


@lru_cache(maxsize=1)
def find_revision(run: RunDir, number: int) -> Head | None:
    return files.read_intact(run.revision(number), Head)


def last_revision(run: RunDir) -> int:
    numbers = (name.removesuffix(".json") for name in files.list_folder(run.revisions))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def claim_revision(run: RunDir, head: Head) -> bool:
    """False if someone else has made a revision of this number."""
    format1.keep_head(run)
    if not files.claim(run.revision(head.revision), head):
        return False
    files.publish(run.head, head)
    files.mark(run.spare)
    return True


def last_cancel(run: RunDir) -> int:
    numbers = (name.removeprefix("cancel.") for name in files.list_folder(run.path) if name.startswith("cancel."))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def record_cancel(run: RunDir, head: Head) -> None:
    files.mark(run.cancel(max(last_cancel(run), head.last_cancel) + 1), spare=run.spare)


def read_plan(run: RunDir, digest: str) -> RunPlan:
    """Raises DamagedRecordError."""
    path = run.plan(digest)
    try:
        status = path.stat()
    except FileNotFoundError:
        raise DamagedRecordError(path, "missing") from None
    return _read_plan(path, status.st_size, status.st_mtime_ns)


def read_plan_of(run: RunDir, batch: Batch) -> RunPlan:
    """A batch's plan, with the tasks of the late steps that it needs. Raises DamagedRecordError."""
    plan = read_plan(run, batch.plan)
    for step, name in batch.expansions.items():
        plan = plan.with_step(plan.steps[step].expanded(name, read_expansion(run, step, name).tasks))
    return plan


def read_expansion(run: RunDir, step: str, name: str) -> Expansion:
    """Raises DamagedRecordError."""
    path = run.expansion(step, name)
    try:
        status = path.stat()
    except FileNotFoundError:
        raise DamagedRecordError(path, "missing") from None
    return _read_expansion(path, status.st_size, status.st_mtime_ns)


def find_plan(run: RunDir) -> RunPlan | None:
    """The run's plan; None if there is no such run, or its plan cannot be read, or is of a newer format."""
    try:
        return read_plan(run, read_head(run).plan)
    except HpckitError:
        return None


def write_plan(run: RunDir, plan: RunPlan) -> str:
    """Gives the digest that names it. A damaged copy of it, or of one of its recipes, is mended."""
    for name, step in plan.steps.items():
        if step.recipe.parts:
            _write_once(run.recipe(name, step.recipe.digest), step.recipe)
    digest = hashlib.sha256(files.dumps(plan)).hexdigest()[:16]
    _write_once(run.plan(digest), plan)
    return digest


def _write_once(path: Path, record: RunPlan | Recipe) -> None:
    if not path.exists() or path.read_bytes() != files.dumps(record):
        files.publish(path, record)


def _read_copy(run: RunDir) -> Head | None:
    data = files.load(run.head)
    if data is None:
        return None
    if data["format"] == 1:
        return format1.decode_head(data, run.head)
    return files.decode(data, Head, run.head)


@lru_cache(maxsize=4)
def _read_plan(path: Path, size: int, modified: int) -> RunPlan:
    """The file's size and time are there for the cache alone."""
    data = files.load(path)
    if data is None:
        raise DamagedRecordError(path, "missing")
    if data["format"] == 1:
        return format1.decode_plan(data, path)
    return files.decode(data, RunPlan, path)


@lru_cache(maxsize=16)
def _read_expansion(path: Path, size: int, modified: int) -> Expansion:
    return files.read_existing(path, Expansion)
