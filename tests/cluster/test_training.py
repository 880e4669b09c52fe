"""Ranks meet preemption and lost nodes. The slow tests train with real PyTorch, which `make pytorch` installs."""

import json
import re

import pytest

from tests.harness import REPOSITORY, only, until

ENVIRONMENT = "/opt/hpckit/.pytorch"
#: It saves when it is warned, and is done when it finds that it has.
SAVER = """
    import os, pathlib, signal, sys

    saved = pathlib.Path(sys.argv[1], "saved" + os.environ.get("RANK", ""))
    if saved.exists():
        sys.exit(print("resumed"))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print(file=open("ran", "a"), flush=True)
    signal.sigwait([signal.SIGUSR1])
    saved.touch()
    sys.exit(1)
    """
#: Each rank's first start waits for ever.
ONCE = 'hostname >> ran; test -e "once$RANK" || { touch "once$RANK"; sleep 600; }'


@pytest.mark.slow
def test_preemption_warns_every_kind_of_step_within_the_grace_time_and_costs_no_retry(mini):
    mini.write("saver.py", SAVER)
    mini.write(
        "lib.py",
        """
        import time

        def main(ctx):
            if (ctx.checkpoint_dir / "saved").exists():
                return print("resumed")
            print(file=open("ran", "a"), flush=True)
            while not ctx.stop_soon:
                time.sleep(0.1)
            assert ctx.client.submit(abs, -1).result() == 1
            (ctx.checkpoint_dir / "saved").touch()
            ctx.pause()
        """,
    )
    saver = {"run": "python saver.py {{ task.checkpoint }}", "checkpoint": True}
    two = {"resources": {"nodes": 2}}
    steps = {
        "single": saver,
        "torch": {**saver, **two, "launch": "torch"},
        "dask": {"call": "lib:main", "checkpoint": True, "launch": "dask"},
        "unsaved": {"run": ONCE, **two, "launch": "ranks"},
    }
    mini.write("flow.yaml", json.dumps({"defaults": {"resources": {"partition": "scavenger"}}, "steps": steps}))
    mini.hpckit("submit", "flow.yaml")
    until(lambda: len(mini.lines("ran")) == 6, "the tasks")
    mini.sh("sbatch --nodes 4 --exclusive -o /dev/null --wrap true")
    status = mini.unattended()
    assert [(only(status, step)["state"], only(status, step)["attempts"]) for step in steps] == [("succeeded", 2)] * 4
    assert [mini.hpckit("logs", step).stdout.count("resumed") for step in steps] == [1, 2, 1, 0]


def start_on_two_nodes(mini, **keys):
    """Gives the second node."""
    step = {"run": ONCE, "launch": "torch", "restarts": 1, "resources": {"nodes": 2}, **keys}
    mini.write("flow.yaml", json.dumps({"steps": {"a": step}}))
    mini.hpckit("submit", "flow.yaml")
    until(lambda: mini.exists("once0") and mini.exists("once1"), "the ranks")
    return only(mini.json("status"), "a")["nodes"][1]


def lose(mini, node):
    """It is back at once, so only hpckit keeps the next job off it."""
    mini.root("controller", f"scontrol update node={node} state=down reason=test; scontrol update node={node} state=resume")  # fmt: skip


def test_a_job_that_loses_one_of_its_nodes_comes_back_without_it(mini):
    if mini.release == "22.05":
        pytest.skip("Slurm names the node that failed from 23.02 on")
    node = start_on_two_nodes(mini)
    lose(mini, node)
    task = only(mini.unattended(), "a")
    assert task["failures"] == [{"reason": "node_failure", "message": f"the node {node} failed", "node": node}]
    assert task["state"] == "succeeded" and node not in task["nodes"]


@pytest.mark.slow
def test_a_node_that_stops_answering_is_named_before_slurm_knows(mini):
    node = start_on_two_nodes(mini, stall="2s")
    mini.root(node, "pkill -STOP -u researcher", "pkill -CONT -u researcher")
    task = only(mini.unattended(), "a")
    assert [(failure["reason"], failure["node"]) for failure in task["failures"]] == [("node_failure", node)]
    assert task["state"] == "succeeded" and node not in task["nodes"]


@pytest.fixture
def pytorch(mini):
    if not (REPOSITORY / ".pytorch/installed").exists():
        pytest.skip("needs PyTorch, which `make pytorch` installs")
    return mini


def metrics(mini, label):
    """Of all attempts, oldest first."""
    text = mini.sh(f"cat .hpckit/train.{label}/batches/train/*/training/*.jsonl 2>/dev/null", check=None).stdout
    return [json.loads(line) for line in text.splitlines() if line.endswith("}")]


def signal_a_rank(mini, node, name):
    mini.root(node, f"pkill -{name} -u researcher -f '^python .*train_model.py'")


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("sharded", ["false", "true"])
def test_the_example_meets_every_fault_and_ends_with_the_weights_of_an_undisturbed_run(pytorch, sharded):
    mini = pytorch
    mini.hpckit("init", "train")
    flow = mini.read("train.yaml").replace("resources: {", "resources: {nodes: 4, cpus: 1, memory: 1G, ")
    mini.write("train.yaml", flow.replace("checkpoint: true", "checkpoint: {lead: 15s}"))
    # While the file `slow` is there, the training outlasts its job on a machine of any speed.
    pace = f'        time.sleep(0.5 * os.path.exists("{mini.dir}/slow"))\n        report(step'
    mini.write("train_model.py", mini.read("train_model.py").replace("        report(step", pace))
    params = ("-p", f"conda={ENVIRONMENT}", "-p", f"sharded={sharded}", "-p", "iterations=450")
    calm = only(mini.json("submit", "train.yaml", *params, "--label", "calm", "--wait"), "train")
    assert len(calm["nodes"]) == 4 and "restarts" not in calm
    assert calm["metrics"]["accuracy"] > 0.95 > metrics(mini, "calm")[0]["accuracy"]

    def task_once_it_has_saved():
        """The script saves every 20 steps."""
        before = len(metrics(mini, "rough"))
        until(lambda: len(metrics(mini, "rough")) > before + 25, "progress", timeout=300)
        return only(mini.json("status"), "train")

    mini.write("slow", "")
    mini.hpckit("submit", "train.yaml", *params, "-p", "time=4m", "--label", "rough", "--no-reuse")
    nodes = task_once_it_has_saved()["nodes"]
    signal_a_rank(mini, nodes[2], "KILL")
    task_once_it_has_saved()
    signal_a_rank(mini, nodes[1], "STOP")
    job = task_once_it_has_saved()["job"]
    until(lambda: job not in mini.queue("%i"), "the time limit", timeout=240)
    lose(mini, task_once_it_has_saved()["nodes"][3])
    mini.sh("rm slow")

    rough = only(mini.unattended(600), "train")
    assert rough["state"] == "succeeded" and rough["attempts"] >= 3  # a slow machine meets a second time limit
    killed, hung = (restart["message"] for restart in rough["restarts"])
    assert re.fullmatch(rf"rank 2 on {nodes[2]} \(GPU 0\): .*SIGKILL.*", killed)
    assert hung.startswith(f"no progress for 30s: rank 1 on {nodes[1]} (GPU 0) was stopped by a signal")
    assert [failure["reason"] for failure in rough["failures"]] == ["node_failure"]
    compare = "import sys, torch; a, b = map(torch.load, sys.argv[1:]); print(len(a), all(a[k].equal(b[k]) for k in a))"
    weights = (f"'{task['outputs']['weights']}'" for task in (calm, rough))
    assert mini.sh(f"{ENVIRONMENT}/bin/python -c '{compare}' {' '.join(weights)}").stdout == "6 True\n"
    seconds = mini.json("report")["steps"]["train"]["training"][0]["seconds"]
    assert seconds["restarting"] > 30 and seconds["redone"] > 0 and seconds["useful"] > 0


LIGHTNING = """
    import sys, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, num_nodes=2, max_epochs=2, **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(16, 1)))
    print("result", trainer.global_rank, trainer.world_size, trainer.global_step, model.layer.weight.item())
    """


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["torch", "ranks"])
def test_lightning_trains_one_model_on_two_nodes(pytorch, launch):
    pytorch.write("fit.py", LIGHTNING)
    step = {"run": "python fit.py", "launch": launch, "conda": ENVIRONMENT, "resources": {"gpus": 4, "cpus": 1}}
    pytorch.finish(json.dumps({"steps": {"a": step}}))
    results = re.findall(r"^\[(\d)\] result (\d) 4 8 (\S+)$", pytorch.hpckit("logs", "a").stdout, re.MULTILINE)
    assert sorted(own[:2] for own in results) == [(str(rank), str(rank)) for rank in range(4)]
    assert len({own[2] for own in results}) == 1


@pytest.mark.slow
def test_the_warning_passes_over_the_real_torchrun(pytorch):
    pytorch.write("saver.py", SAVER.replace("sys.exit(1)", "sys.exit()"))
    run = "python -m torch.distributed.run --standalone --nproc-per-node 2 saver.py {{ task.checkpoint }}"
    step = {"run": run, "checkpoint": True, "conda": ENVIRONMENT, "resources": {"partition": "scavenger"}}
    pytorch.write("flow.yaml", json.dumps({"steps": {"a": step}}))
    pytorch.hpckit("submit", "flow.yaml")
    until(lambda: len(pytorch.lines("ran")) == 2, "the workers")
    pytorch.sh("sbatch --nodes 4 --exclusive -o /dev/null --wrap true")
    assert only(pytorch.unattended(), "a")["attempts"] == 2
    assert pytorch.hpckit("logs", "a").stdout.count("resumed") == 2
