"""Takes a snapshot of a site from Slurm's answers. The profile makes up for what the site hides."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.backends.base import DeniedError
from hpckit.backends.slurm import commands, limits, parse
from hpckit.model.accounting import Accounting
from hpckit.model.errors import InputError, UnreachableError
from hpckit.model.profile import Profile
from hpckit.model.reservations import Reservation
from hpckit.model.site import Gres, Hardware, Node, Partition, Site, Topology
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB

#: Seconds. A compute node may have no route to the accounting daemon, and hpckit can do without it.
_ACCOUNTING_TIMEOUT = 5
#: A site that hides both its nodes and its partitions is taken to have so many nodes. Slurm refuses what is too much.
_UNKNOWN_NODES = 1024


class HiddenSiteError(InputError):
    """Neither Slurm nor the profile says what the nodes have."""


@dataclass(frozen=True)
class Discovery:
    profile: Profile
    #: These two raise DeniedError at a site that hides them.
    load_nodes: Callable[[], dict[str, Node]]
    load_partitions: Callable[[], str]

    def site(self) -> Site:
        config = parse.parse_config(self._ask("scontrol", "show", "config"))
        lines, nodes = "", {}
        with contextlib.suppress(DeniedError):
            lines = self.load_partitions()
        with contextlib.suppress(DeniedError):
            nodes = self.load_nodes()
        hides_nodes = not nodes and _is_private(config, "nodes", "partitions")
        if hides_nodes:
            nodes = parse.parse_average_nodes(lines) or self._nodes_of_the_profile()
        nodes = {name: self._corrected(node) for name, node in nodes.items()}
        partitions = parse.parse_partitions(lines, config, _groups())
        hides_partitions = not partitions and _is_private(config, "partitions")
        if hides_partitions:
            partitions = tuple(Partition(name, tuple(nodes), default=True) for name in self.profile.partitions or [""])
        partitions = tuple(self._with_whole_nodes(partition, nodes) for partition in partitions)
        accounting = self.accounting(config)
        scheduler = dict(re.findall(r"(\w+)=(\d+)", config.get("SchedulerParameters", "")))
        max_array = int(config.get("MaxArraySize", 1001))
        return Site(
            backend="slurm",
            name=config.get("ClusterName", ""),
            profile=self.profile,
            version=parse.parse_version(config.get("SLURM_VERSION", "")),
            nodes=nodes,
            partitions=partitions,
            topologies=self._topologies(config, partitions, nodes),
            max_array=max(min(max_array, int(scheduler.get("max_array_tasks", max_array))), 1),
            max_jobs=self.profile.max_jobs,
            max_switch_wait=int(scheduler.get("max_switch_wait", 300)),
            counts_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
            reservations=self._reservations(accounting),
            accounting=accounting,
            has_filter=any(_is_set(config, key) for key in ("JobSubmitPlugins", "CliFilterPlugins")),
            hides_nodes=hides_nodes,
            hides_partitions=hides_partitions,
        )

    def accounting(self, config: Mapping[str, str]) -> Accounting:
        if "slurmdbd" not in config.get("AccountingStorageType", ""):
            return Accounting()
        user, sacctmgr = _user(), ("sacctmgr", "--noheader", "--parsable2", "show")
        controller = self._ask_if_possible("scontrol", "--oneliner", "show", "assoc_mgr", f"users={user}")
        qos, associations = self._ask_if_possible(*sacctmgr, "qos", f"format={limits.QOS_FORMAT}"), ""
        if len(qos.splitlines()) > 1:
            own = (f"user={user}", f"cluster={config.get('ClusterName', '')}")
            associations = self._ask_if_possible(*sacctmgr, "assoc", *own, f"format={limits.ASSOCIATION_FORMAT}")
        found = limits.parse_accounting(controller, qos, associations, user)
        if "limits" not in config.get("AccountingStorageEnforce", ""):
            found = limits.without_limits(found)
        if default_qos := os.environ.get("SBATCH_QOS"):
            found = replace(found, associations=tuple(replace(a, default_qos=default_qos) for a in found.associations))
        return replace(found, default_account=os.environ.get("SBATCH_ACCOUNT") or found.default_account)

    def _nodes_of_the_profile(self) -> dict[str, Node]:
        cores, memory = self.profile.cores_per_node, self.profile.memory_per_node
        if not (cores and memory):
            remedy = "`hpckit doctor --save` finds cores_per_node, memory_per_node and gpus_per_node for your profile."
            raise HiddenSiteError("this site hides its nodes and partitions, so hpckit cannot size a job", remedy)
        hardware = Hardware(cores, memory)
        return {f"node{index}": Node(f"node{index}", hardware, used=hardware) for index in range(_UNKNOWN_NODES)}

    def _corrected(self, node: Node) -> Node:
        profile, hardware = self.profile, node.hardware
        if profile.gpus_per_node and not hardware.count():
            hardware = replace(hardware, gres=(Gres("gpu", "", profile.gpus_per_node),))
        if profile.cores_per_node and hardware.count():
            hardware = replace(hardware, cpus=min(hardware.cpus, profile.cores_per_node * hardware.threads))
        if profile.memory_per_node and hardware.count():
            hardware = replace(hardware, memory=min(hardware.memory, profile.memory_per_node))
        return node if hardware is node.hardware else replace(node, hardware=hardware)

    def _with_whole_nodes(self, partition: Partition, nodes: Mapping[str, Node]) -> Partition:
        """A job that cannot ask for GPUs has them only by having their nodes."""
        profile = self.profile
        if not (profile.whole_nodes or profile.gpu_flag == "none"):
            return partition
        has_gpus = any(nodes[name].hardware.count() for name in partition.nodes if name in nodes)
        return replace(partition, whole_nodes=True) if has_gpus else partition

    def _reservations(self, accounting: Accounting) -> tuple[Reservation, ...]:
        accounts = {account for own in accounting.associations for account in own.accounts}
        text = self._ask_if_possible("scontrol", "--oneliner", "show", "reservation")
        return parse.parse_reservations(text, _user(), _groups(), accounts)

    def _topologies(
        self, config: Mapping[str, str], partitions: Iterable[Partition], nodes: Mapping[str, Node]
    ) -> dict[str, Topology]:
        from hpckit.placement.topology import from_features, parse_topologies

        def shown(*name: str) -> Topology:
            topology = parse_topologies(self._ask("scontrol", "show", "topology", *name), "scontrol show topology")[0]
            dragonfly = "dragonfly" in config.get("TopologyParam", "").lower()
            return replace(topology, name="".join(name), dragonfly=dragonfly and topology.kind == "tree")

        found = {name: shown(name) for name in {partition.topology for partition in partitions} if name}
        # Asking a flat site for its topology could crash the controller before 24.05.
        has_plugin = config.get("TopologyPlugin", "").endswith(("tree", "block"))
        # From 25.05 a topology.yaml may name the default one, and TopologyPlugin then says flat.
        may_have_yaml = parse.parse_version(config.get("SLURM_VERSION", "")) >= (25, 5)
        found[""] = shown() if has_plugin or may_have_yaml or found else Topology()
        if file := self.profile.topology_file:
            own = replace(parse_topologies(read_text(Path(file), 64 * MIB), file)[0], source="file")
        else:
            own = from_features(nodes.values() if self.profile.rack_features else (), self.profile.rack_features)
        return {name: own if topology.kind == "flat" else topology for name, topology in found.items()}

    def _ask(self, *command: str) -> str:
        return commands.ask(command, self.profile.query_timeout)

    def _ask_if_possible(self, *command: str) -> str:
        """For what a site may hide. Slurm itself then judges a job by it."""
        timeout = _ACCOUNTING_TIMEOUT if command[0] == "sacctmgr" else self.profile.query_timeout
        try:
            return commands.ask(command, timeout)
        except (UnreachableError, DeniedError):
            return ""


def _is_private(config: Mapping[str, str], *kinds: str) -> bool:
    return any(kind in config.get("PrivateData", "") for kind in kinds)


def _is_set(config: Mapping[str, str], key: str) -> bool:
    return config.get(key, "(null)") != "(null)"


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _groups() -> set[str]:
    """Slurm looks them up itself, so it knows of a group that the user has joined since logging in."""
    names = set()
    for group in {*os.getgroups(), *os.getgrouplist(_user(), os.getgid())}:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(group).gr_name)
    return names
