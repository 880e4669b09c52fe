"""Turns a workflow into the steps and tasks of a plan, checking all of it on the way."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.code import Code, CodeRequest
from hpckit.model.defaults import EXPORT
from hpckit.model.errors import InputError
from hpckit.model.flow import parse_repetition, parse_tolerance
from hpckit.model.numbers import spellings_of
from hpckit.model.params import locate
from hpckit.model.secrets import markers_in
from hpckit.model.services import parse_service
from hpckit.model.table import Table
from hpckit.model.template import Placeholder, as_text, split
from hpckit.model.where import Where, parse_count, parse_flag, parse_whole
from hpckit.model.workflow import DEVICE_ORDERS, WORKDIRS, Step, Workflow, parse_checkpoint
from hpckit.planning import checks, graph, recipes, training
from hpckit.planning.calls import check_call, split_call
from hpckit.planning.checks import Sample
from hpckit.planning.code import code_request, identity, with_copies
from hpckit.planning.dask import check_dask_packages
from hpckit.planning.fanout import FanOut, sample_of
from hpckit.planning.groups import parse_group
from hpckit.planning.sweep import SweepReader, check_room
from hpckit.planning.variants import plan_variants
from hpckit.planning.workers import check_warm, folds
from hpckit.planning.written import Written, early_value, head_of
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.tasks import MAX_FOLDED_TASKS, MAX_TASKS, NO_TASKS, TaskSet


@dataclass(frozen=True)
class Outside:
    """The ways in which planning learns of files, apart from matching a pattern."""

    table: Callable[[Path, Collection[str]], Table]
    text: Callable[[Path], str]
    stamp: Callable[[str], str]
    source: Callable[[Path, str], ast.Module | None]
    code: Callable[[CodeRequest], Code]
    #: The keys that a step's tasks have in the run so far, given how many it has now.
    keys: Callable[[str, int], Collection[str]] = lambda step, size: ()
    #: The files that hold secrets, which no copy of the code may have.
    private: frozenset[str] = frozenset()
    #: Its tasks in the run's last plan.
    earlier: Callable[[str], TaskSet | None] = lambda step: None


@dataclass(frozen=True)
class Planned:
    plan: RunPlan
    written: Mapping[str, Written]
    #: For each step, the code that it needs copied.
    codes: list[Code]
    #: The templates that were read, and the patterns that were swept.
    inputs: list[str]


def plan_steps(workflow: Workflow, base: RunPlan, run: RunDir, outside: Outside) -> Planned:
    """`base` with the workflow's steps."""
    written = {name: _written(workflow, name, base.params, outside) for name in workflow.steps}
    order = graph.order_steps(written, base.params)
    steps: dict[str, StepPlan] = {}
    plan = replace(base, steps=steps)
    codes, room = [], MAX_TASKS
    inputs = [path for own in written.values() for path, _ in own.templates.values()]
    for name, links in order.items():
        used = _used_below(name, written, order)
        reader = SweepReader(name, written[name].directory, used, outside.table)
        may_fold = not written[name].step.outputs and not any(name in other.upstream for other in order.values())
        fan_out = FanOut(written[name], links, plan, reader, MAX_FOLDED_TASKS if may_fold else room)
        step, code = _StepPlanner(workflow, fan_out, used, run, outside).build()
        steps[name] = step
        codes.append(code)
        inputs += reader.patterns
        if not (may_fold and step.folds):
            size = step.late.bound if step.late else len(step.tasks)
            check_room(size, room, written[name].where / ("max_tasks" if step.late else "sweep"))
            room -= size
    final = {name: replace(step, tasks=NO_TASKS) if step.late else step for name, step in steps.items()}
    versions = {name: version for code in codes for name, version in code.versions.items()}
    return Planned(replace(plan, steps=final, versions={**plan.versions, **versions}), written, codes, inputs)


def _written(workflow: Workflow, name: str, params: Mapping[str, Any], outside: Outside) -> Written:
    step, where, directory = workflow.steps[name], workflow.where_of(name), workflow.directory_of(name)
    assert isinstance(step.inputs, Mapping)
    inputs, templates = dict(step.inputs), {}
    for key, value in step.inputs.items():
        if isinstance(value, Mapping):
            at = where / "inputs" / key / "template"
            path = locate(as_text(early_value(value["template"], params, at)), directory)
            with at.blame():
                templates[key] = (path, workflow.template_of(name, outside.text(Path(path))))
            inputs[key] = os.path.basename(path)
    return Written(name, replace(step, inputs=inputs), where, directory, templates)


def _used_below(name: str, written: Mapping[str, Written], order: Mapping[str, graph.Links]) -> set[str]:
    """The names that a step uses, or one that inherits its sweep. With "params", one that is given them all."""
    heirs, used = {name}, set(written[name].heads)
    for other, links in order.items() if written[name].step.sweep is not None else ():
        if links.each in heirs:
            heirs.add(other)
            used |= {*written[other].heads, *(written[other].step.by or ())}
        if any(own.startswith(f"steps.{heir}.params") for own in written[other].named for heir in heirs):
            used.add("params")
    return used


@dataclass
class _StepPlanner:
    workflow: Workflow
    fan_out: FanOut
    used_below: set[str]
    run: RunDir
    outside: Outside

    @property
    def written(self) -> Written:
        return self.fan_out.written

    @property
    def plan(self) -> RunPlan:
        return self.fan_out.plan

    @property
    def step(self) -> Step:
        return self.written.step

    @property
    def where(self) -> Where:
        return self.written.where

    def early(self, key: str) -> Any:
        return self.written.early(key, self.plan.params)

    def build(self) -> tuple[StepPlan, Code]:
        draft = self.draft()
        graph.check_names(self.written, [*self.plan.params, *draft.tasks.names])
        sample = Sample(self.run, self.plan, replace(draft, tasks=sample_of(draft.tasks)), self.where)
        checks.check_outputs_named(draft, self.where)
        checks.check_values(sample)
        checks.check_length(sample)
        checks.check_late_targets(sample)
        self.check_templates(sample)
        training.check_conda(sample)
        code = self.code(sample)
        variants, chosen = plan_variants(self.written, sample)
        recipe = recipes.shared_recipe(self.written, sample.scope(0), identity(code, self.where.file), code.versions)
        tasks, sample = draft.tasks, replace(sample, step=replace(sample.step, recipe=recipe))
        if draft.late or not len(tasks):
            recipes.stamp_known_inputs(sample, self.outside.stamp)
        else:
            tasks = recipes.with_recipes(sample, self.written.used, self.outside.stamp)
            tasks = replace(tasks, variants=chosen).with_filing(self.outside.keys(draft.name, len(tasks)))
        planned = replace(
            with_copies(draft, code),
            tasks=tasks,
            variants=variants,
            code=code.digest,
            code_folders={name: str(live) for name, live in code.folders.items()},
            guarded_roots=tuple(sorted(code.guarded)),
            private_files=tuple(sorted(code.private)),
            import_roots=code.import_roots,
            unseen=code.unseen,
            recipe=recipe,
            secrets=self.secrets(draft),
        )
        check_warm(planned, self.written)
        check_dask_packages(planned, self.plan, self.where)
        training.check_launch(planned, self.where)
        notes = dict.fromkeys([*self.notes(draft), *training.notes_on_training(planned, code)])
        return replace(planned, notes=tuple(notes), folds=folds(planned, self.plan)), code

    def draft(self) -> StepPlan:
        step, fan_out, where = self.step, self.fan_out, self.where
        late = None
        if fan_out.is_late:
            late, tasks = fan_out.late()
        else:
            # A row keeps its key through an edit of a column only if nothing is given that column.
            tasks = fan_out.tasks(None if "params" in self.used_below else self.outside.earlier(self.written.name))
        kind = next(kind for kind in ("run", "call", "stage") if getattr(step, kind) is not None)
        draft = StepPlan(
            name=self.written.name,
            kind=kind,
            action=getattr(step, kind),
            tasks=tasks,
            args=step.args,
            spellings=spellings_of(step.args),
            inputs=dict(step.inputs),  # type: ignore[arg-type]  # a checked step holds a mapping
            outputs=step.outputs,
            scratch=tuple(step.scratch),
            env=step.env,
            modules=tuple(step.modules),
            container=step.container or self.site_container(kind),
            python=step.python,
            conda=step.conda,
            services={name: parse_service(keys, where / "services" / name) for name, keys in step.services.items()},
            stall=(where / "stall").parse(training.parse_stall, self.early("stall")),
            restarts=(where / "restarts").parse(parse_whole, self.early("restarts")),
            devices=(where / "devices").choice(self.early("devices"), DEVICE_ORDERS),
            pack=(where / "pack").parse(_pack, self.early("pack")),
            checkpoint=parse_checkpoint(self.early("checkpoint"), where / "checkpoint"),
            reuse=self.reuse(),
            keep=(where / "keep").parse(_keep, self.early("keep")),
            family=fan_out.family,
            edges=fan_out.edges(),
            conditions=tuple(map(fan_out.edge, fan_out.links.conditions)),
            reads=fan_out.links.reads,
            late=late,
            when=self.when(),
            tolerate=(where / "tolerate").parse(parse_tolerance, self.early("tolerate")),
            repeat=parse_repetition(self.early("repeat"), where / "repeat"),
            warm=(where / "warm").parse(parse_flag, self.early("warm")),
            max_running=self.limit("max_running"),
            max_failures=self.limit("max_failures"),
            group=(where / "group").parse(parse_group, self.early("group")),
            directory=None if self.written.directory == self.workflow.directory else str(self.written.directory),
            in_task_folder=(where / "workdir").choice(self.early("workdir"), WORKDIRS) == "task",
            templates={name: text for name, (_, text) in self.written.templates.items()},
            writes_value="task.value" in self.written.named,
            temporary=tuple(step.temporary),
            publish=step.publish,
        )
        if draft.repeat and draft.repeat.until and not self.written.has_value:
            remedy = "Let its command write JSON to {{ task.value }}."
            raise (where / "repeat" / "until").error("the step has no value to look in", remedy)
        return draft

    def when(self) -> bool | str:
        when, where = self.step.when, self.where / "when"
        if when is None:
            return True
        parts = where.parse(split, when) if isinstance(when, str) else ()
        if not any(isinstance(part, Placeholder) for part in parts):
            return where.parse(parse_flag, when)
        if len(parts) > 1 or any(isinstance(part, Placeholder) and part.filter for part in parts):
            remedy = "Give one placeholder, such as {{ steps.check.value.ok }}, and let that step do the logic."
            raise where.error("a condition holds no logic", remedy)
        return str(when)

    def limit(self, key: str) -> int | None:
        value = self.early(key)
        return None if value is None else (self.where / key).parse(parse_count, value)

    def check_templates(self, sample: Sample) -> None:
        for name, at in self.written.placeholders(["templates"]):
            if head_of(name) not in (*self.plan.params, *sample.step.tasks.names):
                continue
            if any(markers_in(scope(name)) for scope in sample.values(f"{{{{ {name} }}}}")):
                raise at.error(f"{{{{ {name} }}}} is a secret, and the filled copy is kept", "Pass it under env.")

    def unused(self, draft: StepPlan) -> list[str]:
        """The names that the step itself sweeps over several values, and that nothing uses. A range only counts."""
        if self.written.shares_a_sweep:
            return []  # another step of its file may use them
        inherited = self.fan_out.parent.tasks.names if self.fan_out.parent else ()
        several = [name for axis in draft.tasks.axes if len(axis.rows) > 1 for name in axis.names]
        return [name for name in draft.tasks.names if name in several and name not in (*inherited, *self.used_below)]

    def unnamed_outputs(self, draft: StepPlan) -> list[str]:
        """Those of a command that is given no path of its task's folder."""
        is_told = any(name == "task.dir" or head_of(name) == "outputs" for name in self.written.named)
        if draft.kind != "run" or draft.in_task_folder or is_told or "HPCKIT_TASK_DIR" in draft.action:
            return []
        return list(draft.outputs.values())

    def notes(self, draft: StepPlan) -> list[str]:
        notes, unused = list(self.fan_out.reader.notes), self.unused(draft)
        if unused and "params" not in self.used_below:
            notes.append(f"nothing uses the swept {', '.join(unused[:5])}, which only labels the tasks")
        if not len(draft.tasks) and not notes:
            notes.append("its sweep is empty, so it has no tasks")
        edges = (*draft.edges, *draft.conditions, *(draft.late.sources if draft.late else ()))
        if draft.tolerate and not any(self.plan.steps[edge.parent].tasks.axes for edge in edges):
            notes.append("it gathers nothing, so its `tolerate` does nothing; give that to the step that gathers it")
        if draft.appends and not draft.args.get("destination"):
            notes.append("its store grows within this run only; one that outlasts runs needs `destination` in args")
        unnamed = self.unnamed_outputs(draft)
        if unnamed:
            notes.append(f"nothing tells it where to write {unnamed[0]}; `workdir: task` starts it in that folder")
        if draft.late and draft.late.sources and not draft.late.is_stated:
            notes.append(f"it is costed at {draft.late.bound:,} tasks, and fails with more; `max_tasks` sets that")
        return notes

    def reuse(self) -> bool:
        if self.step.reuse is None:
            return self.workflow.reuse
        return (self.where / "reuse").parse(parse_flag, self.early("reuse"))

    def site_container(self, kind: str) -> str | None:
        """The profile's image is for a user's own code. Staging is hpckit's, and needs its dependencies."""
        is_ours = kind == "stage" or self.step.call == EXPORT
        return self.plan.profile.container if not is_ours and self.plan.backend != "local" else None

    def code(self, sample: Sample) -> Code:
        draft, directory, where = sample.step, self.written.directory, self.where
        shared = early_value(self.workflow.code, self.plan.params, self.workflow.where / "code")
        paths = [locate(as_text(path), self.workflow.directory) for path in shared]
        paths += [locate(as_text(path), directory) for path in self.early("code")]
        targets: set[str] = set()
        if draft.kind == "call" and sample.is_known(draft.action):
            targets = {scope.text(draft.action) for scope in sample.combinations(draft.action)}
        elif draft.kind == "call" and draft.late:
            raise (where / "call").error("the function must be known at the plan", "Choose it inside one function.")
        modules = []
        for target in sorted(targets):
            modules.append(module := split_call(target, where / "call")[0])
            modules_load = draft.modules or self.plan.profile.modules
            own_software = draft.has_own_interpreter or modules_load or "PYTHONPATH" in draft.env or paths
            try:
                source = self.outside.source(directory, module)
            except ModuleNotFoundError:
                if own_software:
                    continue
                remedy = f"Put {module.replace('.', '/')}.py beside the workflow, or install its package."
                raise (where / "call").error(f"there is no module '{module}'", remedy) from None
            except InputError:
                if draft.has_own_interpreter or modules_load:
                    continue  # its syntax may be that of the step's own Python
                raise
            if source:
                check_call(source, target, draft.args, self.unused(draft), where)
        request = code_request(sample, modules, paths)
        request = replace(request, inputs=[*request.inputs, *(path for path, _ in self.written.templates.values())])
        with (where / "code").blame():
            return self.outside.code(replace(request, private=self.outside.private, workflow=self.workflow.where.file))

    def secrets(self, draft: StepPlan) -> tuple[str, ...]:
        used = {head_of(name) for name in self.written.used}
        software = [draft.env, draft.modules, draft.container, draft.python, draft.conda, self.step.services]
        values = [value for name, value in self.plan.params.items() if name in used]
        for axis in draft.tasks.axes:
            columns = [column for column, name in enumerate(axis.names) if name in used]
            values += [row[column] for column in columns for row in axis.rows]
        return markers_in([draft.action, draft.args, draft.inputs, software, values])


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
