"""The GPU path: real NVRTC, real bindings, and a driver that runs the kernels' source on the CPU."""

import json
import os
import re
import shutil
import sys
from importlib import metadata

import pytest

import hpckit
from hpckit.apps import device
from hpckit.apps.gpu import compiler
from hpckit.apps.render import on_gpu
from hpckit.apps.wave import launches
from hpckit.backends.local import LocalBackend
from tests.cuda import emulator
from tests.harness import REPOSITORY, only, run
from tests.unit.test_fit import make_site

has_gpu = (device.DEV / "nvidiactl").exists()


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """Gives the variables of a process that has the emulator for its GPU."""
    cache = tmp_path_factory.mktemp("kernels")
    return lambda **settings: {**os.environ, "PYTHONPATH": str(REPOSITORY), **emulator.environment(cache, **settings)}


def python(code, env, folder=None):
    """What the program prints, and its last line as JSON."""
    told = run([sys.executable, "-c", code], env=env, cwd=folder).stdout
    return told, json.loads(told.splitlines()[-1])


@pytest.mark.parametrize("target", ["sm_75", "sm_90", pytest.param("sm_120", marks=pytest.mark.slow)])
def test_the_kernels_keep_everything_in_registers(target):
    for source in (launches.SOURCE, on_gpu.SOURCE):
        _, log = compiler.compile_for(source, target, "--ptxas-options=-v")
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
        assert "warning" not in log


def test_the_stencil_moves_quads_in_single_precision():
    ptx = compiler.compile_for(launches.SOURCE, "compute_90")[0].decode()
    (kernel,) = [part for part in ptx.split(".entry ") if part.startswith("step_volume")]
    assert ".f64" not in ptx and "st.global.v4" in kernel and "ld.shared.v4" in kernel
    # The tile's five numbers and two factors of damping are all that is loaded singly.
    assert len([load for load in re.findall(r"ld\.global\S+", kernel) if ".v4" not in load]) <= 7


AGREEMENT = "import json; from benchmarks.kernel_parts.agreement import differences; print(json.dumps(differences({})))"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_every_kernel_gives_the_cpu_s_bits_in_any_order_of_streams_and_threads(emulated, seed):
    _, differences = python(AGREEMENT.format(False), emulated(seed=seed))
    assert len(differences) == 11 and not any(differences.values()), differences


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu, reason="needs an NVIDIA GPU")
def test_a_real_gpu_gives_the_cpu_s_bits():
    assert not any(python(AGREEMENT.format(True), {**os.environ, "PYTHONPATH": str(REPOSITORY)})[1].values())


SABOTAGE = """
import itertools, json, sys
from benchmarks.kernel_parts.agreement import stepped
from hpckit.apps.gpu.streams import Event, Stream

def is_wrong(interval):
    shape = (25, 25, 8)
    return any((stepped(shape, 20, True, 4, interval) != stepped(shape, 20, False)).any() for _ in range(50))

wait_for, found = Stream.wait_for, []
for left_out, interval in (("_inside.wait_for", 1), ("_edges.wait_for", 1), ("_inside.wait_for", 3), ("_edges.wait_for", 3)):
    def wait(self, other):
        caller = sys._getframe(1)
        if caller.f_code.co_name != "_take" or self is not getattr(caller.f_locals["self"], left_out.partition(".")[0]):
            wait_for(self, other)
    Stream.wait_for = wait
    found.append(bool(is_wrong(interval)))
Stream.wait_for, Event.synchronize = wait_for, lambda self: None
print(json.dumps([*found, bool(is_wrong(1))]))
"""


def test_the_emulator_notices_each_wait_that_is_left_out(emulated):
    assert python(SABOTAGE, emulated())[1] == [True] * 5


@pytest.mark.slow
def test_the_emulator_notices_a_barrier_that_is_left_out(emulated):
    library = emulator.build(emulator.kernels().replace("__syncthreads();", ""))
    _, differences = python(AGREEMENT.format(False), emulated() | {"LD_LIBRARY_PATH": str(library)})
    assert all(count for case, count in differences.items() if "stencil" in case)


WHOLE_WAY = """
import ctypes, json, numpy as np, hpckit
from PIL import Image
from hpckit.apps.render import render_movie
from hpckit.apps.wave import prepare_model, simulate
from hpckit.domain import output
from hpckit.shim.context import Paused
from tests.domains import Hurried, Some, workers

np.save("m.npy", np.random.default_rng(0).uniform(1500, 3000, (3, 3, 3)))
prepare_model("m.zarr", "m.npy")
shot = dict(grid=24, timesteps=20, snapshots=4, receivers=[[100, 1500, 1500], [2000, 900, 1600]], free_surface=True)
results = []
with workers(4) as client:
    try:
        simulate("m.zarr", "cuda.zarr", ctx=Hurried(client=Some(client, 2)), device="cuda", **shot)
    except Paused:
        output.SHARD_BYTES = 1  # snapshots that fill a shard are held on the GPU
    for device, ctx in (("cpu", None), ("cuda", hpckit.Context(client=client))):
        assert simulate("m.zarr", f"{device}.zarr", ctx=ctx, device=device, **shot)["device"] == device
        store, pictures = hpckit.open_store(f"{device}.zarr"), []
        for look in ({"cut": "y"}, {"slices": "z", "orbit": 90, "memory": "200K"}):
            movie = render_movie("cpu.zarr", f"{device}.mp4", size=48, ctx=ctx, device=device, **look)
            pictures += [np.asarray(Image.open(f"{movie['folder']}/{number:05}.png")) for number in range(4)]
        assert movie["device"] == device and movie["bricks"] > 1
        results.append([store["pressure"][:], store["seismogram"][:], np.array(pictures)])
assert all(values.std() > 0 for values in results[0])
print(json.dumps([int(np.count_nonzero(a != b)) for a, b in zip(*results)] + [ctypes.CDLL("libcuda.so.1").mock_buffers()]))
"""


def test_a_shot_with_a_checkpoint_and_its_movies_come_out_as_on_the_cpu_and_leave_no_memory(tmp_path, emulated):
    told, differences = python(WHOLE_WAY, emulated(), tmp_path)
    assert "run on the GPU, Emulated GPU" in told and "going on from step 8" in told
    assert differences == [0, 0, 0, 0]


HOST = """
import ctypes, json, tracemalloc, numpy as np, hpckit
from hpckit.apps.wave import prepare_model, simulate, solver
from hpckit.shim.context import Paused
from tests.domains import Hurried

np.save("m.npy", np.full((2, 2, 2), 2000.0))
prepare_model("m.zarr", "m.npy")
simulate("m.zarr", "small.zarr", grid=16, timesteps=2, device="cuda")
advance, peaks = solver.WaveSolver.advance, []

def watched(self, first, last):
    peaks.append(tracemalloc.get_traced_memory()[1] / 320**3)
    tracemalloc.reset_peak()
    return advance(self, first, last)

solver.WaveSolver.advance = watched
tracemalloc.start()
for ctx in (Hurried(), None):
    try:
        simulate("m.zarr", "f.zarr", grid=320, timesteps=24, snapshots=3, ctx=ctx, device="cuda")
    except Paused:
        print(peaks)
print(json.dumps(peaks))
"""


def test_the_host_holds_a_few_bytes_of_each_cell_that_is_on_the_gpu(tmp_path, emulated):
    """The peaks come before each stretch of steps: from the start, from the checkpoint, and after a snapshot."""
    start, resumed, *stepping = python(HOST, emulated(idle=1), tmp_path)[1]
    assert start < 8 and resumed < 11 and stepping and max(stepping) < 1


CALLS = """
import ctypes, json
from benchmarks.kernel_parts.agreement import stepped
calls, counts = ctypes.CDLL("libcuda.so.1").mock_calls, []
for steps in (100, 100, 500):
    before = calls()
    stepped((24, 24, 8), steps, True, {ranks})
    counts.append(calls() - before)
print(json.dumps((counts[2] - counts[1]) / 400 / {ranks}))
"""


@pytest.mark.parametrize(("ranks", "calls"), [(1, 1 / 8), (4, 10)])
def test_a_step_takes_few_calls_to_the_driver(emulated, ranks, calls):
    assert python(CALLS.format(ranks=ranks), emulated(idle=1))[1] == pytest.approx(calls, rel=0.05)


OPEN = """
import json, hpckit
from hpckit.apps.device import choose_device
{before}
try:
    print(json.dumps(choose_device("auto", hpckit.Context(gpu="0"), "hpckit.apps.wave.launches").why))
except hpckit.HpckitError as error:
    print(json.dumps(f"{{'node' if isinstance(error, hpckit.GpuError) else 'software'}}: {{error}}"))
"""


@pytest.mark.parametrize(
    ("settings", "before", "outcome"),
    [({"cc": 70}, "", r"software: CUDA 13 does not support .* 7\.0\n.*'cuda12' in place of 'cuda13'"),
     ({"driver": 12040}, "", r"software: .*driver is for CUDA 12\.4.*\n.*'cuda12' in place of 'cuda13'"),
     ({"driver": 11080}, "", r"software: .*CUDA 11\.8.*\n.*`device: cpu`"), ({"init": 34}, "", "software: .*STUB_LIBRARY"),
     ({}, "import sys; sys.modules['cuda'] = None", "software: .*'cuda-bindings', which is not installed"),
     ({"devices": 0}, "", "node: .*NO_DEVICE"), ({"retain": "0:214"}, "", "node: .*ECC_UNCORRECTABLE"),
     ({"cc": 990}, "", "the kernels run on the GPU")],
)  # fmt: skip
def test_only_a_fault_of_the_node_is_blamed_on_it(emulated, settings, before, outcome):
    assert re.match(outcome, python(OPEN.format(before=before), emulated(**settings))[1])


@pytest.mark.parametrize(
    ("settings", "reason", "words"), [({"devices": 0}, "gpu", "GPU 0 does not work"), ({"cc": 70}, "error", "CUDA 13")]
)
def test_a_retry_avoids_the_node_only_if_it_is_at_fault(local, emulated, settings, reason, words):
    line = local.line_for("submit", "--json", REPOSITORY / "workflows/wave.yaml", "-p", "gpus=1", "-p", "grid=16")
    done = run(local.command(f"cd '{local.dir}'; CUDA_VISIBLE_DEVICES=0 {line}"), check=1, env=emulated(**settings))
    task = only(json.loads(done.stdout), "simulate")
    assert task["reason"] == reason and words in task["message"] and "Traceback" not in task["log_tail"]
    assert reason != "gpu" or task["failures"][0]["node"] == os.uname().nodename


def test_compiled_kernels_are_kept_on_disk_by_their_source_and_their_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_for, targets = compiler.compile_for, []
    monkeypatch.setattr(
        compiler, "compile_for", lambda source, target: targets.append(target) or compile_for(source, target)
    )
    one, other = (compiler.Source("k.cu", f"__global__ void k(int* a) {{ *a = {n}; }}") for n in (1, 2))
    codes = [compiler.machine_code(source, gpu) for source, gpu in ((one, 90), (one, 90), (one, 80), (other, 90))]
    assert targets == ["sm_90", "sm_80", "sm_90"] and codes[0] == codes[1] != codes[3]
    shutil.rmtree(tmp_path / "hpckit")
    (tmp_path / "hpckit").touch()  # no folder can be made
    assert compiler.machine_code(one, 90) == codes[0]


OWN_SOLVER = """
import json, numpy as np, hpckit
from numba import cuda

@cuda.jit
def shift(old, new):
    cell = cuda.grid(1)
    new[cell + 1] = old[cell]

class Shift(hpckit.Solver):
    def __init__(self, subdomain):
        self.halo, self.u = subdomain.halo, cuda.to_device(subdomain.padded(subdomain.coordinates[0]))

    def advance(self, first, last):
        for _ in range(first, last):
            leaving, arriving, new = self.u[-2:-1].copy_to_host(), np.zeros(1), cuda.device_array_like(self.u)
            with self.halo.swapping({(0, 1): ([leaving], [np.zeros(1)]), (0, -1): ([np.zeros(1)], [arriving])}):
                pass
            self.u[:1].copy_to_device(arriving)
            shift[1, 5](self.u, new)
            self.u = new

    def state(self):
        return {"u": self.u.copy_to_host()[1:-1]}

    restore = None

with hpckit.Domain(hpckit.Grid([5], periodic=True), Shift) as domain:
    domain.advance(2)
    print(json.dumps(domain.gather("u").tolist()))
"""


def test_a_user_s_own_solver_can_be_written_with_numba_cuda():
    assert python(OWN_SOLVER, {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"})[1] == [3, 4, 0, 1, 2]


@pytest.mark.skipif(has_gpu, reason="needs a machine with no GPU")
def test_the_gpu_check_fails_where_there_is_none():
    assert "there is no GPU to check" in run([sys.executable, REPOSITORY / "benchmarks/gpu_check.py"], check=1).stderr


@pytest.mark.slow
def test_the_gpu_check_goes_all_the_way(emulated):
    told = run([sys.executable, REPOSITORY / "benchmarks/gpu_check.py", "--small"], env=emulated()).stdout
    assert told.count("the same bits") == 11 and "2 steps on cuda, 2 frames on cuda" in told and "NVRTC 13" in told
    assert json.loads(told.splitlines()[-1]).keys() == {"gpu_share_of_bandwidth", "frames_a_second_at_1080p"}


@pytest.mark.slow
def test_the_extra_for_cuda_12_runs_on_a_v100_with_an_older_driver(tmp_path, emulated):
    wanted = [
        line.partition(";")[0] for line in metadata.requires("hpckit-slurm") if re.search('Linux.*"cuda12"', line, re.I)
    ]
    run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, *wanted])
    env = emulated(cc=70, driver=12020) | {"PYTHONPATH": f"{tmp_path}:{REPOSITORY}"}
    told, differences = python(
        "from hpckit.apps.gpu import compiler; print(compiler.version()); " + AGREEMENT.format(False), env
    )
    assert told.startswith("(12, ") and len(differences) == 11 and not any(differences.values())


@pytest.mark.parametrize(
    ("wanted", "context", "files", "outcome"),
    [("auto", {}, [], "no GPU here"), ("auto", {}, ["nvidiactl"], "no GPU here"), ("cpu", {"gpu": "0"}, [], "stay idle"),
     ("auto", {"gpu": "0", "simulated_gpus": True}, [], "are simulated, so"), ("cpu", {"gpu": "0"}, ["kfd"], "as asked"),
     ("auto", {"gpu": "0"}, ["kfd"], "error: this is an AMD GPU"), ("cuda", {}, [], "error: device is cuda, and this step has no"),
     ("cuda", {"gpu": "0", "simulated_gpus": True}, [], "error: device is cuda"), ("gpu", {}, [], "error: device is 'gpu'")],
)  # fmt: skip
def test_the_choice_of_device_is_always_explained(monkeypatch, tmp_path, wanted, context, files, outcome):
    monkeypatch.setattr(device, "DEV", tmp_path)
    monkeypatch.setenv("HPCKIT_TASK_DIR", str(tmp_path))
    for name in files:
        (tmp_path / name).touch()
    try:
        choice = device.choose_device(wanted, hpckit.Context(**context))
        said = "the GPU" if choice.cuda else choice.why
    except hpckit.InputError as error:
        said = f"error: {error}"
    assert outcome in said and said.startswith("error") == outcome.startswith("error")


@pytest.mark.parametrize(
    ("node", "choice", "warned"),
    [(("gpu:mi250x:8",), "auto", True), (("gpu:8", "gfx90a"), "cuda", True), (("gpu:mi250x:8",), "cpu", False),
     (("gpu:a100:4", "amd"), "auto", False)],
)  # fmt: skip
def test_plan_says_that_amd_gpus_need_the_cpu(monkeypatch, tmp_path, node, choice, warned):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LocalBackend, "site", lambda _: make_site(gpu=([(4, 64, 512, *node)], {"default": True})))
    text = str(hpckit.plan(REPOSITORY / "workflows/wave.yaml", {"device": choice}, local=True))
    assert re.findall(r"note: (\w+) gets AMD GPUs.*`device: cpu`", text) == ["simulate", "render"] * warned


@pytest.mark.parametrize(
    ("call", "warned"),
    [("own:fast", True), ("own:portable", False), ("own:wave", True), ("own:circular", False), ("own:absent", False),
     ("own:{{ function }}", True)],
)  # fmt: skip
def test_any_function_can_declare_that_it_needs_nvidia_and_is_not_imported(monkeypatch, tmp_path, call, warned):
    monkeypatch.chdir(tmp_path)
    site = make_site(gpu=([(4, 64, 512, "gpu:mi250x:8")], {"default": True}))
    monkeypatch.setattr(LocalBackend, "site", lambda _: site)
    (tmp_path / "own.py").write_text(
        "from hpckit.apps.wave import simulate as wave\n"
        "from own import circular\n"
        "from not_installed import absent\n"
        "HPCKIT_NVIDIA_ONLY = ['fast']\n"
        "def fast(): pass\n"
        "def portable(): pass\n"
        "raise SystemExit('it was imported')\n"
    )
    (tmp_path / "flow.yaml").write_text(
        f"params: {{function: fast}}\nsteps: {{a: {{call: '{call}', resources: {{gpus: 1}}}}}}"
    )
    assert ("a gets AMD GPUs" in str(hpckit.plan("flow.yaml", local=True))) == warned
