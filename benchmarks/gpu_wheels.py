"""Downloads what `make gpu-check` needs on an x86-64 machine with no network, into .wheels: `make gpu-wheels`."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
WHEELS = REPOSITORY / ".wheels"
#: pip matches each tag exactly.
PLATFORMS = [*(f"manylinux_2_{minor}" for minor in range(28, 16, -1)), "manylinux2014", "manylinux2010", "manylinux1"]


def name_in(text: str) -> str:
    return re.sub(r"[-_.]+", "_", re.split(r"[=\s@]", text)[0]).lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version of Python")
    parser.add_argument("--cuda", default="13", choices=("12", "13"))
    parser.add_argument("--have", type=Path, help="its `pip freeze`; the packages that this names are left out")
    options = parser.parse_args()
    present = set(map(name_in, options.have.read_text().splitlines())) if options.have else set()
    shutil.rmtree(WHEELS, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={WHEELS}"]
    command += [f"--python-version={options.python}", *(f"--platform={tag}_x86_64" for tag in PLATFORMS)]
    subprocess.run([*command, f"{REPOSITORY}[cuda{options.cuda}]"], check=True)
    for wheel in WHEELS.glob("*.whl"):
        if name_in(wheel.name.partition("-")[0]) in present:
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB; carry {WHEELS.name} along with the checkout")


if __name__ == "__main__":
    main()
