"""The handle on a run. It needs only the run's directory, so any process can open one.

The planner is imported only by the methods that submit, so that `hpckit status` starts quickly.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.backends.base import Backend
from hpckit.engine.assess import assess
from hpckit.engine.choice import Choice
from hpckit.engine.observe import backend_of, check_owner, observe
from hpckit.engine.snapshot import Queue
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.model.errors import HpckitError, InputError, require, suggest
from hpckit.model.numbers import unspelled
from hpckit.model.profile import Profile, find_profile
from hpckit.model.resources import Resources
from hpckit.model.values import value_row
from hpckit.records import finding, revisions
from hpckit.records.layout import RunDir
from hpckit.records.reading import read_records, read_request
from hpckit.records.tasks import FOLD_ABOVE, MAX_TASKS
from hpckit.runtime.reentry import refuse_own_run
from hpckit.system.durable import is_disk_full
from hpckit.views.status import check_rank, failure, logs_of, outputs_of, status_json
from hpckit.views.watching import Watcher, watching

if TYPE_CHECKING:
    from hpckit.api.debugging import Debugged
    from hpckit.engine.cleaning import Readers
    from hpckit.model.site import Site
    from hpckit.views.account import Account

SiteChoice = Profile | str | os.PathLike[str] | None

#: Seconds for which `cancel` watches the jobs end.
CANCEL_PATIENCE = 45


class Run:
    """A handle on a run, as `submit`, `open_run` and `runs` give it. The run goes on without it.

    Args:
        directory: the run's records. To open a path, use `open_run`.
        secrets: the credentials that its submission found, by their markers.

    Example:
        run = hpckit.submit("sweep.yaml")
        run.wait(check=True)
        print(run.results("estimate"))
    """

    def __init__(self, directory: RunDir, secrets: Mapping[str, str] | None = None) -> None:
        self._dir = directory
        self._secrets = secrets or {}

    def __repr__(self) -> str:
        return f"<hpckit.Run {self.name} in {self.dir.parent}>"

    def _repr_html_(self) -> str:
        from hpckit.views.pages import run_page

        return run_page(self.glance(shared=True))

    @property
    def name(self) -> str:
        """Its workflow's name and its label, as in `wave.demo`."""
        return self._dir.name

    @property
    def dir(self) -> Path:
        """The directory that holds its records and results."""
        return self._dir.path

    @property
    def submitted(self) -> float:
        """When its workflow was last submitted."""
        head = revisions.find_head(self._dir)
        return head.submitted if head else self.dir.stat().st_mtime

    @property
    def is_here(self) -> bool:
        """Whether it was submitted from the current directory, or its workflow lies there."""
        return finding.is_here(self._dir)

    @property
    def is_local(self) -> bool:
        """Whether it runs on this machine, not on Slurm."""
        return read_request(self._dir).plan.backend == "local"

    @property
    def state(self) -> str:
        """Its state now, such as `running`, `succeeded` or `failed`."""
        return self.glance().state.value

    @cached_property
    def _backend(self) -> Backend:
        return backend_of(read_request(self._dir))

    def observe(
        self,
        shared: bool = False,
        earlier: RunState | None = None,
        fold_above: int | None = None,
        focus: Collection[int] = (),
    ) -> RunState:
        """The state of every task.

        Args:
            shared: a recent answer of the queue to any watcher will do.
            earlier: what this gave before, which spares reading the records that cannot have changed.
            fold_above: in a step of more tasks than this, one may stand for a run of tasks that have fared alike.
            focus: the indices of tasks that stand for themselves even so.

        :meta private:
        """
        if not self._dir.exists:
            raise HpckitError("this run was moved or removed", "Open it where it lies now.", str(self.dir))
        records = read_records(self._dir, earlier.as_recorded if earlier else None, fold_above, focus=focus)
        queue = Queue()
        if records.all_damage() or not all(entry.finished for entry in records.entries()):
            max_age = records.plan.profile.poll_interval if shared and records.plan.backend != "local" else 0
            queue = observe(records, self._backend, max_age, always=True)
        return assess(records, queue, time.time(), patient=True)

    def glance(self, as_json: bool = False, shared: bool = False) -> RunState:
        """As `observe`, at a cost that does not grow with a large sweep.

        Args:
            as_json: list each of up to 200,000 tasks, as JSON does.
            shared: as for `observe`.

        :meta private:
        """
        return self.observe(shared, fold_above=MAX_TASKS if as_json else FOLD_ABOVE)

    def focus_on(self, indices: Collection[int], shared: bool = False) -> RunState:
        """As `observe`, for a caller that wants certain tasks, and those that failed.

        Args:
            indices: those tasks.
            shared: as for `observe`.

        :meta private:
        """
        return self.observe(shared, fold_above=FOLD_ABOVE, focus=indices)

    def status(self) -> dict[str, Any]:
        """What `hpckit status --json` prints.

        Example:
            [task["state"] for task in run.status()["steps"]["train"]["tasks"]]
        """
        return status_json(self.glance(as_json=True))

    def advance(self, site: Site | None = None, *, patient: bool = True) -> RunState:
        """Submit whatever is due, once.

        Args:
            site: a snapshot of the cluster, if the caller has a fresh one.
            patient: wait a few seconds for a submission that is in doubt.

        :meta private:
        """
        from hpckit.engine.advance import advance

        return advance(self._dir, self._backend, self._secrets, site, patient=patient)

    def wait(self, timeout: float | None = None, *, check: bool = False, watcher: Watcher | None = None) -> str:
        """Advance the run until it ends, and give its state. It shows live progress in a notebook or on a terminal.

        A timeout or an interrupt leaves a Slurm run alone. It stops a local one, which this call carries out.

        Args:
            timeout: the seconds after which `TimeoutError` is raised.
            check: raise for any state but succeeded.
            watcher: is called with each state that is seen, in place of the live progress.

        Example:
            run.wait(timeout=3600, check=True)
        """
        from hpckit.api.following import exiting_on_signals, follow

        refuse_own_run(self.dir)
        with exiting_on_signals() if self.is_local else nullcontext():
            try:
                with nullcontext(watcher) if watcher else watching(lines=False) as show:
                    state = follow(
                        lambda earlier: self.observe(True, earlier, FOLD_ABOVE),
                        partial(self.advance, patient=False),
                        show,
                        timeout,
                    )
            finally:
                self._backend.close()
        if check and state.state is not State.SUCCEEDED:
            raise failure(state)
        return state.state.value

    def cancel(self, steps: Collection[str] = (), tasks: Collection[int] = ()) -> str:
        """Stop every job of the run, and give its state. Submitting the workflow again resumes it.

        Args:
            steps: stop only these, and with them what needs them. The rest goes on, and `retry` undoes it.
            tasks: stop only the tasks with these indices.

        Example:
            run.cancel(["train"], tasks=[3])
        """
        if steps or tasks:
            return self._cancel_some(Choice(_names(steps), tasks))
        state = self._own_state()
        if not state.finished:
            try:
                revisions.record_cancel(self._dir, state.head)
            except OSError:
                # The jobs must stop even so. A job that was cancelled is not retried.
                self._backend.cancel([(job_id, None) for job_id in {job.id for job in state.live_jobs()}])
        deadline, pause = time.monotonic() + CANCEL_PATIENCE, 0.1
        while True:
            try:
                state = self.advance()
            except OSError as error:
                if not is_disk_full(error):
                    raise
                state = self.glance()  # the jobs were told before anything was written
            has_ended = state.finished and all(entry.finished for entry in state.records.entries())
            if (has_ended and not state.live_jobs()) or time.monotonic() > deadline:
                return state.state.value
            pause = min(pause * 2, 5)
            time.sleep(pause)

    def _cancel_some(self, choice: Choice) -> str:
        """A local run's jobs are started by the process that waits for it, and not by this one."""
        from hpckit.engine import revise
        from hpckit.engine.advance import advance

        while revise.stop(self._own_state(choice.indices), choice) is None:
            pass
        return advance(self._dir, self._backend, self._secrets, may_submit=not self.is_local).state.value

    def retry(
        self, steps: Collection[str] = (), resources: Resources | None = None, tasks: Collection[int] = ()
    ) -> int:
        """Run the failed and cancelled tasks again, and give how many.

        Args:
            steps: only those of these steps.
            resources: laid over their steps' own.
            tasks: only those with these indices.

        Example:
            run.retry(["train"], hpckit.Resources(memory="16G"))
        """
        from hpckit.engine import revise

        state = self._own_state(tasks)
        if not state.records.has_plan:
            raise state.records.damage[-1]
        count = revise.retry(
            state, Choice(_names(steps), tasks), resources or Resources(), self._backend, self._secrets
        )
        if count:
            self.advance()
        return count

    def outputs(self, step: str) -> list[Mapping[str, Path]]:
        """The outputs of each task of a step, as paths by name.

        Args:
            step: the step's name.

        Example:
            movie = run.outputs("render")[0]["movie"]
        """
        state = self.glance(shared=True)
        of_tasks = (outputs_of(state, step, task) for task in state.tasks_of(step) for _ in range(task.size))
        return [{name: Path(path) for name, path in outputs.items()} for outputs in of_tasks]

    def open(self, step: str, output: str | None = None, index: int = 0) -> Any:
        """One output: a store as an xarray Dataset, an MP4 as a movie that a notebook plays, else its path.

        Args:
            step: the step's name.
            output: the output's; by default the first store or movie, or else the first.
            index: the task's number.

        Example:
            run.open("simulate", "field").pressure.max()
        """
        from hpckit.views.pages import Movie

        task = self._task(step, index)
        outputs = self.outputs(step)[index]
        shown = [name for name, path in outputs.items() if path.suffix in (".zarr", ".mp4")]
        if (output := output or next(iter(shown or outputs), "")) not in outputs:
            raise InputError(f"the step {step} has no output '{output}'", suggest(output, outputs))
        if task.state is not State.SUCCEEDED:
            raise HpckitError(f"task {index} of {step} is {task.state}", "Wait for it first.", self.name)
        if ((path := outputs[output]) / "zarr.json").exists() or (path / ".zgroup").exists():
            from hpckit.store.verify import open_store

            open_store(path)
            return require("xarray", "notebook").open_zarr(path)
        return Movie(path) if path.suffix == ".mp4" else path

    def values(self, step: str | None = None) -> list[dict[str, Any]]:
        """A row for each task that gives a value: its step, state, params and value. `results` gives flat rows.

        A value that is a mapping gives a column for each of its keys; `value.KEY` if another value has that name.

        Args:
            step: only this one; by default all that give values.

        Example:
            [row["value"] for row in run.values("estimate")]
        """
        from hpckit.views.results import steps_with_values
        from hpckit.views.unfolding import each_value

        state = self.glance(shared=True)
        rows = []
        for name in [step] if step else steps_with_values(state):
            for index, standing, value in each_value(state, state.tasks_of(name)):
                params = state.plan.steps[name].tasks.params(index)
                rows.append(value_row({"step": name, "index": index, "state": standing.value, **params}, value))
        return rows

    def results(self, step: str | None = None, *, sort: Collection[str] = ()) -> list[dict[str, Any]]:
        """A flat row for each task, all with the same columns: step, index, state, swept names and the value's fields.

        Args:
            step: only this one; by default all that give values.
            sort: columns to order the rows by. `-COLUMN` puts the largest first.

        Example:
            pandas.DataFrame(run.results("train", sort="-metrics.accuracy"))
        """
        from hpckit.views.results import results_table

        with results_table(self.glance(), step) as table:
            table.sort(list(_names(sort)))
            return [unspelled(row) for row in table.mappings()]

    def show(self, step: str, index: int | None = None) -> Account:
        """What one task did or will do. It writes nothing.

        Args:
            step: the task's step.
            index: the task; by default the first that failed, or else task 0.

        Example:
            print(run.show("fit", 2))
        """
        from hpckit.runtime.recall import choose_task
        from hpckit.views.explaining import account_of_task

        state = self.focus_on([index or 0])
        return account_of_task(state, step, choose_task(state, step, index, State.FAILED))

    def debug(
        self,
        step: str,
        index: int | None = None,
        *,
        shell: bool = False,
        here: bool = False,
        as_submitted: bool = False,
        checkpoint: bool = False,
    ) -> Debugged:
        """Run one task on this process's terminal, in a scratch folder. The run does not change.

        Args:
            step: the task's step.
            index: the task; by default the first that failed, or else task 0.
            shell: start a shell in the task's place, in which `task` runs it.
            here: use this machine, although the run is on Slurm.
            as_submitted: run the run's copy of the code, and not the project's files as they are now.
            checkpoint: start from a copy of the task's last checkpoint.

        Example:
            assert run.debug("fit", 2, here=True).exit_code == 0
        """
        from hpckit.api.debugging import Options, debug

        return debug(
            self.focus_on([index or 0]), step, index, Options(shell, here, as_submitted, checkpoint), self._secrets
        )

    def attach(self, step: str, index: int | None = None) -> int:
        """Start a shell beside a running task, in its job and software, and give the shell's exit code.

        Args:
            step: the task's step.
            index: the task; by default the first that is running.

        Example:
            run.attach("train")
        """
        from hpckit.api.debugging import attach

        return attach(self.focus_on([index or 0]), step, index, self._secrets)

    def logs(self, step: str, index: int = 0, rank: int | None = None) -> str:
        """What a task printed, over all its attempts.

        Args:
            step: the task's step.
            index: the task's number.
            rank: only this rank's lines.

        Example:
            print(run.logs("train", rank=0))
        """
        if rank is not None:
            check_rank(self.glance(shared=True), [step], rank)
        logs = logs_of(self._task(step, index), rank)
        return b"".join(block for log in logs for block in log.blocks()).decode(errors="replace")

    def remove(self, dry_run: bool = False, *, _readers: Readers | None = None) -> int:
        """Delete the run and give its size. One that is under way, or holds another run's input, is refused.

        Args:
            dry_run: only give the size, in bytes.

        Example:
            freed = hpckit.open_run("trial").remove()
        """
        from hpckit.engine.cleaning import remove_run

        return remove_run(self._own_state(), dry_run, _readers)

    def remove_replaced(self, dry_run: bool = False) -> dict[Path, int]:
        """Delete replaced results and the checkpoints of older recipes. Gives each folder, with the bytes freed.

        Args:
            dry_run: only say what would go.

        Example:
            freed = sum(run.remove_replaced().values())
        """
        from hpckit.engine.cleaning import remove_replaced

        return remove_replaced(self._own_state(fold_above=MAX_TASKS), dry_run)

    def _task(self, step: str, index: int) -> TaskState:
        tasks = self.focus_on([index], shared=True).tasks_of(step)
        size = sum(task.size for task in tasks)
        if not 0 <= index < size:
            remedy = f"Its tasks are 0 to {size - 1}." if tasks else "It has none, or none yet."
            raise InputError(f"the step {step} has no task {index}", remedy)
        return next(task for task in tasks if task.index == index)

    def _own_state(self, focus: Collection[int] = (), fold_above: int = FOLD_ABOVE) -> RunState:
        """For a change to the run, which takes its owner and an answer from the back end."""
        state = self.observe(fold_above=fold_above, focus=focus)
        check_owner(state.records)
        if state.queue.unreachable:
            raise state.queue.unreachable
        if state.unseen_ends and state.as_recorded:
            return assess(state.as_recorded, state.queue, time.time())
        return state


def _names(steps: Collection[str]) -> Collection[str]:
    return (steps,) if isinstance(steps, str) else steps


def open_run(run: str | os.PathLike[str] | None = None, *, site: SiteChoice = None) -> Run:
    """Find a run.

    Args:
        run: its directory, name, label or workflow; by default the latest one here.
        site: a site profile whose `run_root` holds it.

    Example:
        hpckit.open_run("wave.demo").state
    """
    return Run(finding.find_run(finding.run_root(profile_of(site)), run))


def runs(site: SiteChoice = None) -> list[Run]:
    """The runs here, oldest first.

    Args:
        site: a site profile whose `run_root` holds them.

    Example:
        failed = [run.name for run in hpckit.runs() if run.state == "failed"]
    """
    return [Run(directory) for directory in finding.list_runs(finding.run_root(profile_of(site)))]


def profile_of(site: SiteChoice) -> Profile:
    return site if isinstance(site, Profile) else find_profile(site)
