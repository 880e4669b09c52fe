"""Knows which of a command's words are run, and which are written.

Each function takes the values of the words, with "" for one that is not known.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise


class Kind(Enum):
    PROGRAM = auto()
    PYTHON = auto()
    #: The word is the -m before a module's name.
    PYTHON_MODULE = auto()
    PYTHON_TEXT = auto()
    PYTHON_STDIN = auto()
    SHELL = auto()
    SHELL_TEXT = auto()
    SOURCED = auto()
    OTHER_SCRIPT = auto()


@dataclass(frozen=True)
class Target:
    """What a command runs, and the position of the word that names it."""

    kind: Kind
    index: int


BUILD_TOOLS = frozenset({"make", "gmake", "cmake", "ninja", "meson", "scons", "cargo", "go", "bazel"})
#: These do not read the contents of the files that they are given.
_NOT_READING = re.compile(
    r"echo|printf|touch|rm|rmdir|mkdir|ls|test|\[|chmod|chown|tee|ln|stat|du|cd|pushd|export|for|case|basename|dirname"
    r"|realpath|readlink|truncate|flock|true|false|:"
)
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SHELL = re.compile(r"(ba|da|z|k)?sh")
_PYTHON_LAUNCHER = re.compile(r"torchrun|deepspeed|accelerate|fabric|ipython|coverage|kernprof")
_LAUNCHER_MODULE = re.compile(r"torch\.distributed\.\w+|accelerate\..*|cProfile|profile|pdb|mpi4py(\.\w+)?|coverage")
_WRAPPER = re.compile(
    r"env|exec|time|command|nice|ionice|nohup|timeout|stdbuf|setsid|taskset|numactl|xargs|xvfb-run|srun|mpirun|mpiexec"
    r"|ibrun|aprun|jsrun|horovodrun|uv|poetry|pipenv|pdm|pixi|conda|mamba|micromamba|nsys|ncu|rocprof|perf|valgrind"
    r"|compute-sanitizer|apptainer|singularity"
)
_SCRIPT_SUFFIXES = {
    "Rscript": (".R", ".r"),
    "R": (".R", ".r"),
    "julia": (".jl",),
    "perl": (".pl",),
    "ruby": (".rb",),
    "node": (".js", ".mjs"),
    "lua": (".lua",),
    "octave": (".m",),
    "tclsh": (".tcl",),
    "awk": (".awk",),
    "gawk": (".awk",),
    "gnuplot": (".gp", ".gnuplot", ".plt"),
}
_OUTPUT_OPTION = re.compile(r"-[oO]|of|--?(out|log|save|dest|result)[\w-]*")


def find_target(words: Sequence[str], is_program: Callable[[str], bool], start: int = 0) -> Target:
    """`is_program` says whether a word is the path of an executable file."""
    name = os.path.basename(words[start])
    found = None
    if _PYTHON.fullmatch(name):
        found = _python_target(words, start + 1)
    elif _SHELL.fullmatch(name):
        found = _shell_target(words, start + 1)
    elif words[start] in (".", "source") and len(words) > start + 1:
        found = Target(Kind.SOURCED, start + 1)
    elif _PYTHON_LAUNCHER.fullmatch(name):
        found = _launched(words, start + 1)
    elif name in _SCRIPT_SUFFIXES and not _edits_in_place(words[start:]):
        found = _other_script(words, start + 1, name)
    elif _WRAPPER.fullmatch(name):
        found = _wrapped(words, start + 1, is_program)
    return found or Target(Kind.PROGRAM, start)


def language_of(content: bytes) -> Kind:
    """By the first line of a file that is run as a program."""
    line = content[:200].partition(b"\n")[0]
    if b"\0" in content[:1000]:
        return Kind.PROGRAM
    if not line.startswith(b"#!") or re.search(rb"\b(ba|da|z|k)?sh\b", line):
        return Kind.SHELL
    if re.search(rb"python|\buv\b", line):
        return Kind.PYTHON
    return Kind.OTHER_SCRIPT


def written_words(words: Sequence[str]) -> list[str]:
    """The words that name what the command writes."""
    name = os.path.basename(words[0])
    operands = [word for word in words[1:] if not word.startswith("-")]
    if name in ("cp", "mv", "ln", "install", "rsync", "scp"):
        if len(operands) < 2 or not operands[-1] or any(re.match("-t|--target", word) for word in words):
            return []
        return [operands[-1], *(os.path.join(operands[-1], os.path.basename(word)) for word in operands[:-1])]
    if name in ("tee", "patch") or _edits_in_place(words):
        return operands
    written = []
    for before, word in pairwise(words):
        option, equals, value = word.partition("=")
        if equals and _OUTPUT_OPTION.fullmatch(option):
            written.append(value)
        elif _OUTPUT_OPTION.fullmatch(before) and (before != "-O" or name == "wget"):
            written.append(word)
    return written


def reads_its_operands(program: str) -> bool:
    return not _NOT_READING.fullmatch(program)


def _edits_in_place(words: Sequence[str]) -> bool:
    if os.path.basename(words[0]) not in ("sed", "perl"):
        return False
    return any(re.match(r"-[pnErl]*i|--in-place", word) for word in words[1:])


def _python_target(words: Sequence[str], index: int) -> Target:
    while index < len(words) and words[index] != "-":
        word = words[index]
        if not word.startswith("-"):
            return Target(Kind.PYTHON, index)
        if re.fullmatch(r"-[a-zA-Z]*c", word) and index + 1 < len(words):
            return Target(Kind.PYTHON_TEXT, index + 1)
        if re.fullmatch(r"-[a-zA-Z]*m", word) and index + 1 < len(words):
            if _LAUNCHER_MODULE.fullmatch(words[index + 1]):
                return _launched(words, index + 2) or Target(Kind.PYTHON_MODULE, index)
            return Target(Kind.PYTHON_MODULE, index)
        if word in ("-W", "-X"):
            index += 1
        index += 1
    return Target(Kind.PYTHON_STDIN, 0)


def _shell_target(words: Sequence[str], index: int) -> Target | None:
    while index < len(words):
        word = words[index]
        if not word.startswith(("-", "+")):
            return Target(Kind.SHELL, index)
        if re.fullmatch(r"-[a-z]*c[a-z]*", word) and index + 1 < len(words):
            return Target(Kind.SHELL_TEXT, index + 1)
        if re.fullmatch(r"-[a-z]*s[a-z]*", word):
            return None
        if re.fullmatch(r"[-+][a-z]*[oO]", word):
            index += 1
        index += 1
    return None


def _launched(words: Sequence[str], start: int) -> Target | None:
    for index in range(start, len(words)):
        if words[index].endswith(".py") and not words[index].startswith("-"):
            return Target(Kind.PYTHON, index)
        if words[index] in ("-m", "--module") and index + 1 < len(words):
            return Target(Kind.PYTHON_MODULE, index)
    return None


def _other_script(words: Sequence[str], start: int, interpreter: str) -> Target | None:
    for index in range(start, len(words)):
        if words[index] == "-e":
            return None  # the program is in the command, and any file is its data
        if words[index].endswith(_SCRIPT_SUFFIXES[interpreter]) and not words[index].startswith("-"):
            return Target(Kind.OTHER_SCRIPT, index)
    return None


def _wrapped(words: Sequence[str], start: int, is_program: Callable[[str], bool]) -> Target | None:
    for index in range(start, len(words)):
        word = words[index]
        if words[index - 1] in ("-C", "--chdir", "--directory", "-wdir", "--pwd") or word.startswith("--chdir="):
            return None  # a relative path now means another file
        if word.startswith("-") or "=" in word or word == "." or _OUTPUT_OPTION.fullmatch(words[index - 1]):
            continue
        if word in ("cp", "mv", "sed", "cat", "rsync", "install", "git") or not reads_its_operands(word):
            return None
        target = find_target(words, is_program, index)
        if target != Target(Kind.PROGRAM, index):
            return target
        if words[index - 1] == "run" and word.endswith(".py"):
            return Target(Kind.PYTHON, index)
        if is_program(word) and not word.endswith(".sif"):
            return target
    return None
