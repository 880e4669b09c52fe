"""Describes a step to `hpckit.code`, which knows nothing of tasks and their placeholders."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hpckit.code import Code, CodeRequest, use_copies
from hpckit.model.params import locate
from hpckit.model.template import Placeholder, split
from hpckit.planning import transfers
from hpckit.planning.checks import Sample
from hpckit.planning.scope import Scope
from hpckit.planning.written import head_of
from hpckit.records.plan import RunPlan, StepPlan

#: So many of a step's tasks are searched for files that they read by name.
SAMPLED_TASKS = 10
#: Stands between the commands of a step and of its services, which are searched as one script.
_SEPARATOR = "\n# the next command\n"
_OUTPUT_ARG = re.compile(r"(out|log|save|dest|result).*")


def code_request(sample: Sample, modules: Sequence[str], paths: Sequence[str]) -> CodeRequest:
    """`modules` are those that the step calls, and `paths` are under `code`."""
    plan, step = sample.plan, sample.step
    directory = Path(plan.directory_of(step))
    if transfers.is_transfer(step):
        return CodeRequest(directory, modules=modules, paths=paths)
    sampled = [sample.scope(index) for index in range(min(len(step.tasks), SAMPLED_TASKS))]
    values = cache(partial(_texts, sample, None))
    python = next(iter(values(step.python or "")), None)
    if python and os.sep in python:
        python = locate(python, directory)
    python_path = None
    if "PYTHONPATH" in step.env:
        python_path = os.pathsep.join(values(step.env["PYTHONPATH"]))
    return CodeRequest(
        directory,
        command=_SEPARATOR.join(_commands(step)),
        modules=modules,
        args=list(_read_args([step.args, step.env])),
        paths=paths,
        inputs=[path for scope in sampled for path in _inputs(scope)],
        python_path=python_path,
        python=python or None,
        earlier_commands=_earlier_commands(plan, step),
        values=values,
        samples=cache(partial(_texts, sample, sampled)),
    )


def _commands(step: StepPlan) -> list[str]:
    return [*(service.run for service in step.services.values()), step.action if step.kind == "run" else ""]


def with_copies(step: StepPlan, code: Code) -> StepPlan:
    """The step with each script that it or a service runs replaced by the copy."""
    *served, own = use_copies(_SEPARATOR.join(_commands(step)), code).split(_SEPARATOR, len(step.services))
    services = {name: replace(step.services[name], run=run) for name, run in zip(step.services, served, strict=True)}
    return replace(step, action=own if step.kind == "run" else step.action, services=services)


def identity(code: Code, workflow: str) -> str | None:
    """The digest that counts in a recipe. A workflow's own `.py` counts without its comments and its `workflow`."""
    name = os.path.basename(workflow)
    if not name.endswith(".py") or name not in code.files:
        return code.digest
    module = ast.parse(code.files[name])
    rest = [statement for statement in module.body if not _assigns_workflow(statement)]
    functions = (node for node in rest if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef))
    if any(isinstance(node, ast.Name) and node.id == "workflow" for own in functions for node in ast.walk(own)):
        return code.digest
    return replace(code, files={**code.files, name: "\n".join(map(ast.unparse, rest)).encode()}).digest


def _assigns_workflow(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name("workflow")]) | ast.AnnAssign(target=ast.Name("workflow")):
            return True
    return False


def _texts(sample: Sample, scopes: Sequence[Scope] | None, template: str) -> list[str]:
    """The different texts of a template in these tasks, or in all. None are given if it depends on the run."""
    try:
        names = [part.name for part in split(template) if isinstance(part, Placeholder)]
    except ValueError:
        return []
    step = sample.step
    known = {*step.tasks.names, *sample.plan.params}
    of_task = {*(f"inputs.{name}" for name in step.inputs if name not in step.templates), "task.index", "task.code"}
    if not all(head_of(name) in known or name in of_task for name in names) or not sample.is_known(template):
        return []
    return list(dict.fromkeys(scope.text(template) for scope in scopes or sample.combinations(template)))


def _inputs(scope: Scope) -> list[str]:
    swept = [scope.params[name] for name in scope.step.tasks.files]
    return transfers.locations([swept, [scope.input(name) for name in scope.step.inputs]])


def _read_args(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if not _OUTPUT_ARG.fullmatch(str(key)):
                yield from _read_args(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _read_args(item)


def _earlier_commands(plan: RunPlan, step: StepPlan) -> list[str]:
    """Those of the steps that this one waits for, directly or not."""
    earlier: dict[str, StepPlan] = {}
    pending = list(step.parents)
    while pending:
        name = pending.pop()
        if name not in earlier:
            earlier[name] = plan.steps[name]
            pending += earlier[name].parents
    return [other.action for other in earlier.values() if other.kind == "run"]
