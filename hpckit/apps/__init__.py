"""The wave simulator and the renderer, written on the public API as a user's code would be."""

from importlib.util import find_spec

import hpckit


def missing_package(package: str, extra: str) -> hpckit.InputError:
    return hpckit.InputError(
        f"this needs the Python package '{package}', which is not installed",
        f"Install hpckit with the extra '{extra}': pip install 'PATH/TO/CHECKOUT[{extra}]'",
    )


def need(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise missing_package(package, "apps")


need("numba")
