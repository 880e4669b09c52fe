import json
import os
import re
import sys

import numpy as np
import pytest

import hpckit
from hpckit.apps import device
from hpckit.backends.local import LocalBackend
from tests.harness import REPOSITORY, only, run
from tests.unit.test_fit import make_site

SIMULATOR = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
has_gpu = (device.DEV / "nvidiactl").exists()

COMPILE = """
import json, sys
import numpy as np
from types import SimpleNamespace
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.typing.typeof import typeof
from hpckit.apps import gpu
from hpckit.apps.render import bricks, camera, on_gpu as render
from hpckit.apps.wave import on_gpu as wave

line, sheet, cube, cells = np.zeros(1, "f4"), np.zeros((1, 1), "f4"), np.zeros((2, 2, 2), "f4"), np.zeros(1, "i8")
view = camera.Camera(cube.shape, (1, 1, 1), (1, 1), 1, 0, 0, 1)
paint = camera.make_paint(view, (0, 1), True)
extent = bricks.make_brick(cube, (slice(0, 2),) * 3, cube.shape, np.zeros((1025, 4), "f4"), paint).extent
calls = {
    wave.step_cells: (*[line] * 6, (0,) * 5, (0,) * 4),
    wave.inject: (line, cells, sheet, 0),
    wave.listen: (line, cells, sheet, 0),
    wave.mirror: (line, 0),
    wave.copy_face: (line, line, 0, (0,) * 3, (0,) * 2, True),
    render.march: (line, line, extent, line, view.rays(), paint, sheet, cube),
}
cc = divmod(int(sys.argv[1]), 10)
# A device function asks the GPU for its architecture, and for nothing else.
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=cc)
print(json.dumps({f.__name__: cuda.compile_ptx(gpu.translated(f), tuple(map(typeof, args)), cc=cc)[0] for f, args in calls.items()}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the extra `cuda` is for Linux")
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile_to_single_precision_with_everything_inlined(architecture):
    kernels = json.loads(run([sys.executable, "-c", COMPILE, str(architecture)]).stdout)
    for name, ptx in kernels.items():
        assert f".target sm_{architecture}" in ptx and ".entry" in ptx, name
        assert not re.findall(r"\S+\.f64|call\.uni|\.local", ptx), name
    assert "fma.rn.f32" in kernels["step_cells"] and "fma.rn.f32" in kernels["march"]


def test_the_simulator_agrees_with_the_cpu():
    done = run([sys.executable, "-m", "tests.gpu_agreement"], cwd=REPOSITORY, env=SIMULATOR)
    assert "simulator" in done.stderr and len(json.loads(done.stdout)) == 3


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu, reason="needs an NVIDIA GPU")
def test_a_real_gpu_agrees_with_the_cpu():
    done = run([sys.executable, "-m", "tests.gpu_agreement"], cwd=REPOSITORY)
    assert "simulator" not in done.stderr and len(json.loads(done.stdout)) == 3


WHOLE_WAY = """
import json, numpy as np, hpckit
from PIL import Image
from hpckit.apps.render import render_movie
from hpckit.apps.wave import prepare_model, simulate
from hpckit.shim.context import Paused

class Hurried(hpckit.Context):
    stop_soon = True

np.save("m.npy", np.array([[1500.0, 2000], [2500, 3000]]))
prepare_model("m.zarr", "m.npy")
shot = dict(spacing=10, size=[80, 80], absorbing=2, timesteps=20, snapshots=2, receivers=[25, 35], free_surface=True)
try:
    simulate("m.zarr", "cuda.zarr", ctx=Hurried(), device="cuda", **shot)
except Paused:
    pass
results = []
for device in ("cpu", "cuda"):
    assert simulate("m.zarr", f"{device}.zarr", device=device, **shot)["device"] == device
    assert render_movie("cpu.zarr", f"{device}.mp4", size=16, count=1, shading=False, device=device)["device"] == device
    store = hpckit.open_store(f"{device}.zarr")
    results.append([store["pressure"][:], store["seismogram"][:], np.asarray(Image.open(f"{device}.frames/00000.png"), float)])
print(json.dumps([float(np.abs(a - b).max() / np.abs(a).max()) for a, b in zip(*results)]))
"""


@pytest.mark.parametrize("simulated", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_shot_with_a_checkpoint_and_its_movie_come_out_as_on_the_cpu(tmp_path, simulated):
    if not simulated and not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    told = run([sys.executable, "-c", WHOLE_WAY], cwd=tmp_path, env=SIMULATOR if simulated else None).stdout
    assert "run on the GPU" in told and "going on from step 8" in told
    assert (np.array(json.loads(told.splitlines()[-1])) < [1e-4, 1e-4, 0.02]).all()


@pytest.mark.skipif(has_gpu, reason="needs a machine whose GPU cannot be opened")
def test_a_granted_gpu_that_cannot_be_opened_fails_the_step_and_names_the_node(local):
    line = local.line_for("submit", "--json", REPOSITORY / "workflows/wave.yaml", "-p", "gpus=1", "-p", "grid=16")
    task = only(json.loads(local.sh(f"CUDA_VISIBLE_DEVICES=0 {line}", check=1).stdout), "simulate")
    assert (task["reason"], task["failures"][0]["node"]) == ("gpu", os.uname().nodename)
    assert "GPU 0 cannot be opened" in task["message"] and "Traceback" not in task["log_tail"]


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
