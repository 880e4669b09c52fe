"""Turns a workflow into the steps and tasks of a plan, checking all of it on the way."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hpckit.code import Code, CodeRequest, use_copies
from hpckit.model.errors import InputError
from hpckit.model.params import locate
from hpckit.model.resources import Resources, parse_needs
from hpckit.model.secrets import markers_in
from hpckit.model.shell import fill_command
from hpckit.model.template import as_text, fill, names_in
from hpckit.model.where import Where, parse_count, parse_flag, parse_whole
from hpckit.model.workflow import DEVICE_ORDERS, LAUNCHES, Step, Workflow, parse_checkpoint
from hpckit.planning import graph, transfers
from hpckit.planning.calls import check_call, split_call
from hpckit.planning.code import code_request
from hpckit.planning.recipes import RecipeWriter
from hpckit.planning.scope import Scope
from hpckit.planning.sweep import MAX_TASKS, check_room, expand_sweep, inherit_keys, task_keys
from hpckit.records.layout import RunDir
from hpckit.records.plan import EXPORT, RunPlan, StepPlan, TaskPlan, Variant


@dataclass(frozen=True)
class Outside:
    """The only ways in which planning learns of files."""

    table: Callable[[Path], list[dict[str, Any]]]
    stamp: Callable[[str], str]
    source: Callable[[Path, str], ast.Module | None]
    code: Callable[[CodeRequest], Code]
    #: The keys that a step's tasks have in the run so far.
    keys: Callable[[str], Collection[str]] = lambda step: ()
    #: The files that hold secrets, which no copy of the code may have.
    private: frozenset[str] = frozenset()
    #: Its tasks in the run's last plan.
    earlier: Callable[[str], Sequence[TaskPlan]] = lambda step: ()


def plan_steps(workflow: Workflow, base: RunPlan, run: RunDir, outside: Outside) -> tuple[RunPlan, list[Code]]:
    """`base` with the workflow's steps, and the code that they need copied."""
    steps: dict[str, StepPlan] = {}
    plan = replace(base, steps=steps)
    codes = []
    for name, edges in graph.order_steps(workflow, plan.params).items():
        planner = _StepPlanner(workflow, name, edges, plan, run, outside)
        steps[name], code = planner.build()
        codes.append(code)
    versions = {name: version for code in codes for name, version in code.versions.items()}
    return replace(plan, versions={**plan.versions, **versions}), codes


@contextmanager
def blame(where: Where) -> Iterator[None]:
    """Give an error that has no place this one."""
    try:
        yield
    except InputError as error:
        raise type(error)(error.cause, error.remedy, error.place or str(where)) from None


@dataclass
class _StepPlanner:
    workflow: Workflow
    name: str
    edges: graph.Edges
    plan: RunPlan
    run: RunDir
    outside: Outside

    @property
    def step(self) -> Step:
        return self.workflow.steps[self.name]

    @property
    def where(self) -> Where:
        return self.workflow.where / "steps" / self.name

    def early(self, key: str) -> Any:
        return graph.early_value(getattr(self.step, key), self.plan.params, self.where / key)

    def build(self) -> tuple[StepPlan, Code]:
        draft = self.draft()
        graph.check_names(self.workflow, self.name, [*self.plan.params, *draft.tasks[0].params])
        scopes = [Scope(self.run, self.plan, draft, index) for index in range(len(draft.tasks))]
        self.check_outputs(scopes)
        if draft.kind == "run":
            self.check_command(draft.action, scopes)
        elif transfers.is_transfer(draft):
            for scope in self.distinct([draft.action, draft.args], scopes):
                transfers.check_transfer(scope, self.where)
        for scope in self.distinct(draft.inputs, scopes) if draft.scratch else ():
            transfers.check_scratch(scope, self.where / "scratch")
        code = self.code(draft, scopes)
        variants, chosen = self.variants(scopes)
        writer = RecipeWriter(self.step, scopes[0], self.where, self.outside.stamp)
        recipe = writer.shared(code.digest, code.versions)
        shared = recipe.digest
        rows = zip(draft.tasks, scopes, chosen, strict=True)
        tasks = tuple(TaskPlan(t.key, t.params, writer.of_task(shared, scope), variant) for t, scope, variant in rows)
        planned = replace(
            draft,
            action=use_copies(draft.action, code),
            tasks=tasks,
            variants=variants,
            code=code.digest,
            code_folders={name: str(live) for name, live in code.folders.items()},
            guarded_roots=tuple(sorted(code.guarded)),
            private_files=tuple(sorted(code.private)),
            import_roots=code.import_roots,
            unseen=code.unseen,
            recipe=recipe,
            secrets=self.secrets(draft, writer.used),
        )
        return planned, code

    def draft(self) -> StepPlan:
        step, edges, steps = self.step, self.edges, self.plan.steps
        room = MAX_TASKS - sum(len(other.tasks) for other in steps.values())
        family: str | None = None
        tasks: tuple[TaskPlan, ...] = (TaskPlan("", {}),)
        if edges.each:
            family, tasks = steps[edges.each].family, steps[edges.each].tasks
            check_room(len(tasks), room, self.where / "each")
        elif step.sweep is not None:
            with blame(self.where / "sweep"):
                rows = expand_sweep(self.early("sweep"), self.table, room, self.where / "sweep")
            family, tasks = self.name, tuple(map(TaskPlan, task_keys(rows, self.outside.keys(self.name)), rows))
            earlier = self.outside.earlier(self.name)
            if earlier and isinstance(self.early("sweep"), str):
                tasks = tuple(inherit_keys(tasks, earlier, graph.names_used(step)))
        kind = next(kind for kind in ("run", "call", "stage") if getattr(step, kind) is not None)
        return StepPlan(
            name=self.name,
            kind=kind,
            action=getattr(step, kind),
            tasks=tasks,
            args=step.args,
            inputs=dict(step.inputs),  # type: ignore[arg-type]  # a checked step holds a mapping
            outputs=step.outputs,
            scratch=tuple(step.scratch),
            env=step.env,
            modules=tuple(step.modules),
            container=step.container or self.site_container(kind),
            python=step.python,
            devices=(self.where / "devices").choice(self.early("devices"), DEVICE_ORDERS),
            pack=(self.where / "pack").parse(_pack, self.early("pack")),
            checkpoint=parse_checkpoint(self.early("checkpoint"), self.where / "checkpoint"),
            reuse=self.reuse(),
            keep=(self.where / "keep").parse(_keep, self.early("keep")),
            family=family,
            parents=edges.parents,
            paired=tuple(p for p in edges.parents if family and steps[p].family == family and p not in edges.after),
        )

    def reuse(self) -> bool:
        if self.step.reuse is None:
            return self.workflow.reuse
        return (self.where / "reuse").parse(parse_flag, self.early("reuse"))

    def site_container(self, kind: str) -> str | None:
        """The profile's image is for a user's own code. Staging is hpckit's, and needs its dependencies."""
        is_ours = kind == "stage" or self.step.call == EXPORT
        return self.plan.profile.container if not is_ours and self.plan.backend != "local" else None

    def table(self, file: str) -> list[dict[str, Any]]:
        return self.outside.table(Path(locate(file, self.workflow.directory)))

    def distinct(self, template: object, scopes: Sequence[Scope]) -> Sequence[Scope]:
        """One scope for each different way in which the template is filled in."""
        varying = [
            n for n, _ in names_in(template, self.where) if n in scopes[0].step.tasks[0].params or n == "task.index"
        ]
        return (
            list({repr([scope(name) for name in varying]): scope for scope in scopes}.values())
            if varying
            else scopes[:1]
        )

    def check_outputs(self, scopes: Sequence[Scope]) -> None:
        for name, template in self.step.outputs.items():
            for scope in self.distinct(template, scopes):
                path = scope.text(template)
                if not path or os.path.isabs(path) or os.path.normpath(path).split(os.sep)[0] == "..":
                    wanted = "a path inside the task's own directory, such as result.dat"
                    raise (self.where / "outputs" / name).expected(wanted, path)

    def check_command(self, command: str, scopes: Sequence[Scope]) -> None:
        """Some places in a command cannot take every value."""
        with blame(self.where / "run"):
            for scope in self.distinct(command, scopes):
                fill_command(command, partial(_known_now, scope))

    def code(self, draft: StepPlan, scopes: Sequence[Scope]) -> Code:
        directory, where = self.workflow.directory, self.where
        listed = [
            *graph.early_value(self.workflow.code, self.plan.params, self.workflow.where / "code"),
            *self.early("code"),
        ]
        paths = [locate(as_text(path), directory) for path in listed]
        targets = (
            {scope.text(draft.action) for scope in self.distinct(draft.action, scopes)} if draft.kind == "call" else ()
        )
        modules = []
        for target in sorted(targets):
            modules.append(module := split_call(target, where / "call")[0])
            modules_load = draft.modules or self.plan.profile.modules
            own_software = draft.python or draft.container or modules_load or "PYTHONPATH" in draft.env or paths
            try:
                source = self.outside.source(directory, module)
            except ModuleNotFoundError:
                if own_software:
                    continue
                remedy = f"Put {module.replace('.', '/')}.py beside the workflow, or install its package."
                raise (where / "call").error(f"there is no module '{module}'", remedy) from None
            except InputError:
                if draft.python or draft.container or modules_load:
                    continue  # its syntax may be that of the step's own Python
                raise
            if source:
                check_call(source, target, draft.args, where)
        request = code_request(scopes, modules, paths)
        with blame(where / "code"):
            return self.outside.code(replace(request, private=self.outside.private, workflow=self.workflow.where.file))

    def variants(self, scopes: Sequence[Scope]) -> tuple[tuple[Variant, ...], list[int]]:
        step, where = self.step, self.where
        assert isinstance(step.resources, Resources)
        template = {"resources": step.resources.given(), "launch": step.launch, "retries": step.retries}
        names = [name for name, _ in names_in(template, where)]
        numbers: dict[Variant, int] = {}
        known: dict[str, int] = {}
        chosen = []
        for scope in scopes:
            partition = transfers.partition_for(scope)
            if (values := repr([partition, *map(scope, names)])) not in known:
                filled = fill(template, scope)
                needs = parse_needs(filled["resources"], where / "resources")
                variant = Variant(
                    replace(needs, partition=needs.partition or partition),
                    (where / "launch").choice(filled["launch"], LAUNCHES),
                    (where / "retries").parse(parse_whole, filled["retries"]),
                )
                if transfers.is_transfer(scope.step) and variant.launch == "ranks":
                    remedy = "Remove launch. To spread a stage over nodes, give launch: dask."
                    raise (where / "launch").error("a step that moves data cannot run as ranks", remedy)
                known[values] = numbers.setdefault(variant, len(numbers))
            chosen.append(known[values])
        return tuple(numbers), chosen

    def secrets(self, draft: StepPlan, used: Collection[str]) -> tuple[str, ...]:
        software = [draft.env, draft.modules, draft.container, draft.python]
        params = [value for name, value in self.plan.params.items() if name in used]
        swept = [task.params[name] for name in used if name in draft.tasks[0].params for task in draft.tasks]
        return markers_in([draft.action, draft.args, draft.inputs, software, params, swept])


def _known_now(scope: Scope, name: str) -> Any:
    return 0 if "." in name else scope(name)


def _keep(value: object) -> int:
    if not re.fullmatch(r"\d{1,9}", str(value)):
        raise ValueError("how many replaced results to keep, such as 0 or 3")
    return int(str(value))


def _pack(value: object) -> int | None:
    words: Mapping[str, int | None] = {"auto": None, "true": None, "false": 1, "no": 1}
    try:
        return words[str(value).lower()] if str(value).lower() in words else parse_count(value)
    except ValueError:
        raise ValueError("auto, false, or the number of tasks for each job") from None
