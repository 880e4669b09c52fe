"""The handle on a run. It needs only the run's directory, so any process can open one.

The planner is imported only by the methods that submit, so that `hpckit status` starts quickly.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.backends import open_backend
from hpckit.backends.base import Backend
from hpckit.engine.observe import check_owner, observe
from hpckit.engine.state import RunState, TaskState
from hpckit.engine.status import explain, logs_of, status_json
from hpckit.engine.watching import Watcher, watching
from hpckit.model.errors import HpckitError, InputError, UnreachableError, require, suggest
from hpckit.model.profile import Profile, find_profile
from hpckit.model.resources import Resources, parse_needs
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.scope import Scope
from hpckit.records import files
from hpckit.records.layout import RunDir, find_run, list_runs, run_root
from hpckit.records.logs import tail

SiteChoice = Profile | str | os.PathLike[str] | None

#: Seconds for which `wait` bears with a silent Slurm, and for which `cancel` watches the jobs end.
UNREACHABLE_PATIENCE = 600
CANCEL_PATIENCE = 45


class Run:
    def __init__(self, directory: RunDir, secrets: Mapping[str, str] | None = None) -> None:
        self._dir = directory
        self._secrets = secrets

    def __repr__(self) -> str:
        return f"<hpckit.Run {self.name} in {self.dir.parent}>"

    def _repr_html_(self) -> str:
        from hpckit.engine.pages import run_page

        return run_page(self.observe(shared=True))

    @property
    def name(self) -> str:
        return self._dir.name

    @property
    def dir(self) -> Path:
        return self._dir.path

    @property
    def submitted(self) -> float:
        """When its workflow was last submitted."""
        return self._dir.read_head().submitted

    @property
    def is_here(self) -> bool:
        """Whether it was submitted from the current directory, or its workflow lies there."""
        return self._dir.is_here

    @property
    def is_local(self) -> bool:
        return self._dir.read_plan(self._dir.read_head().plan).backend == "local"

    @property
    def state(self) -> str:
        return self.observe().state

    @cached_property
    def _backend(self) -> Backend:
        stored = self._dir.read_plan(self._dir.read_head().plan)
        return open_backend(stored.backend, stored.profile, self._dir.local_jobs)

    def observe(self, shared: bool = False) -> RunState:
        """The state of every task. With `shared`, a recent answer of the queue to any watcher will do."""
        stored = self._dir.read_plan(self._dir.read_head().plan)
        return observe(self._dir, self._backend, stored.profile.poll_interval if shared and not self.is_local else 0)

    def status(self) -> dict[str, Any]:
        """What `hpckit status --json` prints."""
        return status_json(self.observe())

    def advance(self, site: Site | None = None) -> RunState:
        """Submit whatever is due, once."""
        from hpckit.engine.advance import advance

        return advance(self._dir, self._backend, self._secrets, site)

    def wait(self, timeout: float | None = None, *, check: bool = False, watcher: Watcher | None = None) -> str:
        """Advance the run until it ends, and give its state. With `check`, any state but succeeded raises.

        It shows live progress in a notebook or on a terminal, unless a `watcher` is given to do that.
        A timeout or an interrupt leaves a Slurm run alone. It stops a local one, which this call carries out.
        """
        try:
            with nullcontext(watcher) if watcher else watching(lines=False) as show:
                state = self._follow(timeout, show)
        finally:
            self._backend.close()
        if check and state.state != "succeeded":
            raise failure(state)
        return state.state

    def cancel(self) -> str:
        """Stop every job of the run. Submitting the workflow again resumes it."""
        if not self._own_state().finished:
            files.publish(self._dir.head, replace(self._dir.read_head(), cancelled=True))
        deadline = time.monotonic() + CANCEL_PATIENCE
        state, pause = self.advance(), 0.1
        while not (state.finished and all(e.finished for e in state.all_entries())) and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 2, 5))
            state = self.advance()
        return state.state

    def retry(self, steps: Collection[str] = (), resources: Resources | None = None) -> int:
        """Run the failed and cancelled tasks again, with `resources` laid over theirs. Gives how many."""
        from hpckit.engine.drafts import Drafter, try_out

        state = self._own_state()
        for name in steps:
            state.tasks_of(name)
        given = resources.given() if resources else {}
        changes = {key: value for key, value in vars(parse_needs(given, Where())).items() if key in given}
        redo = {name: dict(keys) for name, keys in state.head.redo.items()}
        planned, count = dict(state.plan.steps), 0
        for name in steps or state.tasks:
            if again := [task for task in state.tasks[name] if task.state in ("failed", "cancelled")]:
                count += len(again)
                redo.setdefault(name, {}).update(
                    {t.task.key: t.history[-1].entry.batch.number for t in again if t.history}
                )
                variants = tuple(replace(v, needs=replace(v.needs, **changes)) for v in planned[name].variants)
                planned[name] = replace(planned[name], variants=variants)
        if count:
            state.plan, state.head = replace(state.plan, steps=planned), replace(state.head, redo=redo, cancelled=False)
            site = self._backend.site()
            for draft in Drafter(state.derive(), site, self._backend.estimate).drafts() if changes else ():
                try_out(draft, site, self._backend.estimate)  # a refusal must come before anything is changed
            files.publish(self._dir.head, replace(state.head, plan=self._dir.write_plan(state.plan)))
            self.advance()
        return count

    def outputs(self, step: str) -> list[Mapping[str, Path]]:
        """The outputs of each task of a step."""
        state = self.observe(shared=True)
        scopes = (Scope(self._dir, state.plan, state.plan.steps[step], t.index) for t in state.tasks_of(step))
        return [{name: Path(path) for name, path in scope.outputs().items()} for scope in scopes]

    def open(self, step: str, output: str | None = None, index: int = 0) -> Any:
        """One output: a store as an xarray Dataset, an MP4 as a movie that a notebook plays, else its path."""
        from hpckit.engine.pages import Movie

        task = self._task(step, index)
        outputs = self.outputs(step)[index]
        shown = [name for name, path in outputs.items() if path.suffix in (".zarr", ".mp4")]
        if (output := output or next(iter(shown or outputs), "")) not in outputs:
            raise InputError(f"the step {step} has no output '{output}'", suggest(output, outputs))
        if task.state != "succeeded":
            raise HpckitError(f"task {index} of {step} is {task.state}", "Wait for it first.", self.name)
        if ((path := outputs[output]) / "zarr.json").exists() or (path / ".zgroup").exists():
            from hpckit.store.verify import open_store

            open_store(path)
            return require("xarray", "notebook").open_zarr(path)
        return Movie(path) if path.suffix == ".mp4" else path

    def values(self, step: str | None = None) -> list[dict[str, Any]]:
        """A row for each task of the `call` steps: its step, state, params and value. `pandas.DataFrame` takes it.

        A value that is a mapping gives a column for each of its keys, unless one of them is taken.
        """
        state = self.observe(shared=True)
        rows = []
        for name in [step] if step else [name for name, own in state.plan.steps.items() if own.kind == "call"]:
            for task in state.tasks_of(name):
                row = {"step": name, "index": task.index, "state": task.state, **task.task.params}
                value = end.value if (end := task.success) else None
                rows.append(
                    row | (value if isinstance(value, dict) and row.keys().isdisjoint(value) else {"value": value})
                )
        return rows

    def logs(self, step: str, index: int = 0) -> str:
        """What a task printed, over all its attempts."""
        return "".join(log.read_text(errors="replace") for log in logs_of(self._task(step, index)))

    def remove(self, dry_run: bool = False) -> int:
        """Delete the run and give its size. One that is under way, or holds another run's input, is refused."""
        state = self._own_state()
        if not state.finished or not all(entry.finished for entry in state.all_entries()):
            raise InputError(f"the run {self.name} is under way", f"Wait for it, or `hpckit cancel {self.name}` first.")
        for other in list_runs(self.dir.parent):
            stored = other.read_plan(other.read_head().plan)
            for path in (stored.directory, *stored.inputs):
                if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.dir)):
                    cause = f"the run {self.name} holds {path}, an input of the run {other.name}"
                    raise InputError(cause, "Move that file elsewhere, or remove that run first.")
        size = sum(os.lstat(os.path.join(top, name)).st_size for top, _, names in os.walk(self.dir) for name in names)
        if dry_run:
            return size
        # Once renamed, the run is gone for everyone, even if the slow part is interrupted.
        trash = self.dir.with_name(f".removed-{os.urandom(4).hex()}")
        self.dir.rename(trash)
        RunDir(trash).head.unlink()
        shutil.rmtree(trash)
        return size

    def _task(self, step: str, index: int) -> TaskState:
        tasks = self.observe(shared=True).tasks_of(step)
        if not 0 <= index < len(tasks):
            raise InputError(f"the step {step} has no task {index}", f"Its tasks are 0 to {len(tasks) - 1}.")
        return tasks[index]

    def _own_state(self) -> RunState:
        """For a change to the run, which takes its owner and an answer from the back end."""
        state = self.observe()
        check_owner(self._dir, state.head)
        if state.unreachable:
            raise state.unreachable
        return state

    def _follow(self, timeout: float | None, watcher: Watcher) -> RunState:
        from hpckit.engine.advance import needs_advance

        began = answered = time.monotonic()
        next_advance, local = 0.0, self.is_local
        while True:
            state = self.observe(shared=True)
            now = time.monotonic()
            if not state.unreachable and (
                not next_advance or state.finished or (now >= next_advance and needs_advance(state))
            ):
                next_advance = now + (0 if local else state.plan.profile.poll_interval)
                try:
                    state = self.advance()
                except UnreachableError as error:
                    state.unreachable = error
            watcher(state)
            if state.finished:
                return state
            if state.unreachable and (local or now - answered > UNREACHABLE_PATIENCE):
                raise state.unreachable
            answered = answered if state.unreachable else now
            if timeout is not None and now - began >= timeout:
                raise TimeoutError(f"the run {self.name} is still {state.state} after {timeout:g} s")
            # The records show a task's end before the queue does, and are cheap to read while a run is young.
            pause = max(0.05 if local else 0.2, (now - began) / 50, 3 * (time.monotonic() - now))
            pause = min(pause, 0.5 if local else 10)
            if state.unreachable:
                pause = max(state.plan.profile.poll_interval, (now - answered) / 4)
            time.sleep(pause if timeout is None else max(min(pause, began + timeout - time.monotonic()), 0))


def failure(state: RunState) -> HpckitError:
    """Why a run did not succeed, with the end of the first failed task's log."""
    for name, tasks in state.tasks.items():
        for task in (task for task in tasks if task.state == "failed"):
            why = explain(state, state.plan.steps[name], task)
            cause = f"task {task.index} of {name} failed: {why}{log_ending(task)}"
            return HpckitError(cause, "Mend it and submit again, or use `hpckit retry`.", state.run.name)
    return HpckitError(f"the run was {state.state}", "Submit the workflow again to resume it.", state.run.name)


def log_ending(task: TaskState) -> str:
    return "".join(f"\n    {line}" for path in logs_of(task)[-1:] for line in tail(path, 10).splitlines())


def open_run(run: str | os.PathLike[str] | None = None, *, site: SiteChoice = None) -> Run:
    """A run by its directory, name, label or workflow; by default the latest one here."""
    return Run(find_run(run_root(profile_of(site)), run))


def runs(site: SiteChoice = None) -> list[Run]:
    """The runs here, oldest first."""
    return [Run(directory) for directory in list_runs(run_root(profile_of(site)))]


def profile_of(site: SiteChoice) -> Profile:
    return site if isinstance(site, Profile) else find_profile(site)
