"""Enters a step's software: its `env`, `modules`, `container`, `conda` and `python`."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from hpckit.model.errors import InputError
from hpckit.model.params import locate
from hpckit.model.secrets import reveal
from hpckit.model.shell import fill_command, script_arguments
from hpckit.model.variables import fill_variable, variables_in
from hpckit.runtime.containers import IMAGE_VALUE, in_container
from hpckit.runtime.task import PAUSED, Task

# A job has the `module` function only if the submitting shell exported it, and cron's does not.
_LOAD_MODULES = """\
if ! type module &>/dev/null; then
    for init in "${MODULESHOME:-/usr/share/modules}/init/bash" /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
        [ -f "$init" ] && . "$init" && break
    done
fi
"""
# A job's shell is not set up for `conda activate`, so the tool is asked for the lines that do it. A node that has no
# such tool can still use an environment by its path, as conda-pack leaves one.
_ACTIVATE = """\
conda=$(type -P "${CONDA_EXE:-conda}" conda | head -n 1)
mamba=$(type -P "${MAMBA_EXE:-micromamba}" micromamba mamba | head -n 1)
if [ -n "$conda" ]; then
    lines=$("$conda" shell.posix activate "$1") || exit
elif [ -n "$mamba" ]; then
    lines=$("$mamba" shell activate --shell bash "$1") || exit
elif [ -d "$1/conda-meta" ]; then
    export CONDA_PREFIX=$1 CONDA_DEFAULT_ENV=$1 PATH=$1/bin:$PATH
    lines='for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ ! -f "$script" ] || . "$script"; done'
else
    echo "error: $HOSTNAME has no conda to find the environment $1 with" >&2
    echo "  Give its path, or load conda under modules." >&2
    exit 1
fi
shift
command=("$@")
set --
eval "$lines"
exec "${command[@]}"
"""
#: The variables that this process has set for the step, each with IMAGE_VALUE where it extends an earlier value.
_own_variables: dict[str, str] = {}


def has_own_python(task: Task) -> bool:
    """Whether the step's Python must be started afresh. Variables such as LD_LIBRARY_PATH act only at a start."""
    return bool(task.step.has_own_interpreter or task.step.env or modules_of(task))


def set_environment(task: Task, again: bool = False) -> None:
    """`again` is for a process that has inherited it, where `/x:$PATH` must not grow a second time."""
    for name, template in task.step.env.items():
        if again and not variables_in(template).isdisjoint(task.step.env):
            continue
        if task.step.container:
            _own_variables[name] = fill_variable(name, template, task.lookup, {**os.environ, name: IMAGE_VALUE})
        os.environ[name] = fill_variable(name, template, task.lookup, os.environ)
    for folder in reversed(import_folders(task)):
        _prepend("PYTHONPATH", folder)


def import_folders(task: Task) -> list[str]:
    """The folders of the run's copy of the code that go first on the import path."""
    if not task.step.code:
        return []
    return [str(task.run.code(task.step.code) / root) for root in task.step.import_roots]


def exec_python(task: Task, role: str) -> NoReturn:
    """Become the step's own Python, playing `role`."""
    exec_in_software(task, python_command(task, role))


def python_command(task: Task, role: str) -> list[str]:
    """For a role that needs all of hpckit. The shim's entry says so in words to a Python that is too old for that."""
    if task.step.has_own_interpreter:
        return [python_of(task), str(shim(task)), *task.argv(role)[3:]]
    return [task.plan.python, *task.argv(role)]


def python_of(task: Task) -> str:
    python = task.text(task.step.python)
    if os.sep in python and not task.step.container:
        return locate(python, Path(task.home))
    return python or "python3"


def shim(task: Task) -> Path:
    """Its entry, in a folder that holds hpckit alone, so that another Python does not meet this one's packages."""
    library = task.run.library
    task.run.make(library)
    link = library / f".{os.urandom(4).hex()}"
    link.symlink_to(_package())
    link.replace(library / "hpckit")
    _prepend("PYTHONPATH", str(library))
    return library / "hpckit/shim/__main__.py"


def exec_command(task: Task, command: str | None = None) -> NoReturn:
    """Become the bash that runs the step's command, or one of its services'."""
    with bash_command(task, command) as (words, _):
        exec_in_software(task, words)


@contextmanager
def bash_command(task: Task, command: str | None = None) -> Iterator[tuple[list[str], int]]:
    """The words that run the step's command or another, and the descriptor that they read it from."""
    put_python_on_path(task)
    trap = _trap(task) if command is None else ""
    # The script may hold credentials and be longer than an argument can, so it lives in a file with no name.
    with tempfile.TemporaryFile() as script:
        filled = fill_command(reveal(command or task.step.action), task.lookup, name_failed_line=True)
        script.write(os.fsencode(trap + filled + "\n"))
        script.seek(0)
        os.set_inheritable(script.fileno(), True)
        yield [bash_of(task), *script_arguments(f"/dev/fd/{script.fileno()}"), task.step.name], script.fileno()


def put_python_on_path(task: Task) -> None:
    if os.sep in task.text(task.step.python):
        os.environ.setdefault("PATH", os.defpath)
        _prepend("PATH", os.path.dirname(python_of(task)))


def bash_of(task: Task) -> str:
    return "bash" if task.step.container else find_bash()


def find_bash() -> str:
    """A step's `env` may set a PATH that leads to no bash."""
    return shutil.which("bash") or shutil.which("bash", path=os.defpath) or "bash"


def _trap(task: Task) -> str:
    """Makes bash outlast the warning while its program saves. It then starts no further command of the script.

    So only a script whose last command has ended well exits with 0.
    """
    if not (saving := task.step.checkpoint):
        return ""
    before_next = f"[[ ! ${{BASH_SOURCE-}} ]] || {{ trap - DEBUG; exit {PAUSED}; }}"
    on_warning = (
        f'_hpckit_code=$?; : >> "$HPCKIT_STOP_FILE"; [ $_hpckit_code = 0 ] || exit {PAUSED}; '
        f"trap {shlex.quote(before_next)} DEBUG"
    )
    return f"trap {shlex.quote(on_warning)} {saving.signal} TERM; "


def exec_in_software(task: Task, command: Sequence[str]) -> NoReturn:
    if conda := task.text(task.step.conda):
        environment = locate(conda, Path(task.home)) if os.sep in conda else conda
        command = [bash_of(task), "-c", _ACTIVATE, "conda", environment, *command]
    if task.text(task.step.container):
        command = in_container(task, command, _own_variables, _package())
    if modules := modules_of(task):
        command = with_modules(modules, command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a command would inherit that
    sys.stdout.flush()
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise InputError(
            f"cannot start {command[0]}: {error.strerror}", "Check that the compute nodes have it."
        ) from None


def with_modules(modules: Sequence[str], command: Sequence[str]) -> list[str]:
    return [find_bash(), "-c", f'{_LOAD_MODULES}module load {shlex.join(modules)} && exec "$@"', "modules", *command]


def modules_of(task: Task) -> list[str]:
    of_site = task.plan.profile.modules if task.plan.backend != "local" else ()
    return " ".join((*of_site, *map(task.text, task.step.modules))).split()


def _package() -> Path:
    return Path(__file__).parent.parent.resolve()


def _prepend(name: str, folder: str) -> None:
    os.environ[name] = os.pathsep.join(filter(None, (folder, os.environ.get(name))))
    _own_variables[name] = folder + os.pathsep + _own_variables.get(name, IMAGE_VALUE)
