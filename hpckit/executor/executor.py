"""`hpckit.Executor`."""

from __future__ import annotations

import concurrent.futures
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from hpckit.api.run import Run, SiteChoice
from hpckit.executor import outcomes, progress, runs
from hpckit.executor.futures import CallFuture
from hpckit.executor.manager import Manager
from hpckit.records import feed
from hpckit.records.calls import Calls, CallWriter
from hpckit.records.layout import RunDir
from hpckit.runtime.pickled import Setup, describe, dumps
from hpckit.system.imports import own_import_path

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_NAME = 100


class Executor(concurrent.futures.Executor):
    """Runs calls in Slurm jobs, or in processes of this machine. The work goes on if this process ends.

    Args:
        max_workers: the most calls that run at once. By default 4, or on this machine one for each CPU.
        name: names its run, and finds it again in `attach`.
        retries: how often a call is tried again after it has raised, or has lost its worker.
        initializer: called with `initargs` in each worker, before its first call.
        initargs: the initializer's arguments.
        idle: for how long a worker waits for another call before it leaves.
        site: a site profile, or its name or file.
        local: use this machine, not Slurm.
        keys: a step's resources, which are for one call, and its `env`, `modules`, `conda`, `container` and `python`.

    Example:
        with hpckit.Executor(name="fit", max_workers=8, gpus=1, time="1h") as pool:
            futures = [pool.submit(fit, x) for x in arrays]
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        name: str = "executor",
        retries: int = 0,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        idle: int | str = "10s",
        site: SiteChoice = None,
        local: bool = False,
        **keys: Any,
    ) -> None:
        if isinstance(max_workers, int) and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        first = dumps((initializer, initargs)) if initializer else None
        setup = pickle.dumps(Setup(own_import_path(), sys.version_info[:2], first))
        run = runs.create_run(name, max_workers, idle, site, local, {"retries": retries, **keys})
        self._manager = Manager(run, CallWriter(RunDir(run.dir), setup))
        self._attached: list[Future[Any]] | None = None
        self._manager.start()
        weakref.finalize(self, self._manager.close)

    @classmethod
    def attach(cls, name: str | os.PathLike[str] = "executor", *, site: SiteChoice = None) -> Executor:
        """The latest executor of this name, or the one with this run, for its `futures`. It takes no new calls.

        Args:
            name: the executor's name, or its run's directory.
            site: a site profile whose `run_root` holds the run.

        Example:
            futures = hpckit.Executor.attach("fit").futures()
        """
        executor = cls.__new__(cls)
        executor._follow(runs.find_run(name, site))
        return executor

    def _follow(self, run: Run) -> None:
        directory = RunDir(run.dir)
        Calls(directory).check_private()
        self._manager = Manager(run, None)
        self._attached = [self._manager.pending.add(call) for call in range(feed.read_count(directory))]
        for refusal in reversed(Calls(directory).refusals()):
            self._attached.insert(refusal.call, _failed(outcomes.load(refusal)[1]))
        self._manager.pending.note_earlier_cancels()
        self._manager.start()

    @property
    def run(self) -> Run:
        """The run that holds its calls, as the tasks of the step `calls`."""
        return self._manager.run

    def futures(self) -> list[Future[Any]]:
        """One for each submission so far, in their order.

        Example:
            done = [future.result() for future in pool.futures() if future.done()]
        """
        if self._attached is not None:
            return list(self._attached)
        # This executor keeps no future that is done, so that its value can be freed.
        self._manager.publish()
        return type(self).attach(self.run.dir).futures()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call a function, and give the call's future.

        The function and its arguments are pickled now. If they cannot be, the future has that error.

        Args:
            fn: any callable, a closure or a notebook's function too.
            args, kwargs: its arguments.

        Example:
            future = pool.submit(fit, x, rate=0.1)
        """
        self._manager.check_open()
        try:
            function, arguments = dumps(fn), dumps((args, kwargs))
        except Exception as error:
            self._manager.note_refusal(pickle.dumps(describe(error)))
            return _failed(error)
        return self._manager.submit(_name_of(fn), function, arguments)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Submit a call for each item, and yield their values in order. An exception cancels the remaining calls.

        Args:
            fn: the function, which is pickled once.
            iterables: one for each of its arguments.
            timeout: the seconds from now after which waiting for a value raises `TimeoutError`.
            chunksize: has no effect, since workers take as many calls at once as suits them.

        Example:
            losses = list(pool.map(fit, arrays))
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        self._manager.check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        name, function = _name_of(fn), dumps(fn)
        futures = [self._manager.submit(name, function, dumps((args, {}))) for args in zip(*iterables, strict=False)]
        return _results(self._manager, futures[::-1], deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The end of a `with` does this.

        Args:
            wait: return only once the calls have ended.
            cancel_futures: cancel the calls that have not begun.

        Example:
            pool.shutdown(cancel_futures=True)
        """
        self._manager.close()
        if cancel_futures:
            self._manager.pending.cancel()
        if wait:
            progress.show_if_unseen(self._manager, repr(self))
            self._manager.join()

    def detach(self) -> None:
        """Shut down, and return as soon as the calls have their jobs. Only `attach` then gives their outcomes.

        Example:
            pool.submit(fit, x)
            pool.detach()
        """
        self._manager.detach()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """An interrupt does not wait for the calls, and leaves them running."""
        self.shutdown(wait=not isinstance(error, KeyboardInterrupt))

    def __repr__(self) -> str:
        return f"<hpckit.Executor {self.run.name} in {self.run.dir.parent}>"

    def _ipython_display_(self) -> None:
        progress.show(self._manager, repr(self))


def _name_of(function: object) -> str:
    """Of a closure, without the function around it. A callable object goes by its class."""
    while isinstance(function, partial) and not hasattr(function, "__qualname__"):
        function = function.func
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    return name.rpartition("<locals>.")[2][:LONGEST_NAME]


def _failed(error: BaseException | None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _results(manager: Manager, stack: list[CallFuture], deadline: float | None) -> Generator[Any, None, None]:
    """The calls that are left when it is closed or raises are cancelled. After an interrupt they go on."""
    try:
        while stack:
            stack[-1].exception(None if deadline is None else deadline - time.monotonic())
            yield stack.pop().result()
    except (Exception, GeneratorExit):
        if not manager.has_ended:
            manager.pending.cancel([future.call for future in stack])
        raise
