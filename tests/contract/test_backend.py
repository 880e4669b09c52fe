"""What every back end must do. The Slurm half runs on the mini cluster's login node, through test_on_login_node.py."""

import os
import shutil
import subprocess

import pytest

from hpckit.backends import open_backend
from hpckit.backends.base import Directive, JobRequest, Submission, token_of
from hpckit.model.profile import Profile
from tests.engine.simulated import SimulatedBackend
from tests.harness import until

# Only where that test asks for it, so that running the suite at a real centre submits nothing.
KINDS = ["local", "slurm", "pyslurm"] if os.environ.get("HPCKIT_TEST_SLURM") and shutil.which("sbatch") else ["local"]
KINDS.append("simulated")
BLOCK = "until [ -e {folder}/go ]; do sleep 0.05; done"


class Script(subprocess.Popen):
    """A job of the simulated back end, which here runs its real script."""

    def __init__(self, own):
        request, index = own.submission.request, str(own.job.index)
        command = ["bash", "-c", "\n".join(request.body), "script", own.submission.token]
        env = {**os.environ, **own.submission.env, "SLURM_ARRAY_TASK_ID": index}
        with request.log.with_name(request.log.name.format(index=index)).open("w") as log:
            super().__init__(command, env=env, stdout=log, stderr=log)

    def kill(self):
        super().kill()
        self.wait()


class Bench:
    def __init__(self, kind, folder):
        self.kind = "local" if kind == "local" else "slurm"
        self.client = kind if kind == "pyslurm" else "commands"
        self.simulated = SimulatedBackend(Profile(), Script) if kind == "simulated" else None
        self.folder = folder
        self.backend = self.open()
        self.tokens = {}

    def open(self):
        return self.simulated or open_backend(self.kind, Profile(client=self.client), self.folder / "jobs")

    def submit(self, *lines, jobs=1, waits=(), env=None, throttle=None):
        token = os.urandom(5).hex()
        limit = f"%{throttle}" if throttle else ""
        array = (Directive("array", f"0-{jobs - 1}{limit}"),) if jobs > 1 else ()
        index = "index=${SLURM_ARRAY_TASK_ID:-${HPCKIT_LOCAL_JOB##*.}}"
        body = (index, *(line.replace("{folder}", str(self.folder)) for line in lines))
        log = self.folder / f"{token}-{{index}}.log"
        request = JobRequest("contract", body, array, log, jobs, cpus=0, throttle=throttle)
        job = self.backend.submit(Submission(request, self.folder / f"{token}.sh", token, tuple(waits), env or {}))
        self.tokens[job] = token
        return job

    def states(self, job, backend=None):
        found = [own for own in (backend or self.backend).jobs() if token_of(own) == self.tokens[job]]
        assert all(own.id == job for own in found)
        return [own.state for own in sorted(found, key=lambda own: own.index)]

    def reaches(self, job, *states):
        until(lambda: self.states(job) == list(states), f"{states}", timeout=40)

    def log(self, job, index=0):
        return (self.folder / f"{self.tokens[job]}-{index}.log").read_text()


@pytest.fixture(params=KINDS)
def bench(request, tmp_path):
    bench = Bench(request.param, tmp_path)
    yield bench
    bench.backend.cancel([(job, None) for job in bench.tokens])
    bench.backend.close()


def test_the_site_has_a_default_partition_with_nodes(bench):
    site = bench.backend.site()
    (default,) = (partition for partition in site.partitions if partition.default)
    assert site.backend == bench.kind
    assert default.nodes and all(site.nodes[name].hardware.cpus > 0 for name in default.nodes)


def test_a_job_gets_its_token_and_environment_and_logs_both_streams(bench):
    job = bench.submit('echo "$1 $SECRET"', "echo oops >&2", env={"SECRET": "a b,c"})
    bench.reaches(job, "completed")
    assert bench.log(job) == f"{bench.tokens[job]} a b,c\noops\n"


def test_each_job_of_an_array_has_its_own_index_state_and_log(bench):
    job = bench.submit("echo $index", "exit $((index == 1))", jobs=3)
    bench.reaches(job, "completed", "failed", "completed")
    assert [bench.log(job, index) for index in range(3)] == ["0\n", "1\n", "2\n"]


@pytest.mark.parametrize(("code", "ok", "not_ok"), [(0, "completed", "cancelled"), (3, "cancelled", "completed")])
def test_dependencies_wait_and_then_follow_the_exit_code(bench, code, ok, not_ok):
    parent = bench.submit(BLOCK, f"exit {code}")
    children = {kind: bench.submit("true", waits=[(kind, parent)]) for kind in ("afterok", "afternotok", "afterany")}
    bench.reaches(parent, "running")
    assert [bench.states(child) for child in children.values()] == [["pending"]] * 3
    (bench.folder / "go").touch()
    for kind, state in {"afterok": ok, "afternotok": not_ok, "afterany": "completed"}.items():
        bench.reaches(children[kind], state)


def test_aftercorr_pairs_the_jobs_of_two_arrays(bench):
    parent = bench.submit("exit $((index == 0))", jobs=2)
    child = bench.submit("touch {folder}/ran$index", jobs=2, waits=[("aftercorr", parent)])
    until(lambda: bench.states(child)[-1:] == ["completed"] and "pending" not in bench.states(child), "the child")
    assert [path.name for path in bench.folder.glob("ran*")] == ["ran1"]


def test_a_throttled_array_starts_a_job_only_when_another_has_ended(bench):
    job = bench.submit("until [ -e {folder}/go$index ]; do sleep 0.05; done", jobs=4, throttle=2)
    bench.reaches(job, "running", "running", "pending", "pending")
    (bench.folder / "go1").touch()
    bench.reaches(job, "running", "completed", "running", "pending")


def test_another_process_sees_and_cancels_running_and_waiting_jobs(bench):
    running = bench.submit(BLOCK)
    waiting = bench.submit("touch {folder}/ran", waits=[("afterany", running)])
    bench.reaches(running, "running")
    other = bench.open()
    assert (bench.states(running, other), bench.states(waiting, other)) == (["running"], ["pending"])
    other.cancel([(waiting, None), (running, None)])
    bench.reaches(running, "cancelled")
    bench.reaches(waiting, "cancelled")
    assert not (bench.folder / "ran").exists()


def test_one_job_of_an_array_can_be_cancelled(bench):
    job = bench.submit(BLOCK, jobs=2)
    bench.reaches(job, "running", "running")
    bench.backend.cancel([(job, 1)])
    bench.reaches(job, "running", "cancelled")


def test_cancelling_a_job_that_has_ended_changes_nothing(bench):
    job = bench.submit("true")
    bench.reaches(job, "completed")
    bench.backend.cancel([(job, None)])
    assert bench.states(job) == ["completed"]


def test_a_job_that_ended_by_itself_blames_no_node(bench):
    job = bench.submit("false")
    bench.reaches(job, "failed")
    assert bench.backend.failed_node(job, None) is None
