"""Stores in workflows: staging in and out, the check of inputs, and node-local scratch."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hpckit
from hpckit.runtime import scratch
from tests.harness import only, states, until
from tests.store.tools import noise, saved, shard_files, values

ARRAY = noise(24, 32, 32)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("{stage: a.npy, args: {chunks: big}}", r"args\.chunks: got 'big'"),
        ("{stage: a.npy, args: {memory: [1]}}", r"args\.memory: got \[1\]"),
        ("{stage: a.npy, args: {variables: {a: 1}}}", r"args\.variables: got"),
        ("{stage: a.npy, sweep: {a: [slice, serie]}, args: {access: '{{ a }}'}}", "Did you mean 'series'"),
        ("{stage: a.npy, args: {chunks: [2], shards: [3]}}", "not whole chunks"),
        ("{stage: a.npy, args: {shape: [3]}}", "whose dtype is not given"),
        ("{stage: a.npy, args: {stripe_size: 100K}}", "a multiple of 64K"),
        ("{stage: 'htps://127.0.0.1/a.nc'}", r"steps\.a\.stage: 'htps' is not a protocol"),
        ("{stage: 'gs://bucket/a.nc'}", "(?s)needs another package.*gcsfs"),
        ("{stage: a.npy, launch: ranks}", "give launch: dask"),
        ("{call: 'hpckit:export', args: {source: a.npy}}", "needs the argument 'destination'"),
        ("{call: 'hpckit:export', args: {source: a.npy, destination: 's4://b/a'}}", r"args\.destination: 's4' is not"),
        ("{call: 'hpckit:export', args: {source: a.npy, destination: 'http://127.0.0.1/a'}}", "cannot be written to"),
        ("{call: 'hpckit:export', args: {source: a.npy, destination: b, overwrite: maybe}}", "true or false"),
        ("{run: 'cat {{ inputs.data }}', inputs: {data: a.npy}, scratch: data}", r"Choose from: inputs\.data"),
        ("{run: 'cat {{ inputs.u }}', inputs: {u: 's3://b/a'}, scratch: inputs.u}", "stage step first"),
        ("{run: 'touch {{ outputs.o }}', outputs: {o: o}, scratch: outputs.o, checkpoint: true}", "would be lost"),
    ],
)
def test_a_mistake_is_found_while_planning(step, words):
    saved(ARRAY)
    Path("flow.yaml").write_text(f"steps:\n  a: {step}\n")
    with pytest.raises(hpckit.InputError, match=words) as caught:
        hpckit.plan(hpckit.load("flow.yaml"), local=True)
    assert "flow.yaml:2" in caught.value.place


def test_a_stage_on_dask_and_the_export_of_its_store(project):
    for number in range(3):
        project.write(f"in/part{number * 5}.npy", npy(ARRAY[8 * number : 8 * number + 8]))
    status = project.finish("""
        steps:
          data:
            stage: in/part*.npy
            args: {join: dim_0, shards: [2, 32, 32]}
            launch: dask
            resources: {nodes: 2, processes: 2}
          out:
            call: hpckit:export
            args: {source: "{{ steps.data.store }}", destination: copies/}
    """)
    assert states(status, "out") == ["succeeded"] and project.json("verify", "copies/store.zarr")["ok"]
    read = "import hpckit; print(hpckit.open_store('copies/store.zarr')['data'][...].tolist())"
    np.testing.assert_array_equal(np.float32(project.python(read)), ARRAY)


@pytest.mark.slow
def test_two_passes_are_spread_over_workers():
    """The journal of the first pass has a file for each process that wrote."""
    program = """if __name__ == "__main__":
        import glob, json, distributed, hpckit, zarr, numpy as np
        from hpckit.store import plan
        array, journals, plan.THREAD_MEMORY = np.random.default_rng(0).random((64, 64, 64)), set(), 2**19
        zarr.create_array("in.zarr", data=array, chunks=(1, 64, 64))
        with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
            watch = lambda *_: journals.update(glob.glob("a.zarr.partial/.hpckit/pieces-*/.hpckit/journal-*"))
            hpckit.stage("in.zarr", "a.zarr", chunks=(64, 4, 8), shards=(64, 4, 64), client=client, progress=watch)
            hpckit.write_store(__import__("dask.array").array.from_array(array, 7), "b.zarr", shards=(16, 64, 64))
        print(json.dumps([len(journals), *(np.array_equal(zarr.open(s)["data"], array) for s in ("a.zarr", "b.zarr"))]))
    """
    Path("main.py").write_text(program)
    assert json.loads(subprocess.run([sys.executable, "main.py"], capture_output=True, check=True).stdout) == [
        2,
        True,
        True,
    ]


@pytest.mark.parametrize("how", ["killed", "warned of its time limit"])
def test_a_stage_step_that_is_stopped_goes_on(local, web, how):
    array = noise(6, 1024, 1024)
    local.write("flow.yaml", f"steps: {{a: {{stage: '{web.url}/{saved(array)}', args: {{shards: [1, 1024, 1024]}}}}}}")
    web.most = array.nbytes // 2
    with local.spawn(local.line_for("submit", "flow.yaml")):
        draft = until(lambda: next(Path(local.dir).rglob("store.zarr.partial"), None), "the draft")
        until(lambda: len(shard_files(draft)) == 2, "two shards")
        before = shard_files(draft)
        pid = json.loads((draft / ".hpckit/draft.json").read_text())["owner"][1]
        if how == "killed":
            os.kill(pid, 9)
        else:
            (stop := next(Path(local.dir).rglob("0.started.json")).with_name("0.stop.json")).touch()
            until(lambda: time.time() > stop.stat().st_mtime + 0.6, "the task's next look at the file to be due")
        web.most = None
    task = only(local.finish(None, "--retry") if how == "killed" else local.json("status"), "a")
    store = task["outputs"]["store"]
    assert (task["state"], task["attempts"]) == ("succeeded", 2)
    assert before.items() <= shard_files(store).items() and "going on from" in local.hpckit("logs").stdout
    np.testing.assert_array_equal(values(store), array)


def test_steps_refuse_an_incomplete_store(local):
    local.write("a.npy", npy(ARRAY))
    flow = """
        steps:
          data: {stage: a.npy, args: {shards: [12, 32, 32]}}
          purge: {run: "rm {{ steps.data.store }}/data/c/1/0/0"}
          use: {run: "ls {{ steps.data.store }} > ran", after: purge}
    """
    assert states(local.finish(flow, check=1), "use") == ["failed"] and not local.exists("ran")
    assert "data/c/1/0/0 is missing (data[12:24, 0:32, 0:32])" in local.hpckit("status").stdout
    hpckit.StoreWriter(Path(local.dir, "half.zarr"), []).begin()
    local.write("flow.yaml", "steps: {use: {run: 'true', inputs: ['*.zarr']}}")
    assert "half.zarr.partial: the store is incomplete" in local.hpckit("plan", "flow.yaml", check=1).stderr


def test_inputs_reach_scratch_once_for_a_node_and_outputs_come_back(project):
    project.write("in/a.txt", "a\n")
    project.write("in/b.txt", "b\n")
    status = project.finish("""
        steps:
          sweep:
            sweep: {i: {range: 6}}
            pack: 6
            inputs: {texts: in/*.txt}
            outputs: {out: deep/out.txt}
            scratch: [inputs.texts, outputs.out]
            run: pattern={{ inputs.texts }}; { cat "${pattern%/*}"/*.txt; echo {{ outputs.out }}; } > {{ outputs.out }}
          ranks:
            launch: ranks
            resources: {nodes: 2, processes: 4}
            inputs: {folder: in}
            outputs: {parts: parts}
            scratch: [inputs.folder, outputs.parts, steps.sweep.out]
            run: |
              mkdir -p {{ outputs.parts }}
              { cat {{ inputs.folder }}/a.txt {{ steps.sweep.out }} | wc -l; echo $HPCKIT_SCRATCH; } > {{ outputs.parts }}/$RANK
    """)
    *texts, written = project.lines(status["steps"]["sweep"]["tasks"][5]["outputs"]["out"])
    assert texts == ["a", "b"] and written.startswith("/tmp/") and not project.exists(written)
    (count, folder), *others = (
        project.lines(f"{only(status, 'ranks')['outputs']['parts']}/{rank}") for rank in range(4)
    )
    assert count == "19" and others == [[count, folder]] * 3
    copies = project.sh("grep -rh 'copied .*/in[ /]' .hpckit/*/batches").stdout.splitlines()
    nodes = [line.partition(" on ")[2].partition(":")[0] for line in copies if "/in to" in line]
    assert len(copies) == 1 + len(nodes) and len(nodes) == len(set(nodes)) == (1 if project.flags else 2)

    def left_on(node):
        return project.exists(folder) if project.flags else project.root(node, f"ls -d {folder} 2>/dev/null || true")

    until(lambda: not any(map(left_on, nodes)), "scratch to be cleared")


def test_a_full_scratch_evicts_only_the_copies_that_no_task_uses(monkeypatch, tmp_path):
    monkeypatch.setenv("HPCKIT_SCRATCH", str(root := tmp_path / "scratch"))
    root.mkdir()
    free = lambda _: type("Usage", (), {"free": 250 - sum(file.stat().st_size for file in root.glob("*/*"))})  # noqa: E731
    monkeypatch.setattr(scratch.shutil, "disk_usage", free)
    for name in "abcd":
        Path(name).write_bytes(bytes(100))
    subprocess.run(
        [sys.executable, "-c", f"from hpckit.runtime.scratch import _fetch; _fetch('{tmp_path}/a')"], check=True
    )
    scratch._fetch(f"{tmp_path}/b")
    scratch._fetch(f"{tmp_path}/c")
    assert sorted(file.name for file in root.glob("*/*")) == ["b", "c"]
    with pytest.raises(OSError, match="it needs 100 B, and there is room for 50 B"):
        scratch._fetch(f"{tmp_path}/d")


def test_transfers_over_the_network_go_to_the_partition_of_the_profile(mini):
    mini.profile(transfer_partition="scavenger")
    mini.write("a.npy", npy(ARRAY))
    mini.write(
        "flow.yaml",
        """
        steps:
          near: {stage: a.npy}
          far: {stage: "http://127.0.0.1:9/a.npy"}
          own: {stage: "http://127.0.0.1:9/a.npy", resources: {partition: gpu}}
          out: {call: "hpckit:export", args: {source: "{{ steps.near.store }}", destination: "s3://bucket/a.zarr"}}
        """,
    )
    planned = mini.python(
        "import hpckit, json; print(json.dumps({d.step: d.pack.fit.shape.partition for d in hpckit.plan(hpckit.load('flow.yaml')).jobs}))"
    )
    assert planned == {"near": "gpu", "far": "scavenger", "own": "gpu", "out": "scavenger"}
    mini.profile(transfer_partition="dtn")
    assert (
        "site.yaml: transfer_partition: there is no partition 'dtn'" in mini.hpckit("plan", "flow.yaml", check=2).stderr
    )
