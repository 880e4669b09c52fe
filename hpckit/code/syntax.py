"""Splits bash text into simple commands. It never fails: what it misreads, bash will judge."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache

PLACEHOLDER = re.compile(r"""\{\{\s*(?:[^\W\d][\w.-]*|'\{\{'|"\{\{")\s*\}\}""")
_BLANK = re.compile(r"(?:[ \t\r]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|>\||[<>]&|<>|[<>](?!\())[ \t]*")
_SEPARATOR = re.compile(r"&&|\|\||;;&?|\|&|[;&|\n]")
_FUNCTION = re.compile(r"function\s+[\w:.-]+(\s*\(\s*\))?|[\w:.-]+\s*\(\s*\)")
_TEST = re.compile(r"\[\[\s.*?\s\]\]|\(\(.*?\)\)", re.DOTALL)
_OPENING = ("if", "while", "until", "for", "select", "case", "{")
_CLOSING = ("fi", "done", "esac", "}")
MAX_DEPTH = 50


class Mark(Enum):
    """What stands between commands."""

    SUBSHELL = auto()
    SUBSHELL_END = auto()
    FUNCTION = auto()
    BLOCK = auto()
    #: Another branch of a block begins.
    BRANCH = auto()
    BLOCK_END = auto()
    AND = auto()
    OR = auto()
    LIST_END = auto()


@dataclass(frozen=True)
class Word:
    """As it is written, with its quotes."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    #: The files of its redirections.
    reads: list[Word] = field(default_factory=list)
    writes: list[Word] = field(default_factory=list)
    here_document: str = ""


_MARKS = {"&&": Mark.AND, "||": Mark.OR, ";;": Mark.BRANCH, ";": Mark.LIST_END, "\n": Mark.LIST_END}


@lru_cache(maxsize=256)
def parse(text: str) -> tuple[Command | Mark, ...]:
    """The commands in the order in which they run. A substitution is a subshell before the command that holds it."""
    parser = _Parser(text)
    parser.read_list(closer="")
    return tuple(parser.items)


def end_of_substitution(text: str, start: int) -> int:
    """The position after the `$(...)` that begins at `start`."""
    parser = _Parser(text)
    parser.at = start + 2
    parser.read_list(closer=")")
    return parser.at


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.depth = 0
        self.items: list[Command | Mark] = []
        self.awaited_documents: list[tuple[str, Command]] = []

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.at)
        if match:
            self.at = match.end()
        return match

    def read_list(self, closer: str) -> None:
        command = Command()
        blocks: list[str] = []
        while self.at < len(self.text):
            char = self.text[self.at]
            if self.take(_BLANK) or self.take(_TEST) or self.read_redirection(command):
                continue
            if char == ")" and blocks[-1:] == ["case"]:
                self.at += 1
                command = Command()  # its words were a pattern
            elif char == closer:
                self.at += 1
                break
            elif char == ")" or (char == "(" and blocks[-1:] == ["case"]):
                self.at += 1
            elif char == "(":
                self.read_subshell(1, ")")
            elif char in ";&|\n":
                self.finish(command)
                command = Command()
                self.read_separator()
            elif not command.words and self.take(_FUNCTION):
                self.items.append(Mark.FUNCTION)
            else:
                word = self.read_word(closer)
                if command.words or not self.is_keyword(word.text, blocks):
                    command.words.append(word)
        self.finish(command)

    def finish(self, command: Command) -> None:
        if command.words or command.reads or command.writes:
            self.items.append(command)

    def is_keyword(self, word: str, blocks: list[str]) -> bool:
        if word in _OPENING:
            blocks.append(word)
            self.items.append(Mark.BLOCK)
            return word not in ("for", "select", "case")  # these stay, so that their words are not taken for a command
        if word in _CLOSING and blocks:
            blocks.pop()
            self.items.append(Mark.BLOCK_END)
        elif word in ("else", "elif"):
            self.items.append(Mark.BRANCH)
        return word in (*_CLOSING, "else", "elif", "then", "do", "!")

    def read_separator(self) -> None:
        separator = self.take(_SEPARATOR)
        assert separator
        if separator[0] in _MARKS:
            self.items.append(_MARKS[separator[0]])
        while separator[0] == "\n" and self.awaited_documents:
            terminator, command = self.awaited_documents.pop(0)
            document = re.compile(rf"(.*?)(^\t*{re.escape(terminator)}$|\Z)", re.DOTALL | re.MULTILINE)
            match = self.take(document)
            assert match
            command.here_document = match[1]

    def read_redirection(self, command: Command) -> bool:
        match = self.take(_REDIRECTION)
        if not match:
            return False
        word = self.read_word("")
        if match[1] in ("<<", "<<-"):
            self.awaited_documents.append((re.sub(r"""['"\\]""", "", word.text), command))
        elif match[1] == "<":
            command.reads.append(word)
        elif ">" in match[1]:
            command.writes.append(word)
        return True

    def read_subshell(self, opener_length: int, closer: str) -> None:
        self.at += opener_length
        if self.depth == MAX_DEPTH:
            return
        self.depth += 1
        self.items.append(Mark.SUBSHELL)
        self.read_list(closer)
        self.items.append(Mark.SUBSHELL_END)
        self.depth -= 1

    def skip_past(self, closer: str) -> None:
        end = self.text.find(closer, self.at + 1)
        if end < 0:
            self.at = len(self.text)
        else:
            self.at = end + len(closer)

    def read_word(self, closer: str) -> Word:
        start = self.at
        quoted = False
        while self.at < len(self.text):
            char, pair = self.text[self.at], self.text[self.at : self.at + 2]
            if self.take(PLACEHOLDER):
                continue
            if char == "\\":
                self.at += 2
            elif char == '"':
                quoted = not quoted
                self.at += 1
            elif char == "'" and not quoted:
                self.skip_past("'")
            elif self.text.startswith("$((", self.at):
                self.skip_past("))")
            elif pair == "${":
                self.skip_past("}")
            elif pair == "$(" or (pair in ("<(", ">(") and not quoted):
                self.read_subshell(2, ")")
            elif char == "`" and closer != "`":
                self.read_subshell(1, "`")
            elif pair == "=(" and not quoted:
                self.skip_past(")")
            elif not quoted and char in " \t\r\n;&|()<>`":
                break
            else:
                self.at += 1
        return Word(self.text[start : self.at], start)
