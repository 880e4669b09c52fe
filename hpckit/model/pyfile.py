"""Runs a Python file that defines a workflow."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from hpckit.model.errors import HpckitError, InputError
from hpckit.model.textfile import read_text
from hpckit.model.yamlfile import MAX_BYTES


def run_file(file: Path) -> dict[str, Any]:
    """The names that the file defines. It runs under the module name by which a task imports it."""
    source = read_text(file, MAX_BYTES)
    module = ModuleType(file.stem)
    module.__file__ = str(file)
    try:
        # Standard output is for a command's data, such as that of --json.
        with _imported(module, file.parent), redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise _explain(error, file) from error
    return vars(module)


@contextmanager
def _imported(module: ModuleType, folder: Path) -> Iterator[None]:
    """Lets the module import its neighbours. Afterwards they are forgotten, so the next load sees any edits."""
    before = dict(sys.modules)
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    # Dataclasses look their module up by name. One that has the name already, such as `random`, keeps it.
    sys.modules.setdefault(module.__name__, module)
    try:
        yield
    finally:
        added = sys.modules.keys() - before.keys()
        neighbours = {name for name in added if "." not in name and _is_in(sys.modules[name], folder)}
        for name in added:
            if name.partition(".")[0] in neighbours or name == module.__name__:
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_no_bytecode


def _is_in(module: ModuleType, folder: Path) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(Path(place).parent == folder for place in places if place)


def _explain(error: BaseException, file: Path) -> InputError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    place = f"{file}:{lines[-1]}" if lines else str(file)
    if isinstance(error, SyntaxError) and error.filename:
        return InputError(f"not valid Python: {error.msg}", "Correct that line.", f"{error.filename}:{error.lineno}")
    if isinstance(error, SystemExit):
        remedy = 'Put what only a script should do, such as reading its arguments, under `if __name__ == "__main__":`.'
        return InputError("the file exits while it is being imported", remedy, place)
    if isinstance(error, HpckitError):
        if not error.place or error.place.startswith(f"{file}: "):
            return InputError(error.cause, error.remedy, place + error.place.removeprefix(str(file)))
        return InputError(error.cause, error.remedy, error.place)
    cause = f"importing the file raised {type(error).__name__}: {error}"
    return InputError(cause, f"Correct it. `python {file.name}` shows the whole traceback.", place)
