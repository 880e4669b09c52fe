"""Spells a fitted and placed job as sbatch directives, in the dialect that the site's profile asks for."""

from __future__ import annotations

from dataclasses import replace

from hpckit.backends.base import Directive
from hpckit.model.site import Site
from hpckit.model.units import slurm_size, slurm_time
from hpckit.placement import hostlist
from hpckit.planning.place import Placement
from hpckit.planning.policy import flags_of
from hpckit.planning.sizing import Fit


def directives(fit: Fit, placement: Placement, site: Site, *extra: Directive) -> tuple[Directive, ...]:
    needs, shape, why = fit.needs, fit.shape, fit.reasons
    per_node = shape.processes_per_node * shape.slots
    named = {"account": needs.account, "qos": needs.qos, "licenses": needs.licenses}
    found = [
        *([Directive("partition", fit.partitions, why.get("partition", ""))] if shape.partition else []),
        *(Directive(name, value) for name, value in named.items() if value),
        Directive("nodes", str(shape.nodes), why.get("nodes", "")),
        *_gpus(fit, site),
        Directive("ntasks-per-node", str(per_node), _why_processes(fit)),
        Directive("cpus-per-task", str(shape.cpus), why.get("cpus", "")),
        *_threads(fit, site),
        *_memory(fit, site, per_node),
        Directive("time", slurm_time(-(-shape.time // 60) * 60), why.get("time", "")),
        *([Directive("exclusive")] if needs.exclusive else []),
        *_constraint(fit, placement),
        *placement.directives,
        *extra,
    ]
    own = dict(flags_of(site, needs))
    if exclude := excluded(fit, placement, site):
        reason = (
            "; ".join(placement.notes) if placement.exclude else "an earlier attempt failed there" * bool(fit.avoid)
        )
        found.append(Directive("exclude", exclude, reason))
    own.pop("exclude", None)
    found = [directive for directive in found if directive.name not in own]
    found += (Directive(name, value) for name, value in own.items())
    kept = (directive for directive in found if directive.name not in site.profile.drop)
    return tuple(replace(d, name=site.profile.rename.get(d.name, d.name)) for d in kept)


def excluded(fit: Fit, placement: Placement, site: Site) -> str:
    users = flags_of(site, fit.needs).get("exclude", "")
    return ",".join(filter(None, (hostlist.describe({*placement.exclude, *fit.avoid}), users)))


def _why_processes(fit: Fit) -> str:
    if fit.shape.slots > 1:
        return "tasks that run side by side"
    if fit.shape.launch == "single" or fit.needs.processes != fit.needs.gpus:
        return ""
    return f"one {'Dask worker' if fit.shape.launch == 'dask' else 'rank'} for each GPU"


def _threads(fit: Fit, site: Site) -> list[Directive]:
    """sbatch takes either this or a hint."""
    if fit.threads_per_core is None or "hint" in flags_of(site, fit.needs):
        return []
    return [Directive("threads-per-core", str(fit.threads_per_core), "so that each of those CPUs is a core")]


def _gpus(fit: Fit, site: Site) -> list[Directive]:
    offer, flag = fit.offer, site.profile.gpu_flag
    if offer is None or flag == "none":
        return []
    # Naming the model keeps one job on one kind of GPU, wherever a site's filter sends it. Some sites refuse that, so
    # it is left out where the user has not asked for a model and there is only one.
    is_named = offer.model and (fit.needs.gpu_type or len(fit.gpu_models(site)) > 1)
    count = fit.shape.gpus_per_node * fit.shape.slots * offer.units
    value = f"{offer.model}:{count}" if is_named else str(count)
    reason = fit.reasons.get("gpus", "")
    if flag == "gres" or offer.gres != "gpu":
        return [Directive("gres", f"{offer.gres}:{value}", reason)]
    return [Directive(flag, value, reason)]


def _memory(fit: Fit, site: Site, processes: int) -> list[Directive]:
    memory, flag = fit.shape.memory, site.profile.memory_flag
    if memory is None or flag == "none":
        return []
    memory *= fit.shape.slots
    if flag == "mem-per-cpu":
        memory = max(memory // (processes * fit.shape.cpus) >> 20, 1) << 20
    return [Directive(flag, slurm_size(memory), fit.reasons.get("memory", ""))]


def _constraint(fit: Fit, placement: Placement) -> list[Directive]:
    feature = fit.offer.feature if fit.offer else ""
    terms = list(filter(None, (fit.needs.constraint, feature, placement.constraint)))
    if len(terms) > 1:
        terms = [f"({term})" if "|" in term and "[" not in term else term for term in terms]
    reason = "; ".join(placement.notes) if placement.constraint else "selects the GPU model" * bool(feature)
    return [Directive("constraint", "&".join(terms), reason)] if terms else []
