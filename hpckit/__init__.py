"""Workflows for Slurm GPU clusters.

Each name is imported when it is first used, because a login node's filesystem is slow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hpckit.model import VERSION

if TYPE_CHECKING:
    from hpckit.api.debugging import Debugged
    from hpckit.api.run import Run, open_run, runs
    from hpckit.api.show import show
    from hpckit.api.submit import Plan, plan, submit
    from hpckit.domain.domain import Domain
    from hpckit.domain.grid import Block, Grid, rim
    from hpckit.domain.output import Output, Series
    from hpckit.domain.solver import Fields, Solver, Stencil, Subdomain
    from hpckit.domain.team import worker_memory
    from hpckit.executor.executor import Executor
    from hpckit.interactive.cluster import Cluster
    from hpckit.interactive.elastic import ElasticCluster
    from hpckit.interactive.views import Store, topology
    from hpckit.model.errors import CallError, GpuError, HpckitError, InputError, StoreError, UnreachableError, suggest
    from hpckit.model.params import Param
    from hpckit.model.profile import Profile
    from hpckit.model.resources import Resources
    from hpckit.model.units import parse_size
    from hpckit.model.workflow import Step, Workflow, load
    from hpckit.shim.context import Context
    from hpckit.store.arrays import write_store
    from hpckit.store.cf import convert_times, decode_dates, in_metres, in_metres_per_second, unpack
    from hpckit.store.edits import accept_edits
    from hpckit.store.export import export
    from hpckit.store.layout import ArraySpec
    from hpckit.store.manifest import FileRecord
    from hpckit.store.regions import RegionWriter
    from hpckit.store.repair import repair
    from hpckit.store.staging import plan_stage, stage
    from hpckit.store.verify import open_store, verify
    from hpckit.store.writer import StoreWriter
    from hpckit.system.cpus import usable_cpus
    from hpckit.system.durable import atomic_write
    from hpckit.views.account import Account

__version__ = VERSION
__all__ = [
    "ArraySpec",
    "Cluster",
    "Context",
    "ElasticCluster",
    "FileRecord",
    "HpckitError",
    "InputError",
    "Param",
    "Plan",
    "Profile",
    "RegionWriter",
    "Resources",
    "Run",
    "Step",
    "Store",
    "StoreError",
    "StoreWriter",
    "UnreachableError",
    "Workflow",
    "accept_edits",
    "export",
    "load",
    "open_run",
    "open_store",
    "plan",
    "plan_stage",
    "repair",
    "runs",
    "stage",
    "submit",
    "topology",
    "verify",
    "write_store",
]  # fmt: skip
__all__ += ["Domain", "Fields", "GpuError", "Grid", "Output", "Series", "Solver", "Stencil", "Subdomain"]
__all__ += ["Block", "atomic_write", "parse_size", "rim", "suggest", "unpack", "usable_cpus", "worker_memory"]
__all__ += ["Account", "CallError", "Debugged", "Executor", "show"]
__all__ += ["convert_times", "decode_dates", "in_metres", "in_metres_per_second"]

_HOMES = {
    "api.debugging": "Debugged",
    "api.run": "Run open_run runs",
    "api.show": "show",
    "api.submit": "Plan plan submit",
    "domain.domain": "Domain",
    "domain.grid": "Block Grid rim",
    "domain.output": "Output Series",
    "domain.solver": "Fields Solver Stencil Subdomain",
    "domain.team": "worker_memory",
    "executor.executor": "Executor",
    "interactive.cluster": "Cluster",
    "interactive.elastic": "ElasticCluster",
    "interactive.views": "Store topology",
    "model.errors": "CallError GpuError HpckitError InputError StoreError UnreachableError suggest",
    "model.params": "Param",
    "model.profile": "Profile",
    "model.resources": "Resources",
    "model.units": "parse_size",
    "model.workflow": "Step Workflow load",
    "shim.context": "Context",
    "store.arrays": "write_store",
    "store.cf": "convert_times decode_dates in_metres in_metres_per_second unpack",
    "store.export": "export",
    "store.layout": "ArraySpec",
    "store.edits": "accept_edits",
    "store.manifest": "FileRecord",
    "store.regions": "RegionWriter",
    "store.repair": "repair",
    "store.staging": "plan_stage stage",
    "store.verify": "open_store verify",
    "store.writer": "StoreWriter",
    "system.cpus": "usable_cpus",
    "system.durable": "atomic_write",
    "views.account": "Account",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"hpckit.{home}"), name)
    raise AttributeError(f"module 'hpckit' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
