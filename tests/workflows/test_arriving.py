"""What a task is given, and what comes back from it."""

import json
import pickle
import platform
import sys
from pathlib import Path

from tests.harness import only


def test_labels_arrive_as_written(local):
    local.write("plates.csv", "id,ver,plate\n001,1.10,12E3\n")
    local.write("lib.py", "def kinds(**given):\n    return [f'{type(v).__name__} {v}' for v in given.values()]\n")
    workflow = """
        params: {lr: 0.1, sizes: [1]}
        steps:
          table: {sweep: plates.csv, run: "echo {{ id }} {{ ver }} {{ plate }} {{ lr }} {{ sizes | json }} > seen"}
          inline: {sweep: {python: [3.10]}, run: "echo python{{ python }} > python"}
          function: {each: table, call: "lib:kinds", args: {a: "{{ ver }}", b: 1e-100, c: "v{{ ver }}"}}
    """
    status = local.finish(workflow, "-p", "lr=1e-3", "-p", "sizes=1,2.50")
    assert local.lines("seen") + local.lines("python") == ["001 1.10 12E3 1e-3 [1,2.50]", "python3.10"]
    assert only(status, "function")["value"] == ["float 1.1", "float 1e-100", "str v1.10"]


SCRIPT = """
    import hpckit

    def double(x):
        return x * 2

    def main():
        import numpy
        step = hpckit.Step(call=double, args={"x": %s})
        run = hpckit.submit(hpckit.Workflow("w", {"a": step}), local=True, label=%s)
        print(run.values()[0]["value"], run.logs("a"))

"""


def test_an_array_arrives_as_one(local):
    local.write(
        "script.py", SCRIPT % ("numpy.array([1.0, 2.0])", None) + "    if __name__ == '__main__':\n        main()"
    )
    assert local.sh("python script.py").stdout.strip() == "[2.0, 4.0]"


def test_a_script_with_no_guard_fails_at_once(local):
    local.write("script.py", SCRIPT % (1, None) + "    main()")
    said = local.sh("python script.py").stdout
    assert "script has no __main__ guard" in said and "waits for the job itself" in said


def test_a_script_with_no_guard_starts_no_chain_of_runs(local):
    local.write("script.py", SCRIPT % (1, "__name__") + "    main()")
    assert "submits a further run" in local.sh("python script.py").stdout
    assert len(list(Path(local.dir, ".hpckit").glob("w.*"))) == 1


def test_infinite_and_large_results_come_back(local):
    local.write(
        "lib.py",
        """
        def make():
            return {"best": float("-inf"), "loss": float("nan"), "text": "x" * 2**21}
        def read(made):
            return f"{made['best']} {made['loss']} {len(made['text'])}"
        """,
    )
    status = local.finish("steps: {a: {call: 'lib:make'}, b: {call: 'lib:read', args: {made: '{{ steps.a.value }}'}}}")
    assert only(status, "b")["value"] == "-inf nan 2097152"
    assert only(status, "a")["value"]["best"] is None
    code = (
        "import hpckit, json; row = hpckit.open_run().values()[0]; print(json.dumps(str([row['best'], row['loss']])))"
    )
    assert local.python(code) == "[-inf, nan]"


def test_a_result_that_json_cannot_hold_is_saved(local):
    local.write("lib.py", "def make():\n    return {'found': [{1, 2}]}\n")
    task = only(local.finish("steps: {a: {call: 'lib:make'}}", check=1), "a")
    assert "value.found.0: it is a set" in task["message"]
    saved = Path(task["log_tail"].rpartition("is saved in ")[2].removesuffix("."))
    assert pickle.loads(saved.read_bytes()) == {"found": [{1, 2}]}


def test_env_extends_a_variable_once(local):
    local.write("bin/tool", "#!/bin/sh\necho found")
    local.write("lib.py", "import os\ndef read(ctx):\n    return ctx.client.submit(os.getenv, 'MORE').result()\n")
    local.sh("chmod +x bin/tool")
    status = local.finish("""
        steps:
          extended: {run: tool | cat > seen, env: {PATH: "$PWD/bin:$PATH"}}
          replaced: {run: echo $PATH > path, env: {PATH: /nowhere}}
          workers: {call: "lib:read", launch: dask, env: {MORE: "${MORE}x"}}
    """)
    assert local.lines("seen") + local.lines("path") == ["found", "/nowhere"]
    assert only(status, "workers")["value"] == "x"


def test_a_failed_line_is_named_and_a_job_script_is_not_for_running(local):
    status = local.finish('steps: {a: {run: "true\\ntest -e gone\\ntrue"}}', check=1)
    assert only(status, "a")["log_tail"] == "hpckit: exit code 1 from line 2: test -e gone"
    said = local.sh("bash .hpckit/*/batches/a/1/job.sh", check=2).stderr
    assert "cannot be started by hand" in said and "hpckit retry" in said


def test_the_recorded_python_is_the_steps(local):
    local.write("other/sitecustomize.py", "import sys\nsys.version = '3.99.1' + sys.version[sys.version.index(' '):]\n")
    own = f"python: {json.dumps(sys.executable)}, env: {{PYTHONPATH: other}}"
    status = local.finish(f"steps: {{a: {{call: 'gc:enable', {own}}}}}")
    assert only(status, "a")["python"] == "3.99.1" and status["versions"]["python"] == platform.python_version()
