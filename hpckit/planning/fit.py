"""Works out partition, nodes, GPUs, CPUs, memory and time from what a task needs and what a site has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpckit.model.errors import InputError, suggest
from hpckit.model.resources import Needs
from hpckit.model.site import Hardware, Partition, Site
from hpckit.model.units import human_size, human_time
from hpckit.model.where import Where
from hpckit.planning.constraint import satisfies
from hpckit.planning.gpus import GpuOffer, offers
from hpckit.planning.sizing import MAX_SLOTS, Boost, Fit, Sizer, UnfitError
from hpckit.records.batch import Shape

#: Without Slurm, a step that asks for many GPUs gets at most this many processes, or one for each CPU.
LOCAL_PROCESSES = 8


def fit(needs: Needs, launch: str, site: Site, where: Where, boost: Boost | None = None) -> Fit:
    """The best way to meet `needs`. Raises InputError if no partition ever can."""
    needs = _complete(needs, launch, site, where)
    if site.profile.allocation:
        return _fit_within(needs, launch, site, where)
    if site.backend == "local":
        return _fit_locally(needs, launch, site)
    fits: list[Fit] = []
    problems: list[tuple[str, str, str]] = []
    for partition in _partitions(needs, site, where):
        try:
            fits += _fits(needs, launch, partition, site, boost or Boost())
        except UnfitError as error:
            problems.append((partition.name, error.args[0], error.args[1]))
    if not fits:
        raise _impossible(problems, launch, where)
    best = min(fits, key=lambda option: _merit(option, site))
    return replace(best, reasons={**best.reasons, "partition": _why_partition(best, fits, site)})


def _complete(needs: Needs, launch: str, site: Site, where: Where) -> Needs:
    """Fill in what follows from the rest, and refuse what contradicts it."""
    gpus, per_node, nodes = needs.gpus, needs.gpus_per_node, needs.nodes
    if per_node and gpus is not None:
        if gpus % per_node or not gpus or (nodes and nodes * per_node != gpus):
            cause = f"{gpus} GPUs are not {f'{nodes} nodes' if nodes else 'whole nodes'} of {per_node} each"
            raise (where / "gpus").error(cause, "Give two of gpus, gpus_per_node and nodes, and the third follows.")
        nodes = gpus // per_node
    elif per_node:
        gpus, nodes = per_node * (nodes or 1), nodes or 1
    elif gpus is None and (needs.gpu_type or needs.gpu_memory or needs.gpu_share):
        gpus = nodes or 1
    if launch == "single" and max(nodes or 1, needs.processes or 1) > 1:
        key = "nodes" if (nodes or 1) > 1 else "processes"
        cause = f"launch: single is one process on one node, so it cannot use several {key}"
        raise (where / key).error(cause, "Add launch: ranks, torch or dask to the step.")
    processes = 1 if launch == "single" else needs.processes or gpus or nodes or 1
    if nodes and min(gpus or nodes, processes) < nodes:
        cause = f"{nodes} nodes are more than the {'GPUs' if gpus and gpus < nodes else 'processes'} to put on them"
        raise (where / "nodes").error(cause, "Ask for fewer nodes.")
    if needs.gpu_share and (gpus or 0) != (nodes or 1):
        raise (where / "gpu_share").error("Slurm shares at most one GPU on each node", "Remove gpus, or gpu_share.")
    profile = site.profile
    constraint = "&".join(
        f"({c})" if "|" in c and "[" not in c else c for c in (profile.constraint, needs.constraint) if c
    )
    return replace(
        needs,
        gpus=gpus or 0,
        nodes=1 if launch == "single" else nodes,
        processes=processes
        if needs.processes or site.backend != "local" or profile.allocation
        else _local_processes(processes, site),
        account=needs.account or profile.account,
        qos=needs.qos or profile.qos,
        constraint=constraint if profile.constraint and needs.constraint else needs.constraint or profile.constraint,
    )


def _local_processes(processes: int, site: Site) -> int:
    return min(processes, max(LOCAL_PROCESSES, site.nodes[site.name].hardware.cpus))


def _fit_locally(needs: Needs, launch: str, site: Site) -> Fit:
    hardware, processes = site.nodes[site.name].hardware, needs.processes or 1
    # With no GPU, the CPUs do the GPUs' work.
    cpus = needs.cpus or (max(hardware.cpus // processes, 1) if needs.gpus and launch != "single" else 1)
    shape = Shape("local", 1, needs.gpus or 0, processes, cpus, None, needs.time or site.profile.default_time, launch)
    notes = []
    if needs.gpus and not hardware.count():
        notes.append("this machine has no GPU, so the step runs on its CPUs")
    if launch != "single" and (needs.gpus or 0) > processes and processes >= LOCAL_PROCESSES:
        notes.append(f"{processes} processes stand in for {needs.gpus} GPUs on this machine")
    room = min(hardware.cpus // cpus, hardware.count() // needs.gpus if needs.gpus and hardware.count() else MAX_SLOTS)
    return Fit(needs, shape, site.partitions[0], room=max(room, 1), notes=tuple(notes))


def _fit_within(needs: Needs, launch: str, site: Site, where: Where) -> Fit:
    """Into the enclosing job. Without GPUs to count by, the processes spread over all its nodes."""
    held, processes, gpus = next(iter(site.nodes.values())).hardware, needs.processes or 1, needs.gpus or 0
    nodes = needs.nodes or (-(-gpus // (held.count() or 1)) if gpus else min(len(site.nodes), processes))
    each = -(-processes // nodes)
    cpus = needs.cpus or held.cpus // each
    if nodes > len(site.nodes) or gpus > nodes * held.count() or not 0 < cpus * each <= held.cpus:
        raise where.error(f"the job {site.profile.allocation} is too small for this", "Ask for less.")
    shape = Shape("local", nodes, -(-gpus // nodes), processes, cpus, held.memory or None, needs.time or 0, launch)
    return Fit(needs, shape, site.partitions[0])


def _partitions(needs: Needs, site: Site, where: Where) -> list[Partition]:
    known = {partition.name: partition for partition in site.partitions}
    wanted = needs.partition.split(",") if needs.partition else site.profile.partitions
    for name in wanted:
        if name not in known:
            key = "transfer_partition" if needs.partition else "partitions"
            is_own = needs.partition not in (None, site.profile.transfer_partition)
            at = where / "partition" if is_own else Where(site.profile.file or "", (key,))
            raise at.error(f"there is no partition '{name}'", suggest(name, known))
    return [known[name] for name in wanted] or [own for own in site.partitions if own.default or not own.is_hidden]


def _fits(needs: Needs, launch: str, partition: Partition, site: Site, boost: Boost) -> list[Fit]:
    if partition.closed:
        raise UnfitError("partition", partition.closed)
    if needs.time and partition.max_time and needs.time > partition.max_time:
        raise UnfitError("time", f"it allows {human_time(partition.max_time)}, not {human_time(needs.time)}")
    kinds = Counter(site.nodes[name].hardware for name in partition.nodes if name in site.nodes)
    if not kinds:
        raise UnfitError("partition", "it has no nodes that you can see")
    matching = {kind: n for kind, n in kinds.items() if satisfies(kind.features, needs.constraint or "")}
    if not matching:
        raise UnfitError("constraint", f"no node meets the constraint {needs.constraint}")
    fits, problems = [], []
    for offer in _offers(needs, matching, site):
        try:
            fits.append(Sizer(needs, launch, partition, site, offer, matching, boost).best())
        except UnfitError as error:
            problems.append(error)
    if not fits:
        raise problems[0]
    return fits


def _offers(needs: Needs, kinds: Mapping[Hardware, int], site: Site) -> Sequence[GpuOffer | None]:
    if not needs.gpus:
        return [None]
    if found := list(dict.fromkeys(offer for kind in kinds for offer in offers(kind, needs, site.profile))):
        return found
    models = sorted(
        {gres.model or "unnamed" for kind in kinds for gres in kind.gres if gres.name == "gpu" and gres.count}
    )
    if not models:
        if site.profile.gpu_flag == "none":
            return [None]  # the site hands out whole nodes, and does not tell Slurm of their GPUs
        raise UnfitError("gpus", "it has no GPUs")
    if needs.gpu_memory and any(any(offers(kind, replace(needs, gpu_memory=None), site.profile)) for kind in kinds):
        wanted = human_size(needs.gpu_memory)
        raise UnfitError("gpu_memory", f"none of its GPUs ({', '.join(models)}) is known to have {wanted}")
    raise UnfitError("gpu_type", f"its GPUs are {', '.join(models)}, not {needs.gpu_type or 'whole ones'}")


def _merit(option: Fit, site: Site) -> tuple[object, ...]:
    """Smaller is better."""
    partition, offer, needs = option.partition, option.offer, option.needs
    listed = site.profile.partitions.index(partition.name) if partition.name in site.profile.partitions else 0
    on_gpu_nodes = not needs.gpus and all(kind.count("gpu") for kind in option.hardware)
    # An unasked-for time is cut to the partition's limit, but a partition that needs no cut is better.
    cut = -min(option.shape.time, needs.time or site.profile.default_time)
    size = (offer.part, offer.memory or 0 if needs.gpu_memory else 0) if offer else (0, 0)
    return (
        partition.is_down,
        *(on_gpu_nodes, listed, partition.restricted, partition.preemptible and not partition.default, cut, size),
        *(option.stranded, not partition.default, option.shape.nodes, -sum(option.hardware.values())),
    )


def _why_partition(best: Fit, fits: Sequence[Fit], site: Site) -> str:
    if best.needs.partition == best.partition.name:
        return ""
    if len({option.partition.name for option in fits}) == 1:
        return "the only partition that fits"
    if best.partition.name in site.profile.partitions:
        return "the first of the profile's partitions that fits"
    return "the default partition, and it fits" if best.partition.default else "the closest fit that is open to you"


def _impossible(problems: Sequence[tuple[str, str, str]], launch: str, where: Where) -> InputError:
    # A partition that has GPUs of the right kind says more about what is wrong than one that has none.
    telling = sorted(problems, key=lambda problem: problem[1] == "partition" or problem[2] == "it has no GPUs")
    key, why = telling[0][1:] if telling else ("partition", "")
    details = "".join(f"\n    {name}: {reason}" for name, _, reason in telling[:8])
    remedy = f"Change {key}; `hpckit site show` lists what the site has."
    if launch == "single" and key == "gpus" and "at most" in why:
        remedy = "launch: single stays on one node. Add launch: ranks, torch or dask to the step, or ask for fewer."
    return (where / key).error(f"no partition can ever meet this request{details}", remedy)
