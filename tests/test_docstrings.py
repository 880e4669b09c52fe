"""The API reference is made from docstrings, so each public name must explain its arguments and give an example."""

import ast
import inspect
import re
import textwrap

import pytest

import hpckit
from tests.manual import DOCS

#: Only hpckit makes one, and its fields are the engine's own.
WITH_PRIVATE_ARGUMENTS = {"Plan"}


def public_objects():
    """Each public class and function, and the methods that hpckit gives those classes, by name."""
    found = {}
    for name in hpckit.__all__:
        public = getattr(hpckit, name)
        if inspect.isfunction(public):
            found[name] = public
        elif inspect.isclass(public):
            found[name] = public
            for method_name, method in inspect.getmembers(public, inspect.isroutine):
                is_field = method_name in getattr(public, "__dataclass_fields__", ())
                if is_ours(method) and not is_field and not method_name.startswith("_"):
                    found[f"{name}.{method_name}"] = method
    return found


def is_ours(function):
    return (getattr(function, "__module__", None) or "").startswith("hpckit.")


def section(public, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", inspect.cleandoc(public.__doc__ or "") + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def arguments(public):
    """A class that inherits its constructor, as the errors do, has none of its own."""
    if inspect.isclass(public):
        public = vars(public).get("__init__")
        if not is_ours(public):
            return set()
    return {name for name in inspect.signature(public).parameters if name != "self" and not name.startswith("_")}


PUBLIC = public_objects()


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - WITH_PRIVATE_ARGUMENTS))
def test_each_argument_is_explained_and_no_other(name):
    entries = re.findall(r"^([\w*, ]+): \S", section(PUBLIC[name], "Args"), re.MULTILINE)
    explained = {word.strip("* ") for entry in entries if not entry.startswith(" ") for word in entry.split(",")}
    assert explained == arguments(PUBLIC[name])


@pytest.mark.parametrize("name", [name for name in PUBLIC if ":meta private:" not in (PUBLIC[name].__doc__ or "")])
def test_there_is_an_example_in_python_that_uses_only_public_names(name):
    example = section(PUBLIC[name], "Example")
    assert ast.parse(example).body, f"{name} has no example"
    assert set(re.findall(r"\bhpckit\.(\w+)", example)) <= set(hpckit.__all__)


def test_the_api_page_names_all_that_is_public():
    """docs/conf.py adds the docstrings of the names that it finds there."""
    assert set(hpckit.__all__) - set(re.findall(r"`(\w+)`", (DOCS / "reference/api.md").read_text())) == set()
