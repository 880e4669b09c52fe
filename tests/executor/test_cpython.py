"""CPython's own tests of executors, from the installed `test` package.

Some builds leave them out. `make test` then unpacks Debian's package of them into .cpython-tests.
"""

import importlib
import os
import unittest
from functools import partial

import pytest

import hpckit
from tests.harness import REPOSITORY

test = pytest.importorskip("test")
UNPACKED = str(REPOSITORY / ".cpython-tests")
test.__path__.append(UNPACKED)
suite = pytest.importorskip("test.test_concurrent_futures")

#: By class, the module that has it since the suite became a package.
SUITES = {
    "ExecutorTest": "executor",
    "ExecutorShutdownTest": "test_shutdown",
    "WaitTests": "test_wait",
    "AsCompletedTests": "test_as_completed",
    "InitializerMixin": "test_init",
    "FailingInitializerMixin": "test_init",
}
BY_NAME = "its script imports the executor from concurrent.futures"
CANNOT_APPLY = {
    "test_interpreter_shutdown": BY_NAME,
    "test_submit_after_interpreter_shutdown": BY_NAME,
    "test_hang_gh83386": BY_NAME,
    "test_cancel_futures": "it counts on a call beginning as it is submitted, and calls are gathered first",
}
#: These sleep for seconds.
SLOW = ("WaitTests", "test_map_timeout", "test_zero_timeout", "test_hang_issue12364")


def find(name, module):
    return getattr(suite, name, None) or getattr(importlib.import_module(f"{suite.__name__}.{module}"), name)


def cases():
    for name, module in SUITES.items():
        for method in (method for method in vars(find(name, module)) if method.startswith("test_")):
            marks = [pytest.mark.slow] if name in SLOW or method in SLOW else []
            if method in CANNOT_APPLY:
                marks = [pytest.mark.skip(reason=CANNOT_APPLY[method])]
            yield pytest.param(name, method, marks=marks, id=f"{name}.{method}")


class Executor(hpckit.Executor):
    @property
    def _broken(self):
        """The suite reads this private name of the standard executors."""
        return self._manager._broken


class Ours:
    executor_type = staticmethod(partial(Executor, local=True))

    def setUp(self):
        super().setUp()
        if not hasattr(self, "log_queue"):
            # The tests that time their calls count on workers that start at once.
            self.executor.submit(int).result()


@pytest.mark.parametrize(("name", "method"), list(cases()))
def test_cpython(name, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The workers import the suite's functions too.
    (tmp_path / "sitecustomize.py").write_text(f"import test; test.__path__.append({UNPACKED!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    bases = dict.fromkeys((Ours, find(name, SUITES[name]), find("ExecutorMixin", "util"), unittest.TestCase))
    type(name, tuple(bases), {})(method).debug()
