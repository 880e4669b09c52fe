"""What a task's function is told about where it runs."""

from __future__ import annotations

import errno
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hpckit.shim.secrets import held_secrets, mask
from hpckit.system import durable

#: That of the run's records.
_FORMAT = 2
#: In a checkpoint's folder. It says that the task keeps its restart files among its outputs, and not there.
IN_TASK_FOLDER = ".in-task-folder"
#: Seconds between two visits to the shared filesystem, however often a loop asks.
_INTERVAL = 0.5
#: The directories that this process has been asked for. A warm worker need not look for any other.
asked_for: set[str] = set()


class Paused(BaseException):
    """Raised by `Context.pause`. It is no Exception, so that an `except Exception` does not swallow it."""


@dataclass
class Context:
    """What a task is told. A function with a parameter named `ctx` is given one.

    `Context()` serves for calling that function by hand.

    Args:
        rank, local_rank: this process's number in the task, and on its node.
        world_size: how many processes the task has.
        gpu: this process's own GPU, as the device variable names it; None if it has none.
        simulated_gpus: true where the site's profile says that no hardware stands behind the GPUs.
        cpus: how many CPUs this process has.
        address: this node's address on the network that the job's processes share.
        client: under `launch: dask`, a `distributed.Client` whose workers are named by their ranks.
        device: the number of its own GPU among those that it sees, as for `set_device`.

    Example:
        def train(files, ctx):
            torch.cuda.set_device(ctx.device)
            own_files = files[ctx.rank :: ctx.world_size]
    """

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    gpu: str | None = None
    simulated_gpus: bool = False
    cpus: int = 1
    address: str = "127.0.0.1"
    client: Any = None
    device: int = 0
    _run: Path = field(default=Path("/"), repr=False)
    _directory: Path = field(default_factory=Path.cwd, repr=False)
    _checkpoints: Path = field(default=Path("checkpoints"), repr=False)
    _stop_file: Path | None = field(default=None, repr=False)
    _progress_file: Path | None = field(default=None, repr=False)
    _metrics_file: Path | None = field(default=None, repr=False)
    _stopping: bool = field(default=False, repr=False)
    _looked: float = field(default=0.0, repr=False)
    _reported: float = field(default=0.0, repr=False)

    @classmethod
    def current(cls) -> Context:
        """The context of this process: a task, a rank, a Dask worker, or a script that one of them started.

        Example:
            gpus = client.run(lambda: hpckit.Context.current().gpu)
        """
        env = os.environ
        if "HPCKIT_TASK_DIR" not in env:
            return cls()
        return cls(
            rank=int(env.get("HPCKIT_RANK", 0)),
            local_rank=int(env.get("HPCKIT_LOCAL_RANK", 0)),
            world_size=int(env["HPCKIT_WORLD_SIZE"]),
            gpu=env.get("HPCKIT_GPU"),
            simulated_gpus="HPCKIT_SIMULATED_GPUS" in env,
            cpus=int(env.get("HPCKIT_CPUS", 1)),
            address=env.get("HPCKIT_ADDRESS", "127.0.0.1"),
            device=int(env.get("HPCKIT_DEVICE", 0)),
            _run=Path(env["HPCKIT_RUN_DIR"]),
            _directory=Path(env["HPCKIT_TASK_DIR"]),
            _checkpoints=Path(env["HPCKIT_CHECKPOINT_DIR"]),
            _stop_file=Path(env["HPCKIT_STOP_FILE"]),
            _progress_file=Path(env["HPCKIT_PROGRESS_FILE"]),
            _metrics_file=Path(env["HPCKIT_METRICS_FILE"]),
        )

    @property
    def directory(self) -> Path:
        """The attempt's own directory, which holds its outputs."""
        self._make_folder(self._directory)
        asked_for.add(str(self._directory))
        return self._directory

    @property
    def checkpoint_dir(self) -> Path:
        """Outlives the attempt, and is removed once the task succeeds. An edit sets it aside, for `--resume`."""
        self._make_folder(self._checkpoints)
        (self._checkpoints / IN_TASK_FOLDER).unlink(missing_ok=True)
        return self._checkpoints

    @property
    def stop_soon(self) -> bool:
        """True once the time limit is near or the job is being preempted: save, then call `pause`."""
        if not self._stopping and self._stop_file and time.monotonic() - self._looked > _INTERVAL:
            self._looked, self._stopping = time.monotonic(), self._stop_file.exists()
        return self._stopping

    def pause(self) -> NoReturn:
        """End this attempt. The task goes on in a new job, and its dependants wait.

        Example:
            if ctx.stop_soon:
                model.save(ctx.checkpoint_dir)
                ctx.pause()
        """
        raise Paused

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Tell `status` and `wait` how far the task is. It is cheap enough for an inner loop.

        Args:
            done: how much is done, in any unit.
            total: how much there is, if that is known.
            note: a few words to show beside it.

        Example:
            ctx.progress(epoch, epochs, "validating")
        """
        if self._progress_file and self.rank == 0 and (time.monotonic() - self._reported > _INTERVAL or done == total):
            self._reported = time.monotonic()
            counts = {"done": float(done), "total": total and float(total)}
            record = {"format": _FORMAT, **counts, "note": mask(str(note), held_secrets()), "time": time.time()}
            durable.write(self._progress_file, json.dumps(record).encode(), sync=False)

    def report(self, **metrics: float) -> None:
        """Record numbers, which `status` shows and `report` plots. Only those of rank 0 count.

        Args:
            metrics: numbers by name, or tensors with one element. `step` is the axis of the plots.

        Example:
            ctx.report(step=step, loss=loss)
        """
        if self._metrics_file and self.rank == 0:
            line = {"time": round(time.time(), 3), **{name: _number(name, value) for name, value in metrics.items()}}
            with self._metrics_file.open("a") as file:
                file.write(json.dumps(line) + "\n")

    def _make_folder(self, folder: Path) -> None:
        """A run that was moved or removed must not grow back."""
        if not self._run.is_dir():
            raise FileNotFoundError(errno.ENOENT, "the run's directory was moved or removed", str(self._run))
        folder.mkdir(parents=True, exist_ok=True)


def _number(name: str, value: Any) -> float:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, (int, float)):
        raise TypeError(f"the metric {name} is a {type(value).__name__}, and must be a number")
    return number
