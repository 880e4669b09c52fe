"""What a warning does to a command, and what the next slice finds. The cluster's tests have Slurm give it."""

import json
import sys

import pytest

from tests.harness import only

#: Loaded by every Python of the run. It moves the warning to the moment at which the task makes the file `ready`.
WARN_WHEN_READY = """
    import os, sys

    if "hpckit.runtime" in sys.orig_argv and "job" in sys.orig_argv:
        from hpckit.runtime.preemption import Preemption

        Preemption.has_begun = property(lambda self: os.path.exists(READY))
        Preemption.is_possible = property(lambda self: True, lambda self, value: None)
        Preemption._watch = lambda self, node: 0
        if os.path.exists(READY):
            os.remove(READY)
    """
AWAIT = 'touch ready; until [ -e "$HPCKIT_STOP_FILE" ]; do sleep 0.05; done; sleep 0.3'


@pytest.fixture
def warned(local, monkeypatch):
    local.write("site/sitecustomize.py", WARN_WHEN_READY.replace("READY", repr(f"{local.dir}/ready")))
    monkeypatch.setenv("PYTHONPATH", f"{local.dir}/site", prepend=":")

    def finish(run, check=0, **keys):
        step = {"run": f"echo >> ran; {run}", "checkpoint": {"slices": 2}, "outputs": {"x": "x"}, **keys}
        local.status = local.finish(json.dumps({"steps": {"a": step}}), check=check)
        return only(local.status, "a")

    return finish


@pytest.mark.parametrize("launch", ["single", "torch"])
def test_a_program_that_makes_its_output_after_the_warning_has_succeeded(local, warned, launch):
    local.write("work.sh", f"trap '' USR1; {AWAIT}; echo done > \"$1\"")
    assert warned("bash work.sh {{ outputs.x }}", launch=launch)["attempts"] == 1


def test_a_command_can_say_that_it_has_finished(local, warned):
    run = f'trap : USR1; touch {{{{ outputs.x }}}}; set +e; {AWAIT}; touch {{{{ task.checkpoint }}}}/last "$HPCKIT_DONE_FILE"'
    assert warned(run)["attempts"] == 1


def test_a_script_that_was_cut_between_two_commands_has_not_finished(local, warned):
    local.write("work.sh", f"trap '' USR1; [ -e once ] || {{ touch once; {AWAIT}; }}; echo first > \"$1\"")
    task = warned("trap 'echo >> tidied' EXIT\nbash work.sh {{ outputs.x }}\necho second >> {{ outputs.x }}")
    assert task["attempts"] == 2 and local.lines(task["outputs"]["x"]) == ["first", "second"]
    assert len(local.lines("tidied")) == 2


def test_a_restart_file_beside_the_outputs_is_kept_and_its_program_is_not_taken_for_finished(local, warned):
    local.write(
        "work.sh",
        f"""
        trap '' USR1
        if [ -e "$1.cpt" ]; then echo resumed >> "$1"; exit; fi
        {AWAIT}; echo saved >> "$1"; touch "$1.cpt"
        """,
    )
    task = warned("bash work.sh {{ outputs.x }}")
    assert task["attempts"] == 2 and local.lines(task["outputs"]["x"]) == ["saved", "resumed"]


def test_a_program_that_knows_its_checkpoint_folder_and_saved_nothing_starts_clean_and_that_is_said(local, warned):
    run = "ls -A {{ task.checkpoint }} >> seen; echo >> {{ outputs.x }}; wc -l < {{ outputs.x }} >> seen; touch ready; sleep 600"
    task = warned(run, check=1)
    assert local.lines("seen") == ["1", "1"] and task["message"].endswith("it left no checkpoint")
    assert "no checkpoint, so the next one starts from the beginning" in local.status["steps"]["a"]["warnings"][0]


SAVER = """
    import multiprocessing, os, pathlib, signal, sys, time

    saved = pathlib.Path(sys.argv[1], os.environ["RANK"])
    if saved.exists():
        sys.exit(pathlib.Path(sys.argv[2]).touch())
    loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
    loader.start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    pathlib.Path("up" + os.environ["RANK"]).touch()
    while not os.path.exists("up1"):
        time.sleep(0.05)
    if os.environ["RANK"] == "0":
        pathlib.Path("ready").touch()
    signal.sigwait([signal.SIGUSR1])
    time.sleep(0.2 + int(os.environ["RANK"]))
    assert loader.is_alive()
    saved.touch()
    sys.exit(1)
    """
#: As torchrun, it dies of USR1, and its workers have sessions of their own.
TORCHRUN = f"""
    #!{sys.executable}
    import os, subprocess, sys

    workers = [subprocess.Popen([sys.executable, *sys.argv[1:]], env=os.environ | {{"RANK": rank}}, start_new_session=True) for rank in "01"]
    sys.exit(max(worker.wait() for worker in workers))
    """


@pytest.mark.parametrize("launcher", ["python", "./torchrun"])
def test_every_rank_saves_and_neither_torchrun_nor_a_data_loader_dies_of_the_warning(local, warned, launcher):
    local.write("train.py", SAVER)
    local.write("torchrun", TORCHRUN)
    local.sh("chmod +x torchrun")
    keys = {"launch": "torch", "resources": {"processes": 2}} if launcher == "python" else {}
    assert warned(launcher + " train.py {{ task.checkpoint }} {{ outputs.x }}", **keys)["attempts"] == 2


def test_a_crash_while_saving_is_no_pause(local, warned):
    run = "python -c \"import signal, os, time; signal.signal(signal.SIGUSR1, lambda *_: 1 / 0); open('ready', 'w'); time.sleep(600)\""
    task = warned(run, check=1, launch="torch")
    assert task["attempts"] == 1 and task["message"] == "ZeroDivisionError: division by zero"


def test_a_pool_in_a_function_that_saves_ends_and_warns_nobody(local):
    local.write(
        "lib.py",
        """
        import multiprocessing, time

        def main(ctx):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                next(pool.imap_unordered(time.sleep, [0.3, 600, 600]))
            return ctx.stop_soon
        """,
    )
    status = local.finish(f"""
        defaults: {{call: "lib:main", checkpoint: true}}
        steps: {{a: {{}}, own: {{python: "{sys.executable}"}}}}
        """)
    assert only(status, "a")["value"] is only(status, "own")["value"] is False


def test_a_warning_that_comes_while_a_service_starts_is_a_pause(local, warned):
    service = {
        "run": f"[ -e once ] || {{ touch once; {AWAIT}; }}; touch {{{{ task.dir }}}}/up; sleep 600",
        "ready": "rm {{ task.dir }}/up",
    }
    assert warned("touch {{ outputs.x }}", services={"db": service})["attempts"] == 2
    assert len(local.lines("ran")) == 1
