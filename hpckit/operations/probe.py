"""What the doctor's job does on each of its nodes. Rank 0 gathers the findings through the shared filesystem."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpckit.backends.base import BusyError, EarlyError
from hpckit.backends.slurm.commands import clean_environment
from hpckit.backends.slurm.refusals import refusal
from hpckit.node import gpu_health
from hpckit.operations.gpus import examine_node
from hpckit.runtime import gpu_check
from hpckit.shim.context import Context
from hpckit.system import durable

#: Seconds that a rank waits for another, and that each measurement may take.
PATIENCE = 60
SPELL = 1.5
_GPU_PATIENCE = gpu_health.TIME_LIMIT + gpu_check.TIME_LIMIT + PATIENCE
_BLOCK = 4 << 20
_MAX_WRITTEN = 1 << 30


def probe(paths: list[str], trial: list[str], gpus: dict[str, Any], ctx: Context) -> list[dict[str, Any]] | None:
    """`trial` are the flags of a job to try out from here, and `gpus` the arguments of `examine_node`."""
    folder, rank = ctx.directory, ctx.rank
    secret = os.urandom(16)
    own: dict[str, Any] = {
        "node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "interface": os.environ.get("HPCKIT_INTERFACE"),
        "python": [os.path.realpath(sys.executable), sys.version],
        "unseen": [path for path in paths if not os.path.exists(path)],
        "gpus": examine_node(**gpus),
    }
    # A GPU that hangs holds its rank up for longer than the others would wait for a connection.
    _post(folder / f"{rank}.ready", True)
    for other in range(ctx.world_size):
        _fetch(folder / f"{other}.ready", patience=_GPU_PATIENCE)
    # The ranks are in network order, so neighbours meet within a switch and across switches. One pair at a time.
    with socket.create_server((ctx.address, 0)) as listener:
        _post(folder / f"{rank}.address", [*listener.getsockname(), secret.hex()])
        if rank:
            _receive(listener, secret)
    if rank + 1 < ctx.world_size:
        own["bandwidth"] = _attempt(lambda: _send(*_fetch(folder / f"{rank + 1}.address")))
    _post(folder / f"{rank}.found", own)
    if rank:
        return None
    found = [_fetch(folder / f"{other}.found") for other in range(ctx.world_size)]
    found[0] |= {"storage": _attempt(lambda: _measure_storage(folder / "storage")), "submit": _try_sbatch(trial)}
    return found


def _attempt(measure: Callable[[], Any]) -> Any:
    try:
        return measure()
    except OSError as error:
        return {"error": str(error)}


def _post(file: Path, value: object) -> None:
    durable.write(file, json.dumps(value).encode(), mode=0o600)


def _fetch(file: Path, patience: float = 2 * PATIENCE) -> Any:
    deadline = time.monotonic() + patience
    while file.name not in os.listdir(file.parent):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{file}, which another node should have written, does not show here")
        time.sleep(0.05)
    return json.loads(file.read_text())


def _receive(listener: socket.socket, secret: bytes) -> None:
    listener.settimeout(PATIENCE)
    buffer = bytearray(_BLOCK)
    with contextlib.suppress(OSError):  # the sender reports it
        while True:
            with listener.accept()[0] as link:
                link.settimeout(PATIENCE)
                if hmac.compare_digest(link.recv(len(secret)), secret):
                    while link.recv_into(buffer):
                        pass
                    return


def _send(host: str, port: int, secret: str) -> dict[str, float]:
    with socket.create_connection((host, port), 10) as link:
        link.sendall(bytes.fromhex(secret))
        block, sent, began = bytes(_BLOCK), 0, time.perf_counter()
        while time.perf_counter() - began < SPELL:
            link.sendall(block)
            sent += len(block)
        link.shutdown(socket.SHUT_WR)
        link.recv(1)  # until the other side has it all
        return {"rate": sent / (time.perf_counter() - began)}


def _measure_storage(folder: Path) -> dict[str, float]:
    folder.mkdir()
    try:
        block, began = os.urandom(_BLOCK), time.perf_counter()
        with (folder / "large").open("w+b", buffering=0) as file:
            while time.perf_counter() - began < SPELL and file.tell() < _MAX_WRITTEN:
                file.write(block)
            os.fsync(file.fileno())
            size, writing = file.tell(), time.perf_counter() - began
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            file.seek(0)
            while file.read(_BLOCK):
                pass
            reading = time.perf_counter() - began
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < SPELL and count < 1000:
            (folder / str(count := count + 1)).write_bytes(b"x")
        return {"write": size / writing, "read": size / reading, "creates": count / (time.perf_counter() - began)}
    finally:
        shutil.rmtree(folder)


def _try_sbatch(flags: list[str]) -> str:
    """What it said, if it refused."""
    command = ["sbatch", "--test-only", *flags, "--wrap=true"]
    try:
        done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = f"{done.stderr} {done.stdout}".strip()
    if not done.returncode or isinstance(refusal(said), BusyError | EarlyError):
        return ""  # this job itself may take up the last of the user's room
    return " ".join(said.split()) or "no reason given"
