"""Enters a step's software: its `env`, `modules`, `container` and `python`."""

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
from hpckit.model.params import is_url, locate
from hpckit.model.secrets import reveal
from hpckit.model.shell import fill_command, script_arguments
from hpckit.model.variables import fill_variable, variables_in
from hpckit.runtime.task import SCRATCH, Task

# A job has the `module` function only if the submitting shell exported it, and cron's does not.
_LOAD_MODULES = """\
if ! type module &>/dev/null; then
    for init in "${MODULESHOME:-/usr/share/modules}/init/bash" /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
        [ -f "$init" ] && . "$init" && break
    done
fi
"""


def has_own_python(task: Task) -> bool:
    """Whether the step's Python must be started afresh. Variables such as LD_LIBRARY_PATH act only at a start."""
    step = task.step
    return bool(step.python or step.container or step.env or _modules(task))


def set_environment(task: Task, again: bool = False) -> None:
    """`again` is for a process that has inherited it, where `/x:$PATH` must not grow a second time."""
    for name, template in task.step.env.items():
        if again and not variables_in(template).isdisjoint(task.step.env):
            continue
        os.environ[name] = fill_variable(name, template, task.lookup, os.environ)
    for folder in reversed(import_folders(task)):
        _extend_python_path(folder)


def import_folders(task: Task) -> list[str]:
    """The folders of the run's copy of the code that go first on the import path."""
    if not task.step.code:
        return []
    return [str(task.run.code(task.step.code) / root) for root in task.step.import_roots]


def exec_python(task: Task, role: str) -> NoReturn:
    """Become the step's own Python, playing `role`."""
    exec_in_software(task, python_command(task, role))


def python_command(task: Task, role: str) -> list[str]:
    python = task.text(task.step.python)
    if python or task.step.container:
        _extend_python_path(str(_library(task)))
    if os.sep in python and not task.step.container:
        python = locate(python, Path(task.home))
    return [python or ("python3" if task.step.container else task.plan.python), *task.argv(role)]


def exec_command(task: Task) -> NoReturn:
    """Become the bash that runs the step's command."""
    with bash_command(task) as (command, _):
        exec_in_software(task, command)


@contextmanager
def bash_command(task: Task) -> Iterator[tuple[list[str], int]]:
    """The words that run the step's command, and the descriptor that they read it from."""
    put_python_on_path(task)
    # The script may hold credentials and be longer than an argument can, so it lives in a file with no name.
    with tempfile.TemporaryFile() as script:
        filled = fill_command(reveal(task.step.action), task.lookup, name_failed_line=True)
        script.write(os.fsencode(_trap(task) + filled + "\n"))
        script.seek(0)
        os.set_inheritable(script.fileno(), True)
        yield [bash_of(task), *script_arguments(f"/dev/fd/{script.fileno()}"), task.step.name], script.fileno()


def put_python_on_path(task: Task) -> None:
    if os.sep in (python := task.text(task.step.python)):
        folder = os.path.dirname(locate(python, Path(task.home)))
        os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", os.defpath)


def bash_of(task: Task) -> str:
    return "bash" if task.step.container else _bash()


def _bash() -> str:
    """A step's `env` may set a PATH that leads to no bash."""
    if shutil.which("bash"):
        return "bash"
    return shutil.which("bash", path=os.defpath) or "bash"


def _trap(task: Task) -> str:
    """Makes bash outlast the warning while its program saves. It exits 0, as a failed rank would end the others."""
    if not (saving := task.step.checkpoint):
        return ""
    return f"""trap ': > "$HPCKIT_STOP_FILE"; exit 0' {saving.signal} TERM; """


def exec_in_software(task: Task, command: Sequence[str]) -> NoReturn:
    if image := task.text(task.step.container):
        command = [*_container(task), image if is_url(image) else locate(image, Path(task.home)), *command]
    if modules := _modules(task):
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
    return [_bash(), "-c", f'{_LOAD_MODULES}module load {shlex.join(modules)} && exec "$@"', "modules", *command]


def _modules(task: Task) -> list[str]:
    of_site = task.plan.profile.modules if task.plan.backend != "local" else ()
    return " ".join((*of_site, *map(task.text, task.step.modules))).split()


def _container(task: Task) -> list[str]:
    if task.plan.profile.container_command:
        return list(task.plan.profile.container_command)
    command = [next(filter(shutil.which, ("apptainer", "singularity")), "apptainer"), "exec"]
    if task.batch.shape.gpus_per_node:
        command.append("--rocm" if os.path.exists("/dev/kfd") else "--nv")
    for folder in (
        *dict.fromkeys([task.run.path, task.parents.run.path, task.plan.directory, task.home]),
        _package().resolve(),
        *filter(None, [os.environ.get(SCRATCH)]),
    ):
        command += ["--bind", str(folder)]
    return command


def _package() -> Path:
    return Path(__file__).parent.parent


def _library(task: Task) -> Path:
    """A folder that holds hpckit alone, so that another Python finds it without meeting this one's packages."""
    library = task.run.library
    task.run.make(library)
    link = library / f".{os.urandom(4).hex()}"
    link.symlink_to(_package().resolve())
    link.replace(library / "hpckit")
    return library


def _extend_python_path(folder: str) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
