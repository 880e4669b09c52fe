"""A step takes from `defaults` what it lacks and can use."""

import copy
import inspect
from dataclasses import replace

import pytest

import hpckit
from hpckit import Resources, Step, Workflow


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text):
        (tmp_path / "flow.yaml").write_text(text)
        return hpckit.load("flow.yaml")

    return load


def test_mappings_merge_key_by_key_and_a_step_s_own_value_wins(load):
    steps = load("""
defaults:
  retries: 2
  version: 1.10
  container: a.sif
  modules: [gcc, mpi]
  env: {A: 1, B: 2}
  inputs: {mesh: mesh.dat}
  resources: {time: 1h, gpus: 1, sbatch: {mail-type: END}}
steps:
  plain: {run: x}
  own:
    run: x
    retries: 0
    container: null
    modules: cuda
    env: {B: 3}
    inputs: [a.txt]
    resources: {time: 2h, gpus: null, sbatch: {nice: 5}}
""").steps
    assert steps["plain"] == Step(
        run="x",
        retries=2,
        version="1.10",
        container="a.sif",
        modules=("gcc", "mpi"),
        env={"A": "1", "B": "2"},
        inputs={"mesh": "mesh.dat"},
        resources=Resources(time="1h", gpus=1, sbatch={"mail-type": "END"}),
    )
    assert steps["own"] == Step(
        run="x",
        version="1.10",
        modules=("cuda",),
        env={"A": "1", "B": "3"},
        inputs={"mesh": "mesh.dat", "0": "a.txt"},
        resources=Resources(time="2h", sbatch={"mail-type": "END", "nice": 5}),
    )


@pytest.mark.parametrize("defaults", [Step(retries=2, workdir="task"), {"retries": 2, "workdir": "task"}])
def test_in_python_a_keyword_wins_although_it_is_the_built_in_default(defaults):
    plain, own = Step(run="x"), Step(run="x", retries=0)
    steps = {"plain": plain, "own": own, "copied": copy.deepcopy(own), "varied": replace(plain, workdir="{{ w }}")}
    found = Workflow("w", steps, defaults=defaults).steps
    assert {name: (step.retries, step.workdir) for name, step in found.items()} == {
        "plain": (2, "task"),
        "own": (0, "task"),
        "copied": (0, "task"),
        "varied": (2, "{{ w }}"),
    }
    assert "retries" in inspect.signature(Step).parameters


def test_a_workflow_made_anew_keeps_its_steps_and_gives_new_ones_the_defaults():
    first = Workflow(
        "w", {"a": Step(run="x", resources={"gpus": None})}, defaults={"resources": {"gpus": 1, "cpus": 2}}
    )
    second = replace(first, steps={"a": replace(first.steps["a"], run="y"), "b": Step(run="x")})
    assert second.steps["a"].resources == Resources(cpus=2)
    assert second.steps["b"].resources == Resources(gpus=1, cpus=2)
    assert str(second.where_of("a") / "resources" / "cpus") == "defaults.resources.cpus"
    assert Workflow("other", first.steps, defaults={"retries": 3}).steps["a"].retries == 3


def test_a_default_passes_over_a_step_that_it_does_not_suit(load):
    steps = load("""
defaults:
  call: lib:main
  args: {seed: 1}
  after: setup
  container: a.sif
  temporary: [big]
  publish: {big: big.dat}
  scratch: [outputs.big]
  by: [T]
  resources: {gpus: 1, account: ours}
steps:
  setup: {run: x}
  fetch: {stage: a.nc}
  main: {args: {out: "{{ outputs.big }}"}, outputs: {big: b}, each: setup}
""").steps
    resources = Resources(gpus=1, account="ours")
    assert steps["setup"] == Step(run="x", container="a.sif", resources=resources)
    assert steps["fetch"] == Step(
        stage="a.nc", after=("setup",), outputs={"store": "store.zarr"}, resources=Resources(account="ours")
    )
    assert steps["main"] == Step(
        call="lib:main",
        args={"seed": 1, "out": "{{ outputs.big }}"},
        outputs={"big": "b"},
        each="setup",
        by=("T",),
        after=("setup",),
        container="a.sif",
        temporary=("big",),
        publish={"big": "big.dat"},
        scratch=("outputs.big",),
        resources=resources,
    )


def test_each_key_s_place_is_where_it_was_written(load, tmp_path):
    flow = load(
        "defaults:\n  retries: x\n  resources:\n    time: x\nsteps:\n  a:\n    run: x\n    resources: {cpus: x}"
    )
    where, file = flow.where_of("a"), tmp_path / "flow.yaml"
    assert str(where / "retries") == f"{file}:2: defaults.retries"
    assert str(where / "resources" / "time") == f"{file}:4: defaults.resources.time"
    assert str(where / "resources" / "cpus") == f"{file}:8: steps.a.resources.cpus"


@pytest.mark.parametrize(
    ("default", "place", "cause", "remedy"),
    [
        ("retrys: 1", "2: defaults.retrys", "unknown key", "'retries'"),
        ("gpus: 1", "2: defaults.gpus", "unknown key", "under resources"),
        ("resources: {gpu: 1}", "2: defaults.resources.gpu", "unknown key", "'gpus'"),
        ("env: {a-b: 1}", "2: defaults.env.a-b", "got 'a-b'", "variable's name"),
        ("args: [1]", "2: defaults.args", "got [1]", "keys with values"),
        ("temporary: [trj]", "2: defaults.temporary", "no step has an output 'trj'", "'traj'"),
        ("{run: x, call: y}", "1: defaults", "both run and call", "at most one"),
        ("- retries", "1: defaults", "got ['retries']", "keys with values"),
    ],
)
def test_a_wrong_default_is_named(load, tmp_path, default, place, cause, remedy):
    with pytest.raises(hpckit.InputError) as caught:
        load(f"defaults:\n  {default}\nsteps:\n  a: {{run: x, outputs: {{traj: t}}}}")
    assert caught.value.place == f"{tmp_path}/flow.yaml:{place}"
    assert cause in caught.value.cause and remedy in caught.value.remedy
