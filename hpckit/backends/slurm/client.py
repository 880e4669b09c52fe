"""The Slurm back end: submits, lists, changes and cancels jobs through Slurm's commands."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hpckit.backends.base import (
    BusyError,
    DeniedError,
    EarlyError,
    Estimate,
    JobRequest,
    RefusedError,
    Submission,
    UserCapError,
    with_tokens,
)
from hpckit.backends.slurm import commands, parse
from hpckit.backends.slurm.commands import Result, clean_environment, no_answer
from hpckit.backends.slurm.discovery import Discovery
from hpckit.backends.slurm.refusals import RETRYING, is_outage, refusal
from hpckit.backends.slurm.script import render
from hpckit.backends.slurm.switches import without_switch_wait
from hpckit.model.accounting import Terms
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.model.profile import Profile
from hpckit.model.site import Node, Partition, Site
from hpckit.records.queue import Job

#: sbatch may itself wait for a busy controller for about two minutes.
SUBMIT_TIMEOUT = 150
#: Accounting is asked about so many jobs at a time.
_ACCOUNTED_AT_ONCE = 200


def dependency(waits: Iterable[tuple[str, str]]) -> str:
    return ",".join(f"{kind}:{job.partition(';')[0]}" for kind, job in waits)


class SlurmBackend:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def site(self) -> Site:
        return self._discovery().site()

    def granted(self, job: str) -> Site:
        """A job's own part of the site, as a machine of its own."""
        partition, names, hardware = parse.parse_grant(self._ask("scontrol", "--details", "show", "job", job))
        whole = self.site()
        topology = next((own.topology for own in whole.partitions if own.name == partition), "")
        own = Partition("local", names, default=True, topology=topology)
        return replace(
            whole, backend="local", nodes={n: Node(n, hardware) for n in names}, partitions=(own,), max_jobs=None
        )

    def estimate(self, request: JobRequest) -> Estimate | None:
        # Slurm finds no nodes for a job that is held.
        request = replace(request, directives=tuple(own for own in request.directives if own.name != "hold"))
        request = without_switch_wait(request)
        try:
            result = self._sbatch(["--test-only"], request, {}, self.profile.query_timeout, stdin=render(request))
        except EarlyError:
            return None  # Slurm takes such a job, and only its trial does not
        estimate = parse.parse_estimate(result.stderr + result.stdout)
        return replace(estimate, terms=self._terms(request)) if estimate and request.asks_terms else estimate

    @contextlib.contextmanager
    def held_job(self, request: JobRequest) -> Iterator[str]:
        """The id of a job with the request's directives and no work. It is held, and cancelled afterwards."""
        flags = ["--parsable", "--hold", "--job-name=hpckit-trial", "--output=/dev/null", "--mail-type=NONE"]
        script = render(replace(request, body=("true",)))
        result = self._sbatch(flags, request, {}, self.profile.query_timeout, stdin=script)
        job = parse.parse_job_id(result.stdout)
        if job is None:
            raise no_answer(result)
        try:
            yield job
        finally:
            self.cancel([(job, None)])

    def _terms(self, request: JobRequest) -> Terms:
        with self.held_job(request) as job:
            number, _, cluster = job.partition(";")
            return parse.parse_terms(self._ask("scontrol", *_on(cluster), "--all", "show", "job", number))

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
        raise no_answer(result)

    def jobs(self, known: Collection[str] = (), expected: Mapping[str, str] | None = None) -> list[Job]:
        """A site's squeue may answer from a cache, so the controller is asked about each job that it lacks."""
        jobs = self._listed(known)
        for job in sorted(set(expected or ()) - {job.id for job in jobs}):
            jobs += self._look_up(job)
        return with_tokens(jobs, expected or {})

    def _look_up(self, job: str) -> list[Job]:
        number, _, cluster = job.partition(";")
        result = commands.run(["scontrol", *_on(cluster), "--all", "show", "job", number], self.profile.query_timeout)
        if result.returncode and "Invalid job id" not in result.stderr:
            raise no_answer(result)
        return [own for own in parse.parse_shown_jobs(result.stdout, os.getuid(), cluster) if own.id == job]

    def _listed(self, known: Collection[str]) -> list[Job]:
        flags = ["--noheader", "--all", "--federation", "--states=all", f"--user={os.getuid()}"]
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
            with contextlib.suppress(UnreachableError, DeniedError):  # accounting is optional
                for first in range(0, len(numbers), _ACCOUNTED_AT_ONCE):
                    some = ",".join(numbers[first : first + _ACCOUNTED_AT_ONCE])
                    jobs += parse.parse_accounting(self._ask("sacct", *flags, f"--jobs={some}", *_on(cluster)), cluster)
        return jobs

    def failed_node(self, job: str, index: int | None) -> str | None:
        """Slurm has recorded it since 23.02."""
        number, _, cluster = job.partition(";")
        own = number if index is None else f"{number}_{index}"
        with contextlib.suppress(UnreachableError, DeniedError):  # the controller may have forgotten the job
            if match := re.search(r"\bFailedNode=([\w.-]+)", self._ask("scontrol", *_on(cluster), "show", "job", own)):
                return match[1]
        with contextlib.suppress(UnreachableError, DeniedError):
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

    def _discovery(self) -> Discovery:
        return Discovery(self.profile, self._nodes, self._partition_lines)

    def _sbatch(
        self, words: list[str], request: JobRequest, env: Mapping[str, str], timeout: int, stdin: str = ""
    ) -> Result:
        """A cap that refuses one job of a user who has no other will never let it in."""
        try:
            return self._sbatch_once(words, request, env, timeout, stdin)
        except UserCapError:
            if request.jobs > 1 or self._has_jobs():
                raise
        try:
            return self._sbatch_once(words, request, env, timeout, stdin)  # the last one may have just ended
        except UserCapError as error:
            if self._has_jobs():
                raise
            remedy = "You have no job queued, so this account or QOS may not submit. `hpckit doctor` looks for one."
            raise RefusedError(error.cause, remedy) from None

    def _sbatch_once(
        self, words: list[str], request: JobRequest, env: Mapping[str, str], timeout: int, stdin: str
    ) -> Result:
        env = clean_environment(request) | dict(env)
        result = commands.run(["sbatch", *words], timeout, env, stdin, stop_at="" if stdin else RETRYING)
        if result.returncode == 0:
            return result
        said = re.sub(r"^(sbatch: )?(error: )?", "", f"{result.stderr}{result.stdout}".strip(), flags=re.MULTILINE)
        if parse.parse_job_id(result.stdout) or is_outage(said):
            raise no_answer(result)
        if RETRYING in said:
            raise BusyError("Slurm's queue is full for now")
        if result.returncode < 0:
            raise no_answer(result)
        raise refusal(said or f"sbatch exited with {result.returncode}")

    def _has_jobs(self) -> bool:
        """The controller's own count comes first, since a site's squeue may answer from a cache."""
        accounting = self._discovery().accounting(parse.parse_config(self._ask("scontrol", "show", "config")))
        return any(own.queued for own in accounting.associations) or any(job.alive for job in self._listed(()))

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

    def _ask(self, *command: str) -> str:
        return commands.ask(command, self.profile.query_timeout)

    def _tell(self, *command: str) -> None:
        """For a change to a job, which may have started or ended meanwhile. Raises DeniedError if it is forbidden."""
        result = commands.run(command, self.profile.query_timeout)
        if not result.returncode or re.search(r"Invalid job id|already|no longer pending", result.stderr):
            return
        if command[0] == "scancel" or result.returncode < 0 or is_outage(result.stderr):
            raise no_answer(result)
        raise DeniedError(f"this site does not let a waiting job be changed: {' '.join(result.stderr.split())}")


def _by_cluster(ids: Iterable[str]) -> dict[str, list[str]]:
    clusters: dict[str, list[str]] = {}
    for job in ids:
        number, _, cluster = job.partition(";")
        clusters.setdefault(cluster, []).append(number)
    return clusters


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
