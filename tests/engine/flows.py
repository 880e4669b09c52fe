"""Workflows whose shape depends on data, and a model of what they should run. It uses nothing of the engine."""

from dataclasses import dataclass, field
from itertools import product

#: What a producer can give as its list, and the most tasks and rounds that a step may have.
LISTS = ([0, 1], [1, 2], [], [1])
MAX_TASKS, MAX_ROUNDS = 4, 3


@dataclass(frozen=True)
class Node:
    """A step. Every task writes the output `x`, and a value with the fields `items`, `ok` and `done`."""

    name: str
    reads: tuple = ()
    each: str | None = None
    by: tuple | None = None
    #: By name, a list or the step whose `items` are swept.
    sweep: dict = field(default_factory=dict)
    #: The step whose `ok` decides.
    when: str | None = None
    #: "until" its `done` is true, or a "fixed" number of rounds.
    loop: str | None = None
    tolerate: int = 0
    temporary: bool = False
    publish: bool = False
    max_running: int | None = None
    max_failures: int | None = None

    @property
    def parents(self):
        return tuple(dict.fromkeys(filter(None, (self.each, *self.reads))))


TWO = {"i": [0, 1]}
FLOWS = {
    "a condition with a join": (
        Node("make", sweep=TWO),
        Node("check"),
        Node("test", each="make"),
        Node("mend", each="make", when="test"),
        Node("polish", each="mend", reads=("test",)),
        Node("extra", reads=("make",), when="check"),
        Node("join", reads=("polish",), publish=True),
    ),
    "a fan-out in a condition": (
        Node("check"),
        Node("pick"),
        Node("fan", sweep={"k": "pick"}, when="check", max_running=1),
        Node("gather", reads=("fan",)),
    ),
    "a condition in a fan-out": (
        Node("pick"),
        Node("check"),
        Node("fan", sweep={"k": "pick"}),
        Node("side", each="fan", when="check"),
        Node("use", each="fan", reads=("side",), when="fan"),
        Node("gather", reads=("use",)),
    ),
    "a loop in a fan-out": (
        Node("pick"),
        Node("loop", sweep={"k": "pick"}, loop="until"),
        Node("gather", reads=("loop",), tolerate=1, publish=True),
    ),
    "a fan-out after a loop": (
        Node("make", sweep=TWO),
        Node("loop", each="make", loop="until", max_running=1),
        Node("fan", each="loop", sweep={"k": "loop"}),
        Node("group", each="fan", by=("i",)),
    ),
    "tolerated failures": (
        Node("make", sweep={"i": [0, 1], "j": [0, 1]}, max_running=2, max_failures=2),
        Node("check"),
        Node("mend", each="make", when="check"),
        Node("group", each="mend", by=("i",), tolerate=1, publish=True),
    ),
    "temporary outputs": (
        Node("make", sweep=TWO, temporary=True),
        Node("loop", each="make", loop="fixed", temporary=True),
        Node("show", each="make", publish=True),
        Node("gather", reads=("loop",)),
    ),
    "late readers of a temporary output": (
        Node("make", temporary=True),
        Node("pick"),
        Node("fan", sweep={"k": "pick"}, reads=("make",), temporary=True),
        Node("extra", reads=("fan",), when="pick"),
    ),
}


def value_of(mood, params, round_number):
    number = mood + sum(params.values())
    return {"items": LISTS[number % 4], "ok": number % 3 != 1, "done": round_number >= number % 4}


@dataclass
class Expected:
    """`state` is succeeded, skipped, blocked, ended (failed or cancelled), ready, waiting, or open if it may be skipped."""

    params: dict
    state: str = "open"
    #: By parent, who made what it is to read: a name, or a list of them.
    read: dict | None = None
    made: dict | None = None


DEAD = ("blocked", "ended")


class Model:
    """Works out, step by step, which tasks there are and what each must read.

    `outcome(step, params)` gives what the task's current result holds, "ended", or None.
    """

    def __init__(self, nodes, outcome):
        self.names, self.tasks, self.unlisted = {}, {}, {}
        for node in nodes:
            inherited = self.names.get(node.each, ()) if node.by is None else node.by
            self.names[node.name] = (*inherited, *node.sweep)
            self.tasks[node.name] = []
            obstacle = self._obstacle(node)
            if obstacle:
                self.unlisted[node.name] = obstacle
                continue
            for params in self._rows(node):
                self.tasks[node.name].append(self._task(node, params, outcome(node.name, params)))

    def _obstacle(self, node):
        """Why the step has no list of tasks. One that is skipped may have a list all the same."""
        sources = [source for source in node.sweep.values() if isinstance(source, str)]
        if not sources and node.each not in self.unlisted:
            return None
        found = [self._find(node, source, {})[0] for source in sources]
        if node.each in self.unlisted:
            found.append(self.unlisted[node.each])
        if node.when and not self.names[node.when]:
            found.append(self._verdict(node, {}))
        state = _combine(found)
        return None if state == "ready" else state

    def _rows(self, node):
        rows = [task.params for task in self.tasks[node.each]] if node.each else [{}]
        if node.by is not None:
            groups = dict.fromkeys(tuple(row[name] for name in node.by) for row in rows)
            rows = [dict(zip(node.by, group, strict=True)) for group in groups]
        for row in rows:
            lists = [self._items(node, source, row) for source in node.sweep.values()]
            for values in product(*lists):
                yield {**row, **dict(zip(node.sweep, values, strict=True))}

    def _items(self, node, source, row):
        if not isinstance(source, str):
            return source
        return self._find(node, source, row)[2][0].made["value"]["items"]

    def _task(self, node, params, outcome):
        found = {parent: self._find(node, parent, params) for parent in node.parents}
        states = [own[0] for own in found.values()]
        if node.when:
            states.append(self._verdict(node, params))
        task = Expected(params, _combine(states))
        if task.state == "ready":
            task.read = {}
            for parent, (_, is_single, tasks) in found.items():
                makers = [own.made["by"] for own in tasks]
                task.read[parent] = makers[0] if is_single else makers
        if outcome == "ended" and task.state != "skipped":
            task.state = "ended"
        elif outcome and task.state == "ready":
            task.state, task.made = "succeeded", outcome
        return task

    def _verdict(self, node, params):
        state, _, tasks = self._find(node, node.when, params)
        if state == "ready" and not tasks[0].made["value"]["ok"]:
            return "skipped"
        return "open" if state == "waiting" else state

    def _find(self, node, parent, params):
        """What a reference means for a task, whether it is to a single task, and the tasks that it gives."""
        is_single = set(self.names[parent]) <= set(params) and node.by is None
        if parent in self.unlisted:
            state = self.unlisted[parent]
            if not is_single:
                state = {"skipped": "ready", "open": "waiting"}.get(state, state)
            return state, is_single, []
        tasks = [task for task in self.tasks[parent] if all(params.get(n, v) == v for n, v in task.params.items())]
        tasks = [task for task in tasks if task.state != "skipped"]
        if is_single and not tasks:
            return "skipped", True, []
        if is_single and tasks[0].state == "open":
            return "open", True, []
        dead = sum(task.state in DEAD for task in tasks)
        if dead and (is_single or dead == len(tasks) or dead > node.tolerate):
            return "blocked", is_single, []
        good = [task for task in tasks if task.state == "succeeded"]
        return "ready" if len(good) + dead == len(tasks) else "waiting", is_single, good


def _combine(states):
    return next((state for state in ("skipped", "open", "blocked", "waiting") if state in states), "ready")
