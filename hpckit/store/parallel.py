"""Runs many pieces of work, in this process's threads or on a Dask cluster's workers."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from hpckit.system.cpus import usable_cpus

T = TypeVar("T")
R = TypeVar("R")

#: More threads than this would be rude on a login node.
_DEFAULT_THREADS = 4
#: In a job, whose memory may not grow with its CPUs.
_JOB_THREADS = 16


def default_threads() -> int:
    return min(usable_cpus(), _JOB_THREADS if "SLURM_JOB_ID" in os.environ else _DEFAULT_THREADS)


def each(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R]:
    """Results as they come. After a failure nothing more is started, and what has been started is finished."""
    waiting = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        running = {pool.submit(work, item) for item in itertools.islice(waiting, threads)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            results = [future.result() for future in done]
            running |= {pool.submit(work, item) for item in itertools.islice(waiting, len(done))}
            yield from results


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    numbered = dict(each(lambda pair: (pair[0], work(pair[1])), enumerate(items), threads))
    return [numbered[number] for number in range(len(numbered))]


@dataclass(frozen=True)
class Crew:
    threads: int
    #: A `distributed.Client`, whose workers then do the work.
    client: Any = None

    def run(
        self, work: Callable[[Any, T], Any], settle: Callable[[Any, Any], R], shared: Any, items: Iterable[T]
    ) -> Generator[R]:
        """`settle(shared, work(shared, item))` for each item. `settle` waits for the disk, so takes no thread."""
        if self.client is not None:
            yield from self._on_dask(work, settle, shared, items)
            return
        with ThreadPoolExecutor(self.threads) as workers:
            yield from each(
                lambda item: settle(shared, workers.submit(work, shared, item).result()), items, 2 * self.threads
            )

    def _on_dask(
        self, work: Callable[[Any, T], Any], settle: Callable[[Any, Any], R], shared: Any, items: Iterable[T]
    ) -> Generator[R]:
        from distributed import as_completed

        # As a task's result it travels to each worker once, and unlike scattered data it survives a worker's death.
        sent = self.client.submit(pickle.loads, pickle.dumps(shared), pure=False)
        futures = self.client.map(_both, list(items), work=work, settle=settle, shared=sent, pure=False, key="stage")
        try:
            for _, result in as_completed(futures, with_results=True, loop=self.client.loop):
                yield result
        finally:
            self.client.cancel([future for future in futures if not future.done()])


def _both(item: T, work: Callable[[Any, T], Any], settle: Callable[[Any, Any], R], shared: Any) -> R:
    return settle(shared, work(shared, item))
