"""Runs Slurm's commands, in an environment that gives them no hidden flags."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from hpckit.backends.base import DEVICE_VARIABLES, INNER_JOB, PLACE_VARIABLES, DeniedError, JobRequest
from hpckit.model.errors import HpckitError, UnreachableError

Result = subprocess.CompletedProcess[str]

#: Variables that say how to reach Slurm. Every other one of its variables would act as a hidden flag.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_SACK_SOCKET")
_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "PMIX_")
#: Some sites set these for their users. They hold where the script does not say otherwise.
_DEFAULTS = {"SBATCH_ACCOUNT": "account", "SBATCH_QOS": "qos", "SBATCH_RESERVATION": "reservation"}

#: A site's modules set these for its MPI. Inside a job step they are that step's own, and are not handed on.
_FOR_MPI = ("SLURM_MPI_TYPE", "SLURM_PMIX_", "PMIX_MCA_")
#: Without it, a long list of an array's indices is cut short.
_WHOLE_LISTS = {"SLURM_BITSTR_LEN": "0"}
#: Seconds between looks at what a slow command has said so far.
_LISTEN_INTERVAL = 0.2


def clean_environment(request: JobRequest | None = None) -> dict[str, str]:
    """This process's environment, without what an enclosing job or the user's habits would impose on a command."""
    given = {directive.name for directive in request.directives} if request else set()
    kept = {*_CONNECTION, *(variable for variable, flag in _DEFAULTS.items() if flag not in given)}
    dropped = {*DEVICE_VARIABLES, *PLACE_VARIABLES, "HPCKIT_LOCAL_JOB", INNER_JOB}
    if "SLURM_JOB_ID" in os.environ:
        dropped.add("TMPDIR")
    if "SLURM_STEP_ID" not in os.environ:
        kept.update(name for name in os.environ if name.startswith(_FOR_MPI))
    return {
        name: value
        for name, value in os.environ.items()
        if name in kept or not (name.startswith(_PREFIXES) or name in dropped)
    }


def ask(command: Sequence[str], timeout: float) -> str:
    """What a command prints. Raises UnreachableError or DeniedError."""
    result = run(command, timeout)
    if result.returncode:
        raise failure(result)
    return result.stdout


def run(
    command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None, stdin: str = "", stop_at: str = ""
) -> Result:
    """It is killed if it prints `stop_at` on its standard error."""
    env, pipe = env or clean_environment() | _WHOLE_LISTS, subprocess.PIPE
    try:
        child = subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, errors="surrogateescape", process_group=0
        )
    except OSError as error:
        remedy = "Run this where Slurm's commands are on PATH, or use --local."
        raise UnreachableError(f"cannot run {command[0]}: {error.strerror}", remedy) from None
    with child:
        try:
            output, errors = _communicate(child, stdin, timeout, stop_at)
        except BaseException as error:
            _kill(child)
            if isinstance(error, subprocess.TimeoutExpired):
                raise UnreachableError(f"{command[0]} gave no answer in {timeout} s", "Try again later.") from None
            raise
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def failure(result: Result) -> HpckitError:
    if "Access/permission denied" in result.stderr:
        return DeniedError(f"this site does not allow `{shlex.join(result.args)}`")
    return no_answer(result)


def no_answer(result: Result) -> UnreachableError:
    said = " ".join(f"{result.stderr} {result.stdout[-500:]}".split()) or "nothing"
    cause = f"Slurm did not answer: `{shlex.join(result.args)}` exited with {result.returncode} and said: {said}"
    return UnreachableError(cause, "Try again later; repeating a command submits nothing twice.")


def _communicate(child: subprocess.Popen[str], stdin: str, timeout: float, stop_at: str) -> tuple[str, str]:
    if not stop_at:
        return child.communicate(stdin, timeout)
    assert not stdin  # Popen sends it only in the first call
    deadline = time.monotonic() + timeout
    while True:
        try:
            return child.communicate(timeout=_LISTEN_INTERVAL)
        except subprocess.TimeoutExpired as waiting:
            if time.monotonic() > deadline:
                raise
            if stop_at.encode() in (waiting.stderr or b""):
                _kill(child)


def _kill(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):  # after an interrupt, Python has waited for it briefly
        os.killpg(child.pid, signal.SIGKILL)  # the group, because a site's wrapper may have children
