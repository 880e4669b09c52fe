"""Runs the profile's `gpu_check`, and tells a node that fails it from a check that cannot be run."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import IO

from hpckit.node.gpu_health import NODE_REMEDY, Fault
from hpckit.node.limited import finish_by
from hpckit.runtime.software import find_bash, with_modules

TIME_LIMIT = 120.0
_PROFILE_REMEDY = "Mend `gpu_check` or `modules` in the site profile."
#: What a shell gives for a program that it cannot execute or find, and the loader for one that lacks a library.
_NOT_RUN = {"126", "127"}
#: Python exits with 1 or 2 for these, as a check that has found a fault does.
_PYTHON_NOT_RUN = re.compile(r"^(ModuleNotFoundError|ImportError|SyntaxError): |: can't open file ", re.MULTILINE)
# It notes "began" once the modules are loaded and the check is parsed. Then it notes the exit codes that the check's
# own may hide, as that of `missing | grep H100` does.
_SCRIPT = """\
"$BASH" -n -c "$1" || exit
echo began >&{notes}
command_not_found_handle() {{ echo 127 >&{notes}; echo "$1: command not found" >&2; return 127; }}
eval "set --; $1"'
_codes=("$?" "${{PIPESTATUS[@]}}"); echo "${{_codes[@]}}" >&{notes}; exit "$_codes"'
"""


def run_gpu_check(check: str, modules: Sequence[str], time_limit: float = TIME_LIMIT) -> Fault | None:
    """Run it with these modules loaded. Gives None if it passes."""
    with tempfile.TemporaryFile() as notes, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        command = [find_bash(), "-c", _SCRIPT.format(notes=notes.fileno()), "gpu_check", check]
        if modules:
            command = with_modules(" ".join(modules).split(), command)
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, pass_fds=[notes.fileno()]
        )
        code = finish_by(process, time.monotonic() + time_limit)
        noted, printed, complaint = _text(notes).split(), _text(output), _text(errors)
    if code == 0:
        return None
    if code is None:
        said = f"it hung for {time_limit:g} s"
    else:
        said = (complaint or printed or f"exit code {code}").splitlines()[-1].strip()
    if "began" not in noted or _NOT_RUN & {str(code), *noted} or _PYTHON_NOT_RUN.search(complaint):
        return Fault(f"the site profile's gpu_check cannot be run: {said}", _PROFILE_REMEDY)
    node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    return Fault(f"the GPU check failed on {node}: {said}", NODE_REMEDY, is_of_node=True)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()
