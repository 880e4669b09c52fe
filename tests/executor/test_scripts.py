"""The executor in scripts and notebooks, here and on Slurm."""

import textwrap

import nbclient
import nbformat
import pytest

from tests.harness import until

PRELUDE = """
import json, os, subprocess, time
import hpckit

def hold(name):
    open(f"began-{name}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    return name

def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)

def job():
    return os.environ["SLURM_JOB_ID"]
"""


def script(project, code):
    return project.python(f"{PRELUDE}\nLOCAL = {bool(project.flags)}\n{textwrap.dedent(code)}")


def test_the_work_outlives_its_submitter_and_attach_finds_it(project):
    project.write("own.py", "def double(x): return 2 * x")
    script(
        project,
        """
        import own
        pool = hpckit.Executor(2, name="fit", local=LOCAL)
        for name in "abc":
            pool.submit(hold, name)
        pool.submit(own.double, 21)
        pool.submit(divmod, 1, 0)
        print(0)
        """,
    )
    until(lambda: project.exists("began-a"), "a call to begin")
    project.write("go", "")
    until(lambda: project.json("status", "fit", check=None)["state"] == "failed", "the calls to end")
    found = "print(json.dumps([str(f.exception() or f.result()) for f in hpckit.Executor.attach('fit').futures()]))"
    values = script(project, found)
    assert values[:4] == ["a", "b", "c", "42"] and "by zero" in values[4]


def test_an_initializer_sets_a_script_s_globals_once_for_each_worker(project):
    code = """
        model = None

        def load(size):
            global model
            model = [size, os.urandom(4).hex()]

        with hpckit.Executor(1, initializer=load, initargs=(7,), local=LOCAL) as pool:
            print(json.dumps([pool.submit(lambda: model).result(), pool.submit(lambda: model[:]).result()]))
    """
    first, second = script(project, code)
    assert first == second and first[0] == 7


def test_an_interrupt_ends_the_script_and_not_the_work(local):
    code = """
        try:
            with hpckit.Executor(1, local=True) as pool:
                future = pool.submit(hold, "a")
                until(future.running)
                os.kill(os.getpid(), 2)
                future.result()
        except KeyboardInterrupt:
            print(json.dumps(future.done()))
    """
    assert script(local, code) is False
    local.write("go", "")
    assert script(local, "print(json.dumps(hpckit.Executor.attach().futures()[0].result()))") == "a"


def test_a_notebook_s_functions_run_and_its_view_follows_them(local):
    cells = [
        "import hpckit\npool = hpckit.Executor(1, local=True)\npool",
        "class Point:\n    x = 4\ndef make(): return Point()",
        "with pool:\n    point = pool.submit(make).result()\n    pool.submit(make)\nprint(isinstance(point, Point), point.x)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": local.dir}}).execute()
    assert notebook.cells[2].outputs[0].text == "True 4\n"
    assert "2 succeeded" in notebook.cells[0].outputs[0].data["text/html"]


def test_a_cancelled_job_resolves_its_futures_and_later_calls_get_new_workers(mini):
    code = """
        with hpckit.Executor(1) as pool:
            first = pool.submit(job).result()
            futures = [pool.submit(hold, name) for name in "ab"]
            until(futures[0].running)
            subprocess.run(["scancel", first], check=True)
            print(json.dumps([first, [f.exception().cause for f in futures], pool.submit(job).result()]))
    """
    first, causes, later = script(mini, code)
    assert causes == [f"job {first} was cancelled"] * 2 and later != first


def test_a_call_that_overruns_its_time_fails_alone(mini):
    code = """
        with hpckit.Executor(1, time="3s") as pool:
            print(json.dumps([pool.submit(hold, "a").exception().cause, pool.submit(abs, -1).result()]))
    """
    cause, value = script(mini, code)
    assert cause.startswith("reached its time limit") and value == 1


@pytest.mark.slow
def test_calls_that_outlast_their_jobs_fail_at_once(mini):
    mini.profile(default_time="1m")
    code = """
        with hpckit.Executor(2) as pool:
            futures = [pool.submit(hold, name) for name in "ab"]
        print(json.dumps([[f.exception().cause for f in futures], os.listdir(pool.run.dir / "batches/calls")]))
    """
    causes, batches = script(mini, code)
    assert all(cause.startswith("reached its time limit") for cause in causes) and batches == ["1"]


def test_a_refused_submission_fails_the_futures_and_breaks_the_executor(mini):
    refusal = "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified"
    mini.wrap("sbatch", f'[ ! -e "$here/refuse" ] || {{ echo "{refusal}" >&2; exit 1; }}; real "$@"')
    code = """
        with hpckit.Executor(1) as pool:
            open("refuse", "w").close()
            first = pool.submit(abs, 1).exception()
            try:
                pool.submit(abs, 2)
            except RuntimeError as error:
                print(json.dumps([str(first), type(error).__name__]))
    """
    first, second = script(mini, code)
    assert "account" in first and second == "BrokenExecutor"


def test_idle_workers_leave_a_busy_one_and_come_back_up_to_the_limit(mini):
    code = """
        def running():
            listed = subprocess.run(["squeue", "-h", "-r", "-o", "%j"], capture_output=True, text=True)
            return listed.stdout.count("pool.calls")

        with hpckit.Executor(3, name="pool", gpus=1, idle="2s") as pool:
            futures = [pool.submit(hold, "a")]
            until(lambda: futures[0].running() and running() == 1)
            futures += [pool.submit(hold, name) for name in "bcde"]
            until(lambda: sum(future.running() for future in futures) == 3)
            most = running()
            open("go", "w").close()
        print(json.dumps([most, [future.result() for future in futures]]))
    """
    assert script(mini, code) == [3, list("abcde")]
    assert mini.json("status")["steps"]["calls"]["counts"] == {"succeeded": 5}


def test_what_an_initializer_changes_in_place_reaches_the_calls(local):
    seen = local.python("""
        import json, hpckit

        STATE = {}

        class Config:
            scale = 1

        def start():
            STATE["scale"] = Config.scale = 10

        def look(config):
            return [STATE, Config.scale, config.scale]

        with hpckit.Executor(1, local=True, initializer=start) as pool:
            print(json.dumps(list(pool.map(look, [Config(), Config()]))))
        """)
    assert seen == [[{"scale": 10}, 10, 10]] * 2
