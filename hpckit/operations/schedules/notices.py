"""Tells the user of an event, once on each channel."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from email.message import EmailMessage
from pathlib import Path

from hpckit.model.errors import HpckitError
from hpckit.model.params import is_url
from hpckit.operations.schedules.records import Beat, Policy, ScheduleDir
from hpckit.records import files

TIMEOUT = 30
#: Seconds for which a notice that could not be sent is tried again.
PATIENCE = 86400

Notice = Mapping[str, str]


def notify(folder: ScheduleDir, policy: Policy, key: int, notice: Notice) -> Iterator[HpckitError]:
    """`key` names the occasion. Gives an error for each channel that failed; the next tick tries those again."""
    channels: dict[str, tuple[str | None, Callable[[str, Notice], None]]] = {
        "command": (policy.notify_command, _by_command),
        "mail": (policy.notify_mail, _by_mail),
        "webhook": (policy.notify_webhook, _by_webhook),
    }
    for channel, (target, send) in channels.items():
        sent = folder.mark(key, f"{notice['state']}-{channel}")
        if not target or sent.exists() or not (turn := _take_turn(sent)):
            continue
        try:
            if not sent.exists():
                send(target, notice)
                sent.touch()
        except (OSError, ValueError) as error:
            yield HpckitError(f"the notice by {channel} was not sent: {error}", "The next tick tries again.")
        turn.unlink(missing_ok=True)


def _take_turn(sent: Path) -> Path | None:
    """The claim to send. That of a tick that was killed while it sent has lapsed by the next one."""
    for number in itertools.count():
        turn = sent.with_suffix(f".turn{number}")
        if files.claim(turn, Beat(time.time(), os.uname().nodename)):
            return turn
        if (held := files.read(turn, Beat)) is None or time.time() < held.time + 2 * TIMEOUT:
            break
    return None


def _by_command(command: str, notice: Notice) -> None:
    told = {f"HPCKIT_{key.upper()}": value.replace("\0", "") for key, value in notice.items()}
    _feed(["bash", "-c", command], json.dumps(notice).encode() + b"\n", {**os.environ, **told})


def _by_mail(address: str, notice: Notice) -> None:
    subject, body = notice["text"].partition("\n")[0], "".join(f"{key}: {value}\n" for key, value in notice.items())
    if sendmail := shutil.which("sendmail", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/usr/lib"):
        message = EmailMessage()
        message["To"], message["Subject"] = address, subject
        message.set_content(body)
        _feed([sendmail, "-t", "-oi"], message.as_bytes(), os.environ)
    else:
        _feed(["mail", "-s", subject, address], body.encode(errors="replace"), os.environ)


def _by_webhook(target: str, notice: Notice) -> None:
    import http.client
    import urllib.request

    url = target if is_url(target) else Path(target).read_text().strip()
    try:
        request = urllib.request.Request(url, json.dumps(notice).encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=TIMEOUT).close()
    except (ValueError, http.client.HTTPException) as error:
        raise OSError(f"the URL or its answer is not valid ({type(error).__name__})") from None  # the URL is a secret


def _feed(command: list[str], data: bytes, env: Mapping[str, str]) -> None:
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, process_group=0) as child:
        try:
            child.communicate(data, TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            raise OSError(f"it took over {TIMEOUT} s") from None
    if child.returncode:
        raise OSError(f"{command[0]} exited with {child.returncode}")
