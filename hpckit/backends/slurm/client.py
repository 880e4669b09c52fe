"""Runs Slurm's commands. All of hpckit's talk with the controller passes through here."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hpckit.backends.base import (
    DEVICE_VARIABLES,
    INNER_JOB,
    PLACE_VARIABLES,
    Estimate,
    JobRequest,
    Submission,
    with_tokens,
)
from hpckit.backends.slurm import parse
from hpckit.backends.slurm.refusals import is_outage, refusal
from hpckit.backends.slurm.script import render
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.model.profile import Profile
from hpckit.model.site import Gres, Node, Partition, Site, Topology
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB
from hpckit.records.queue import Job

#: sbatch itself retries a busy controller for about two minutes.
SUBMIT_TIMEOUT = 150

#: Variables that say how to reach Slurm. Every other one of its variables would act as a hidden flag.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_SACK_SOCKET")
_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "PMIX_")
#: Some sites set these for their users. They hold where the script does not say otherwise.
_DEFAULTS = {"SBATCH_ACCOUNT": "account", "SBATCH_QOS": "qos", "SBATCH_RESERVATION": "reservation"}

#: A site's modules set these for its MPI. Inside a job step they are that step's own, and are not handed on.
_FOR_MPI = ("SLURM_MPI_TYPE", "SLURM_PMIX_", "PMIX_MCA_")
#: Without it, a long list of an array's indices is cut short.
_WHOLE_LISTS = {"SLURM_BITSTR_LEN": "0"}
#: Accounting is asked about so many jobs at a time.
_ACCOUNTED_AT_ONCE = 200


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


def dependency(waits: Iterable[tuple[str, str]]) -> str:
    return ",".join(f"{kind}:{job.partition(';')[0]}" for kind, job in waits)


class SlurmBackend:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def site(self) -> Site:
        config = parse.parse_config(self._ask("scontrol", "show", "config"))
        nodes, partitions = self._nodes(), parse.parse_partitions(self._partition_lines(), config, _groups())
        if count := self.profile.gpus_per_node:
            untold = {name: node for name, node in nodes.items() if not node.hardware.count()}
            gres = (Gres("gpu", "", count),)
            nodes |= {name: replace(node, hardware=replace(node.hardware, gres=gres)) for name, node in untold.items()}
        limits = dict(re.findall(r"(\w+)=(\d+)", config.get("SchedulerParameters", "")))
        max_array = int(config.get("MaxArraySize", 1001))
        return Site(
            backend="slurm",
            name=config.get("ClusterName", ""),
            profile=self.profile,
            version=parse.parse_version(config.get("SLURM_VERSION", "")),
            nodes=nodes,
            partitions=partitions,
            topologies=self._topologies(config, partitions, nodes),
            max_array=max(min(max_array, int(limits.get("max_array_tasks", max_array))), 1),
            max_jobs=self.profile.max_jobs or self._job_cap(config),
            max_switch_wait=int(limits.get("max_switch_wait", 300)),
            counts_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
        )

    def granted(self, job: str) -> Site:
        """A job's own part of the site, as a machine of its own."""
        answer = self._ask("squeue", "--noheader", f"--jobs={job}", "--Format=Partition:|,NodeList:|,tres-alloc:")
        partition, names, hardware = parse.parse_grant(answer)
        whole = self.site()
        own = Partition("local", names, default=True, topology=whole.partition(partition).topology)
        return replace(
            whole, backend="local", nodes={n: Node(n, hardware) for n in names}, partitions=(own,), max_jobs=None
        )

    def estimate(self, request: JobRequest) -> Estimate | None:
        result = self._sbatch(["--test-only"], request, {}, self.profile.query_timeout, stdin=render(request))
        return parse.parse_estimate(result.stderr + result.stdout)

    def submit(self, submission: Submission) -> str:
        request = submission.request
        submission.script.write_text(render(request), errors="surrogateescape")
        flags = ["--parsable", f"--job-name={request.name}.{submission.token}"]
        if submission.waits:
            flags += [f"--dependency={dependency(submission.waits)}", "--kill-on-invalid-dep=yes"]
        result = self._sbatch(
            [*flags, str(submission.script), submission.token], request, submission.env, SUBMIT_TIMEOUT
        )
        if job_id := parse.parse_job_id(result.stdout):
            return job_id
        raise _no_answer(result)

    def jobs(self, known: Collection[str] = (), expected: Mapping[str, str] | None = None) -> list[Job]:
        """A site's squeue may answer from a cache, so the controller is asked about each job that it lacks."""
        jobs = self._listed(known)
        for job in sorted(set(expected or ()) - {job.id for job in jobs}):
            jobs += self._look_up(job)
        return with_tokens(jobs, expected or {})

    def _look_up(self, job: str) -> list[Job]:
        number, _, cluster = job.partition(";")
        result = self._run("scontrol", *_on(cluster), "--all", "show", "job", number)
        if result.returncode and "Invalid job id" not in result.stderr:
            raise _no_answer(result)
        return [own for own in parse.parse_shown_jobs(result.stdout, os.getuid(), cluster) if own.id == job]

    def _listed(self, known: Collection[str]) -> list[Job]:
        flags = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
        return [
            job
            for cluster in sorted({"", *_by_cluster(known)})
            for job in parse.parse_queue(
                self._ask("squeue", *flags, f"--format={parse.SQUEUE_FORMAT}", *_on(cluster)), cluster
            )
        ]

    def past(self, ids: Collection[str], since: float) -> list[Job]:
        flags = ["--noheader", "--parsable2", "--allocations", f"--format={parse.SACCT_FORMAT}"]
        flags.append(f"--starttime=now-{int(time.time() - since) + 3600}")
        jobs: list[Job] = []
        for cluster, numbers in _by_cluster(ids).items():
            with contextlib.suppress(UnreachableError):  # accounting is optional
                for first in range(0, len(numbers), _ACCOUNTED_AT_ONCE):
                    some = ",".join(numbers[first : first + _ACCOUNTED_AT_ONCE])
                    jobs += parse.parse_accounting(self._ask("sacct", *flags, f"--jobs={some}", *_on(cluster)), cluster)
        return jobs

    def failed_node(self, job: str, index: int | None) -> str | None:
        """Slurm has recorded it since 23.02."""
        number, _, cluster = job.partition(";")
        own = number if index is None else f"{number}_{index}"
        with contextlib.suppress(UnreachableError):  # the controller may have forgotten the job
            if match := re.search(r"\bFailedNode=([\w.-]+)", self._ask("scontrol", *_on(cluster), "show", "job", own)):
                return match[1]
        with contextlib.suppress(UnreachableError):
            flags = ("--noheader", "--parsable2", "--allocations", "--format=FailedNode", f"--jobs={own}")
            return next(iter(self._ask("sacct", *flags, *_on(cluster)).split()), None)
        return None

    def memory(self) -> float:
        with contextlib.suppress(UnreachableError):
            age = parse.parse_config(self._ask("scontrol", "show", "config")).get("MinJobAge", "")
            return float(match[0]) if (match := re.match(r"\d+", age)) else 0
        return 0

    def cancel(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        ids = [job if index is None else re.sub(r"^\d+", rf"\g<0>_{index}", job) for job, index in jobs]
        for cluster, numbers in _by_cluster(ids).items():
            self._tell("scancel", *_on(cluster), *numbers)

    def confine(self, job: str, exclude: str, switches: str | None = None) -> None:
        number, _, cluster = job.partition(";")
        changes = [f"ExcNodeList={exclude}", *([f"Switches={switches}"] if switches else [])]
        self._tell("scontrol", *_on(cluster), "update", f"JobId={number}", *changes)

    def close(self) -> None:
        """Slurm's jobs need nothing of this process."""

    def _nodes(self) -> dict[str, Node]:
        return parse.parse_nodes(self._ask("scontrol", "--all", "--details", "--oneliner", "show", "node"))

    def _partition_lines(self) -> str:
        return self._ask("scontrol", "--all", "--oneliner", "show", "partition")

    def _topologies(
        self, config: Mapping[str, str], partitions: Iterable[Partition], nodes: Mapping[str, Node]
    ) -> dict[str, Topology]:
        from hpckit.placement.topology import from_features, parse_topologies

        def shown(*name: str) -> Topology:
            topology = parse_topologies(self._ask("scontrol", "show", "topology", *name), "scontrol show topology")[0]
            dragonfly = "dragonfly" in config.get("TopologyParam", "").lower()
            return replace(topology, name="".join(name), dragonfly=dragonfly and topology.kind == "tree")

        found = {name: shown(name) for name in {partition.topology for partition in partitions} if name}
        # Asking a flat site for its topology could crash the controller before 24.05.
        has_plugin = config.get("TopologyPlugin", "").endswith(("tree", "block"))
        found[""] = shown() if has_plugin or found else Topology()
        if file := self.profile.topology_file:
            own = replace(parse_topologies(read_text(Path(file), 64 * MIB), file)[0], source="file")
        else:
            own = from_features(nodes.values() if self.profile.rack_features else (), self.profile.rack_features)
        return {name: own if topology.kind == "flat" else topology for name, topology in found.items()}

    def _job_cap(self, config: Mapping[str, str]) -> int | None:
        if "limits" not in config.get("AccountingStorageEnforce", ""):
            return None
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
            return parse.parse_job_cap(self._ask("scontrol", "-o", "show", "assoc_mgr", f"users={user}"), user)
        except (UnreachableError, KeyError):
            return None  # sites may hide this, and a refusal at the limit is handled too

    def _sbatch(
        self, words: list[str], request: JobRequest, env: Mapping[str, str], timeout: int, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        result = _run(["sbatch", *words], clean_environment(request) | dict(env), timeout, stdin)
        if result.returncode == 0:
            return result
        said = re.sub(r"^(sbatch: )?(error: )?", "", f"{result.stderr}{result.stdout}".strip(), flags=re.MULTILINE)
        if result.returncode < 0 or is_outage(said) or parse.parse_job_id(result.stdout):
            raise _no_answer(result)
        raise refusal(said or f"sbatch exited with {result.returncode}")

    def own_id(self, job: str, index: int | None) -> str:
        """The id of one job of an array, which is all that an older srun takes."""
        number, _, cluster = job.partition(";")
        if index is None:
            return number
        where = [f"--clusters={cluster}"] if cluster else []
        words = self._ask("squeue", *where, "--noheader", f"--jobs={number}_{index}", "--format=%A").split()
        if not words or not words[-1].isdecimal():
            raise HpckitError(f"job {number}_{index} has ended", "See `hpckit status`.")
        return words[-1]

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return _run(command, clean_environment() | _WHOLE_LISTS, self.profile.query_timeout)

    def _ask(self, *command: str) -> str:
        result = self._run(*command)
        if result.returncode:
            raise _no_answer(result)
        return result.stdout

    def _tell(self, *command: str) -> None:
        """For a change to a job, which may have started or ended meanwhile."""
        result = self._run(*command)
        if result.returncode and not re.search(r"Invalid job id|already|no longer pending", result.stderr):
            raise _no_answer(result)


def _run(
    command: Sequence[str], env: Mapping[str, str], timeout: int, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, errors="surrogateescape", process_group=0
        )
    except OSError as error:
        remedy = "Run this where Slurm's commands are on PATH, or use --local."
        raise UnreachableError(f"cannot run {command[0]}: {error.strerror}", remedy) from None
    with child:
        try:
            output, errors = child.communicate(stdin, timeout)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):  # after an interrupt, Python has waited for it briefly
                os.killpg(child.pid, signal.SIGKILL)  # the group, because a site's wrapper may have children
            if isinstance(error, subprocess.TimeoutExpired):
                raise UnreachableError(f"{command[0]} gave no answer in {timeout} s", "Try again later.") from None
            raise
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _no_answer(result: subprocess.CompletedProcess[str]) -> UnreachableError:
    said = " ".join(f"{result.stderr} {result.stdout[-500:]}".split()) or "nothing"
    cause = f"Slurm did not answer: `{shlex.join(result.args)}` exited with {result.returncode} and said: {said}"
    return UnreachableError(cause, "Try again later; repeating a command submits nothing twice.")


def _by_cluster(ids: Iterable[str]) -> dict[str, list[str]]:
    clusters: dict[str, list[str]] = {}
    for job in ids:
        number, _, cluster = job.partition(";")
        clusters.setdefault(cluster, []).append(number)
    return clusters


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _groups() -> set[str]:
    names = set()
    for group in {os.getgid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(group).gr_name)
    return names
