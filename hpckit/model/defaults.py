"""Fills in a step's keys from its workflow's `defaults`. Keys are spelled as in a file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import reduce
from operator import truediv
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.origin import redirected
from hpckit.model.where import Keys, Where

#: A step has exactly one of these.
KINDS = ("run", "call", "stage", "use")
#: All that a step with `use` may have.
USE_KEYS = ("use", "with", "after", "when", "sweep", "each", "by")

#: The `call` that stages results out.
EXPORT = "hpckit:export"
#: These describe a user's own program, so a step that only moves data does not inherit them.
_PROGRAM_KEYS = (
    "args",
    "inputs",
    "outputs",
    "scratch",
    "launch",
    "checkpoint",
    "repeat",
    "stall",
    "restarts",
    "services",
)
_SOFTWARE_KEYS = ("container", "python", "conda", "modules", "code")
_PROGRAM_RESOURCES = ("gpus", "gpus_per_node", "gpu_type", "gpu_memory", "gpu_share", "nodes", "processes")


def apply_defaults(name: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[dict[str, Any], list[Keys]]:
    """All the keys of the step `name`, and which of them it inherited. `defaults` have been checked."""
    keys = dict(own)
    inherited: list[Keys] = []
    for key, default in _for_kind(own, defaults).items():
        if key not in own:
            keys[key] = default
            inherited.append((key,))
        elif isinstance(default, Mapping):
            keys[key] = _merge(own[key], default, (key,), inherited)
    _drop_what_does_not_fit(name, keys, own, defaults)
    return keys, inherited


def place_of_step(workflow: Where, name: str, inherited: Collection[Keys]) -> Where:
    """The place of a step, under which what it inherited is found in `defaults`."""
    elsewhere = {keys: reduce(truediv, keys, workflow / "defaults") for keys in inherited}
    return redirected(workflow / "steps" / name, elsewhere)


def check_output_names(defaults: Mapping[str, Any], outputs: Collection[str], where: Where) -> None:
    """A default passes over a step that lacks the output it names, which must not hide a typing error."""
    for key in ("temporary", "publish"):
        for name in defaults.get(key) or ():
            if name not in outputs:
                raise (where / key).error(f"no step has an output '{name}'", suggest(name, sorted(outputs)))


def _for_kind(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that mean something for this kind of step."""
    usable = {key: value for key, value in defaults.items() if value is not None}
    if any(own.get(kind) is not None for kind in KINDS):
        usable = _without(usable, KINDS)
    action = {**usable, **own}
    if action.get("use") is not None:
        return {key: value for key, value in usable.items() if key in USE_KEYS}
    usable = _without(usable, ["with"])
    if action.get("run") is not None:
        return _without(usable, ["args"])
    if own.get("stage") is not None or own.get("call") == EXPORT:
        usable = _without(usable, _PROGRAM_KEYS + _SOFTWARE_KEYS)
        if "resources" in usable:
            usable["resources"] = _without(usable["resources"], _PROGRAM_RESOURCES)
    return usable


def _merge(own: Any, default: Mapping[str, Any], keys: Keys, inherited: list[Keys]) -> Any:
    """The value under `keys`. What it takes from the default is added to `inherited`."""
    if keys == ("inputs",) and isinstance(own, str | list | tuple):
        # Inputs with no names replace those of the default, and stand beside its named ones.
        paths = [own] if isinstance(own, str) else own
        own = {str(index): path for index, path in enumerate(paths)}
        default = {key: value for key, value in default.items() if not key.isdigit()}
    if not isinstance(own, Mapping):
        return own
    merged = {**default, **own}
    for key, value in default.items():
        if key not in own:
            inherited.append((*keys, key))
        elif (*keys, key) == ("resources", "sbatch") and isinstance(value, Mapping):
            merged[key] = _merge(own[key], value, (*keys, key), inherited)
    return merged


def _drop_what_does_not_fit(
    name: str, keys: dict[str, Any], own: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Remove what was inherited and names the step itself, or something that the step lacks."""
    inherited = keys.keys() - own.keys()
    if "after" in inherited and any(_is_within(other, name) for other in keys["after"]):
        del keys["after"]
    if "each" in inherited and _is_within(keys["each"], name):
        del keys["each"]
    for key, rival in (("conda", "python"), ("python", "conda")):
        if key in inherited and own.get(rival):
            del keys[key]
    if "by" in inherited and keys.get("each") is None:
        del keys["by"]
    if "scratch" in inherited:
        work = repr([keys.get(key) for key in ("run", "args", "env")])
        keys["scratch"] = [path for path in keys["scratch"] if path in work]
    outputs = _names(keys.get("outputs"))
    if keys.get("stage") is not None:
        outputs.add("store")
    if "temporary" in inherited:
        keys["temporary"] = [output for output in keys["temporary"] if output in outputs]
    if isinstance(keys.get("publish"), Mapping):
        lacking = _names(defaults.get("publish")) - outputs - _names(own.get("publish"))
        keys["publish"] = _without(keys["publish"], lacking)


def _is_within(step: str, name: str) -> bool:
    return step.partition(".")[0] == name


def _names(value: object) -> set[str]:
    return set(value) if isinstance(value, Mapping) else set()


def _without(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
