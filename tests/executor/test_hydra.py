"""`hydra/launcher=hpckit`, with the real Hydra."""

from importlib.metadata import version

import pytest

from tests.harness import until

TRAIN = """
    import os, time
    import hydra
    from hydra.core.hydra_config import HydraConfig

    @hydra.main(config_path=".", config_name="config", version_base="1.3")
    def train(cfg):
        while cfg.wait and not os.path.exists("go"):
            time.sleep(0.05)
        own = HydraConfig.get()
        with open(f"{own.runtime.output_dir}/seen", "w") as file:
            print(own.job.num, cfg.lr, os.environ["HPCKIT_STEP"], os.environ.get("WORD"), file=file)
        return 12 / cfg.lr

    if __name__ == "__main__":
        train()
"""
#: Each round needs the value of the one before it.
SWEEPER = """
    from dataclasses import dataclass
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins
    from hydra.plugins.sweeper import Sweeper

    @dataclass
    class Conf:
        _target_: str = "hydra_plugins.chain.Chain"

    ConfigStore.instance().store(group="hydra/sweeper", name="chain", node=Conf)

    class Chain(Sweeper):
        def setup(self, *, hydra_context, task_function, config):
            self.launcher = Plugins.instance().instantiate_launcher(
                hydra_context=hydra_context, task_function=task_function, config=config
            )

        def sweep(self, arguments):
            lr = 2
            for number in range(3):
                (job,) = self.launcher.launch([[f"lr={lr}"]], number)
                lr = job.return_value + 2
            print("last", lr)
"""


@pytest.fixture
def train(local):
    local.write("train.py", TRAIN)
    local.write("config.yaml", "{lr: 1, wait: false}")
    common = "hydra/launcher=hpckit hydra.launcher.local=true hydra.sweep.dir=out"
    return lambda words, check=0: local.sh(f"python train.py -m {common} {words}", check)


def test_a_sweep_is_a_run(local, train):
    train("lr=1,2,3 hydra.launcher.time=5m +hydra.launcher.env.WORD=own")
    assert [local.read(f"out/{number}/seen") for number in range(3)] == [f"{n} {n + 1} calls own\n" for n in range(3)]
    step = local.json("status", "train")["steps"]["calls"]
    assert (step["counts"], step["functions"]) == ({"succeeded": 3}, {"train": 3})


def test_a_failed_job_fails_the_program_with_its_traceback(local, train):
    told = train("lr=0,2", check=1).stderr
    assert "return 12 / cfg.lr" in told and "ZeroDivisionError" in told
    assert local.json("status", check=None)["steps"]["calls"]["counts"] == {"succeeded": 1, "failed": 1}


def test_a_sweeper_gets_each_round_s_values_from_one_run(local, train):
    local.write("hydra_plugins/chain.py", SWEEPER)
    assert f"last {12 / 3.5 + 2}" in train("hydra/sweeper=chain").stdout
    assert local.json("status", "train.1")["steps"]["calls"]["counts"] == {"succeeded": 3}
    assert "needs the jobs' results" in train("hydra/sweeper=chain hydra.launcher.detach=true", check=1).stderr


@pytest.mark.slow
def test_optuna_s_sweeper_finds_what_it_does_with_hydra_s_own_launcher(local, train):
    """The sweeper is installed apart, since it needs an old Optuna. One of its trials fails."""
    local.sh(f"python -m pip install --quiet --target peers hydra-optuna-sweeper hydra-core=={version('hydra-core')}")
    options = {"n_trials": 12, "n_jobs": 4, "sampler.seed": 1, "max_failure_rate": 1}
    words = " ".join(f"hydra.sweeper.{key}={value}" for key, value in options.items())
    sweep = f"PYTHONPATH=peers:$PYTHONPATH python train.py -m hydra/sweeper=optuna {words} 'lr=range(0,5)'"
    local.sh(f"HPCKIT_STEP=none {sweep} hydra.sweep.dir=basic")
    local.sh(f"{sweep} hydra.sweep.dir=out hydra/launcher=hpckit hydra.launcher.local=true")
    assert local.read("out/optimization_results.yaml") == local.read("basic/optimization_results.yaml")
    finished = len(local.sh("cat basic/*/seen | awk '$2 != 0'").stdout.splitlines())
    assert local.json("status")["steps"]["calls"]["counts"] == {"succeeded": finished, "failed": 12 - finished}


def test_a_detached_sweep_outlives_its_program(local, train):
    train("lr=3,4 wait=true hydra.launcher.detach=true")
    assert not local.exists("out/0/seen")
    local.write("go", "")
    until(lambda: local.json("status")["state"] == "succeeded", "the jobs to end")
    values = "import hpckit; print([f.result().return_value for f in hpckit.Executor.attach('train').futures()])"
    assert local.python(values) == [4, 3]


def test_a_hydra_program_that_does_not_launch_imports_no_hpckit(local, train):
    code = "import sys; from hydra.core.plugins import Plugins; Plugins.instance(); print(int('hpckit' in sys.modules))"
    assert local.python(code) == 0
