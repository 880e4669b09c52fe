"""Works out partition, nodes, GPUs, CPUs, memory and time from what a task needs and what a site has."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpckit.model.errors import InputError, suggest
from hpckit.model.resources import Needs
from hpckit.model.site import Hardware, Partition, Site
from hpckit.model.units import human_size
from hpckit.model.where import Where
from hpckit.planning.constraint import satisfies
from hpckit.planning.gpus import GpuOffer, gpu_memory, offers
from hpckit.planning.policy import flags_of, policy_of
from hpckit.planning.sizing import MAX_SLOTS, Boost, Fit, Sizer, UnfitError
from hpckit.records.batch import Shape

#: Without Slurm, a step that asks for many GPUs gets at most this many processes, or one for each CPU.
LOCAL_PROCESSES = 8


def fit(needs: Needs, launch: str, site: Site, where: Where, boost: Boost | None = None) -> Fit:
    """The best way to meet `needs`. Raises InputError if no partition ever can.

    Where hpckit's picture of the site says so and may be wrong, the result has a `doubt` for Slurm to settle.
    """
    needs = _complete(needs, launch, site, where)
    if site.profile.allocation:
        return _fit_within(needs, launch, site, where)
    if site.backend == "local":
        return _fit_locally(needs, launch, site)
    partitions, unknown = _partitions(needs, site, where)
    options: list[Fit] = []
    problems: list[tuple[str, str, str]] = []
    for partition in partitions:
        try:
            found = _fits(needs, launch, partition, site, boost or Boost())
        except UnfitError as error:
            problems.append((partition.name, error.args[0], error.args[1]))
            continue
        options += found
        if found[0].breach and all(option.breach for option in found):
            problems.append((partition.name, *found[0].breach))
    allowed = [option for option in options if option.breach is None]
    fits = allowed or [option for option in options if _may_be_wrong(option, site)]
    if not fits:
        raise unknown or _impossible(problems, needs, launch, site, where)
    best = min(fits, key=lambda option: _merit(option, site))
    doubt = unknown or (None if allowed else _impossible(problems, needs, launch, site, where))
    return _chosen(best, fits, site, doubt)


def _chosen(best: Fit, fits: Sequence[Fit], site: Site, doubt: InputError | None) -> Fit:
    """With the others of a list of partitions in which the same job would be right too."""
    listed = [option for option in fits if best.needs.partition and _takes_the_same(option, best, site)]
    others = {option.partition.name: option for option in listed if option.partition.name != best.partition.name}
    times = [option.partition.max_time for option in (best, *others.values())]
    why = "whichever of these can start it first" if others else _why_partition(best, fits, site)
    own = best.side_by_side
    return replace(
        best,
        partition=replace(best.partition, max_time=min(filter(None, times), default=None)),
        room=min(option.room for option in (best, *others.values())),
        reasons={**best.reasons, "partition": why},
        caps=() if doubt else tuple(dict.fromkeys(cap for option in (best, *others.values()) for cap in option.caps)),
        doubt=doubt,
        also_in=tuple(others),
        side_by_side=own and _chosen(own, [option.side_by_side for option in fits if option.side_by_side], site, doubt),
    )


def _takes_the_same(option: Fit, best: Fit, site: Site) -> bool:
    """Whether the option's partition has nodes for the job as it is sized for the best one."""
    shape, offer = best.shape, best.offer
    if option.partition.whole_nodes != best.partition.whole_nodes or option.shape.nodes != shape.nodes:
        return False
    # The script names the model if the user asked for one, or if its partition has several.
    is_particular = best.needs.gpu_type or best.needs.gpu_memory or best.needs.gpu_share
    if option.offer != offer and (is_particular or len(best.gpu_models(site)) > 1):
        return False
    cpus = shape.cpus * shape.processes_per_node
    return shape.time <= (option.partition.max_time or shape.time) and any(
        kind.cpus // (kind.threads if best.threads_per_core else 1) >= cpus and kind.memory >= (shape.memory or 0)
        for kind in option.hardware
    )


def _may_be_wrong(option: Fit, site: Site) -> bool:
    partition = option.partition
    if partition.closed:
        return partition.is_suspended or option.needs.partition is not None
    return site.has_filter or not site.accounting.is_complete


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


def _partitions(needs: Needs, site: Site, where: Where) -> tuple[list[Partition], InputError | None]:
    """Those to choose from, and the error for a name that the site does not show. Its filter may still know that."""
    known = {partition.name: partition for partition in site.partitions}
    wanted = needs.partition.split(",") if needs.partition else site.profile.partitions
    unknown = next((name for name in wanted if name not in known), None)
    if unknown is not None:
        key = "transfer_partition" if needs.partition else "partitions"
        is_own = needs.partition not in (None, site.profile.transfer_partition)
        at = where / "partition" if is_own else Where(site.profile.file or "", (key,))
        error = at.error(f"there is no partition '{unknown}'", suggest(unknown, filter(None, known)))
        if not (site.has_filter or site.hides_partitions):
            raise error
        return [Partition(unknown, tuple(site.nodes))], error
    shown = [own for own in site.partitions if own.default or not own.is_hidden or _is_reserved(own, needs, site)]
    found = [known[name] for name in wanted] or [own for own in shown if _is_reserved(own, needs, site)] or shown
    return [own for own in found if own.name not in needs.refused] or found, None


def _is_reserved(partition: Partition, needs: Needs, site: Site) -> bool:
    """Whether the job's reservation lies in this partition."""
    name = flags_of(site, needs).get("reservation")
    reservation = next((own for own in site.reservations if own.name == name), None)
    if reservation is None or reservation.partition:
        return reservation is not None and reservation.partition == partition.name
    return not set(reservation.nodes).isdisjoint(partition.nodes)


def _fits(needs: Needs, launch: str, partition: Partition, site: Site, boost: Boost) -> list[Fit]:
    kinds = Counter(site.nodes[name].hardware for name in partition.nodes if name in site.nodes)
    if not kinds:
        raise UnfitError("partition", "it has no nodes that you can see")
    constraint = "" if site.hides_nodes else needs.constraint or ""
    matching = {kind: n for kind, n in kinds.items() if satisfies(kind.features, constraint)}
    if not matching:
        raise UnfitError("constraint", f"no node meets the constraint {needs.constraint}")
    fits, problems, policy = [], [], policy_of(site, partition, needs)
    for offer in _offers(needs, matching, site):
        try:
            fits.append(Sizer(needs, launch, partition, site, offer, matching, boost, policy).best())
        except UnfitError as error:
            problems.append(error)
    if not fits:
        raise problems[0]
    return fits


def _offers(needs: Needs, kinds: Mapping[Hardware, int], site: Site) -> Sequence[GpuOffer | None]:
    if not needs.gpus:
        return [None]
    if site.hides_nodes and any(kind.count() for kind in kinds):
        # Only Slurm knows their models, so memory can be had only by naming one.
        named = Hardware(0, 0, features=tuple(re.findall(r"[\w.-]+", needs.constraint or "")))
        memory = gpu_memory(needs.gpu_type or "", named, site.profile)
        if needs.gpu_memory and (memory or 0) < needs.gpu_memory:
            wanted = human_size(needs.gpu_memory)
            raise UnfitError("gpu_memory", f"it hides its GPUs' models; name one that has {wanted} as gpu_type")
        return [GpuOffer(model=needs.gpu_type or "", memory=memory)]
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
    if best.needs.refused:
        return f"Slurm refuses the job in {', '.join(best.needs.refused)}"
    if len({option.partition.name for option in fits}) == 1:
        return "the only partition that fits"
    if best.partition.name in site.profile.partitions:
        return "the first of the profile's partitions that fits"
    return "the default partition, and it fits" if best.partition.default else "the closest fit that is open to you"


def _impossible(
    problems: Sequence[tuple[str, str, str]], needs: Needs, launch: str, site: Site, where: Where
) -> InputError:
    # A partition that has GPUs of the right kind says more about what is wrong than one that has none.
    telling = sorted(problems, key=lambda problem: problem[1] == "partition" or problem[2] == "it has no GPUs")
    key, why = telling[0][1:] if telling else ("partition", "")
    details = "".join(f"\n    {name or 'the default one'}: {reason}" for name, _, reason in telling[:8])
    remedy = f"Change {key}; `hpckit site show` lists what the site has."
    if key == "account" and site.accounting.accounts:
        accounts = ", ".join(site.accounting.accounts)
        remedy = f"Your accounts are {accounts}. `hpckit doctor --save` finds one that works."
    elif others := _qos_that_would_do(needs, launch, site):
        remedy = f"Change {key}, or ask for `qos: {others[0]}`, which allows it."
    if launch == "single" and key == "gpus" and "at most" in why:
        remedy = "launch: single stays on one node. Add launch: ranks, torch or dask to the step, or ask for fewer."
    return (where / key).error(f"no partition can ever meet this request{details}", remedy)


def _qos_that_would_do(needs: Needs, launch: str, site: Site) -> list[str]:
    """Of those that the job's account may use."""
    found = []
    for partition in _partitions(needs, site, Where())[0]:
        association = site.accounting.association(needs.account, partition.name)
        for qos in association.qos if association else ():
            with contextlib.suppress(UnfitError):
                options = _fits(replace(needs, qos=qos), launch, partition, site, Boost())
                found += [qos for option in options if option.breach is None]
    return found
