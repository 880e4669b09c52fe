"""Rewrites the placeholders of a used workflow's step, so that they mean the same in the workflow that uses it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.services import service_named
from hpckit.model.swept import Swept
from hpckit.model.template import Placeholder, names_in, split
from hpckit.model.where import Where

_BRACES = "{{ '{{' }}"


def spell(placeholder: Placeholder) -> str:
    if placeholder.filter:
        return f"{{{{ {placeholder.name} | {placeholder.filter} }}}}"
    return f"{{{{ {placeholder.name} }}}}"


def lone_placeholder(value: object) -> Placeholder | None:
    """The placeholder, if the value is one and nothing else."""
    if not isinstance(value, str):
        return None
    parts = split(value)
    if len(parts) == 1 and isinstance(parts[0], Placeholder):
        return parts[0]
    return None


@dataclass(frozen=True)
class Rewriter:
    """For one inner step."""

    #: The name of the step that has the `use`.
    prefix: str
    #: What stands for each inner param.
    params: Mapping[str, Any]
    swept: Swept
    #: What stands for each input that turned out to be another step's output.
    inputs: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a swept name hides a param of the same name. It does in the keys that are filled in for each task.
    per_task: bool = True
    services: tuple[str, ...] = ()

    def value(self, value: Any, where: Where) -> Any:
        if not any(names_in(value, where)):
            return value
        if isinstance(value, Mapping):
            return {key: self.value(item, where / key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, where / index) for index, item in enumerate(value)]
        lone = lone_placeholder(value)
        if lone:
            return self.replacement(lone, where)
        return self.text(value, where)

    def text(self, text: str, where: Where, is_command: bool = False) -> str:
        parts = where.parse(split, text)
        rewritten = ""
        for index, part in enumerate(parts):
            if not isinstance(part, Placeholder):
                rewritten += part.replace("{{", _BRACES)
                continue
            separator = " "
            if is_command:
                separator = _word_separator(rewritten, parts[index + 1 : index + 2])
            rewritten += _joined(self.replacement(part, where), separator, part, where)
        return rewritten

    def template(self, text: str, where: Where) -> str:
        try:
            split(text)
        except ValueError:
            return text  # whoever fills it in can name the template's file and line
        return self.text(text, where)

    def replacement(self, placeholder: Placeholder, where: Where) -> Any:
        head, *fields = placeholder.name.split(".")
        if head == "steps":
            return spell(Placeholder(".".join(["steps", self.prefix, *fields]), placeholder.filter))
        if head == "inputs" and fields and fields[0] in self.inputs:
            return _part_of(self.inputs[fields[0]], fields[1:], placeholder, where)
        if head in ("inputs", "outputs", "task", "run") or service_named(placeholder.name, self.services):
            return spell(placeholder)
        is_hidden = self.per_task and head in self.swept.names
        if head in self.params and not is_hidden:
            if self.per_task:
                refuse_capture(self.params[head], self.swept.names, where)
            return _part_of(self.params[head], fields, placeholder, where)
        if not self.swept.may_have(head):
            known = [*self.params, *self.swept.names]
            raise where.error(f"{{{{ {placeholder.name} }}}} is not defined", suggest(head, known))
        return spell(placeholder)


def refuse_capture(outer_value: object, swept: Collection[str], where: Where) -> None:
    """A name of the using workflow must not be taken for one that the inner step sweeps."""
    for name, _ in names_in(outer_value, where):
        head = name.partition(".")[0]
        if head in swept:
            cause = f"this step sweeps '{head}', which hides the {{{{ {head} }}}} of the workflow that uses it"
            raise where.error(cause, "Rename one of the two.")


def _part_of(value: Any, fields: list[str], asked: Placeholder, where: Where) -> Any:
    """What stands for these fields of a value, through the filter of the placeholder that `asked` for them."""
    while fields and not isinstance(value, str):
        try:
            value = value[int(fields[0])] if isinstance(value, list) else value[fields[0]]
        except (ValueError, LookupError):
            raise where.error(f"{spell(asked)} has no '{fields[0]}'", "Check the value under `with`.") from None
        fields = fields[1:]
    if not fields and not asked.filter:
        return value
    lone = lone_placeholder(value)
    if lone is None or lone.filter:
        cause = f"{spell(asked)} takes a field or a filter of a value that `with` puts together from placeholders"
        raise where.error(cause, "Give that param a plain value, or one placeholder alone.")
    return spell(Placeholder(".".join([lone.name, *fields]), asked.filter))


def _word_separator(before: str, after: tuple[str | Placeholder, ...]) -> str:
    """A list that stands alone in quotes still gives a command one word for each item."""
    quote = before[-1:]
    if quote in ("'", '"') and after and isinstance(after[0], str) and after[0].startswith(quote):
        return f"{quote} {quote}"
    return " "


def _joined(value: Any, separator: str, asked: Placeholder, where: Where) -> str:
    if isinstance(value, Mapping):
        raise where.error(f"{spell(asked)} holds keys with values, and is not text", "Name one of its fields.")
    if isinstance(value, list):
        return separator.join(_joined(item, separator, asked, where) for item in value)
    return str(value)
