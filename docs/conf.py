"""Sphinx's settings, for `make docs`.

The pages are plain Markdown, which a git host shows as it is. What only the site needs is added here as they are read:
the sidebar follows the lists of index.md, and the API page gets the docstrings.
"""

import inspect
import re

from sphinx.application import Sphinx
from sphinx.util.typing import stringify_annotation

import hpckit

project = "hpckit"
release = hpckit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "hpckit"
html_show_copyright = False
myst_heading_anchors = 3
myst_enable_extensions = ["html_image"]
smartquotes = False  # which would make a dash of `--flag`
default_role = "code"  # a docstring's backticks mean what they do in Markdown
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True


def sidebar(index: str) -> str:
    """A table of contents for each heading of the index, with the pages that are listed under it."""
    trees = []
    for section in re.split(r"^(?=##)", index, flags=re.MULTILINE)[1:]:
        marks, title = section.splitlines()[0].split(" ", 1)
        if marks == "###":
            title = f"Reference: {title}"
        pages = re.findall(r"^- \[.*?\]\((.*?)\.md\)", section, re.MULTILINE)
        if pages:
            trees.append("\n".join(["", "```{toctree}", ":hidden:", f":caption: '{title}'", *pages, "```", ""]))
    return "".join(trees)


def with_docstrings(page: str) -> str:
    """Each public name in the page's tables becomes a link to its docstring, which follows in the same order."""
    entries = []
    for name in dict.fromkeys(re.findall(r"`(\w+)`", page)):
        if name not in hpckit.__all__:
            continue
        page = page.replace(f"`{name}`", f"{{py:obj}}`~hpckit.{name}`")
        public = getattr(hpckit, name)
        if isinstance(public, type):
            entries.append(f".. autoclass:: hpckit.{name}")
        elif inspect.isfunction(public):
            entries.append(f".. autofunction:: hpckit.{name}")
        else:
            entries.append(f".. py:type:: hpckit.{name}\n   :canonical: {stringify_annotation(public, 'smart')}")
    return "\n".join([page, "## All names", "```{eval-rst}", *entries, "```", ""])


def complete_page(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "index":
        source[0] += sidebar(source[0])
    elif name == "reference/api":
        source[0] = with_docstrings(source[0])


def show_example_as_code(
    app: Sphinx, what: str, name: str, documented: object, options: object, lines: list[str]
) -> None:
    if "Example:" in lines:
        at = lines.index("Example:")
        lines[at : at + 1] = [".. rubric:: Example", "", ".. code-block:: python", ""]


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete_page)
    app.connect("autodoc-process-docstring", show_example_as_code, priority=100)  # before Napoleon
