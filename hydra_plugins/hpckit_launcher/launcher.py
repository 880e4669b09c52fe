"""Runs a sweep's jobs as the calls of one `hpckit.Executor`, which serves all the rounds of a sweeper."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

if TYPE_CHECKING:
    from hpckit import Executor

log = logging.getLogger(__name__)
_BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


class HpckitLauncher(Launcher):
    def __init__(self, detach: bool, name: str, **keys: Any) -> None:
        self._detach = detach
        self._name = re.sub(r"[^\w.-]", "_", name)
        self._keys = {key: _plain(value) for key, value in keys.items() if value is not None}
        self._executor: Executor | None = None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        setup_globals()
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        executor = self._open_executor()
        Path(str(hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        log.info(f"Launching {len(job_overrides)} jobs as the hpckit run {executor.run.name}")
        job = partial(_run, self._context, self._function, Singleton.get_state())
        update_wrapper(job, self._function, assigned=["__qualname__"], updated=[])  # `hpckit status` shows that name
        futures = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
            config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
            with open_dict(config):
                config.hydra.job.id, config.hydra.job.num = str(number), number
            futures.append(executor.submit(job, config))
        if self._detach:
            log.info(f"Not waiting for them. See `hpckit status {executor.run.name}`.")
            return [_detached(future, own) for future, own in zip(futures, job_overrides, strict=True)]
        return [_awaited(future, own) for future, own in zip(futures, job_overrides, strict=True)]

    def _open_executor(self) -> Executor:
        import hpckit

        if self._detach and self._config.hydra.sweeper._target_ != _BASIC_SWEEPER:
            remedy = "Leave it out, or use the basic sweeper."
            raise hpckit.InputError("this sweeper needs the jobs' results", remedy, "hydra.launcher.detach")
        if self._executor is None:
            self._executor = hpckit.Executor(name=self._name, **self._keys)
        return self._executor


def _run(context: HydraContext, function: TaskFunction, singletons: Any, config: DictConfig) -> JobReturn:
    """In a worker. A job that fails raises, so that `retries` and `hpckit status` know of it."""
    Singleton.set_state(singletons)
    setup_globals()
    HydraConfig.instance().set_config(config)
    home = os.getcwd()
    try:
        result = run_job(function, config, "hydra.sweep.dir", "hydra.sweep.subdir", hydra_context=context)
    finally:
        os.chdir(home)
    if result.status is JobStatus.FAILED:
        raise result._return_value
    return result


def _awaited(future: Future[JobReturn], overrides: Sequence[str]) -> JobReturn:
    error = future.exception()
    if error is None:
        return future.result()
    return JobReturn(overrides=list(overrides), status=JobStatus.FAILED, _return_value=error)


def _detached(future: Future[JobReturn], overrides: Sequence[str]) -> JobReturn:
    """It has no value, unless it is done already, as one is that could not be pickled."""
    if future.done():
        return _awaited(future, overrides)
    return JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
