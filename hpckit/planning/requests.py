"""The job requests that hpckit makes: for a batch, for a helper, and for a user's own command."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpckit.backends.base import Directive, JobRequest
from hpckit.model.errors import InputError
from hpckit.model.ranks import Place, rank_variables, rendezvous_variables, torchrun_variables
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.units import MIB, plural
from hpckit.model.where import Where
from hpckit.planning.directives import directives
from hpckit.planning.fit import fit
from hpckit.planning.packing import Pack
from hpckit.planning.place import Placement
from hpckit.planning.sizing import Fit
from hpckit.records.batch import Shape
from hpckit.records.groups import HostDir
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan


def batch_request(
    run: RunDir, plan: RunPlan, step: str, number: int, pack: Pack, placement: Placement, site: Site
) -> JobRequest:
    shape = pack.fit.shape
    extra = [Directive("no-requeue", reason="hpckit retries by itself, and knows why")]
    if pack.jobs > 1:
        why = "one job for each task" if pack.share == 1 else f"{len(pack.indices):,} tasks, packed"
        throttle = f"%{pack.throttle}" if pack.throttle else ""
        extra.insert(0, Directive("array", f"0-{pack.jobs - 1}{throttle}", why))
    told = placement.notes if not (placement.exclude or placement.constraint) else ()
    return JobRequest(
        name=f"{plan.name}.{step}",
        body=(f'{_runtime(plan)} job {shlex.join([str(run.path), step, str(number)])} "$@"',),
        directives=directives(pack.fit, placement, site, *extra),
        log=run.batch(step, number).path / "job-{index}.log",
        jobs=pack.jobs,
        throttle=pack.throttle,
        cpus=shape.cpus * shape.processes * shape.slots,
        gpus=shape.gpus_per_node * shape.nodes * shape.slots,
        notes=(
            f"hpckit run {run.name}, step {step}: {plural(len(pack.indices), 'task')}",
            *_noted(*pack.fit.notes, *told),
        ),
    )


def host_request(
    run: RunDir, plan: RunPlan, folder: HostDir, sized: Fit, placement: Placement, site: Site
) -> JobRequest:
    """The job of a group."""
    no_requeue = Directive("no-requeue", reason="hpckit retries by itself, and knows why")
    return JobRequest(
        name=f"{plan.name}.{folder.group}",
        body=(f'{_runtime(plan)} group {shlex.join([str(run.path), folder.group, str(folder.number)])} "$@"',),
        directives=directives(sized, placement, site, no_requeue),
        log=folder.job_log(0),
        cpus=sized.shape.cpus * sized.shape.nodes,
        gpus=sized.shape.gpus_per_node * sized.shape.nodes,
        notes=(f"hpckit run {run.name}, group {folder.group}: runs the tasks of its steps", *_noted(*sized.notes)),
    )


def helper_fit(site: Site, like: Needs, borrow: bool = False) -> Fit | None:
    """Where a tiny job can advance the run. None if there is no such place, or it would be billed a whole node.

    With `borrow` it takes the step's QOS and the like, for a site that accepts no job without them.
    """
    profile = site.profile
    if site.backend == "local" or not profile.submit_from_nodes:
        return None
    # It must be on the cluster of the jobs that it waits for.
    kept = ("clusters", "reservation", "wckey", "comment") if borrow else ("clusters",)
    flags = tuple(flag for flag in like.sbatch if flag[0] in kept)
    needs = Needs(cpus=1, memory=512 * MIB, time=300, account=like.account, sbatch=flags)
    if borrow:
        needs = replace(needs, qos=like.qos, constraint=like.constraint, licenses=like.licenses)
    if profile.service_qos or profile.service_constraint:
        profile = replace(profile, qos=profile.service_qos, constraint=profile.service_constraint)
        needs = replace(needs, qos=None, constraint=None)
    if profile.service_partition:
        choices = [replace(site, profile=profile)]
    else:
        shared = tuple(partition for partition in site.partitions if not partition.whole_nodes)
        listed = tuple(name for name in profile.partitions if any(own.name == name for own in shared))
        choices = [replace(site, partitions=shared, profile=replace(profile, partitions=own)) for own in (listed, ())]
    for choice in choices:
        with contextlib.suppress(InputError):
            sized = fit(replace(needs, partition=profile.service_partition), "single", choice, Where())
            if sized.breach is None:
                return sized
    return None


def helper_request(run: RunDir, plan: RunPlan, helper: Fit, site: Site, delay: int = 0, due: float = 0) -> JobRequest:
    """With a `delay`, the helper starts that much later, and acts as if it were at least `due`."""
    extra = [Directive("begin", f"now+{delay}", "when the waiting job's pool is due for another look")] if delay else []
    return JobRequest(
        name=f"{plan.name}.helper",
        body=(f"{_runtime(plan)} advance {shlex.quote(str(run.path))} {due:.0f}",),
        directives=directives(replace(helper, reasons={}), Placement(), site, *extra, Directive("open-mode", "append")),
        log=run.helper_log,
        notes=(f"hpckit run {run.name}: submits whatever is due, and exits",),
    )


def command_request(
    name: str, command: Sequence[str], sized: Fit, placement: Placement, site: Site, rotate: bool = True
) -> JobRequest:
    """A script that needs nothing of hpckit. With `rotate`, each rank has its own GPU first."""
    shape = sized.shape
    body = ["set -euo pipefail", 'export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}"']
    if shape.launch == "single":
        body.append(shlex.join(command))
    else:
        # Slurm 22.05 and 23.02 do not pass --cpus-per-task on to srun.
        launcher = f"srun --ntasks={shape.processes} --cpus-per-task={shape.cpus} --kill-on-bad-exit=1"
        launcher += f" --mpi={shlex.quote(site.profile.mpi)}" if site.profile.mpi else ""
        body += [
            "",
            *_rank_lines(shape, rotate and shape.launch != "torch"),
            "",
            f'{launcher} bash -c "$rank" rank {shlex.join(command)}',
        ]
    told = placement.notes if not (placement.exclude or placement.constraint) else ()
    return JobRequest(name, tuple(body), directives(sized, placement, site), notes=_noted(*sized.notes, *told))


def _rank_lines(shape: Shape, rotate: bool) -> list[str]:
    """Bash that says where the ranks meet, and puts into `$rank` what each runs before the user's command."""
    meeting = rendezvous_variables("$first_node", "$port")
    sizes = (shape.processes, shape.processes_per_node, shape.nodes)
    place = Place("$SLURM_PROCID", "$SLURM_LOCALID", "$SLURM_NODEID", *sizes)
    own = rank_variables(place, own_gpu_first=rotate)
    if shape.launch == "torch":
        own |= torchrun_variables(place, "$SLURM_JOB_ID")
    if shape.processes % shape.nodes:
        del own["LOCAL_WORLD_SIZE"]  # Slurm chooses which nodes get fewer
    lines = [
        'first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)',
        "port=$((20000 + SLURM_JOB_ID % 10000))",
        _export(meeting),
    ]
    if not rotate:
        return [
            *lines,
            "# Each rank sees all of its node's GPUs, and its own is number LOCAL_RANK.",
            f"rank='{_export(own)}",
            'exec "$@"\'',
        ]
    return [
        *lines,
        "# Each rank sees all of its node's GPUs, which keeps NVLink usable, and has its own one first.",
        "# A program that calls set_device(LOCAL_RANK) needs a script made with --launch torch or --devices fixed.",
        f"rank='{_export(own)}",
        'IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"',
        "if ((${#gpus[@]})); then",
        "    first=$((LOCAL_RANK % ${#gpus[@]}))",
        '    gpus=("${gpus[@]:first}" "${gpus[@]:0:first}")',
        '    CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${gpus[*]}")',
        "fi",
        'exec "$@"\'',
    ]


def _export(variables: Mapping[str, str]) -> str:
    return "export " + " ".join(f"{name}={value}" for name, value in variables.items())


def _runtime(plan: RunPlan) -> str:
    # -P keeps the submitting directory, and any module of the user's in it, off the import path.
    return f"exec {shlex.quote(plan.python)} -P -m hpckit.runtime"


def _noted(*notes: str) -> tuple[str, ...]:
    return tuple(f"Note: {note}." for note in notes)
