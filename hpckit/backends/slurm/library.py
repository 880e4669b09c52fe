"""Talks to Slurm through pyslurm, and through its commands only for what pyslurm cannot do.

Those are the topology and the configuration, trial submissions, other clusters, the cancelling of part of a waiting
array, and a job with a directive that pyslurm cannot express. It keeps to what pyslurm 24.11 and 25.11 share.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from importlib import metadata
from typing import Any

from hpckit.backends.base import DeniedError, JobRequest, Submission
from hpckit.backends.slurm import parse
from hpckit.backends.slurm.client import SlurmBackend, dependency
from hpckit.backends.slurm.commands import clean_environment
from hpckit.backends.slurm.refusals import refusal
from hpckit.backends.slurm.script import directives_of, render
from hpckit.model.errors import InputError, UnreachableError
from hpckit.model.site import Node
from hpckit.model.units import parse_size, parse_time
from hpckit.records.queue import Job

#: The attribute of a JobSubmitDescription for each directive. --switches has one, but setting it raises.
_ATTRIBUTES = {
    **{name: name for name in ("account", "array", "comment", "licenses", "network", "nodes", "qos", "wckey")},
    "job-name": "name",
    "output": "standard_output",
    "partition": "partitions",
    "constraint": "constraints",
    "exclude": "excluded_nodes",
    "nodelist": "required_nodes",
    "reservation": "reservations",
    "begin": "begin_time",
    "open-mode": "log_files_open_mode",
    "mail-user": "mail_user",
    "ntasks-per-node": "ntasks_per_node",
    "cpus-per-task": "cpus_per_task",
    "time": "time_limit",
    "mem": "memory_per_node",
    "mem-per-cpu": "memory_per_cpu",
    "gres": "gres_per_node",
    "gpus-per-node": "gres_per_node",
}
_SWITCHES: dict[str, tuple[str, Any]] = {
    "no-requeue": ("is_requeueable", False),
    "exclusive": ("resource_sharing", "no"),
}


def inexpressible(request: JobRequest) -> list[str]:
    """The directives for which this job has to go through sbatch."""
    names = [d.name for d in request.directives if d.name not in (_ATTRIBUTES if d.value else _SWITCHES)]
    return names + ["gres"] * ({"gres", "gpus-per-node"} <= {directive.name for directive in request.directives})


def describe(submission: Submission) -> dict[str, Any]:
    """The arguments of the JobSubmitDescription that is the job that sbatch would make."""
    request, found = submission.request, dict[str, Any]()
    env = clean_environment(request) | dict(submission.env)
    for name in ("account", "qos", "reservation"):
        if value := env.get(f"SBATCH_{name.upper()}"):
            found[_ATTRIBUTES[name]] = value
    for directive in directives_of(request):
        name, value = directive.name, directive.value
        if name in ("mem", "mem-per-cpu"):
            found[_ATTRIBUTES[name]] = parse_size(value) >> 20
        elif name in ("time", "ntasks-per-node", "cpus-per-task"):
            found[_ATTRIBUTES[name]] = -(-parse_time(value) // 60) if name == "time" else int(value)
        elif name in ("gres", "gpus-per-node"):
            gres = parse.parse_gres(value if name == "gres" else f"gpu:{value}")
            found["gres_per_node"] = {f"{own.name}{f':{own.model}' * bool(own.model)}": own.count for own in gres}
        else:
            found.update([(_ATTRIBUTES[name], value) if value else _SWITCHES[name]])
    if submission.waits:
        found |= {"dependencies": dependency(submission.waits), "kill_on_invalid_dependency": True}
    return found | {
        "name": f"{request.name}.{submission.token}",
        "ntasks": int(found.get("nodes", 1)) * found.get("ntasks_per_node", 1),
        "script": str(submission.script),
        "script_args": [submission.token],
        "environment": env | {"SLURM_SUBMIT_DIR": os.getcwd(), "SLURM_SUBMIT_HOST": os.uname().nodename},
    }


class PyslurmBackend(SlurmBackend):
    @cached_property
    def api(self) -> Any:
        """The versions are compared first, since a pyslurm for another Slurm may crash as it loads."""
        slurm = ".".join(self._ask("sbatch", "--version").split()[-1].split(".")[:2])
        remedy = "Build it for this Slurm as its own guide says, or remove `client: pyslurm` from the profile."
        try:
            own = metadata.version("pyslurm")
        except metadata.PackageNotFoundError:
            raise InputError(f"pyslurm is not installed; Slurm {slurm} needs pyslurm {slurm}", remedy) from None
        if parse.parse_version(own)[:2] != parse.parse_version(slurm):
            raise InputError(f"pyslurm is {own}, and Slurm is {slurm}", remedy)
        flags = sys.getdlopenflags()
        try:
            import pyslurm
        except ImportError as error:
            raise InputError(f"pyslurm {own} does not load with Slurm {slurm}: {error}", remedy) from None
        finally:
            sys.setdlopenflags(flags)  # it changes them for every later import
        return pyslurm

    def submit(self, submission: Submission) -> str:
        if names := inexpressible(submission.request):
            print(f"note: pyslurm cannot express --{', --'.join(names)}, so sbatch submits this job", file=sys.stderr)
            return super().submit(submission)
        submission.script.write_text(render(submission.request), errors="surrogateescape")
        description = self.api.JobSubmitDescription(**describe(submission))
        # pyslurm hands this process's own SLURM_* variables on, whatever environment it is given.
        hidden = {name: os.environ.pop(name) for name in os.environ.keys() - description.environment.keys()}
        try:
            return str(description.submit())
        except self.api.RPCError as error:
            raise refusal(str(error)) from None
        finally:
            os.environ.update(hidden)

    def _listed(self, known: Collection[str]) -> list[Job]:
        if any(";" in job for job in known):
            return super()._listed(known)
        return parse.parse_queue("\n".join(map(_queue_line, self._own_jobs())))

    def past(self, ids: Collection[str], since: float) -> list[Job]:
        if any(";" in job for job in ids):
            return super().past(ids, since)
        with contextlib.suppress(self.api.RPCError):  # accounting is optional
            wanted = self.api.db.JobFilter(users=[os.getuid()], start_time=int(since) - 3600)
            found = self.api.db.Jobs.load(wanted).values()
            lines = (
                f"{_number(job)}_[{_index(job)}]|{_ending(job)}|{job.nodelist or ''}||{job.name}"
                for job in found
                if _number(job) in ids
            )
            return parse.parse_accounting("\n".join(lines))
        return []

    def cancel(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        records = {job.id: job for job in self._own_jobs() if not job.array_id}
        rest = []
        for number, index in jobs:
            try:
                records[int(number)].cancel()
            except (KeyError, ValueError, self.api.RPCError):
                rest.append((number, index))
        super().cancel(rest)

    def confine(self, job: str, exclude: str, switches: str | None = None) -> None:
        # pyslurm takes an empty list for one that is not to change.
        if exclude and not switches and job.isdecimal():
            with contextlib.suppress(self.api.RPCError):
                self.api.Job(int(job)).modify(self.api.JobSubmitDescription(excluded_nodes=exclude))
                return
        super().confine(job, exclude, switches)

    def _nodes(self) -> dict[str, Node]:
        with self._answering():
            return parse.parse_nodes("\n".join(map(_node_line, self.api.Nodes.load().values())))

    def _partition_lines(self) -> str:
        if parse.parse_version(self.api.__version__) >= (25, 5):
            return super()._partition_lines()  # it does not tell a partition's own topology
        with self._answering():
            return "\n".join(map(_partition_line, self.api.Partitions.load().values()))

    def _own_jobs(self) -> list[Any]:
        with self._answering():
            return [job for job in self.api.Jobs.load().values() if job.user_id == os.getuid()]

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        api = self.api
        try:
            yield
        except api.RPCError as error:
            if "Access/permission denied" in str(error):
                raise DeniedError(f"this site hides that: {error}") from None
            raise UnreachableError(f"Slurm did not answer: {error}", "Try again later.") from None


# Its answers are spelt as Slurm's commands spell them, so that one set of parsers decides what they mean.


def _number(job: Any) -> str:
    return str(job.array_id or job.id)


def _index(job: Any) -> str:
    return str(job.array_tasks_waiting or job.array_task_id or 0)


def _ending(job: Any) -> str:
    return f"CANCELLED by {job.cancelled_by.replace('root', '0')}" if job.cancelled_by else str(job.state)


def _queue_line(job: Any) -> str:
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(job.start_time)) if job.start_time else ""
    nodes = job.allocated_nodes or ""
    return "|".join((_number(job), _index(job), job.state, nodes, start, job.partition, job.state_reason, job.name))


def _line(keys: Mapping[str, Any]) -> str:
    def spelt(value: Any) -> str:
        return (
            ",".join(value)
            if isinstance(value, list)
            else ("NO", "YES")[value]
            if isinstance(value, bool)
            else str(value)
        )

    return " ".join(f"{key}={spelt(value)}" for key, value in keys.items() if value is not None)


def _node_line(node: Any) -> str:
    return _line(
        {
            "NodeName": node.name,
            "CPUAlloc": node.allocated_cpus,
            "CPUEfctv": node.effective_cpus,
            "CPUTot": node.total_cpus,
            "Sockets": node.sockets,
            "CoresPerSocket": node.cores_per_socket,
            "AvailableFeatures": node.available_features,
            "Gres": [f"{name}:{count}" for name, count in node.configured_gres.items()],
            "RealMemory": node.real_memory,
            "AllocMem": node.allocated_memory,
            "MemSpecLimit": node.memory_reserved_for_system,
            "State": node.state,
            "AllocTRES": [f"{name}={count}" for name, count in node.allocated_tres.items()],
        }
    )


def _partition_line(own: Any) -> str:
    return _line(
        {
            "PartitionName": own.name,
            "AllowGroups": own.allowed_groups,
            "AllowAccounts": own.allowed_accounts,
            "AllowQos": own.allowed_qos,
            "DenyAccounts": own.denied_accounts,
            "DenyQos": own.denied_qos,
            "QoS": own.qos,
            "Default": bool(own.is_default),
            "MaxNodes": own.max_nodes,
            "MinNodes": own.min_nodes,
            "MaxTime": own.max_time,
            "MaxCPUsPerNode": own.max_cpus_per_node,
            "Nodes": own.nodes,
            "Hidden": bool(own.is_hidden),
            "RootOnly": bool(own.is_root_only),
            "ReqResv": bool(own.requires_reservation),
            "OverSubscribe": own.oversubscribe,
            "PreemptMode": own.preempt_mode,
            "State": own.state,
            "DefMemPerCPU": own.default_memory_per_cpu,
            "MaxMemPerCPU": own.max_memory_per_cpu,
            "MaxMemPerNode": own.max_memory_per_node,
        }
    )
