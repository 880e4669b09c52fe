"""Reads a task's secrets on its node, and keeps them out of its log."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.node.signals import fork, reap, send
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.shim.secrets import held_secrets

#: Seconds for which a log's filter may go on after its task, in case a stray process keeps the pipe open.
_DRAIN = 5


def load_secrets(plan: RunPlan, step: StepPlan | None = None) -> None:
    """Put the declared secrets into this process's environment. Only those that `step` needs have to be there."""
    for marker, source in plan.secrets.items():
        try:
            os.environ[marker] = source.read()
        except InputError:
            if step and marker in step.secrets:
                raise


@contextlib.contextmanager
def open_log(path: Path, plan: RunPlan) -> Iterator[int]:
    """The descriptor that a task prints to. In a run that has secrets, it leads through a process that removes them."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    if not plan.secrets and not held_secrets():
        try:
            yield log
        finally:
            os.close(log)
        return
    source, sink = os.pipe()

    def relay() -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)  # the task may have more to say as it saves
        os.close(sink)
        load_secrets(plan)
        redactor = Redactor(held_secrets())
        with open(log, "wb") as file:
            while block := os.read(source, 1 << 16):
                file.write(redactor.feed(block))
                file.flush()
            file.write(redactor.rest())
        return 0

    pid = fork(relay)
    os.close(source)
    os.close(log)
    try:
        yield sink
    finally:
        os.close(sink)
        deadline = time.monotonic() + _DRAIN
        while not reap([pid]):
            if time.monotonic() > deadline:
                send(pid, signal.SIGKILL)
            time.sleep(0.001)


class Redactor:
    """Puts each secret's marker in its place in a stream. Only bytes that may begin a secret are held back."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._markers = {os.fsencode(secret): marker.encode() for secret, marker in secrets.items()}
        self._held = b""

    def feed(self, block: bytes) -> bytes:
        text, secrets = self._held + block, self._markers
        for secret, marker in secrets.items():
            text = text.replace(secret, marker)
        beginnings = (size for secret in secrets for size in range(1, len(secret)) if text.endswith(secret[:size]))
        cut = len(text) - max(beginnings, default=0)
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> bytes:
        return self._held
