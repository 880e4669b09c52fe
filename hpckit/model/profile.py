"""The site profile: facts about a cluster that Slurm does not tell."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.params import locate
from hpckit.model.resources import flag_name, parse_flags
from hpckit.model.units import parse_size, parse_stripe_size, parse_time
from hpckit.model.where import Where, parse_count, parse_flag, parse_line, parse_stripe_count, parsed_by
from hpckit.model.yamlfile import read_yaml

PROFILE_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "profiles"
DASK_PROTOCOLS = ("tls", "ucx")
RATE_UNITS = ("gpu_hour", "cpu_hour", "node_hour", "kwh")


@dataclass(frozen=True)
class PartitionLimits:
    """Those that a site enforces and Slurm does not show."""

    max_jobs: int | None = None
    #: (nodes, seconds) in rising order: a job of so many nodes or more may run for so long.
    max_time: tuple[tuple[int, int], ...] = ()

    def time_for(self, nodes: int) -> int | None:
        return next((seconds for fewest, seconds in reversed(self.max_time) if nodes >= fewest), None)


@dataclass(frozen=True)
class Profile:
    """What Slurm cannot tell of a site, for any `site=`. Every key is optional. Times are seconds and sizes are bytes.

    docs/reference/sites.md has more on each.

    Args:
        name: the site's.
        run_root: where runs live; by default `./.hpckit`.
        account, qos, constraint: for every job.
        partitions: those to use, in order of preference.
        service_partition, service_qos, service_constraint: for helper jobs.
        transfer_partition: for steps that reach a remote URL.
        default_time: for a step with no `time`.
        max_jobs: how many jobs you may queue at once.
        limits: by partition, what a submit filter enforces and Slurm does not show.
        submit_from_nodes: whether jobs may call sbatch.
        update_jobs: whether you may change a waiting job with `scontrol update`.
        client: `commands` or `pyslurm`.
        whole_nodes: a job on GPU nodes gets them whole, although its partition does not say so.
        gpus_per_node: where Slurm is not told of the GPUs.
        cores_per_node, memory_per_node: the most that a job may have of a GPU node.
        threads_per_core: how many threads of each core the site gives a job.
        gpu_flag: `gpus-per-node`, `gres` or `none`.
        memory_flag: `mem`, `mem-per-cpu` or `none`.
        sbatch, drop, rename: directives to add, as pairs of a flag and its value; to leave out; to spell another way.
        modules: loaded before each step's own.
        container: the image for steps that name none.
        container_command: the words before the image.
        mpi: srun's `--mpi`.
        interface: the network's, as a name or a pattern; by default the fastest.
        scratch: node-local space.
        stripe_count, stripe_size: Lustre striping for staged stores.
        dask_worker: `distributed` or `dask-cuda`.
        dask_protocol: `tls` or `ucx`. With `ucx`, whoever can reach a worker can run any code as you.
        gpu_memory: by model, where its name does not tell.
        simulated_gpus: no hardware stands behind the GPUs.
        gpu_check: a command that must pass on each GPU node before a task starts.
        topology_file, rack_features: the network where Slurm knows none: a file, or the features that name racks.
        idle_gpu: how long a GPU may sit idle before it is flagged.
        rates, currency: prices for reports.
        schedule_via: `cron` or `scrontab`.
        scrontab: the sbatch flags of a tick's job.
        poll_interval: between queries of the queue.
        file_latency: how long a file may take to show on another node.
        submit_grace: how long a lost submission from another host may take to turn up.
        query_timeout: for one of Slurm's commands.
        file: the file that this was read from. hpckit sets it.
        allocation: an enclosing job, whose nodes stand in for this machine in a local run. hpckit sets it.

    Example:
        hpckit.submit("train.yaml", site=hpckit.Profile(account="my_project", partitions=("gpu",)))
    """

    name: str = ""
    run_root: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    partitions: tuple[str, ...] = ()
    service_partition: str | None = None
    transfer_partition: str | None = None
    default_time: int = 3600
    max_jobs: int | None = None
    submit_from_nodes: bool = True
    client: str = "commands"
    gpus_per_node: int | None = None
    gpu_flag: str = "gpus-per-node"
    memory_flag: str = "mem"
    sbatch: tuple[tuple[str, str], ...] = ()
    drop: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    container: str | None = None
    mpi: str | None = None
    interface: str | None = None
    scratch: str | None = None
    stripe_count: int | None = None
    stripe_size: int | None = None
    container_command: tuple[str, ...] = ()
    dask_worker: str = "distributed"
    gpu_memory: Mapping[str, int] = field(default_factory=dict)
    simulated_gpus: bool = False
    gpu_check: str | None = None
    topology_file: str | None = None
    rack_features: tuple[str, ...] = ()
    idle_gpu: int = 600
    rates: Mapping[str, float] = field(default_factory=dict)
    currency: str = ""
    schedule_via: str | None = None
    scrontab: tuple[tuple[str, str], ...] = ()
    poll_interval: int = 30
    file_latency: int = 30
    submit_grace: int = 180
    query_timeout: int = 30
    file: str | None = None
    allocation: str | None = None
    service_qos: str | None = None
    service_constraint: str | None = None
    limits: Mapping[str, PartitionLimits] = field(default_factory=dict)
    whole_nodes: bool = False
    threads_per_core: int | None = None
    cores_per_node: int | None = None
    memory_per_node: int | None = None
    update_jobs: bool = True
    dask_protocol: str = "tls"


def profile_folders() -> list[Path]:
    return [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hpckit", Path("/etc/hpckit")]


def state_folder() -> Path:
    """For what belongs to the user and to no project."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hpckit"


def find_profile(site: str | os.PathLike[str] | None = None) -> Profile:
    """The profile that `site` or $HPCKIT_SITE names, or else the first site.yaml of the profile folders."""
    if wanted := os.fspath(site or os.environ.get("HPCKIT_SITE", "")):
        return read_profile(_named(wanted, Path.cwd(), Where()))
    found = (folder / "site.yaml" for folder in profile_folders())
    # An empty file is what `hpckit site detect > FILE` sees of its own output.
    return next((read_profile(file) for file in found if os.path.isfile(file) and file.stat().st_size), Profile())


def read_profile(file: Path, _within: tuple[Path, ...] = ()) -> Profile:
    data, where = read_yaml(file)
    readers = _readers(file.parent)
    keys = where.mapping(data, ("version", "extends", *readers))
    if (version := (where / "version").parse(parse_count, keys.pop("version", 1))) > PROFILE_VERSION:
        raise (where / "version").error(f"this is a version {version} profile", "Upgrade hpckit to read it.")
    base = Profile(name=file.stem)
    if extends := keys.pop("extends", None):
        parent = _named((where / "extends").text(extends), file.parent, where / "extends", but=file)
        if parent in (*_within, file):
            raise (where / "extends").error("these profiles extend each other", "Remove one `extends`.")
        base = read_profile(parent, (*_within, file))
    values = {key: readers[key](where / key, value) for key, value in keys.items() if value is not None}
    return replace(base, **values, file=str(file))


def _named(wanted: str, here: Path, where: Where, but: Path | None = None) -> Path:
    if os.path.isfile(here / wanted) or os.sep in wanted or wanted.endswith((".yaml", ".yml")):
        return Path(locate(wanted, here))
    known = [file for folder in (*profile_folders(), SHIPPED) for file in sorted(folder.glob("*.yaml")) if file != but]
    if found := next((file for file in known if file.stem == wanted), None):
        return found
    remedy = f"{suggest(wanted, (file.stem for file in known))} Or give a file; `hpckit site detect` writes one."
    raise where.error(f"there is no site profile '{wanted}'", remedy)


def _readers(folder: Path) -> dict[str, Callable[[Where, Any], Any]]:
    def path(where: Where, value: Any) -> str:
        text = os.path.expandvars(where.text(value))
        if "$" in text:
            raise where.error(f"a variable in '{text}' is not set", "Set it, or write the path out.")
        return locate(text, folder)

    def words(where: Where, value: Any) -> tuple[str, ...]:
        return tuple(where.parse(parse_line, word) for word in where.texts(value))

    return {
        **dict.fromkeys(("name", "account", "qos", "constraint", "service_partition"), parsed_by(parse_line)),
        **dict.fromkeys(("mpi", "interface", "scratch", "currency", "transfer_partition"), parsed_by(parse_line)),
        **dict.fromkeys(("service_qos", "service_constraint"), parsed_by(parse_line)),
        **dict.fromkeys(("run_root", "topology_file", "container"), path),
        **dict.fromkeys(("partitions", "rack_features", "modules"), words),
        **dict.fromkeys(("default_time", "poll_interval", "file_latency"), parsed_by(parse_time)),
        **dict.fromkeys(("submit_grace", "query_timeout", "idle_gpu"), parsed_by(parse_time)),
        **dict.fromkeys(("submit_from_nodes", "simulated_gpus", "whole_nodes", "update_jobs"), parsed_by(parse_flag)),
        **dict.fromkeys(("max_jobs", "gpus_per_node", "threads_per_core", "cores_per_node"), parsed_by(parse_count)),
        "memory_per_node": parsed_by(parse_size),
        "limits": lambda where, value: {k: _limits(where / k, v) for k, v in where.mapping(value).items()},
        "client": lambda where, value: where.choice(value, ("commands", "pyslurm")),
        "stripe_count": parsed_by(parse_stripe_count),
        "stripe_size": parsed_by(parse_stripe_size),
        "gpu_flag": lambda where, value: where.choice(value, ("gpus-per-node", "gres", "none")),
        "dask_worker": lambda where, value: where.choice(value, ("distributed", "dask-cuda")),
        "dask_protocol": lambda where, value: where.choice(value, DASK_PROTOCOLS),
        "memory_flag": lambda where, value: where.choice(value, ("mem", "mem-per-cpu", "none")),
        "sbatch": lambda where, value: parse_flags(value, where),
        "drop": lambda where, value: tuple(word.removeprefix("--") for word in words(where, value)),
        "rename": lambda where, value: {
            flag_name(old, where / old): flag_name((where / old).text(new), where / old)
            for old, new in where.mapping(value).items()
        },
        "container_command": lambda where, value: (
            tuple(value.split()) if isinstance(value, str) else words(where, value)
        ),
        "gpu_memory": lambda where, value: {
            k: (where / k).parse(parse_size, v) for k, v in where.mapping(value).items()
        },
        "gpu_check": Where.text,
        "rates": lambda where, value: {
            k: (where / k).parse(_rate, v) for k, v in where.mapping(value, RATE_UNITS).items()
        },
        "schedule_via": lambda where, value: where.choice(value, ("cron", "scrontab")),
        "scrontab": lambda where, value: parse_flags(value, where, any_flag=True),
    }


def _limits(where: Where, value: object) -> PartitionLimits:
    keys = where.mapping(value, ("max_jobs", "max_time"))
    max_jobs = (where / "max_jobs").parse(parse_count, keys["max_jobs"]) if "max_jobs" in keys else None
    times, at = keys.get("max_time", {}), where / "max_time"
    by_nodes = times if isinstance(times, Mapping) else {1: times}
    max_time = sorted((at.parse(parse_count, nodes), at.parse(parse_time, time)) for nodes, time in by_nodes.items())
    return PartitionLimits(max_jobs, tuple(max_time))


def _rate(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise ValueError("a price, such as 2.5")
    return float(value)
