"""Follows a shell command, and the shell scripts that it runs, to the code that they run."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpckit.code import copies, programs
from hpckit.code.collection import Collection, is_installed_software
from hpckit.code.editable import Root, site_folders
from hpckit.code.imports import Imports
from hpckit.code.nearby import COMPUTED
from hpckit.code.place import WorkingDirectory
from hpckit.code.programs import Kind
from hpckit.code.syntax import PLACEHOLDER, Command, Mark, Word, parse
from hpckit.code.types import Edit
from hpckit.code.words import expand

MAX_NESTING = 20
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_CD = re.compile(r"\b(cd|pushd|popd)\b")
_INCLUDE = re.compile(rb"""^[^#\n]*?\b(source|include)\(\s*["']([^"'\n\0]+)["']""", re.MULTILINE)
_OWN_FOLDER = re.compile(rb"@__DIR__|@__FILE__|FindBin|__dirname|__dir__|--file=|this\.path|mfilename")


@dataclass
class Scripts:
    """What is known across all the shell texts of one step."""

    found: Collection
    imports: Imports
    #: The new text of each shell script. One that would need two different texts keeps its own.
    rewritten: dict[Path, str] = field(default_factory=dict)
    #: The folders that need the script which starts a module.
    runner_folders: set[Path] = field(default_factory=set)
    active: list[Path] = field(default_factory=list)
    visited: set[tuple[Path, Path | None]] = field(default_factory=set)

    def follow_command(self, command: str) -> list[Edit]:
        shell = _Shell(self, command, self.found.directory)
        shell.follow()
        return shell.edits

    def note_writes(self, command: str) -> None:
        _Shell(self, command, self.found.directory).note_writes()


class _Shell:
    """One shell text. `script` is the file that holds it, if it is not the step's command."""

    def __init__(self, scripts: Scripts, text: str, folder: Path | None, script: Path | None = None) -> None:
        self.scripts = scripts
        self.found = scripts.found
        self.imports = scripts.imports
        self.text = text
        self.script = script
        self.first_folder = folder
        self.place = WorkingDirectory(folder, moves=bool(_CD.search(text)))
        self.variables: dict[str, str] = {}
        if script:
            self.variables = {"0": str(script), "BASH_SOURCE": str(script)}
        #: The variables that come from the script's own path, and so lead into the copy.
        self.located = set(self.variables)
        #: The import roots that the text itself has set up, by PYTHONPATH or by activating an environment.
        self.roots: list[Root] = []
        self.edits: list[Edit] = []

    # Words

    def template(self, word: Word) -> str | None:
        template = expand(word.text, self.variables, self.place.folder)
        if template and "{{" in template and (self.script or "{{" in PLACEHOLDER.sub("", template)):
            return None
        return template

    def values(self, word: Word) -> Sequence[str]:
        template = self.template(word)
        if not template:
            return ()
        return self.found.request.values(template)

    def samples(self, word: Word) -> Sequence[str]:
        template = self.template(word)
        if not template:
            return ()
        return self.found.request.samples(template)

    def first_values(self, words: Sequence[Word]) -> list[str]:
        return [next(iter(self.samples(word)), "") for word in words]

    def path(self, value: str) -> Path | None:
        if not value or "\0" in value or (self.place.folder is None and not os.path.isabs(value)):
            return None
        return self.found.normal(Path(self.place.folder or "/", value))

    def is_located(self, word: Word) -> bool:
        """Whether it leads into the copy. What `$(cd ... && pwd)` gives does not, as that `cd` goes to the project."""
        return not self.located.isdisjoint(_VARIABLE.findall(word.text)) and not _CD.search(word.text)

    def is_program(self, value: str) -> bool:
        path = self.path(value)
        return "/" in value and path is not None and os.path.isfile(path) and os.access(path, os.X_OK)

    # Commands

    def note_writes(self) -> None:
        """A pass of its own, as a file is no code even if it is run before it is written."""
        shell = _Shell(self.scripts, self.text, self.first_folder, self.script)
        for item in parse(self.text):
            if isinstance(item, Mark):
                shell.place.pass_mark(item)
                continue
            words = shell.take_assignments(item.words)
            values = shell.first_values(words)
            written = [value for word in item.writes for value in shell.samples(word)]
            if values:
                written += programs.written_words(values)
                self.found.builds |= values[0] in programs.BUILD_TOOLS or "build_ext" in values
            self.found.written.update(filter(None, map(shell.path, written)))
            shell.follow_cd(words)

    def follow(self) -> None:
        self.note_writes()
        for item in parse(self.text):
            if isinstance(item, Mark):
                self.place.pass_mark(item)
            else:
                self.follow_command(item)

    def follow_command(self, command: Command) -> None:
        words = self.take_assignments(command.words)
        self.note_reads(command, words)
        if self.follow_cd(words):
            return
        if self.script:
            self.note_nearby(command, self.script)
        assignments = [word for word in command.words if word.text.startswith("PYTHONPATH=")]
        roots = [root for word in assignments for root in self.python_path(word)]
        if words:
            self.follow_target(words, command, [*roots, *self.roots])
        else:
            self.roots = [*roots, *self.roots]

    def take_assignments(self, words: list[Word]) -> list[Word]:
        """The words after any assignments. A variable is known only if the text sets it just once."""
        if words and words[0].text in ("export", "local", "readonly", "declare"):
            words = [word for word in words if _ASSIGNMENT.match(word.text)]
        for index, word in enumerate(words):
            match = _ASSIGNMENT.match(word.text)
            if not match:
                return words[index:]
            settings = re.findall(rf"\b{match[1]}\+?=|\b(?:for|read)\b[^\n;]*\s{match[1]}\b", self.text)
            value = self.template(Word(word.text[match.end() :], word.start))
            if self.is_located(word):
                self.located.add(match[1])
            if len(settings) == 1 and value is not None and not self.place.is_conditional:
                self.variables[match[1]] = value
        return []

    def follow_cd(self, words: list[Word]) -> bool:
        if not words or words[0].text not in ("cd", "pushd", "popd"):
            return False
        operands = [word for word in words[1:] if not word.text.startswith("-")]
        folder = None
        if len(operands) == 1 and len(self.values(operands[0])) == 1:
            folder = self.path(self.values(operands[0])[0])
        if self.script and operands and self.is_located(operands[0]):
            self.stay_in_project(operands[0], folder, self.script)
        self.place.change(folder)
        return True

    def stay_in_project(self, word: Word, folder: Path | None, script: Path) -> None:
        """A script that goes to its own folder must go to the live one, or its results would land in the copy."""
        if folder and script.is_relative_to(self.found.directory):
            relative = copies.escape(self.found.shown(folder))
            self.edits.append(Edit(word.start, word.end, f'"{copies.PROJECT}/{relative}"'))
        else:
            self.found.immovable[script] = "goes to its own folder"

    def python_path(self, word: Word) -> list[Root]:
        """The roots of a PYTHONPATH= word. Their copies are put before them."""
        start = word.start + len("PYTHONPATH=")
        text = re.sub(r"\$PYTHONPATH|\$\{PYTHONPATH(:?[-+](\$\{\w+\}|[^}])*)?\}", "", word.text.partition("=")[2])
        values = self.values(Word(text, start))
        if len(values) != 1 or self.place.folder is None:
            return []
        roots = self.imports.roots_in(values[0], self.place.folder)
        for root in roots:
            self.found.add_tree(root.folder)
        in_copy = "".join(f"{copies.in_copy(self.found.name_of(root.folder))}:" for root in roots)
        self.edits.append(Edit(start, start, in_copy))
        return roots

    def note_reads(self, command: Command, words: list[Word]) -> None:
        read = list(command.reads)
        if words and programs.reads_its_operands(words[0].text):
            read += words[1:]
        for word in read:
            for value in self.samples(word):
                self.found.read += filter(None, [self.path(value.rpartition("=")[2])])

    def note_nearby(self, command: Command, script: Path) -> None:
        """The paths that a script builds from its own. A variable that is not known stands for a new name."""
        reached = self.found.reached.setdefault(script, [])
        for word in filter(self.is_located, (*command.words, *command.reads, *command.writes)):
            variables = dict.fromkeys(_VARIABLE.findall(word.text), COMPUTED) | self.variables
            if not self.located.isdisjoint(variables.keys() - self.variables.keys()):
                self.found.immovable[script] = "builds paths from its own location"
            value = (expand(word.text, variables, self.place.folder) or "").rpartition("=")[2]
            if os.path.isabs(value) and not value.startswith(str(script)):
                reached.append(self.found.normal(Path(value)))

    # What a command runs

    def follow_target(self, words: list[Word], command: Command, roots: list[Root]) -> None:
        values = self.first_values(words)
        if not values[0] and re.search("python", words[0].text, re.IGNORECASE):
            values[0] = "python"
        target = programs.find_target(values, self.is_program)
        word = words[target.index]
        interpreter = self.path(values[0])
        if interpreter and "/" in values[0] and interpreter.name.startswith("python"):
            roots = [*roots, *self.imports.installs_in(site_folders(str(interpreter)))]
        if target.kind is Kind.PYTHON_MODULE:
            self.follow_module(word, words[target.index + 1], roots)
        elif target.kind is Kind.PYTHON_TEXT:
            self.follow_python_text(values[target.index], roots)
        elif target.kind is Kind.PYTHON_STDIN:
            self.follow_python_text(PLACEHOLDER.sub("0", command.here_document), roots)
        elif target.kind is Kind.SHELL_TEXT:
            self.follow_shell_text(word)
        elif target.kind is Kind.PROGRAM and "/" not in values[target.index] + word.text:
            self.follow_entry_point(values[target.index])
        else:
            self.follow_script(word, target.kind, roots)
        if target.kind is Kind.SOURCED:
            # It may have set any variable. Those that name a folder are taken to stay.
            self.variables = {
                name: value for name, value in self.variables.items() if name in self.located or os.path.isdir(value)
            }

    def follow_module(self, option: Word, word: Word, roots: list[Root]) -> None:
        folder = self.place.folder or self.found.directory
        self.imports.script_folders.add(folder)
        files = []
        for module in self.values(word):
            files += self.imports.add_module(f"{module}.__main__", [Root(folder), *roots])
        if not files:
            return
        if self.place.folder is None:
            self.note_lost(word.text)
        elif self.found.tree_of(folder) is not None:
            self.scripts.runner_folders.add(folder)
            text = copies.in_copy(self.found.name_of(folder / copies.RUNNER))
            if option.text not in ("-m", "--module"):
                text = f"{option.text[:-1]} {text}"  # as in -um
            self.edits.append(Edit(option.start, option.end, text))

    def follow_python_text(self, source: str, roots: list[Root]) -> None:
        here = Root(self.place.folder or self.found.directory)
        files = self.imports.add_text(os.fsencode(source), [here, *roots])
        live = [file for file in files if self.imports.root_of[file] == here]
        if live:
            self.found.note(
                f"Python code inside a command imports {self.found.shown(live[0])} as it is when the task starts; "
                "move that code into a script"
            )

    def follow_shell_text(self, word: Word) -> None:
        text = self.template(word)
        if text is None:
            text = word.text.strip('"')
        inner = _Shell(self.scripts, text, self.place.folder, self.script)
        inner.follow()
        for edit in inner.edits:
            moved = replace(edit, start=edit.start + word.start + 1, end=edit.end + word.start + 1)
            if word.text == f"'{text}'" and "'" not in edit.text:
                self.edits.append(moved)
            elif word.text == f'"{text}"':
                self.edits.append(replace(moved, text=copies.escape(edit.text)))
            else:
                self.found.note("a script inside `bash -c` runs as it is when the task starts; run it directly")

    def follow_entry_point(self, name: str) -> None:
        """A command that an editable install provides."""
        folder = os.path.dirname(self.found.request.python or sys.executable)
        program = shutil.which(name, path=folder)
        if program and name != "hpckit" and os.access(program, os.R_OK) and os.path.getsize(program) < 2000:
            self.imports.add_text(Path(program).read_bytes(), [])

    def follow_script(self, word: Word, kind: Kind, roots: list[Root]) -> None:
        if self.template(word) is None and kind not in (Kind.SOURCED, Kind.PROGRAM):
            self.found.note(f"the script {word.text} is known only when the task runs; name it under `code`")
        values = self.values(word)
        files = {}
        for value in values:
            file = self.add_script(value, kind, roots)
            if file:
                files[value] = file
        if not files:
            return
        names = {value: self.found.name_of(file) for value, file in files.items()}
        text = copies.choice_of_copies(word.text, names)
        if len(values) == 1:
            text = copies.in_copy(names[values[0]])
        self.edits.append(Edit(word.start, word.end, text, all(map(self.found.is_listed_beside, files.values()))))

    def add_script(self, value: str, kind: Kind, roots: list[Root]) -> Path | None:
        """Count a script and what it uses. Gives its path if its copy is to be run."""
        file = self.path(value)
        is_certain = file is not None
        if file is None:
            self.note_lost(value)
            file = self.found.normal(self.found.directory / value)
        if kind is Kind.SOURCED and file.name == "activate":
            self.roots += self.imports.installs_in(site_folders(str(file.with_name("python"))))
        if file in self.found.written:
            if kind is not Kind.PROGRAM and file not in self.found.listed:
                shown = self.found.shown(file)
                self.found.note(f"{shown} is written by the workflow, and is no code; name its sources under `inputs`")
            return None
        if not self.is_own(file, value, kind):
            return None
        if kind is Kind.PROGRAM and self.found.builds and file not in self.found.listed and _is_binary(file):
            self.found.note(f"{self.found.shown(file)} may be built by the workflow; name its sources under `inputs`")
            self.found.written.add(file)
            return None
        content = self.found.add(file)
        if content is None:
            return None
        self.follow_content(file, content, kind, roots)
        if file.is_symlink():
            self.found.immovable[file] = "is a link"
        if not is_certain:
            return None
        return file

    def is_own(self, file: Path, value: str, kind: Kind) -> bool:
        """Whether it is a file of the user's, and no part of installed software."""
        if not os.path.isfile(file) or is_installed_software(file, self.found.directory):
            return False
        if self.found.is_in_project(file) or not os.path.isabs(value):
            return True
        if self.script and file.is_relative_to(self.script.parent):
            return True
        return kind not in (Kind.PROGRAM, Kind.SOURCED) and file.stat().st_uid == os.getuid()

    def follow_content(self, file: Path, content: bytes, kind: Kind, roots: list[Root]) -> None:
        if kind is Kind.PROGRAM:
            kind = programs.language_of(content)
        if kind is Kind.PYTHON:
            self.imports.add_script(file, content, roots)
        elif kind in (Kind.SHELL, Kind.SOURCED):
            self.follow_shell_script(file, os.fsdecode(content), kind, roots)
        elif kind is Kind.OTHER_SCRIPT:
            self.follow_includes(file, content)
        elif b"$ORIGIN/.." in content:
            self.found.reached[file] = [file.parent.parent]

    def follow_shell_script(self, file: Path, text: str, kind: Kind, roots: list[Root]) -> None:
        scripts = self.scripts
        visit = (file, self.place.folder)
        if file in scripts.active or len(scripts.active) > MAX_NESTING or re.search("[\0\1]", text):
            return
        if visit in scripts.visited and kind is Kind.SHELL:
            return
        scripts.visited.add(visit)
        inner = _Shell(scripts, text, self.place.folder, file)
        inner.roots = list(roots)
        if kind is Kind.SOURCED:
            del inner.variables["0"]
            inner.variables = self.variables | inner.variables
            inner.located |= self.located
        scripts.active.append(file)
        inner.follow()
        scripts.active.pop()
        rewritten = copies.apply_edits(text, inner.edits)
        if scripts.rewritten.setdefault(file, rewritten) != rewritten:
            scripts.rewritten[file] = text
            self.found.immovable[file] = "is run from several folders"
        if kind is Kind.SOURCED:
            self.roots = inner.roots
            if inner.place.folder != self.place.folder:
                self.place.change(inner.place.folder)

    def follow_includes(self, file: Path, content: bytes) -> None:
        """Julia's include() starts from the script's folder, and R's source() from the working directory."""
        if _OWN_FOLDER.search(content):
            self.found.immovable[file] = "builds paths from its own location"
        for function, name in _INCLUDE.findall(content):
            included = self.path(os.fsdecode(name))
            if function == b"include":
                included = self.found.normal(file.parent / os.fsdecode(name))
                self.found.reached.setdefault(file, []).append(included)
            if included is None or not os.path.isfile(included) or (included, None) in self.scripts.visited:
                continue
            self.scripts.visited.add((included, None))
            if function == b"source":
                shown = self.found.shown(included)
                self.found.note(f"{shown} is sourced as it is when the task starts; do not edit it until the run ends")
            self.follow_includes(included, self.found.add(included) or b"")

    def note_lost(self, name: str) -> None:
        self.found.note(
            f"{name} is run after a `cd` whose folder is not known; "
            "name it under `code` and run it as {{ task.code }}/PATH"
        )


def _is_binary(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return b"\0" in stream.read(1000)
    except OSError:
        return True
