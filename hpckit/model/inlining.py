"""Turns the steps of a used workflow into steps of the workflow that uses it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.model.binding import Bindings, Use, bind, path_from
from hpckit.model.errors import suggest
from hpckit.model.origin import Used, redirected
from hpckit.model.resources import Resources
from hpckit.model.rewriting import Rewriter, refuse_capture
from hpckit.model.swept import Swept, swept_by
from hpckit.model.template import as_text, fill, names_in
from hpckit.model.where import Keys, Where

if TYPE_CHECKING:
    from hpckit.model.workflow import Step, Workflow

#: The only defaults that reach into a used workflow. They say who pays, which that workflow cannot know.
_BILLING = ("account", "qos")
#: Keys that are filled in once for the step, where a swept name does not hide a param.
_ONCE = (
    *("sweep", "code", "devices", "pack", "checkpoint", "reuse", "keep"),
    *("tolerate", "max_tasks", "max_running", "max_failures", "workdir", "warm", "group", "stall", "restarts"),
)
#: Keys that stay text even if they are one placeholder.
_TEXTS = ("call", "container", "python", "conda", "version")


def inline(use: Use, inner: Workflow, outer: Workflow, producer: Callable[[str], str]) -> dict[str, Step]:
    """The inner steps by their new names. `producer` gives the step of `outer` that a placeholder refers to."""
    bindings = bind(use, inner)
    assert isinstance(outer.defaults, Mapping)
    resources = outer.defaults.get("resources") or {}
    billing = {key: resources[key] for key in _BILLING if key in resources}
    steps = {}
    for name in inner.steps:
        inliner = _Inliner(use, inner, name, bindings)
        inliner.rewrite(producer)
        inliner.add_billing(billing, outer.where / "defaults" / "resources")
        inliner.add_sweep()
        inliner.add_order()
        steps[f"{use.name}.{name}"] = inliner.finish()
    return steps


def step_named(reference: str, steps: Mapping[str, Step]) -> str | None:
    """The step that a placeholder such as `steps.fit.train.model` refers to."""
    words = reference.split(".")[1:]
    names = (".".join(words[:count]) for count in range(len(words), 0, -1))
    return next((name for name in names if name in steps), None)


@dataclass
class _Inliner:
    """For the step `name` of `inner`."""

    use: Use
    inner: Workflow
    name: str
    bindings: Bindings

    def __post_init__(self) -> None:
        self.step = self.inner.steps[self.name]
        self.where = self.inner.where_of(self.name)
        self.directory = self.inner.directory_of(self.name)
        self.swept = self.swept_of(self.name)
        self.rewriter = Rewriter(self.use.name, self.bindings.values, self.swept)
        self.keys: dict[str, Any] = {item.name: getattr(self.step, item.name) for item in fields(self.step)}
        #: The places of the keys that come from the using workflow.
        self.elsewhere: dict[Keys, Where] = {}

    def find(self, name: str) -> tuple[Step, Path] | None:
        if name not in self.inner.steps:
            return None
        return self.inner.steps[name], self.inner.directory_of(name)

    def swept_of(self, name: str) -> Swept:
        return swept_by(self.inner.steps[name], self.inner.directory_of(name), self.find, self.bindings.settled)

    def rewrite(self, producer: Callable[[str], str]) -> None:
        """Give every key the meaning that it had in its own workflow."""
        step, keys, where = self.step, self.keys, self.where
        assert isinstance(step.resources, Resources)
        keys["resources"] = step.resources.given()
        inputs = self.rewriter.value(step.inputs, where / "inputs")
        # An input is an outside file. One that `with` made another step's output becomes a reference to that.
        outputs = {name: path for name, path in inputs.items() if self.became_reference(name, path)}
        self.rewriter = replace(self.rewriter, inputs=outputs, services=tuple(step.services))
        once = replace(self.rewriter, per_task=False)
        for key, value in keys.items():
            if key in ("each", "after", "inputs", "services") or value is None:
                continue
            if key == "run" or key in _TEXTS:
                keys[key] = self.rewriter.text(value, where / key, is_command=key == "run")
            elif key in _ONCE:
                keys[key] = once.value(value, where / key)
            else:
                keys[key] = self.rewriter.value(value, where / key)
        keys["env"] = {name: self.rewriter.text(text, where / "env" / name) for name, text in step.env.items()}
        keys["services"] = {
            name: {key: self.rewriter.text(text, where / "services" / name / key, True) for key, text in own.items()}
            for name, own in step.services.items()
        }
        keys["inputs"] = {name: path for name, path in inputs.items() if name not in outputs}
        keys["scratch"] = [name for path in step.scratch for name in self.scratch_names(path)]
        keys["after"] = self.step_names(step.after, where / "after")
        if step.each is not None:
            keys["each"] = " ".join(self.step_names(step.each, where / "each"))
        # The command may never mention such an input, and the step must still wait for it.
        keys["after"] += [producer(name) for name in _references(outputs)]

        shared_code = once.value(self.inner.code, self.inner.where / "code")
        shared_code = [path_from(path, self.inner.directory, self.directory) for path in _flat(shared_code)]
        keys["code"] = [*_flat(keys["code"]), *shared_code]
        keys["modules"] = list(_flat(keys["modules"]))
        if step.reuse is None and self.inner.reuse:
            keys["reuse"] = True

    def became_reference(self, name: str, path: object) -> bool:
        assert isinstance(self.step.inputs, Mapping)
        return not isinstance(path, Mapping) and bool(_references(path)) and not _references(self.step.inputs[name])

    def scratch_names(self, name: str) -> list[str]:
        section, _, rest = name.partition(".")
        if section == "steps":
            return [f"steps.{self.use.name}.{rest}"]
        if section == "inputs" and rest in self.rewriter.inputs:
            return _references(self.rewriter.inputs[rest])
        return [name]

    def step_names(self, value: object, where: Where) -> list[str]:
        """The new names of the steps under `each` or `after`."""
        settled = self.bindings.settled
        for name, at in names_in(value, where):
            if name not in settled:
                remedy = "Name the step, or give that param a plain value under `with`."
                raise at.error(f"{{{{ {name} }}}} is not known when the workflow is used", remedy)
        names = as_text(fill(value, lambda name: settled[name].default)).split()
        for name in names:
            if not any(other == name or other.startswith(f"{name}.") for other in self.inner.steps):
                raise where.error(f"there is no step '{name}'", suggest(name, self.inner.steps))
        return [f"{self.use.name}.{name}" for name in names]

    def add_billing(self, billing: Mapping[str, Any], where: Where) -> None:
        for key, value in billing.items():
            if key not in self.keys["resources"]:
                self.keys["resources"][key] = value
                self.elsewhere["resources", key] = where / key

    def add_sweep(self) -> None:
        """Repeat the step for each task that the `use` step would have."""
        outer, where = self.use.step, self.use.where
        if outer.sweep is None and outer.each is None:
            return
        for name in self.swept.names:
            if name in self.use.swept.names:
                cause = f"'{name}' is swept both here and by the step '{self.name}' of {self.inner.name}"
                raise where.error(cause, "Rename one of the two.")
        if self.step.each is not None:
            self.keep_groups_apart()
            return
        for key in ("each", "by"):
            if getattr(outer, key) is not None:
                self.take(key, getattr(outer, key))
        if outer.sweep is None:
            return
        sweep = _sweep_from(outer.sweep, self.use.directory, self.directory)
        if self.step.sweep is None:
            self.take("sweep", sweep)
        elif isinstance(sweep, Mapping) and isinstance(self.step.sweep, Mapping):
            self.keys["sweep"] = {**sweep, **self.keys["sweep"]}
            self.elsewhere |= {("sweep", name): where / "sweep" / name for name in sweep}
        else:
            cause = f"the step '{self.name}' of {self.inner.name} has a sweep too, and a table cannot be joined to one"
            raise (where / "sweep").error(cause, "Move this sweep to an earlier step, and name that one with `each`.")

    def keep_groups_apart(self) -> None:
        """A step with `each` has the outer names from the step that it follows, unless its `by` drops them."""
        if self.step.by is None:
            return
        if not self.use.swept.complete:
            cause = f"the step '{self.name}' of {self.inner.name} has `by`, which needs the names that are swept here"
            raise self.use.where.error(cause, "Sweep names with their values, or a table that exists already.")
        self.keys["by"] = [*self.use.swept.names, *self.step.by]

    def add_order(self) -> None:
        outer = self.use.step
        if outer.after and not self.keys["after"]:
            self.take("after", list(outer.after))
        else:
            self.keys["after"] += outer.after
        if outer.when is None:
            return
        if self.step.when is None:
            refuse_capture(outer.when, self.swept.names, self.use.where / "when")
            self.take("when", outer.when)
        elif not self.is_skipped_with_another():
            cause = f"the step '{self.name}' of {self.inner.name} has a `when` of its own"
            raise (self.use.where / "when").error(cause, "Pass the condition to that step as a param, under `with`.")

    def is_skipped_with_another(self) -> bool:
        """Whether each of its tasks needs one task of another inner step, and so is skipped when that one is."""
        if self.step.each is not None and self.step.by is None:
            return True
        step = self.step
        parents = [step_named(name, self.inner.steps) for name in _references([step.when, step.run, step.args])]
        return any(self.swept_of(parent) == Swept() for parent in parents if parent)

    def take(self, key: str, value: object) -> None:
        self.keys[key] = value
        self.elsewhere[(key,)] = self.use.where / key

    def finish(self) -> Step:
        earlier = self.step.origin
        rewrites = earlier.rewrites if isinstance(earlier, Used) else ()
        origin = Used(
            where=redirected(self.where, self.elsewhere),
            directory=self.directory,
            params=self.bindings.params,
            rewrites=(*rewrites, partial(self.rewriter.template, where=self.where / "inputs")),
            is_swept=bool(self.use.step.sweep or self.use.step.each)
            or (isinstance(earlier, Used) and earlier.is_swept),
        )
        return replace(self.step, **self.keys, _origin=origin)


def _references(value: object) -> list[str]:
    return [name for name, _ in names_in(value, Where()) if name.startswith("steps.")]


def _flat(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list):
            yield from _flat(value)
        else:
            yield value


def _sweep_from(sweep: Any, directory: Path, start: Path) -> Any:
    """A sweep whose table or patterns are relative to `directory`, for a step in `start`."""
    if isinstance(sweep, str):
        return path_from(sweep, directory, start)
    if not isinstance(sweep, Mapping):
        return sweep
    axes = dict(sweep)
    for name, axis in sweep.items():
        if isinstance(axis, Mapping) and isinstance(axis.get("glob"), str):
            axes[name] = {**axis, "glob": path_from(axis["glob"], directory, start)}
    return axes
