"""Starts a task's ranks once, and watches them until they have all ended."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from hpckit.model.units import human_time
from hpckit.node.children import describe_exit
from hpckit.node.signals import Signals
from hpckit.node.stacks import PY_SPY_TIMEOUT
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.runtime import checkpoints, launch
from hpckit.runtime.launchers import launcher_of
from hpckit.runtime.monitor import diagnosis
from hpckit.runtime.monitor.agent import DUMP_PATIENCE, STOP_PATIENCE, Agent, Program
from hpckit.runtime.monitor.agents import Agents
from hpckit.runtime.monitor.diagnosis import Evidence
from hpckit.runtime.monitor.messages import Event, Order
from hpckit.runtime.monitor.output import Output
from hpckit.runtime.monitor.progress import LOOKS, Watchdog
from hpckit.runtime.monitor.services import Services
from hpckit.runtime.task import FAULT_FILE, Task, own_index

#: Seconds for which a rank's own failure is waited for, once a victim has ended.
CULPRIT_PATIENCE = 3
#: Seconds after which a node that has not answered an order counts as lost, and one that has not started its ranks.
ANSWER_PATIENCE = 15
START_PATIENCE = 120
#: Seconds for killed ranks to give their memory back.
EXIT_PATIENCE = 60


def be_agent(task: Task, play: launch.Play) -> int:
    """The process that srun starts for one rank."""
    launcher, rank, step = launcher_of(task), own_index(), task.step
    launcher.take_place(task, rank)
    fault_file = task.private / f"{rank}.fault.json"
    os.environ[FAULT_FILE] = str(fault_file)
    os.environ.setdefault("PYTHONFAULTHANDLER", "1")
    has_signalled: set[int] = set()

    def main() -> int:
        faulthandler.enable()
        return play("program", task)

    def warn(pid: int) -> None:
        task.ask_to_stop()  # from this node, whose view of a network filesystem may otherwise lag for a minute
        if step.checkpoint and step.kind == "run" and step.checkpoint.number not in has_signalled:
            has_signalled.add(step.checkpoint.number)
            launcher.warn(task, pid, step.checkpoint.number)

    def terminate(pid: int) -> None:
        if signal.SIGTERM in has_signalled:
            return
        has_signalled.add(signal.SIGTERM)
        launcher.terminate(task, pid)

    output = Output("", None)
    if len(launcher.hosts(task)) > 1:
        output = Output(f"[{rank}] ", task.dir.rank_log(task.position, rank))
    elif launcher.hosts(task):
        output = Output("", task.dir.rank_log(task.position, rank))
    on_signal = warn if step.checkpoint else terminate
    interval = step.stall / LOOKS if step.stall else None
    return Agent(Program(rank, main, output, warn, terminate, on_signal, fault_file, interval)).run()


def _too_late() -> End:
    return End(Outcome.PAUSED, time.time(), Reason.TIMEOUT, "its job was ending before the ranks could start")


@dataclass
class Monitor:
    task: Task
    signals: Signals
    services: Services
    #: Whether the task's runner has passed the warning on.
    is_warned: bool
    #: If not, a node that was cut off may still be writing.
    has_seen_all_end: bool = True
    _agents: Agents = field(init=False)
    _evidence: Evidence = field(init=False)
    _watchdog: Watchdog | None = None
    _relayed: set[Order] = field(default_factory=set)

    @property
    def is_ending(self) -> bool:
        """Whether the ranks were told that their job will end. Each may then exit as it likes."""
        is_saving = Order.WARN in self._relayed and self.task.step.checkpoint is not None
        return is_saving or Order.TERMINATE in self._relayed or bool(self._evidence.reports[Event.SIGNALLED])

    def run(self, play: launch.Play, saved_before: object) -> End | None:
        """Gives None if no rank has anything to report. `saved_before` is the stamp of the task's checkpoint."""
        if self.is_warned and self.task.step.checkpoint:
            return _too_late()
        self._relayed.clear()
        self._start(play)
        try:
            fault = self._watch()
            if fault:
                return self._end_ranks() or fault
            return self._judge_the_end(saved_before)
        finally:
            self.has_seen_all_end = not self._agents.running and not self._evidence.lacking(Event.ENDED)
            self._agents.close()

    def _start(self, play: launch.Play) -> None:
        task, launcher = self.task, launcher_of(self.task)
        launcher.prepare(task)
        hosts = launcher.hosts(task)
        self._evidence = Evidence(hosts or [launch.this_node()])
        if task.step.stall:
            self._watchdog = Watchdog(task, task.step.stall)
        if hosts and task.plan.on_nodes:
            srun = partial(launch.become_srun, task, "agent", hosts, task.batch.shape.cpus, launcher.mpi(task))
            self._agents = Agents([srun], are_agents=False)
        else:
            ranks = range(len(self._evidence.hosts))
            self._agents = Agents([partial(launch.play_here, task, "agent", rank, play) for rank in ranks])

    def _watch(self) -> End | None:
        """Until all have ended, or there is a fault."""
        evidence, watchdog, began = self._evidence, self._watchdog, time.monotonic()
        while True:
            self._listen(watchdog.interval if watchdog else None)
            if not self.is_ending and evidence.failures:
                return self._explain_failure()
            if not self._agents.running:
                return None
            if self.is_ending:
                continue
            if self.services.fault or any(self._agents.codes.values()):
                return self.services.fault or self._blame_killed_agent()
            if watchdog and evidence.lacking(Event.STARTED):
                if time.monotonic() - began > START_PATIENCE + watchdog.limit:
                    return diagnosis.blame_silence(evidence, evidence.lacking(Event.STARTED), time.time())
            elif watchdog and watchdog.has_stalled():
                return self._explain_stall(f"no progress for {human_time(watchdog.limit)}")

    def _listen(self, timeout: float | None) -> None:
        self._relay_warnings()
        self.signals.sleep(timeout, [*self._agents.inputs, *self.services.inputs])
        self.services.poll()
        for report in self._agents.poll():
            self._evidence.add(report, time.monotonic())
            if report.event is Event.SIGNALLED and self.task.step.checkpoint:
                self.task.ask_to_stop()
            if self._watchdog and report.event is Event.PRINTED:
                self._watchdog.note_progress()
            if self._watchdog and report.event is Event.STARTED:
                self._watchdog.wind()
        self._relay_warnings()

    def _relay_warnings(self) -> None:
        if self.is_warned and Order.WARN not in self._relayed:
            self._relay(Order.WARN)
        if self.signals.stopped and Order.TERMINATE not in self._relayed:
            self._relay(Order.TERMINATE)

    def _relay(self, order: Order) -> None:
        self._relayed.add(order)
        self._agents.order(order)

    def _wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and self._agents.running and time.monotonic() < deadline:
            self._listen(deadline - time.monotonic())

    def _explain_failure(self) -> End:
        evidence = self._evidence
        self._wait_until(lambda: evidence.culprit, CULPRIT_PATIENCE)
        if evidence.culprit:
            return diagnosis.blame(evidence, evidence.culprit, time.time())
        victim = evidence.failures[0]
        found = self._examine(f"rank {victim.index} gave up waiting")
        return found or diagnosis.blame(evidence, victim, time.time())

    def _explain_stall(self, symptom: str) -> End:
        found = self._examine(symptom)
        message = f"{symptom}: {diagnosis.describe_stacks(self._evidence)}"
        return found or End(Outcome.FAILED, time.time(), Reason.STALL, message)

    def _examine(self, symptom: str) -> End | None:
        """Take the stack of each rank that still runs, which ends it."""
        evidence = self._evidence
        self._agents.order(Order.FREEZE)
        self._wait_until(lambda: not evidence.lacking(Event.FROZEN), ANSWER_PATIENCE)
        silent, before = evidence.lacking(Event.FROZEN), dict(evidence.reports[Event.ENDED])
        if evidence.culprit:
            return diagnosis.blame(evidence, evidence.culprit, time.time())
        self._agents.order(Order.DUMP)
        patience = ANSWER_PATIENCE + 2 * (PY_SPY_TIMEOUT + DUMP_PATIENCE)
        self._wait_until(lambda: len(evidence.lacking(Event.STACK)) <= len(silent), patience)
        if silent:
            return diagnosis.blame_silence(evidence, silent, time.time())
        # A rank may have raised an exception, and hang as it exits.
        raised = [own for own in evidence.reports[Event.FROZEN].values() if own.text and not own.is_victim]
        if raised:
            return diagnosis.blame(evidence, min(raised, key=lambda own: evidence.since[own.index]), time.time())
        as_found = replace(evidence, reports={Event.STACK: evidence.reports[Event.STACK], Event.ENDED: before})
        return diagnosis.blame_hang(as_found, symptom, time.time())

    def _end_ranks(self) -> End | None:
        """Gives the fault of a node on which they do not end."""
        step, evidence = self.task.step, self._evidence
        # Ranks that save on TERM would do so without their peer, and could spoil a good checkpoint.
        self._agents.order(Order.KILL if step.checkpoint or step.restarts else Order.STOP)
        was_silent = evidence.reports[Event.FROZEN] and evidence.lacking(Event.FROZEN)
        self._wait_until(lambda: False, 1 if was_silent else STOP_PATIENCE + EXIT_PATIENCE)
        stuck = evidence.lacking(Event.ENDED)
        if self._agents.running and stuck:
            return diagnosis.blame_silence(evidence, stuck, time.time())
        return None

    def _blame_killed_agent(self) -> End:
        """srun ends all ranks if an agent dies, and MPI_Abort has it kill them all at once."""
        evidence, code = self._evidence, next(filter(None, self._agents.codes.values()), 1)
        # Slurm refuses new steps a moment before it tells the batch script that the job is ending.
        if not evidence.reports[Event.STARTED] and self.signals.await_stop(CULPRIT_PATIENCE):
            return _too_late()
        unheard = evidence.lacking(Event.SIGNALLED)
        if len(self._agents.codes) > 1:
            unheard = [rank for rank, own in enumerate(self._agents.codes.values()) if own]
        message = describe_exit(code)
        if len(unheard) < len(evidence.hosts) and unheard:
            message = f"rank {unheard[0]} on {evidence.hosts[unheard[0]]} was lost with its agent: {message}"
        return End(Outcome.FAILED, time.time(), Reason.ERROR, message)

    def _judge_the_end(self, saved_before: object) -> End | None:
        """Of ranks that have all ended by themselves."""
        evidence, task = self._evidence, self.task
        if evidence.lacking(Event.SIGNALLED) and not self.signals.stopped:
            return self._blame_killed_agent()
        first = evidence.culprit or next(iter(evidence.unsuccessful), None)
        if first and task.step.checkpoint and self._has_crashed_while_saving(saved_before):
            return diagnosis.blame(evidence, first, time.time())
        if first and first.outcome is Outcome.PAUSED:
            return diagnosis.blame(evidence, first, time.time())
        if evidence.reports[Event.SIGNALLED] and (first or not task.step.checkpoint):
            return checkpoints.preempted()
        if first:
            return End(Outcome.PAUSED, time.time(), Reason.TIMEOUT, first.text)
        return None

    def _has_crashed_while_saving(self, saved_before: object) -> bool:
        """A command may answer its warning with any exit code, so only one that gets nowhere has crashed."""
        first = self._evidence.culprit
        if first is None:
            return False
        if self.task.step.kind == "run":
            return first.has_crashed and checkpoints.stamp(self.task) == saved_before
        return first.has_crashed or not (self.signals.stopped or self._evidence.reports[Event.SIGNALLED])
