"""Follows a page of the manual as its reader would.

| a block of                                | is                                                  |
|-------------------------------------------|-----------------------------------------------------|
| yaml or python that begins with `# NAME`  | saved as that file                                  |
| other python                              | run, in a process of its own                        |
| console                                   | run, and each command must print the lines below it |
| anything else, such as sh                 | left to the test                                    |
"""

import re
from dataclasses import dataclass

from tests.harness import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(DOCS.glob("**/*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"# (\S+\.(?:yaml|py))\n", self.text)
        return named and named[1]


def read_blocks(page):
    """`page` is a path, which may be relative to docs/."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    return [Block(language, text) for language, text in found]


def blocks(page, language):
    return [block.text for block in read_blocks(page) if block.language == language]


def transcript(text):
    """Each command of a console block, with the lines that are shown as its output."""
    for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, *shown = part.splitlines()
        yield command, shown


def first_missing(shown, printed):
    """The first line of `shown` that `printed` lacks in that order. `…` stands for any text, and a line may go on."""
    remaining = iter(printed.splitlines())
    for line in shown:
        if line.strip() in ("", "…"):
            continue
        pattern = ".*".join(re.escape(part) for part in line.split("…")) + r"(\s|$)"
        if not any(re.match(pattern, candidate) for candidate in remaining):
            return line
    return None


def follow(project, page, replacing=None):
    """`replacing` maps the page's words to those that suit the test, such as the name of an environment."""
    for block in read_blocks(page):
        text = block.text
        for old, new in (replacing or {}).items():
            text = text.replace(old, new)
        if block.file:
            project.write(block.file, text)
        elif block.language == "python":
            project.sh("python -", stdin=text.encode())
        elif block.language == "console":
            for command, shown in transcript(text):
                _check_command(project, command, shown)


def _check_command(project, command, shown):
    is_shown_to_fail = command.startswith("hpckit submit") and any(line.endswith(": failed") for line in shown)
    printed = project.sh(f"{{ {command}; }} 2>&1", check=int(is_shown_to_fail)).stdout
    missing = first_missing(shown, printed)
    assert missing is None, f"`{command}` did not print {missing!r}, but:\n{printed}"
