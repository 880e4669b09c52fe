"""Checks the keys of a step that trains or serves, and finds what would make its ranks take the wrong GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from hpckit.code import Code
from hpckit.model.params import locate
from hpckit.model.ranks import RANKED
from hpckit.model.units import human_time, parse_time
from hpckit.model.where import Where
from hpckit.planning.checks import Sample
from hpckit.records.plan import StepPlan

#: A command that starts ranks of its own.
_LAUNCHER = re.compile(
    r"(?:^|[\s;&|(/])(srun|torchrun|torch\.distributed\.(?:run|launch)|accelerate launch)\s", re.MULTILINE
)
#: Code that takes the GPU whose number is its local rank.
_BY_LOCAL_RANK = re.compile(
    rb"(?:set_device(?:_index)?\(|device_ids ?= ?\[|cuda:\{|\.(?:cuda|to)\(|device\(.cuda., ?)[^\n]*local_?rank"
    rb"|^\s*(?:import|from) (?:lightning|pytorch_lightning|accelerate|deepspeed)\b",
    re.IGNORECASE | re.MULTILINE,
)


def parse_stall(value: object) -> int | None:
    if value is None or value is False:
        return None
    seconds = parse_time(value)
    if not seconds:
        raise ValueError("more than zero")
    return seconds


def check_launch(step: StepPlan, where: Where) -> None:
    launcher = _LAUNCHER.search(step.action) if step.kind == "run" else None
    if launcher and any(variant.launch == "torch" for variant in step.variants):
        cause = f"launch: torch starts the ranks itself, so each of them would start {launcher[1]} again"
        raise (where / "run").error(cause, "Give the command of one rank, such as `python train.py`.")


def check_conda(sample: Sample) -> None:
    """A name is looked up on the node, where a module may bring conda."""
    step, where = sample.step, sample.where / "conda"
    if not step.conda:
        return
    if step.python:
        raise where.error("the step has both conda and python", "Keep one of them.")
    if step.container or "{{" in step.conda or os.sep not in step.conda:
        return
    path = locate(step.conda, sample.scope(0).home)
    if not os.path.isdir(os.path.join(path, "conda-meta")):
        raise where.error(f"{path} is no conda environment", "Give a name or a path from `conda env list`.")


def notes_on_training(step: StepPlan, code: Code) -> Iterator[str]:
    ranked = [variant for variant in step.variants if variant.launch in RANKED]
    shares_nodes = any(
        variant.launch == "ranks" and max(variant.needs.gpus or 0, variant.needs.gpus_per_node or 0) > 1
        for variant in ranked
    )
    if shares_nodes and step.devices == "rotated":
        for name, source in code.files.items():
            if name.endswith(".py") and _BY_LOCAL_RANK.search(source):
                yield (
                    f"{name} seems to choose its GPU by its local rank, but here each rank's own GPU is device 0, so"
                    " ranks would share GPUs; give `launch: torch`, or `devices: fixed`"
                )
                break
    if step.stall and all(variant.needs.time and variant.needs.time <= step.stall for variant in step.variants):
        yield f"a `stall` of {human_time(step.stall)} is no shorter than the step's time; a bare number is minutes"
    if any(variant.launch == "torch" for variant in ranked):
        yield from _notes_on_torch(step, code)


def _notes_on_torch(step: StepPlan, code: Code) -> Iterator[str]:
    if step.stall is None:
        yield "a rank that hangs would hold the GPUs until a collective times out; `stall: 2m` ends that sooner"
    for name, source in code.files.items():
        launcher = _LAUNCHER.search(source.decode(errors="replace")) if name.endswith(".sh") else None
        if launcher:
            yield f"{name} seems to start {launcher[1]}, which every rank would then do; give the command of one rank"
