"""Drives hpckit as a user does: from a shell in a project folder, here or on the mini cluster."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parent.parent
CLUSTER = REPOSITORY / "slurm/cluster"
SHARED = REPOSITORY.parent / "shared"


def until(condition, what, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)
    return result


def run(command, check=0, stdin=b"", **options):
    """`check` is the exit code to insist on, or None."""
    done = subprocess.run(command, input=stdin, capture_output=True, check=False, timeout=500, **options)
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert check in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def root(host, script, check=0):
    return run([CLUSTER, "root", host, "bash", "-c", script], check).stdout


def states(status, step):
    return [task["state"] for task in status["steps"][step]["tasks"]]


def only(status, step):
    (task,) = status["steps"][step]["tasks"]
    return task


class Project:
    """`flags` are added to `plan` and `submit`."""

    dir: str
    flags: tuple[str, ...] = ()

    def sh(self, script, check=0, stdin=b""):
        return run(self.command(f"cd {shlex.quote(self.dir)} && {{ {script}\n}}"), check, stdin)

    def spawn(self, script):
        command = self.command(f"cd {shlex.quote(self.dir)} && {script}")
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def write(self, name, content):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        self.sh(f"mkdir -p {shlex.quote(os.path.dirname(name) or '.')} && cat > {shlex.quote(name)}", stdin=data)

    def read(self, path):
        return self.sh(f"cat {shlex.quote(path)}").stdout

    def exists(self, path):
        return self.sh(f"test -e {shlex.quote(path)}", check=None).returncode == 0

    def lines(self, path):
        return self.sh(f"cat {shlex.quote(path)} 2>/dev/null", check=None).stdout.splitlines()

    def line_for(self, verb, *words):
        return shlex.join(["hpckit", verb, *(self.flags if verb in ("plan", "submit") else ()), *map(str, words)])

    def hpckit(self, verb, *words, check=0):
        done = self.sh(self.line_for(verb, *words), check)
        assert "Traceback" not in done.stderr
        return done

    def json(self, verb, *words, check=0):
        return json.loads(self.hpckit(verb, "--json", *words, check=check).stdout)

    def finish(self, workflow=None, *words, check=0):
        """Submit and wait, and give the status. `workflow` becomes flow.yaml."""
        if workflow:
            self.write("flow.yaml", workflow)
        return self.json("submit", "flow.yaml", "--wait", *words, check=check)

    def python(self, code):
        return json.loads(self.sh("python -", stdin=textwrap.dedent(code).encode()).stdout)


class LocalProject(Project):
    flags = ("--local",)
    checkout = str(REPOSITORY)

    def __init__(self, folder):
        folder.mkdir()
        self.dir = str(folder)

    def command(self, script):
        return ["bash", "-c", f"export PATH={shlex.quote(os.path.dirname(sys.executable))}:$PATH; {script}"]


class MiniProject(Project):
    checkout = "/opt/hpckit"
    release = os.environ.get("HPCKIT_SLURM", "24.11")

    def __init__(self):
        self.dir = f"/shared/test-{os.urandom(3).hex()} é"
        self.undo, self.rules = [], None
        run([CLUSTER, "exec", "mkdir", self.dir])

    def command(self, script):
        """The project's bin/ comes first on PATH, and its site.yaml is the profile if there is one."""
        here = shlex.quote(self.dir)
        setup = f"export PATH={here}/bin:$PATH XDG_STATE_HOME={here}/state; [ ! -f {here}/site.yaml ] || export HPCKIT_SITE={here}/site.yaml"
        if extra := os.environ.get("HPCKIT_TEST_PYTHONPATH"):
            setup += f"; export PYTHONPATH={shlex.quote(extra)}"
        return [CLUSTER, "exec", "bash", "-c", f"{setup}; {script}"]

    def profile(self, **keys):
        self.write("site.yaml", json.dumps({"simulated_gpus": True, "poll_interval": "1s", **keys}))

    def require_pyslurm(self):
        if (tried := self.sh("python -c 'import pyslurm'", check=None)).returncode:
            why = tried.stderr.strip().rpartition("\n")[2]
            pytest.skip(f"on the login node: {why}; HPCKIT_TEST_PYTHONPATH can name a folder there that holds it")

    def wrap(self, command, body):
        """Put a script before one of Slurm's commands. It can call the real one as `real`."""
        self.write(
            f"bin/{command}",
            f'#!/bin/bash\nreal() {{ /usr/bin/{command} "$@"; }}\nhere={shlex.quote(self.dir)}\n{body}\n',
        )
        self.sh(f"chmod +x bin/{command}")

    def root(self, host, script, undo=None):
        if undo:
            self.undo.append((host, undo))
        return root(host, script)

    def follow_rules(self, name):
        """Until the test ends."""
        self.rules = name
        run([CLUSTER, "rules", name])

    def drain(self, nodes):
        self.root(
            "controller",
            f"scontrol update node={nodes} state=drain reason=test",
            f"scontrol update node={nodes} state=resume",
        )

    def configure(self, *lines):
        """Add to slurm.conf until the test ends."""
        added = (
            f"cp -n /etc/slurm/slurm.conf /tmp/slurm.conf; printf '%s\\n' {shlex.join(lines)} >> /etc/slurm/slurm.conf"
        )
        reload = "scontrol reconfigure && until scontrol ping >/dev/null; do sleep 0.1; done"
        self.root("controller", f"{added}; {reload}", f"cat /tmp/slurm.conf > /etc/slurm/slurm.conf; {reload}")

    def queue(self, fields="%j"):
        return self.sh(f"/usr/bin/squeue -a -h -r -o {shlex.quote(fields)}").stdout.splitlines()

    def jobs(self, fields="Name"):
        """Every job that was submitted from this project, and that the controller still knows."""
        listed = self.sh(
            f"/usr/bin/squeue -a -h -t all -S i -O {shlex.quote(f'WorkDir:|,{fields}:')}"
        ).stdout.splitlines()
        return [line.partition("|")[2] for line in listed if line.startswith(self.dir)]

    def unattended(self, timeout=120):
        """Wait, without running hpckit, until the queue is empty; then give the status."""
        until(lambda: not self.queue(), "the queue to empty", timeout)
        return self.json("status")

    def resume_nodes(self):
        """Slurm drains a node by itself, as when a killed controller has started one job twice."""
        root("login", "sinfo -h -N -p gpu -t drain,down -o %N | xargs -r -I{} scontrol update node={} state=resume")

    def close(self):
        for host, script in reversed(self.undo):
            root(host, script, check=None)
        root(
            "login",
            'until jobs=$(/usr/bin/squeue -ah -o %F); [ -z "$jobs" ]; do scancel -f -s KILL $jobs; scancel $jobs; sleep 0.3; done',
        )
        if self.rules:
            run([CLUSTER, "rules", "none"])
        self.resume_nodes()
