"""One tick of a schedule: note what has ended, decide what is due, submit it, and tell the user.

It may be killed at any point, and may race with a tick on another host. A due time is decided by whoever first claims
its record, and its run has a label of its own, so that submitting it again adds nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from hpckit.api.run import Run
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.model.units import human_time
from hpckit.operations.report.jobs import gpu_hours
from hpckit.operations.schedules import notices, watched
from hpckit.operations.schedules.records import (
    Beat,
    Decision,
    Due,
    Launch,
    Result,
    Schedule,
    ScheduleDir,
    why_paused,
)
from hpckit.operations.schedules.times import times_after
from hpckit.records import files
from hpckit.records.layout import RunDir
from hpckit.views.status import failure

#: Seconds after which a due time counts as missed. A tick from scrontab waits in the queue.
GRACE = 900
#: `missed: all` makes up for at most this many times, the latest ones.
MAX_CATCH_UP = 100
#: Due times whose records are kept, besides those that a cap or `keep` still needs.
HISTORY = 200
_REPLACED = "it had not finished when the next run replaced it"


def tick_schedule(folder: ScheduleDir, now: float | None = None) -> list[HpckitError]:
    """Gives what went wrong in this tick."""
    schedule = folder.read()
    tick = _Tick(folder, schedule, now or time.time(), folder.history())
    files.publish(folder.beat, Beat(tick.now, os.uname().nodename))
    with surroundings(schedule):
        for part in (tick.collect, tick.decide, tick.launch, tick.announce, tick.retain):
            try:
                if folder.record.exists():
                    part()
            except (HpckitError, OSError) as error:
                tick.errors.append(_worded(error))
    if folder.record.exists():
        return tick.errors
    shutil.rmtree(folder.path, ignore_errors=True)  # it was removed meanwhile
    return []


@contextlib.contextmanager
def surroundings(schedule: Schedule) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(schedule.env)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def local_time(schedule: Schedule, moment: float) -> datetime:
    return datetime.fromtimestamp(int(moment), ZoneInfo(schedule.timezone))


@dataclass
class _Tick:
    folder: ScheduleDir
    schedule: Schedule
    now: float
    history: list[Due]
    errors: list[HpckitError] = field(default_factory=list)

    def open_dues(self) -> list[Due]:
        return [due for due in self.history if due.result is None]

    def close(self, due: Due, state: str, message: str = "", used: float = 0) -> None:
        mark = self.folder.mark(due.time, "result")
        left = {}
        if state == "succeeded" and due.launch:
            with contextlib.suppress(HpckitError, OSError):  # without them, the next due time may run once more
                left = watched.stamps_of(due.launch.undeclared)
        files.claim(mark, Result(state, self.now, message, used, left))
        due.result = files.read(mark, Result)

    def spent(self, but: Due) -> float:
        recent = (due for due in self.history if due is not but and due.time > self.now - self.schedule.policy.per)
        return sum(due.result.gpu_hours if due.result else due.launch.gpu_hours if due.launch else 0 for due in recent)

    def collect(self) -> None:
        """Advance the runs that are under way, and note the end of each."""
        for due in self.open_dues():
            if due.launch and not RunDir(Path(due.launch.run)).exists:
                self.close(due, "cancelled", "its run was removed", due.launch.gpu_hours)
            elif due.launch:
                with self.failing(due):
                    self.follow(due, _run_of(due.launch))

    def follow(self, due: Due, run: Run) -> None:
        if not (state := run.glance(as_json=True)).finished and not run.is_local:
            state = run.advance()
        elif not state.finished and not state.live_jobs():
            run.wait()  # the tick that was carrying it out has died
            state = run.glance(as_json=True)
        if not state.records.has_plan:
            raise state.records.damage[-1]
        cap, used = self.schedule.policy.max_gpu_hours, gpu_hours(state)
        if state.finished:
            why = failure(state).cause if state.state in ("failed", "blocked") else ""
            self.close(due, "failed" if why else state.state, why, used)
        elif cap is not None and self.spent(but=due) + used > cap:
            run.cancel()
            self.close(due, "failed", f"its retries passed the cap of {cap:g} GPU-hours, so it was cancelled", used)

    @contextlib.contextmanager
    def failing(self, due: Due) -> Iterator[None]:
        """An error ends this due time and its jobs, so that it holds up no other."""
        try:
            yield
        except UnreachableError:
            raise  # the next tick goes on
        except (HpckitError, OSError) as error:
            used = due.launch.gpu_hours if due.launch else 0
            with contextlib.suppress(HpckitError, OSError):
                if due.launch:
                    (run := _run_of(due.launch)).cancel()
                    used = gpu_hours(run.glance(as_json=True))
            self.close(due, "failed", str(error), used)
            self.errors.append(_worded(error))

    def decide(self) -> None:
        schedule, policy = self.schedule, self.schedule.policy
        if why_paused(schedule, self.history):
            return
        last = max(schedule.since, self.history[-1].time if self.history else 0)
        coming = (int(due.timestamp()) for due in times_after(schedule.cron, schedule.timezone, last))
        passed = itertools.takewhile(lambda moment: moment <= self.now, coming)
        for moment in deque(passed, MAX_CATCH_UP if policy.missed == "all" else 1):
            # Times that are made up for together do not count as overlapping each other.
            earlier = [due for due in self.open_dues() if due.decision.time < moment]
            skipped = ""
            if policy.missed == "none" and self.now - moment > GRACE:
                skipped = f"it was missed by {human_time(self.now - moment)}"
            elif earlier and policy.overlap == "skip":
                skipped = "the run before it was still under way"
            files.claim(self.folder.mark(moment, "decision"), Decision(self.now, skipped))
        self.history = self.folder.history()

    def launch(self) -> None:
        """One run at a time, oldest first."""
        while waiting := self.open_dues():
            due, latest = waiting[0], waiting[-1]
            if self.schedule.policy.overlap == "replace" and due.decision.time < latest.time and due is not latest:
                if run := due.launch and _run_of(due.launch):
                    run.cancel()
                # A run that never finishes in its time is a fault that would cost GPU-hours for ever.
                before = [old.result for old in self.history if old.result and old.launch][-1:]
                state = "failed" if run and before and before[0].message == _REPLACED else "cancelled"
                self.close(due, state, _REPLACED, gpu_hours(run.glance(as_json=True)) if run else 0)
            elif due.launch:
                return
            elif paused := why_paused(self.schedule, self.history):
                self.close(due, "skipped", paused)
            else:
                with self.failing(due):
                    self.submit(due)

    def submit(self, due: Due) -> None:
        from hpckit.api.submit import plan, store
        from hpckit.model.workflow import load

        schedule, policy, moment = self.schedule, self.schedule.policy, local_time(self.schedule, due.time)
        with contextlib.chdir(schedule.directory):
            workflow = load(schedule.file)
            label = f"{schedule.name}-" * (schedule.name != workflow.name) + moment.strftime("%Y-%m-%dT%H%M%z")
            absent: list[str] = []
            prepared = plan(
                *(workflow, schedule.params),
                label=label,
                site=schedule.site,
                local=schedule.local,
                due=moment,
                absent=absent if policy.if_changed else None,
            )
            seen = watched.look((), ())
            if policy.watch:
                seen = watched.look(policy.watch, ())
            elif policy.if_changed:
                planned = prepared.state.plan
                seen = watched.look(planned.inputs, watched.undeclared_paths(workflow, planned.params))
            absent += seen.missing
            if absent:
                self.close(due, "skipped", f"its inputs have not arrived: there is no {absent[0]}")
                return
            cap, spent = policy.max_gpu_hours, self.spent(but=due)
            # A run that exists was started by a tick that died or is racing, and has passed these checks.
            if not prepared.state.run.exists:
                if policy.if_changed and watched.is_unchanged(seen, self.history):
                    self.close(due, "skipped", "its inputs have not changed")
                    return
                if cap is not None and spent + prepared.gpu_hours > cap:
                    cause = f"it could use {prepared.gpu_hours:.3g} GPU-hours, and {spent:.3g} of {cap:g} are spent"
                    raise HpckitError(cause, "Raise --max-gpu-hours, or lower the steps' time.")
            run = store(prepared)
            launch = Launch(str(run.dir), prepared.gpu_hours, seen.digest, seen.declared, seen.undeclared)
            files.claim(self.folder.mark(due.time, "launch"), launch)
            due.launch = files.read(self.folder.mark(due.time, "launch"), Launch)
            run.advance(prepared.site)
        if run.is_local:
            run.wait()
            self.collect()

    def announce(self) -> None:
        policy, failing = self.schedule.policy, False
        for index, due in enumerate(self.history):
            if not (result := due.result) or result.state not in ("succeeded", "failed"):
                continue
            event = "failure" if result.state == "failed" else "recovery" if failing else "success"
            event = "success" if event == "recovery" and event not in policy.notify_on else event
            failing = result.state == "failed"
            if event in policy.notify_on and result.time > self.now - notices.PATIENCE:
                when = local_time(self.schedule, due.time).isoformat()
                paused = failing and why_paused(self.schedule, self.history[: index + 1])
                text = f"hpckit schedule {self.schedule.name}: the run of {when} {result.state}"
                text += f"; it is {paused}" if paused else ", after a failure" * (event == "recovery")
                notice = {"event": event, "schedule": self.schedule.name, "due": when, "state": result.state}
                notice |= {"run": due.launch.run if due.launch else "", "text": f"{text}\n{result.message}".strip()}
                self.errors += notices.notify(self.folder, policy, due.time, notice)

    def retain(self) -> None:
        policy = self.schedule.policy
        with_runs = [due for due in self.history if due.launch and os.path.exists(due.launch.run)]
        good = [due for due in with_runs if due.result and due.result.state == "succeeded"][-1:]
        for due in with_runs[: -policy.keep] if policy.keep else ():
            if due.launch and due.result and due not in good:
                # One that is being retried, or that holds another run's input, stays. A rival may be quicker.
                with contextlib.suppress(HpckitError, FileNotFoundError):
                    _run_of(due.launch).remove()
        launched = [due for due in self.history if due.launch][-max(policy.pause_after, 1) :]
        for due in self.history[:-HISTORY]:
            counts = policy.max_gpu_hours is not None and due.launch and due.time > self.now - policy.per
            if due.result and not counts and due not in launched and not (policy.keep and due in with_runs):
                self.folder.forget(due.time)


def _run_of(launch: Launch) -> Run:
    return Run(RunDir(Path(launch.run)))


def _worded(error: HpckitError | OSError) -> HpckitError:
    return error if isinstance(error, HpckitError) else HpckitError(str(error), "Check the path and your quota.")
