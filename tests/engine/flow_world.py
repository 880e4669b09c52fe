"""A world that runs one of `flows.FLOWS`, and checks the run against their model."""

import json
from collections import Counter
from pathlib import Path

import hpckit
from hpckit.engine.task import State
from hpckit.model.units import parse_time
from hpckit.records import ledger
from hpckit.records.layout import Mark
from hpckit.runtime.supervisor import Exit
from tests.engine import actors
from tests.engine.flows import MAX_ROUNDS, MAX_TASKS, Model, value_of
from tests.engine.world import FOREVER, World


class FlowWorld(World):
    def __init__(self, folder, monkeypatch, nodes, jobs_submit=True, packed=False, retries=0, gpus=0):
        super().__init__(folder, monkeypatch, packed, jobs_submit=jobs_submit)
        self.nodes = {node.name: node for node in nodes}
        self.retries, self.gpus, self.rounds = retries, gpus, 2
        #: A step's version counts in its recipe. Its mood decides its values, and nothing can know of it.
        self.versions, self.moods = Counter(), Counter()
        #: The tasks that always fail, each as its step and the sum of its swept values.
        self.broken = set()
        #: The actors that are in the middle of a task.
        self.working = []

    def workflow(self):
        return hpckit.Workflow(
            "flow", {name: self._step(node) for name, node in self.nodes.items()}, directory=self.folder
        )

    def add(self, node):
        """A new step, or another definition of one."""
        self.nodes[node.name] = node

    def plan(self, **options):
        """By a user, since it asks the queue."""
        plans = []
        self.spawn(
            "user", lambda: plans.append(hpckit.plan(self.workflow(), label="x", site=self.profile, **options))
        ).run(FOREVER)
        return plans[0]

    def _names(self, node):
        if node.by is not None:
            return node.by
        inherited = self._names(self.nodes[node.each]) if node.each else ()
        return (*inherited, *node.sweep)

    def _step(self, node):
        names = self._names(node)
        used = [*names, *(f"steps.{parent}.x" for parent in node.parents), "outputs.x", "task.value"]
        keys = {"each": node.each, "max_running": node.max_running, "max_failures": node.max_failures}
        keys["group"] = self.group_of(node.name)
        if self.gpus:
            keys["resources"] = hpckit.Resources(gpus=self.gpus, time="2m")
        if node.sweep:
            keys["sweep"] = dict(node.sweep)
        for name, source in node.sweep.items():
            if isinstance(source, str):
                keys["sweep"][name], keys["max_tasks"] = f"{{{{ steps.{source}.value.items }}}}", MAX_TASKS
        if node.by is not None:
            keys["by"] = list(node.by)
        if node.when:
            keys["when"] = f"{{{{ steps.{node.when}.value.ok }}}}"
        if node.loop:
            keys["repeat"] = {"until": "done", "max": MAX_ROUNDS} if node.loop == "until" else self.rounds
            used.append("task.previous_dir")
        if node.tolerate:
            keys["tolerate"] = node.tolerate
        if node.temporary:
            keys["temporary"] = ["x"]
        if node.publish:
            keys["publish"] = {"x": "-".join([f"results/{node.name}", *(f"{{{{ {name} }}}}" for name in names)])}
        command = " ".join([f"work {self.versions[node.name]}", *(f"{{{{ {name} }}}}" for name in used)])
        return hpckit.Step(run=command, outputs={"x": "x"}, retries=self.retries, pack=self.packed, **keys)

    def _work(self, task, signals, deadline):
        self.working.append(actors.current())
        try:
            self._check_limit(task)
            return self._make(task)
        except FileNotFoundError as error:
            if not task.mark(Mark.END).exists():
                raise AssertionError("a file is gone that a task still needs") from error
            return Exit(1)
        finally:
            self.working.remove(actors.current())

    def _check_limit(self, task):
        if task.step.max_running is None:
            return
        entries = ledger.read_step(self.run, task.step.name).entries.values()
        by_token = {entry.batch.token: ledger.refresh(self.run, entry) for entry in entries}
        busy = 0
        for own in self.backend.running():
            entry = by_token.get(own.submission.token)
            if entry and own.process.poll() is None:
                busy += any(entry.end(position) is None for position in entry.batch.positions(own.job.index))
        assert busy <= task.step.max_running, "more tasks run at once than the step allows"

    def _make(self, task):
        node, params = self.nodes[task.step.name], dict(task.scope.params)
        actors.before_write()
        previous = task.lookup("task.previous_dir") if node.loop else None
        made = {
            "by": task.batch.result_id(task.position),
            "step": node.name,
            "params": params,
            "version": int(task.step.action.split()[1]),
            "read": {parent: _makers(task.lookup(f"steps.{parent}.x")) for parent in node.parents},
            "round": task.scope.round,
            "previous": previous and _makers(f"{previous}/x"),
            "value": value_of(self.moods[node.name], params, task.scope.round),
        }
        actors.before_write()
        if (node.name, sum(params.values())) in self.broken:
            return Exit(1)
        if self.failures:
            self.failures -= 1
            return Exit(1)
        Path(task.lookup("outputs.x")).write_text(json.dumps(made))
        Path(task.lookup("task.value")).write_text(json.dumps(made["value"]))
        self.written[made["by"]] = made
        return Exit(0)

    def finish(self, **options):
        """Submit, and walk away. Gives how many times each step's work was done meanwhile."""
        before = set(self.written)
        user = self.submit(**options)
        self.drain()
        assert user.code == 0
        assert self.check().finished, "the run stalls with nobody logged in"
        return Counter(made["step"] for name, made in self.written.items() if name not in before)

    def gpu_hours(self):
        """Of all that was submitted, if each job runs to its time limit."""
        requests = [own.submission.request for own in self.backend.all if own.submission.request.gpus]
        limits = (parse_time(own.value) for request in requests for own in request.directives if own.name == "time")
        return sum(request.gpus * limit for request, limit in zip(requests, limits, strict=True)) / 3600

    def result(self, step, index=0):
        """What the current result of a task holds."""
        return self.written[self.look().tasks[step][index].result.result_id]

    def output_of(self, result):
        return Path(self.run.absolute(result.workspace.folder), "x")

    def published(self, step, params):
        return self.folder / "results" / "-".join([step, *map(str, params.values())])

    def check(self):
        """Compare the run with the model, and give its state."""
        assert not self.backend.refused, "a job tried to submit"
        state = self.look()

        def outcome(step, params):
            task = next((task for task in state.tasks[step] if task.task.params == params), None)
            if task and task.result:
                return self.written[task.result.result_id]
            return "ended" if task and task.state in (State.FAILED, State.CANCELLED) else None

        # Where a step was cancelled before it had tasks, the model cannot say what follows.
        stopped = [name for name, step in state.unexpanded.items() if step.state is State.CANCELLED]
        unknown = state.plan.descendants(*stopped)
        model = Model([self.nodes[name] for name in state.plan.steps if name not in unknown], outcome)
        for name, expected in model.tasks.items():
            if name in state.unexpanded:
                self._check_unlisted(state, name, model)
                continue
            assert name not in model.unlisted, f"{name} has tasks too early"
            assert [task.task.params for task in state.tasks[name]] == [own.params for own in expected], "other tasks"
            for task, own in zip(state.tasks[name], expected, strict=True):
                self._check_task(state, name, task, own)
        return state

    def _check_unlisted(self, state, name, model):
        waiting = state.unexpanded[name]
        assert waiting.state is not State.FAILED, waiting.message
        states = {model.unlisted[name]} if name in model.unlisted else {task.state for task in model.tasks[name]}
        if waiting.state is State.SKIPPED and not waiting.is_held:
            assert states <= {"skipped"}, f"{name} is skipped for no reason"
        elif waiting.state is State.BLOCKED:
            assert states <= {"blocked"}, f"{name} is blocked too early"

    def _check_task(self, state, name, task, expected):
        where = f"{name} {expected.params} is {task.state}, and {expected.state} in the model"
        if task.state is State.SKIPPED and not task.is_held:
            assert expected.state == "skipped", f"a task is skipped for no reason: {where}"
        elif task.state is State.BLOCKED:
            assert expected.state == "blocked", f"a task is blocked too early: {where}"
        elif task.state is State.SUCCEEDED:
            assert expected.state == "succeeded", f"a task has run that should not have: {where}"
            self._check_rounds(state.plan.steps[name], expected)
            if not self.nodes[name].temporary:
                assert json.loads(self.output_of(task.result).read_text()) == expected.made
        elif task.state is State.FAILED and not task.counted:
            values = [self.written[own.result_id]["value"]["done"] for own in task.rounds]
            assert values == [False] * MAX_ROUNDS, f"a task failed for no reason: {where}: {task.note}"

    def _check_rounds(self, step, expected):
        rounds = [expected.made]
        while rounds[0]["previous"]:
            rounds.insert(0, self.written[rounds[0]["previous"]])
        for number, made in enumerate(rounds):
            assert made["version"] == int(step.action.split()[1]), "a result of another recipe is current"
            assert made["read"] == expected.read, "a result of other parents is current"
            assert (made["params"], made["round"]) == (expected.params, number), "a loop has mixed up its rounds"
        if self.nodes[step.name].loop == "until":
            verdicts = [made["value"]["done"] for made in rounds]
            assert verdicts == [False] * (len(rounds) - 1) + [True], "a loop ended in the wrong round"
        else:
            assert len(rounds) == step.rounds, "a loop ended in the wrong round"


def _makers(paths):
    if isinstance(paths, list):
        return [_makers(path) for path in paths]
    return json.loads(Path(paths).read_text())["by"]
