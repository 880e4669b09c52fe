"""The GROMACS example, as `hpckit init md` writes it. `make gromacs` installs what it needs."""

import io
import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
from PIL import Image

from tests.harness import REPOSITORY, run

STEPS = runpy.run_path(str(REPOSITORY / "workflows/md_steps.py"))
SMALL = ("-p", "temperatures=120,140", "-p", "replicas=2")
TIMESTEPS = 20000

# Density in kg/m³ and self-diffusion in 10⁻⁵ cm²/s, from runs ten times as long, without hpckit.
EXPECTED = {
    ("argon", 120): (1208, 5.26),
    ("argon", 140): (1042, 9.12),
    ("krypton", 120): (2422, 1.58),
    ("krypton", 140): (2273, 2.71),
    ("methane", 120): (414, 4.86),
    ("methane", 140): (383, 8.23),
}

# Stands for a simulation that is too long for one job, on a machine of any speed. The first mdrun of each task of argon
# is frozen once it is under way, until something else sends TERM. The file `held` says how many seconds that took.
HOLD_ARGON = """
if [ "$1" = mdrun ] && [ ! -e held ] && grep -qa argon md.tpr; then
    "$gmx" "$@" &
    mdrun=$!
    trap 'echo $SECONDS > held; kill -CONT $mdrun' TERM
    until [ -s md.xtc ]; do sleep 0.01; done
    kill -STOP $mdrun
    wait $mdrun  # the signal interrupts this one
    wait $mdrun
    exit
fi
"""


@pytest.fixture
def gmx():
    """The program's path within the checkout.

    conda-forge's bin/gmx chooses a build by its absolute path on this machine, which the cluster's nodes lack. So this
    is the build that any processor of the architecture can run.
    """
    for folder in ("bin.SSE2", "bin.ARM_NEON_ASIMD", "bin"):
        if (REPOSITORY / ".gromacs" / folder / "gmx").exists():
            return f".gromacs/{folder}/gmx"
    pytest.skip("needs GROMACS, which `make gromacs` installs")


def set_up(project, gmx, fault=""):
    project.hpckit("init", "md")
    program = shlex.quote(f"{project.checkout}/{gmx}")
    project.write("bin/gmx", f'#!/bin/bash\ngmx={program}\n{fault}\nexec "$gmx" "$@"\n')
    project.sh("chmod +x bin/gmx")


def tasks_of(status, step, system):
    return [task for task in status["steps"][step]["tasks"] if Path(task["params"]["system"]).stem == system]


def check_results(project, status):
    assert status["state"] == "succeeded"
    broken = tasks_of(status, "simulate", "broken")
    assert [task["state"] for task in broken] == ["failed"] * 4
    assert "potential energy" in project.read(broken[0]["log"])
    assert [task["state"] for task in tasks_of(status, "average", "broken")] == ["blocked"] * 2

    for (system, temperature), (density, diffusion) in EXPECTED.items():
        (mean,) = (task["value"] for task in tasks_of(status, "average", system) if task["params"]["T"] == temperature)
        assert mean["replicas"] == 2 and mean["density_error"] > 0
        assert mean["density"] == pytest.approx(density, rel=0.05)
        assert mean["diffusion"] == pytest.approx(diffusion, rel=0.25)

    picture = run(project.command(f"od -An -v -tx1 {shlex.quote(project.dir)}/results/liquids.png")).stdout
    with Image.open(io.BytesIO(bytes.fromhex(picture))) as figure:
        colours = {colour for _, colour in figure.convert("RGB").getcolors(1 << 24)}
    blue, orange, green, red = (31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40)
    assert {blue, orange, green} <= colours and red not in colours  # three curves


def test_an_average_has_a_standard_error_unless_one_replica_is_left():
    replicas = [{"density": 1000, "diffusion": 4}, {"density": 1010, "diffusion": 6}]
    both = {"replicas": 2, "density": 1005, "density_error": 5, "diffusion": 5, "diffusion_error": 1}
    assert STEPS["average"](replicas) == pytest.approx(both)
    one = {"replicas": 1, "density": 1000, "density_error": None, "diffusion": 4, "diffusion_error": None}
    assert STEPS["average"](replicas[:1]) == one


@pytest.mark.slow
def test_the_liquids_are_plotted_without_the_broken_system(local, gmx, monkeypatch):
    set_up(local, gmx)
    monkeypatch.setenv("PATH", f"{local.dir}/bin", prepend=os.pathsep)
    check_results(local, local.json("submit", "md.yaml", "--wait", *SMALL))

    # A third replica makes another run, which takes the first two from this one.
    more = local.json("submit", "md.yaml", "--wait", "-p", "temperatures=120", "-p", "replicas=3")
    assert ["reused_from" in task for task in tasks_of(more, "simulate", "argon")] == [True, True, False]
    assert [task["value"]["replicas"] for task in tasks_of(more, "average", "argon")] == [3]


@pytest.mark.slow
def test_mdrun_is_cut_by_its_time_limit_and_goes_on_from_its_restart_file(gmx, mini):
    set_up(mini, gmx, HOLD_ARGON)
    mini.hpckit("submit", "md.yaml", *SMALL, "-p", "time=1m")
    status = mini.unattended(480)
    check_results(mini, status)

    argon = tasks_of(status, "simulate", "argon")
    assert len(argon) == 4
    for task in argon:
        assert task["attempts"] >= 2
        # A job of one minute is warned after 40 s, of which starting took a part.
        assert 10 < int(mini.read(str(Path(task["outputs"]["log"]).with_name("held")))) < 60
        first, *_, last = mini.read(task["outputs"]["log"]).split("Reading checkpoint file")
        saved = re.search(r"Received the TERM signal.*Writing checkpoint, step (\d+)", first, re.DOTALL)[1]
        assert 0 < int(saved) < TIMESTEPS
        assert int(re.search(r"^ +step: +(\d+)", last, re.MULTILINE)[1]) >= int(saved)
        assert f"Statistics over {TIMESTEPS + 1} steps" in last
