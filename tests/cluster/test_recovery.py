"""Failures are told apart, and recovered from with nobody logged in."""

import json

import pytest

from tests.harness import only, states, until

GATE = "until test -e go; do sleep 0.1; done"
EAT = "python -c 'b\"x\" * (300 << 20)'"


@pytest.fixture
def limits(cluster):
    if not cluster["limits_memory"]:
        pytest.skip("the mini cluster limits memory only on a Docker host with cgroup v1")


def submit_and_start(mini, flow):
    """Gives the step a's task, once it has written to the file ran."""
    mini.write("flow.yaml", flow)
    mini.hpckit("submit", "flow.yaml")
    until(lambda: mini.lines("ran"), "the task")
    return only(mini.json("status"), "a")


def shorten(mini, job):
    """Bring the time limit forward, as waiting for it would."""
    mini.root("controller", f"scontrol update job={job} EndTime=now+1")


def test_out_of_memory_comes_back_with_more_and_an_ordinary_error_does_not(mini, limits):
    mini.write(
        "flow.yaml",
        f"""
        x-small: &small {{resources: {{memory: 100M}}, retries: 2}}
        steps:
          swallowed:
            <<: *small
            run: |
              echo $SLURM_MEM_PER_NODE; {EAT} 2>/dev/null || true
          ranks:
            resources: {{memory: 100M, processes: 2, nodes: 2}}
            retries: 2
            launch: ranks
            run: |
              {EAT}
          ordinary: {{<<: *small, run: "echo $SLURM_MEM_PER_NODE; false"}}
          child: {{after: [swallowed, ranks], run: "true"}}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended()
    assert [line for line in mini.hpckit("logs", "swallowed").stdout.splitlines() if line.isdecimal()] == [
        "100",
        "200",
        "400",
    ]
    assert mini.hpckit("logs", "ordinary").stdout.split() == ["100"] * 3
    assert [failure["reason"] for failure in only(status, "ranks")["failures"]] == ["out_of_memory"] * 2
    assert [step["state"] for step in status["steps"].values()] == ["succeeded", "succeeded", "failed", "succeeded"]


def test_one_task_out_of_memory_in_a_pack_spares_the_others(mini, limits):
    status = mini.finish(
        f"""
        steps:
          a:
            sweep: {{i: {{range: 4}}}}
            pack: 4
            resources: {{memory: 60M}}
            run: |
              if [ {{{{ i }}}} = 2 ]; then {EAT}; else sleep 3; fi
        """,
        check=1,
    )
    assert states(status, "a") == ["succeeded", "succeeded", "failed", "succeeded"]
    assert status["steps"]["a"]["tasks"][2]["reason"] == "out_of_memory"
    assert mini.json("retry", "--memory", "500M", "--wait")["state"] == "succeeded"


@pytest.mark.parametrize(
    ("fault", "state", "cause"),
    [
        ("scancel {job}", "cancelled", "was cancelled"),
        ("scancel --batch --signal=KILL {job}", "failed", "unknown reason"),
        ("scontrol update node={node} state=down reason=test", "failed", "the node gpu01 failed"),
    ],
)
def test_a_dead_job_ends_the_wait_with_its_cause_and_no_accounting(mini, fault, state, cause):
    mini.wrap("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    task = submit_and_start(mini, f"steps: {{a: {{run: 'echo >> ran; {GATE}'}}, b: {{after: a, run: 'true'}}}}")
    mini.root(
        "controller", fault.format(job=task["job"], node=task["nodes"][0]), "scontrol update node=gpu01 state=resume"
    )
    status = mini.json("wait", "--timeout", "30s", check=1)
    assert (only(status, "a")["state"], only(status, "b")["state"]) == (state, "blocked")
    assert cause in only(status, "a")["message"]
    until(lambda: not mini.queue(), "the child to leave the queue")


def test_a_cancel_is_never_retried_even_after_slurm_forgot_the_job(mini):
    mini.configure("MinJobAge=2")
    mini.wrap("sacct", "exit 1")
    mini.profile(submit_from_nodes=False)
    task = submit_and_start(mini, f"steps: {{a: {{run: 'echo >> ran; {GATE}', retries: 3, checkpoint: true}}}}")
    mini.sh(f"scancel {task['job']}")
    until(lambda: not mini.jobs(), "Slurm to forget the job", timeout=120)
    assert only(mini.json("wait", check=1), "a")["message"] == f"job {task['job']} was cancelled"
    assert len(mini.lines("ran")) == 1


def test_a_node_failure_comes_back_on_another_node(mini):
    flow = "steps: {a: {run: 'hostname >> ran; test -e once || { touch once; sleep 600; }', retries: 1}, b: {after: a, run: 'true'}}"
    (node,) = submit_and_start(mini, flow)["nodes"]
    mini.root(
        "controller", f"scontrol update node={node} state=down reason=test && scontrol update node={node} state=resume"
    )
    status = mini.unattended()
    assert status["state"] == "succeeded" and only(status, "a")["failures"][0]["node"] == node
    assert len(set(mini.lines("ran"))) == 2


@pytest.mark.parametrize("step", ["resources: {gpus: 1}", "launch: ranks, resources: {gpus: 4}"])
def test_a_node_that_fails_the_gpu_check_is_named_and_avoided(mini, step):
    mini.profile(gpu_check="test $(hostname) != gpu01 || { echo GPU has fallen off the bus; false; }")
    mini.write("flow.yaml", f"steps: {{a: {{run: 'true', retries: 1, {step}}}}}")
    mini.hpckit("submit", "flow.yaml")
    task = only(mini.unattended(), "a")
    assert task["state"] == "succeeded" and "gpu01" not in task["nodes"]
    assert task["failures"] == [
        {"reason": "gpu", "message": "the GPU check failed on gpu01: GPU has fallen off the bus", "node": "gpu01"}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["single", "ranks", "dask"])
def test_the_gpu_check_has_the_profiles_modules_and_excludes_no_node_without_them(mini, launch):
    mini.write("tools/site-smi", '#!/bin/sh\necho checked >> "$(dirname "$0")/log"\n')
    mini.write("modules/smi", f"#%Module\nprepend-path PATH {{{mini.dir}/tools}}\n")
    mini.write("flow.yaml", f"steps: {{a: {{run: 'true', launch: {launch}, resources: {{gpus: 1}}}}}}")
    mini.sh("chmod +x tools/site-smi")
    mini.profile(gpu_check="site-smi")
    (failure,) = only(mini.finish(check=1), "a")["failures"]
    assert (failure["reason"], failure["node"]) == ("error", None) and "site-smi: command not" in failure["message"]
    mini.profile(gpu_check="site-smi", modules="smi")
    mini.sh("MODULEPATH=$PWD/modules hpckit submit flow.yaml --label again --wait")
    assert mini.lines("tools/log") == ["checked"]


def test_a_packed_task_that_overruns_comes_back_with_more_time(mini):
    status = mini.finish(
        "steps: {a: {sweep: {s: [0, 0.1, 4]}, run: 'sleep {{ s }}', resources: {time: 2s}, retries: 1}}"
    )
    assert [task["attempts"] for task in status["steps"]["a"]["tasks"]] == [1, 1, 2]
    assert status["steps"]["a"]["tasks"][2]["failures"][0]["message"] == "reached its time limit of 2s"


@pytest.mark.slow
def test_a_job_at_its_time_limit_comes_back_with_more_up_to_the_partition_limit(mini):
    flow = "steps: {a: {run: 'echo >> ran; test -e once || { touch once; sleep 600; }', retries: 1, resources: {time: 15h}}}"
    shorten(mini, submit_and_start(mini, flow)["job"])
    assert only(mini.unattended(), "a")["failures"][0]["reason"] == "timeout"
    assert [job for job in mini.jobs("Name:|,TimeLimit") if "flow.a" in job][-1].endswith("|1-00:00:00")


@pytest.mark.slow
def test_python_and_shell_steps_go_on_across_time_limits_while_dependants_wait(mini):
    mini.write(
        "lib.py",
        """
        import time

        def slices(ctx):
            done = len(list(ctx.checkpoint_dir.iterdir()))
            if done == 2:
                return done + 1
            while not ctx.stop_soon:
                time.sleep(0.1)
            (ctx.checkpoint_dir / str(done)).touch()
            ctx.pause()
        """,
    )
    mini.write(
        "flow.yaml",
        """
        x-shell: &shell |
          saved={{ task.checkpoint }}/rank${RANK:-}
          echo >> "$saved.started"; echo slice $(wc -l < "$saved.started")
          trap 'echo saved; exit 1' USR2
          [ $(wc -l < "$saved.started") = 3 ] || { sleep 600 & wait; }
        steps:
          python: {call: "lib:slices", checkpoint: true, resources: {time: 1m}}
          shell: {run: *shell, checkpoint: {signal: USR2}, resources: {time: 1m}}
          ranks: {run: *shell, checkpoint: {signal: USR2}, launch: ranks, resources: {time: 1m, nodes: 2}}
          child: {after: [shell, ranks], run: "echo {{ steps.python.value }}"}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended(300)
    assert [only(status, step)["attempts"] for step in status["steps"]] == [3, 3, 3, 1]
    assert mini.hpckit("logs", "shell").stdout.splitlines() == ["slice 1", "saved", "slice 2", "saved", "slice 3"]
    assert mini.hpckit("logs", "child").stdout == "3\n"


@pytest.mark.slow
def test_a_packed_job_near_its_limit_hands_the_rest_on(mini):
    mini.profile(default_time="1m")
    mini.write(
        "flow.yaml",
        """
        steps:
          a: {sweep: {i: {range: 6}}, pack: 6, run: "sleep 20; echo {{ i }} >> ran", resources: {gpus: 2}}
          b: {after: a, run: "wc -l < ran"}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended(300)
    assert [task["attempts"] for task in status["steps"]["a"]["tasks"]] == [1] * 6
    assert len({task["job"] for task in status["steps"]["a"]["tasks"]}) > 1
    assert mini.hpckit("logs", "b").stdout == "6\n"


def test_a_preempted_step_saves_and_goes_on_without_using_a_retry(mini):
    mini.write(
        "lib.py",
        """
        import time

        def main(ctx):
            if (ctx.checkpoint_dir / "saved").exists():
                return "resumed"
            open("ran", "w").write("yes")
            while not ctx.stop_soon:
                time.sleep(0.1)
            (ctx.checkpoint_dir / "saved").touch()
            ctx.pause()
        """,
    )
    task = submit_and_start(mini, 'steps: {a: {call: "lib:main", checkpoint: true, resources: {partition: scavenger}}}')
    mini.sh(f"sbatch -w {task['nodes'][0]} --exclusive -o /dev/null --wrap true")
    task = only(mini.unattended(), "a")
    assert (task["state"], task["attempts"], task["value"]) == ("succeeded", 2, "resumed")


def test_an_output_may_be_slow_to_show_but_not_absent(mini):
    mini.profile(file_latency="6s")
    mini.write(
        "flow.yaml",
        """
        steps:
          late: {run: "echo {{ outputs.x }} > ran", outputs: {x: x}}
          never: {run: "true", outputs: {x: x}}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    mini.sh('until test -s ran; do sleep 0.1; done; sleep 2; touch "$(cat ran)"')
    status = mini.json("wait", check=1)
    assert only(status, "late")["state"] == "succeeded"
    assert only(status, "never")["outputs"]["x"] in only(status, "never")["message"]


def test_a_start_up_failure_reaches_the_caller_and_is_not_repeated_for_ever(mini):
    mini.write("flow.yaml", "steps: {a: {run: 'true', retries: 1}, b: {run: 'true', modules: no/such}}")
    raised = mini.python("""
        import json, sys, hpckit

        sys.executable = "/only/on/the/login/node/python"
        try:
            hpckit.submit("flow.yaml").wait(60, check=True)
        except hpckit.HpckitError as error:
            print(json.dumps(str(error)))
        """)
    assert "/only/on/the/login/node/python: No such file" in raised
    assert only(mini.json("status"), "a")["attempts"] == 2


def test_a_module_that_does_not_load_fails_the_task_with_its_message(mini):
    task = only(mini.finish("steps: {a: {run: 'touch ran', modules: no/such}}", check=1), "a")
    assert "no/such" in task["log_tail"] and not mini.exists("ran")


def test_nodes_record_their_results_at_once_where_locks_and_hard_links_fail(mini):
    mini.write(
        "nolocks/sitecustomize.py",
        """
        import errno, fcntl, os

        def refuse(*_, **__):
            raise OSError(errno.ENOSYS, "Function not implemented")

        fcntl.flock = fcntl.lockf = os.link = refuse
        """,
    )
    mini.write(
        "flow.yaml",
        "steps: {a: {sweep: {i: {range: 120}}, run: 'echo {{ i }} >> ran; sleep 0.1', resources: {gpus: 1}}}",
    )
    mini.sh('PYTHONPATH="$PWD/nolocks" hpckit submit flow.yaml --wait')
    assert sorted(map(int, mini.lines("ran"))) == list(range(120))
    assert len({task["nodes"][0] for task in mini.json("status")["steps"]["a"]["tasks"]}) > 1


def start_a_program_that_saves(mini, launch):
    mini.write(
        "sim.py",
        """
        import pathlib, signal, sys, time

        saved = pathlib.Path(sys.argv[1], "saved")
        if saved.exists():
            sys.exit(print("resumed"))
        warnings = {signal.SIGUSR1, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, warnings)
        pathlib.Path("ran").write_text("yes")
        signal.sigwait(warnings)
        time.sleep(1)
        saved.touch()
        """,
    )
    step = f"launch: {launch}, checkpoint: true, resources: {{partition: scavenger}}"
    return submit_and_start(
        mini, f"steps: {{a: {{run: 'python sim.py {{{{ task.checkpoint }}}}; echo done', {step}}}}}"
    )


@pytest.mark.parametrize("launch", [pytest.param("single", marks=pytest.mark.slow), "ranks"])
def test_a_preempted_program_has_time_to_save_and_is_not_taken_for_finished(mini, launch):
    task = start_a_program_that_saves(mini, launch)
    mini.sh(f"sbatch -w {task['nodes'][0]} --exclusive -o /dev/null --wrap true")
    assert only(mini.unattended(), "a")["attempts"] == 2
    assert [line for line in mini.hpckit("logs").stdout.splitlines() if " " not in line] == ["resumed", "done"]


@pytest.mark.parametrize("launch", ["single", "ranks"])
def test_a_program_may_save_between_slurm_s_term_and_its_kill(mini, launch):
    mini.sh(f"scancel {start_a_program_that_saves(mini, launch)['job']}")
    assert mini.unattended()["state"] == "cancelled"
    mini.sh("test -e .hpckit/*/checkpoints/a/*/saved")


def test_a_retry_whose_boost_is_over_a_limit_runs_with_what_is_allowed(mini, limits):
    mini.root(
        "controller",
        "sacctmgr -i modify qos normal set MaxTRES=mem=150 Flags=DenyOnLimit",
        "sacctmgr -i modify qos normal set MaxTRES=mem=-1 Flags=-1",
    )
    until(lambda: mini.sh("sbatch --test-only --mem=200 --wrap true", check=None).returncode, "the limit")
    body = f"echo $SLURM_MEM_PER_NODE; test -e once || {{ touch once; {EAT} 2>/dev/null; }}"
    mini.finish(f"steps:\n  a:\n    resources: {{memory: 100M}}\n    retries: 1\n    run: |\n      {body}")
    assert [line for line in mini.hpckit("logs").stdout.splitlines() if line.isdecimal()] == ["100", "150"]


def test_the_rest_of_a_killed_pack_runs_unattended(mini):
    mini.write(
        "flow.yaml",
        "steps: {a: {sweep: {i: [0, 1, 2]}, pack: 3, resources: {gpus: 2}, run: 'test {{ i }} != 0 || kill -9 $PPID'}}",
    )
    mini.hpckit("submit", "flow.yaml")
    assert states(mini.unattended(), "a") == ["failed", "succeeded", "succeeded"]


def test_a_pack_whose_jobs_all_die_goes_on_unattended(mini):
    step = "sweep: {i: {range: 8}}, resources: {gpus: 2}, run: 'test $(( {{ i }} % 2 )) = 1 || kill -9 $PPID'"
    mini.write("flow.yaml", f"steps: {{a: {{{step}}}}}")
    mini.hpckit("submit", "flow.yaml")
    assert states(mini.unattended(), "a") == ["failed", "succeeded"] * 4


@pytest.mark.parametrize("checkpoint", ["false", "true"])
def test_an_attempt_that_slurm_gave_up_cannot_touch_its_retry(mini, checkpoint):
    """Its node is cut off, so the attempt goes on. It writes through an open file and by path, and then ends well."""
    body = f"""
        exec 3>> {{{{ outputs.x }}}}; hostname | tee {{{{ task.checkpoint }}}}/by >&3; hostname >> ran
        if mkdir once; then {GATE}; else until test -e late; do sleep 0.1; done; fi
        hostname >&3; hostname | tee {{{{ task.checkpoint }}}}/by >> {{{{ outputs.x }}}}; touch late
        """
    saving = body if checkpoint == "true" else body.replace("{{ task.checkpoint }}/by", "/dev/null")
    steps = {
        "a": {"run": saving, "outputs": {"x": "x"}, "retries": 1, "checkpoint": checkpoint},
        "b": {"run": "cat {{ steps.a.x }} >> seen"},
    }
    (node,) = submit_and_start(mini, json.dumps({"steps": steps}))["nodes"]
    mini.root(node, "pkill -STOP -x 'slurmd(-wlm)?'", "pkill -CONT -x 'slurmd(-wlm)?'")
    mini.drain(node)  # or a reply that was already on its way would return it to service
    mini.root("controller", f"scontrol update node={node} state=down reason=test")
    other = until(lambda: mini.lines("ran")[1:], "the retry")[0]
    mini.sh("touch go")
    until(lambda: mini.lines("seen"), "the child")
    until(lambda: "was given up" in mini.read(".hpckit/flow.default/batches/a/1/job-0.log"), "the late attempt's end")
    task = only(mini.json("wait"), "a")
    assert mini.lines(task["outputs"]["x"]) == mini.lines("seen") == [node] * (checkpoint == "true") + [other] * 3
    assert task["nodes"] == [other] and sum(name.startswith("flow.b.") for name in mini.jobs()) == 2
