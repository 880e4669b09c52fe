"""Starts a packed task's command straight from its slot, which is several times quicker than a fork of Python."""

from __future__ import annotations

import mmap
import os
import signal
import struct
import tempfile

from hpckit.model.shell import fill_command, script_arguments
from hpckit.model.variables import fill_variable
from hpckit.node.signals import send
from hpckit.runtime import software
from hpckit.runtime.task import Task


def can_spawn(task: Task) -> bool:
    """Whether nothing has to happen in the task's own process before its command starts."""
    step = task.step
    has_software = step.has_own_interpreter or software.modules_of(task)
    return (
        bool(task.worker)
        and step.kind == "run"
        and not (has_software or step.scratch or step.needs_monitor or task.plan.secrets or step.secrets)
    )


class Spawner:
    """One to a slot."""

    def __init__(self, task: Task) -> None:
        self._environment = dict(os.environ) | task.shared_environment()
        self._bash = software.find_bash()
        self._script = tempfile.TemporaryFile()  # noqa: SIM115  # it serves for as long as the slot does
        os.set_inheritable(self._script.fileno(), True)
        self._arguments = ["bash", *script_arguments(f"/dev/fd/{self._script.fileno()}"), task.step.name]
        self._imports = software.import_folders(task)
        self._group = _start_watchdog()

    def start(self, task: Task, log: int) -> int:
        """Gives the id of the process, which leads a group of its own."""
        env = self._environment | task.own_environment()
        env["PWD"] = task.working_directory
        for name, template in task.step.env.items():
            env[name] = fill_variable(name, template, task.lookup, env)
        if self._imports:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (*self._imports, env.get("PYTHONPATH"))))
        script = os.fsencode(fill_command(task.step.action, task.lookup, name_failed_line=True) + "\n")
        os.ftruncate(self._script.fileno(), os.pwrite(self._script.fileno(), script, 0))
        os.chdir(env["PWD"])
        redirections = [(os.POSIX_SPAWN_DUP2, log, 1), (os.POSIX_SPAWN_DUP2, log, 2)]
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores them, and a command would inherit that
        pid = os.posix_spawn(
            self._bash, self._arguments, env, file_actions=redirections, setpgroup=0, setsigdef=defaults
        )
        struct.pack_into("i", self._group, 0, pid)
        return pid

    def ended(self) -> None:
        struct.pack_into("i", self._group, 0, 0)


def _start_watchdog() -> mmap.mmap:
    """A process that outlives this one just to kill the group whose id is then in the shared memory that this gives."""
    group, (watched, held) = mmap.mmap(-1, 4), os.pipe()
    if os.fork() == 0:
        try:
            os.setpgid(0, 0)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            os.dup2(watched, 0)
            os.closerange(1, max(held, watched) + 256)
            os.read(0, 1)
            (pid,) = struct.unpack_from("i", group)
            if pid:
                send(-pid, signal.SIGKILL)
        finally:
            os._exit(0)
    os.close(watched)
    return group
