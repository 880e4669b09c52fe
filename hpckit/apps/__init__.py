"""The wave simulator and the volume renderer, written on the public API as a user's code would be."""

from importlib.util import find_spec

from hpckit.model.errors import missing_extra


def need(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise missing_extra(package, "apps")


need("numba")
