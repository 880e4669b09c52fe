"""What is found of a step's code, and how its copy is kept."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpckit.code import CodeRequest, collection, gather_code, keep_code, links, use_copies
from hpckit.records.layout import RunDir


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "project"
    write(folder, {"sim.py": "", "new.py": "", "sub/sim.py": "", "a.sh": "", "x.R": "", "run": "#!/bin/sh\n"})
    (folder / "run").chmod(0o755)
    return folder


def gather(folder, command="", **keys):
    return gather_code(CodeRequest(folder, command, **keys))


def kept(folder, code):
    run = RunDir(folder / ".hpckit/run")
    keep_code(run, code)
    return run.code(code.digest)


@pytest.mark.parametrize(
    ("command", "copied"),
    [
        ("python sim.py --out run", ["sim.py"]),
        ("python3.12 -u -X dev 'sim.py' new.py", ["sim.py"]),
        ("torchrun --nproc-per-node 4 sim.py", ["sim.py"]),
        ("python -m torch.distributed.run --nnodes=2 sim.py", ["sim.py"]),
        ("A=1 srun -n 2 timeout 5 ./run | tee sim.py.log", ["run"]),
        ("bash -euo pipefail a.sh && . ./a.sh; Rscript --vanilla x.R", ["a.sh", "a.sh", "x.R"]),
        ("# cd sub\necho 'cd sub'; python sim.py", ["sim.py"]),
        ("cd sub && python sim.py", ["sub/sim.py"]),
        ("(cd sub; python sim.py); python sim.py", ["sub/sim.py", "sim.py"]),
        ('x="$(python sim.py)"; S=new.py; python $S', ["sim.py", "new.py"]),
        ("for i in 1 2; do if true; then python sim.py; fi; done", ["sim.py"]),
        ("case $1 in a) python sim.py;; *) ./run;; esac", ["sim.py", "run"]),
        ("cp sim.py {{ task.dir }}; python sim.py", ["sim.py"]),
        ("cat <<E\ncd sub\npython new.py\nE\npython sim.py", ["sim.py"]),
        ("run > sim.py; echo python new.py; cat a.sh", []),
        ("cp new.py sim.py; python sim.py", []),
        ("sed -i s/a/b/ sim.py; python sim.py", []),
        ("cc -o run x.c && ./run", []),
        ("if true; then cd sub; fi; python sim.py", []),
        ("f() { python sim.py; }; cd sub; f", []),
        ("S=sim.py; true && S=new.py; python $S", []),
    ],
)
def test_only_the_words_that_are_run_are_replaced(home, command, copied):
    changed = use_copies(command, gather(home, command))
    assert [piece.partition('"')[0] for piece in changed.split("{{ task.code }}/")[1:]] == copied
    assert copied or changed == command


@given(st.lists(st.sampled_from([*"()`'\"\\;&|<>{}#$= \n", "$(", "<<", "cd ", "python ", "bash ", "-m ", "-c ", "if ", "fi", "case ", "srun ", "sim.py", ". ", "/"]), max_size=14))  # fmt: skip
@settings(max_examples=1500, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_text_can_be_searched(home, pieces):
    assert set(gather(home, "".join(pieces)).files) <= {"sim.py", "sub/sim.py"}


@pytest.mark.parametrize("command", ["echo hi >> new.py", "python sim.py --out new.py", "ls new.py; /bin/true"])
def test_ordinary_commands_get_no_note(home, command):
    assert gather(home, command).unseen == ()


def test_after_an_unknown_cd_a_script_counts_and_is_noted(home):
    code = gather(home, 'cd "$TMPDIR"; python sim.py')
    assert list(code.files) == ["sim.py"] and not code.edits and "after a `cd`" in code.unseen[0]


def test_an_environment_is_not_code(home):
    write(home, {"env/pyvenv.cfg": "", "env/bin/activate": ""})
    code = gather(home, "source env/bin/activate")
    assert code.digest is None and code.unseen == ()


@pytest.mark.parametrize("name", ["pkg.pth", "__editable___pkg_finder.py"])
def test_an_editable_install_has_one_digest_wherever_the_project_lies(tmp_path, name):
    codes = []
    for top in (tmp_path / "one", tmp_path / "deep/two"):
        text = f"{top}/src" if name == "pkg.pth" else f"MAPPING: dict[str, str] = {{'pkg': '{top}/src/pkg'}}"
        write(top, {"pyproject.toml": "", "src/pkg/__init__.py": "from . import a", "src/pkg/a.py": "import hpckit"})
        write(top, {"flows/x.py": "import pkg", "env/bin/python": "", f"env/lib/python3.9/site-packages/{name}": text})
        (top / "env/bin/python").chmod(0o755)
        codes.append(gather(top / "flows", "python x.py", python=str(top / "env/bin/python")))
    assert codes[0].digest == codes[1].digest and len(codes[0].files) == 3
    (root,) = codes[0].import_roots
    assert f"{root}/pkg/a.py" in codes[0].files


def test_a_python_that_is_not_here_is_noted(home):
    write(home, {"sim.py": "import pkg"})
    assert "editable installs" in gather(home, "python sim.py", python=str(home / "absent/python")).unseen[0]


def test_imports_are_followed_through_syntax_that_this_python_lacks(home):
    write(home, {"sim.py": "import new\nfuture syntax ?\n"})
    assert set(gather(home, "python sim.py").files) == {"sim.py", "new.py"}


def test_a_large_program_counts_without_being_copied(home, monkeypatch):
    monkeypatch.setattr(collection, "MAX_FOUND_FILE", 4)
    before = gather(home, "./run")
    write(home, {"run": "#!/bin/bash\n"})
    assert not before.files and not before.edits and before.digest != gather(home, "./run").digest


def test_hydra_s_configs_count_and_another_config_is_noted(home):
    write(home, {"sim.py": "@hydra.main(config_path='conf')\ndef f(): open('more.yaml')", "conf/db/a.yaml": ""})
    write(home, {"more.yaml": ""})
    code = gather(home, "python sim.py")
    assert set(code.files) == {"sim.py", "conf/db/a.yaml"} and "more.yaml" in code.unseen[0]


@pytest.mark.parametrize(
    ("command", "text", "in_place"),
    [
        ("python sub/s", "import os\nopen(os.path.join(os.path.dirname(__file__), '..', 'a.sh'))", False),
        ("python sub/s", "R = Path(__file__).parents[1]\n(R / 'sub' / 'sim.py').open()", False),
        ("python sub/s", "R = Path(__file__).parents[2]", True),
        ("python sub/s", "open(f'{Path(__file__).parent}/made.txt', 'w')", True),
        ("echo > sub/made.py; python sub/s", "import made", True),
        ("make; python sub/s", "import compiled_by_make", True),
        ("make; python sub/s", "import json, sim", False),
        ("bash sub/s", 'echo "$0 starts"; cat "$(dirname "$0")/sim.py"', False),
        ("bash sub/s", 'H=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd); mkdir $H/made', False),
        ("bash sub/s", "H=${0%/*}; mkdir $H/made_$1", True),
    ],
)
def test_code_that_would_not_work_from_the_copy_runs_in_place(home, command, text, in_place):
    write(home, {"sub/s": text})
    code = gather(home, command)
    assert "sub/s" in code.files
    assert (use_copies(command, code) == command) == in_place == ("not the copy" in "".join(code.unseen))


def test_a_crowded_folder_is_not_linked(home, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS", 3)
    assert os.listdir(kept(home, gather(home, "python sim.py"))) == ["sim.py"]
    write(home, {"sim.py": "print(__file__)"})
    assert not gather(home, "python sim.py").edits


def test_a_link_hides_no_installed_module(home):
    write(home, {"queue.py": "", "pytest.py": ""})
    names = os.listdir(kept(home, gather(home, modules=["sim"])))
    assert "new.py" in names and {"queue.py", "pytest.py"}.isdisjoint(names)


def test_a_path_that_is_named_counts_although_git_ignores_it(home):
    write(home, {".gitignore": "sub/\n*.R\n*.sh\n"})
    subprocess.run(["git", "init", "-q"], cwd=home, check=True)
    code = gather(home, paths=[str(home), str(home / "sub"), str(home / "x.R")])
    assert code.listed == {".gitignore", "sim.py", "new.py", "run", "sub/sim.py", "x.R"}


def test_a_copy_is_mended_without_a_write_to_the_project(home):
    code = gather(home, "python sim.py; python sub/sim.py; ./run")
    copy = kept(home, code)
    (copy / "sim.py").write_text("altered")
    (copy / "run").unlink()
    (copy / "a.sh").unlink()
    shutil.rmtree(copy / "sub")
    (copy / "sub").symlink_to(home / "sub")
    write(home, {"sub/sim.py": "edited"})
    kept(home, code)
    assert {name: (copy / name).read_bytes() for name in code.files} == code.files
    assert os.access(copy / "run", os.X_OK) and (copy / "a.sh").resolve() == home / "a.sh"
    assert (home / "sub/sim.py").read_text() == "edited"


def test_every_file_is_synced_before_the_copy_has_its_name(home, monkeypatch):
    code = gather(home, "python sim.py; ./run")
    target = RunDir(home / ".hpckit/run").code(code.digest)
    named_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: named_at_sync.append(Path(target).exists()))
    kept(home, code)
    assert named_at_sync == [False, False]
