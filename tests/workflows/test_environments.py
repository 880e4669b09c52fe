"""A step's own Python, conda environment and container."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import REPOSITORY, only

LIBRARY = """
    import multiprocessing, os, pathlib, sys

    def square(x):
        return x * x

    def main(ctx, numbers, key):
        import hpckit

        assert isinstance(ctx, hpckit.Context) and key == {1: "a"}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            squares = pool.map(square, numbers)
        ctx.progress(1, 2)
        ctx.report(loss=0.5)
        if not (ctx.checkpoint_dir / "saved").exists():
            (ctx.checkpoint_dir / "saved").touch()
            ctx.pause()
        return {"squares": squares, "path": pathlib.Path("/x"), 3: None}

    def fail(how):
        return {"value": lambda: {"a": [{1}]}, "raise": lambda: 1 / 0, "die": lambda: os.kill(os.getpid(), 9)}[how]()

    def look(name):
        return [os.environ.get(name), sys.executable]
    """


@pytest.fixture(scope="session")
def oldest_python(tmp_path_factory):
    """Python 3.9, with no packages."""
    for found in (*Path.home().glob(".pyenv/versions/3.9*/bin/python"), shutil.which("python3.9")):
        if found and subprocess.run([found, "-V"], capture_output=True, check=False).returncode == 0:
            return str(found)
    prefix = conda_environment(tmp_path_factory, "python=3.9")
    return str(prefix / "bin/python")


def conda_environment(tmp_path_factory, package):
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        pytest.skip(f"{package} needs micromamba, mamba or conda to install it")
    prefix = tmp_path_factory.mktemp("conda") / "env"
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([tool, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package], check=True)
    return prefix


def test_a_function_runs_in_python_3_9_with_its_context(local, oldest_python):
    local.write("lib.py", LIBRARY)
    local.write(
        "flow.py",
        f"""
        from hpckit import Step, Workflow

        step = Step(call="lib:main", args={{"numbers": [2, 3], "key": {{1: "a"}}}}, checkpoint=True)
        workflow = Workflow("flow", {{"a": step}}, defaults={{"python": {oldest_python!r}}})
        """,
    )
    task = only(local.json("submit", "flow.py"), "a")
    assert task["value"] == {"squares": [4, 9], "path": "/x", "3": None}
    assert task["python"].startswith("3.9.") and task["attempts"] == 2 and task["metrics"] == {"loss": 0.5}


def test_failures_in_python_3_9_are_told_as_in_hpckit_s_own(local, oldest_python):
    local.write("lib.py", LIBRARY)
    status = local.finish(
        f"""
        defaults: {{python: "{oldest_python}"}}
        steps:
          a: {{call: "lib:fail", sweep: {{how: [value, raise, die]}}, args: {{how: "{{{{ how }}}}"}}}}
          warm: {{call: "lib:square", sweep: {{x: [1, 2]}}, args: {{x: "{{{{ x }}}}"}}, warm: true}}
        """,
        check=1,
    )
    assert [task["message"] for task in status["steps"]["a"]["tasks"]] == [
        "the function's value cannot be kept as JSON: value.a[0]: it is a set",
        "ZeroDivisionError: division by zero",
        "killed by SIGKILL",
    ]
    assert "value.pickle" in status["steps"]["a"]["tasks"][0]["log_tail"]
    assert "need 3.11" in status["steps"]["warm"]["tasks"][0]["log_tail"]


def test_an_array_reaches_another_python_with_no_private_name_of_numpy(local):
    local.write("lib.py", "def main(x):\n    return [str(x.dtype), x.shape, x * 2]")
    seen = local.python(f"""
        import json, numpy, hpckit
        step = hpckit.Step(call="lib:main", args={{"x": numpy.ones((2, 1), "f4")}}, python={sys.executable!r})
        run = hpckit.submit(hpckit.Workflow("flow", {{"a": step}}), local=True)
        run.wait(check=True)
        print(json.dumps(run.values()[0]["value"]))
        """)
    assert seen == ["float32", [2, 1], [[2], [2]]]


@pytest.mark.parametrize("tool", ["micromamba", None])
def test_conda_runs_the_environment_s_activation_scripts(local, tool, monkeypatch):
    if tool and not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    monkeypatch.delenv("CONDA_EXE", raising=False)
    monkeypatch.delenv("MAMBA_EXE", raising=False)
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", local.dir)
    local.write("envs/mine/etc/conda/activate.d/tool.sh", "export TOOL_HOME=$CONDA_PREFIX$UNSET")
    local.sh(f"cd envs/mine; mkdir bin conda-meta; touch conda-meta/history; ln -s {sys.executable} bin/python3")
    local.write("lib.py", LIBRARY)
    where = "conda: mine" if tool else "conda: envs/mine, env: {PATH: '/usr/bin:/bin'}"
    status = local.finish(f"""
        defaults: {{{where}}}
        steps:
          call: {{call: "lib:look", args: {{name: TOOL_HOME}}}}
          run: {{run: 'echo "$TOOL_HOME"; which python3'}}
        """)
    expected = [f"{local.dir}/envs/mine", f"{local.dir}/envs/mine/bin/python3"]
    assert only(status, "call")["value"] == local.hpckit("logs", "run").stdout.splitlines() == expected


def test_a_conda_environment_that_cannot_be_found_says_so(local):
    task = only(local.finish("steps: {a: {run: 'true', conda: nope, env: {PATH: '/usr/bin:/bin', CONDA_EXE: '', MAMBA_EXE: ''}}}", check=1), "a")  # fmt: skip
    assert "has no conda to find the environment nope" in task["log_tail"]


CONTAINED = """
    params: {data: {type: path}}
    defaults:
      container: IMAGE
      inputs: {data: "{{ data }}"}
      env: {MODE: "a,b $(c)", PATH: "/step/bin:$PATH"}
    steps:
      run: {run: 'cat {{ inputs.data }}; echo "$MODE"; echo "$PATH"'}
      call: {call: "lib:look", args: {name: MODE}}
    """


def check_contained(local, image, data):
    local.write("lib.py", LIBRARY)
    data.parent.mkdir()
    data.write_text("outside\n")
    status = local.finish(CONTAINED.replace("IMAGE", image), "-p", f"data={data}")
    seen, mode, path = local.hpckit("logs", "run").stdout.splitlines()[-3:]
    assert (seen, mode) == ("outside", "a,b $(c)") and path.startswith("/step/bin:/image/bin:")
    assert only(status, "call")["value"][0] == "a,b $(c)"


def test_the_exact_command_for_a_container(local, tmp_path, monkeypatch):
    local.write(
        "bin/apptainer",
        f"""
        #!{sys.executable}
        import json, os, sys

        image = sys.argv.index(os.path.abspath("image.sif"))
        json.dump(sys.argv[1:image], open("words-" + os.environ["HPCKIT_STEP"], "w"))
        of_image = {{"MODE": "image", "PYTHONPATH": "/image/lib", "PATH": "/image/bin:" + os.defpath}}
        os.execvpe(sys.argv[image + 1], sys.argv[image + 1 :], os.environ | of_image)
        """,
    )
    local.sh("chmod +x bin/apptainer; touch image.sif")
    monkeypatch.setenv("PATH", f"{local.dir}/bin", prepend=os.pathsep)
    data = tmp_path / "else, where" / "x:1.txt"
    check_contained(local, "image.sif", data)
    words = json.loads(local.read("words-run"))
    assert words[0] == "exec" and set(zip(words[1::2], words[2::2], strict=True)) == {
        ("--mount", f'type=bind,"source={data}","destination={data}"'),
        ("--bind", local.dir),
        ("--bind", str(REPOSITORY / "hpckit")),
    }


@pytest.mark.slow
def test_real_apptainer_gives_the_step_its_env_and_its_inputs(local, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", str(conda_environment(tmp_path_factory, "apptainer") / "bin"), prepend=os.pathsep)
    # The image is a folder that borrows this machine's programs.
    image = tmp_path / "image"
    for folder in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp", "root", ".singularity.d/env"):
        (image / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    (image / ".singularity.d/env/90-environment.sh").write_text("export MODE=image PYTHONPATH=/image/lib PATH=/image/bin:/usr/bin\n")  # fmt: skip
    monkeypatch.setenv("APPTAINER_BIND", "/usr")
    monkeypatch.setenv("APPTAINER_NO_MOUNT", "tmp,home,cwd")
    tried = local.sh(f"apptainer exec {image} true", check=None)
    if tried.returncode:
        pytest.skip(f"Apptainer cannot start here: {tried.stderr}")
    check_contained(local, str(image), tmp_path / "else, where" / "x:1.txt")
