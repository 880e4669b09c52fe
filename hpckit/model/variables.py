"""Fills a value of a step's `env`, in which `$NAME` and `${NAME}` stand for variables of the job."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hpckit.model.secrets import reveal
from hpckit.model.template import Lookup, as_text, split

_VARIABLE = re.compile(r"(?P<escape>\$?)\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[A-Za-z_]\w*)\})", re.ASCII)


def variables_in(template: str) -> set[str]:
    return {match["bare"] or match["braced"] for match in _VARIABLE.finditer(template)}


def fill_variable(name: str, template: str, lookup: Lookup, environment: Mapping[str, str]) -> str:
    """The value of the variable `name`. A `$` in a placeholder's value, or in a secret, is just a character."""
    if not environment.get(name):
        # An empty entry in a search path would stand for the current directory.
        own = rf"(?<!\$)\$(?:{name}\b|\{{{name}\}})"
        template = re.sub(rf":{own}(?=:|$)|^{own}:", "", template)
    known = {name: "", **environment}

    def expand(match: re.Match[str]) -> str:
        variable = match["bare"] or match["braced"]
        if variable not in known:
            return match[0]  # such as $ORIGIN, which the linker reads
        if match["escape"]:
            return match[0][1:]
        return known[variable]

    text = ""
    for part in split(template):
        if isinstance(part, str):
            text += as_text(reveal(_VARIABLE.sub(expand, part)))
        else:
            text += as_text(part.value(lookup))
    return text
