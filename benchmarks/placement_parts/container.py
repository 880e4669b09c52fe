"""A throw-away container of the mini cluster's image, on a network of its own that leads nowhere."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
#: The images with Slurm 24.11.
IMAGES = "hpckit-mini:trixie-*"


def output(*command: str | Path, stdin: bytes = b"") -> str:
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout.decode()


@dataclass(frozen=True)
class Container:
    name: str

    def write(self, path: str, content: bytes) -> None:
        output("docker", "exec", "--interactive", self.name, "sh", "-c", 'cat > "$0"', path, stdin=content)

    def run(self, *command: str, user: str = "root") -> str:
        return output("docker", "exec", "--user", user, "--env", f"USER={user}", self.name, "nice", *command)

    def results(self, part: str, *arguments: str, user: str = "root") -> list[dict[str, Any]]:
        """Runs one of these modules, which prints a line of JSON for each result."""
        lines = self.run("python", "-m", f"benchmarks.placement_parts.{part}", *arguments, user=user)
        return [json.loads(line) for line in lines.splitlines()]


def find_image() -> str:
    """The newest one. With none, starting the mini cluster builds it."""
    host = output(CHECKOUT / "slurm/engine", "start").strip()
    if host:
        os.environ["DOCKER_HOST"] = host
    if not output("docker", "images", "--quiet", IMAGES):
        output(CHECKOUT / "slurm/cluster", "up", "--slurm", "24.11")
    return output("docker", "images", "--quiet", IMAGES).split()[0]


@contextlib.contextmanager
def started(image: str, topology: str, sinfo: str) -> Iterator[Container]:
    """It has the two files that `slurm/boot replay` reads."""
    name = f"placement-benchmark-{os.urandom(4).hex()}"
    flags = [
        *("--detach", "--init", f"--name={name}", f"--network={name}", "--hostname=replay", "--workdir=/shared"),
        *("--add-host=any-address:0.0.0.0", "--dns=127.0.0.1", f"--volume={CHECKOUT}:/opt/hpckit:ro"),
        *("--tmpfs=/shared:exec,mode=1777", "--tmpfs=/var/lib/slurm"),
        *("--env=CLUSTER_TOPOLOGY=flat", "--env=CLUSTER_CGROUPS=off", "--env=PYTHONPATH=/opt/hpckit"),
    ]
    with contextlib.ExitStack() as stack:
        output("docker", "network", "create", "--internal", name)
        stack.callback(output, "docker", "network", "rm", name)
        subprocess.run(["docker", "run", *flags, image, "sleep", "infinity"], capture_output=True, check=True)
        stack.callback(output, "docker", "rm", "--force", name)
        container = Container(name)
        container.write("/tmp/topology", topology.encode())
        container.write("/tmp/sinfo", sinfo.encode())
        yield container
