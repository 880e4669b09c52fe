"""Follows a shell's working directory through a text."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from hpckit.code.syntax import Mark


@dataclass
class WorkingDirectory:
    """`folder` is None where it is not certain, as after a `cd` that may or may not have run."""

    folder: Path | None
    #: Whether the text has a `cd` at all. If so, a function may be called from anywhere.
    moves: bool
    _before_blocks: list[tuple[Path | None, bool]] = field(default_factory=list)
    _before_subshells: list[tuple[Path | None, Mark, bool]] = field(default_factory=list)
    _last: Mark = Mark.LIST_END
    _conditional: bool = False
    _moved_in_block: bool = False
    _function_follows: bool = False

    @property
    def is_conditional(self) -> bool:
        """Whether the command at this point may be passed over."""
        return bool(self._before_blocks or self._before_subshells) or self._last in (Mark.AND, Mark.OR)

    def change(self, folder: Path | None) -> None:
        self.folder = folder
        self._moved_in_block = not self._before_subshells or self._moved_in_block
        if self._last is Mark.OR:
            self.folder = None
        elif self._last is Mark.AND:
            self._conditional = True

    def pass_mark(self, mark: Mark) -> None:
        if mark is Mark.SUBSHELL:
            self._before_subshells.append((self.folder, self._last, self._conditional))
            self._conditional = False
        elif mark is Mark.SUBSHELL_END:
            self.folder, self._last, self._conditional = self._before_subshells.pop()
            return
        elif mark is Mark.FUNCTION:
            self._function_follows = True
        elif mark is Mark.BLOCK:
            self._enter_block()
        elif mark is Mark.BRANCH and self._before_blocks:
            self.folder = self._before_blocks[-1][0]
        elif mark is Mark.BLOCK_END and self._before_blocks:
            self._leave_block()
        elif mark in (Mark.LIST_END, Mark.OR) and self._conditional:
            self.folder, self._conditional = None, False
        self._last = mark

    def _enter_block(self) -> None:
        self._before_blocks.append((self.folder, self._moved_in_block))
        self._moved_in_block = False
        if self._function_follows and self.moves:
            self.folder = None
        self._function_follows = False

    def _leave_block(self) -> None:
        self.folder, moved_before = self._before_blocks.pop()
        if self._moved_in_block:
            self.folder = None
        self._moved_in_block = self._moved_in_block or moved_before
