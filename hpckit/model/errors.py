"""Errors that give a place, a cause and a remedy, and the exit code of each."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType

from hpckit.system.cuda_errors import is_node_fault


class HpckitError(Exception):
    """The work failed. All of hpckit's errors are of this class, and take its arguments.

    Args:
        cause: what is wrong.
        remedy: what to do about it.
        place: where, such as a file with a line, a store or a node.

    Example:
        try:
            run.wait(check=True)
        except hpckit.HpckitError as error:
            print(error.place, error.cause, error.remedy)
    """

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "", place: str = "") -> None:
        super().__init__(cause, remedy, place)
        self.cause = cause
        self.remedy = remedy
        self.place = place

    def __str__(self) -> str:
        text = f"{self.place}: {self.cause}" if self.place else self.cause
        return f"{text}\n  {self.remedy}" if self.remedy else text


class InputError(HpckitError):
    """The input is wrong, and nothing was changed.

    Example:
        raise hpckit.InputError(f"a grid of {cells} cells is too small", "Give 16 or more.")
    """

    exit_code = 2


class StoreError(HpckitError):
    """A store is incomplete or damaged.

    Example:
        try:
            group = hpckit.open_store("era5.zarr")
        except hpckit.StoreError:
            hpckit.repair("era5.zarr")
    """


class CallError(HpckitError):
    """An executor's call has given neither a value nor an exception of its own, as when its worker was killed.

    Example:
        if isinstance(future.exception(), hpckit.CallError):
            future = pool.submit(fit, x)
    """


class GpuError(HpckitError):
    """A granted GPU does not work. `place` is its node, which a retry then avoids.

    Example:
        raise hpckit.GpuError("GPU 0 gives wrong sums", "Tell the site's administrators.", socket.gethostname())
    """

    @staticmethod
    def is_fault_of_node(code: int) -> bool:
        """Whether an error of the CUDA driver blames the node, so that it deserves a `GpuError`.

        Args:
            code: A `CUresult`. A lost GPU or an uncorrectable memory error is the node's fault. A stub library, a
                driver that is too old, a bad image or a bad argument is the software's, and would follow the task.

        Example:
            if hpckit.GpuError.is_fault_of_node(code):
                raise hpckit.GpuError(f"CUDA error {code}", place=socket.gethostname())
        """
        return is_node_fault(code)


class UnreachableError(HpckitError):
    """Slurm does not answer for now.

    Example:
        try:
            hpckit.submit("flow.yaml")
        except hpckit.UnreachableError:
            print("submit again later, which is safe")
    """

    exit_code = 75


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for a misspelt name: the nearest one, or else what there is.

    Args:
        word: the name that was given.
        known: those that exist.

    Example:
        raise hpckit.InputError(f"there is no variable '{name}'", hpckit.suggest(name, variables))
    """
    import difflib

    names = list(known)
    in_another_case = [name for name in names if name.lower() == word.lower()]
    if close := in_another_case or difflib.get_close_matches(word, names, n=1, cutoff=0.6):
        return f"Did you mean '{close[0]}'?"
    if not names:
        return "There is none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(module: str, extra: str) -> InputError:
    return InputError(
        f"this needs the Python package '{module}', which is not installed",
        f"Install hpckit with the extra '{extra}': pip install 'PATH/TO/CHECKOUT[{extra}]'",
    )
