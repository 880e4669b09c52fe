"""Sizes a job for one partition and one kind of GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hpckit.model.accounting import Cap
from hpckit.model.errors import InputError
from hpckit.model.resources import Needs
from hpckit.model.site import Hardware, Partition, Site
from hpckit.model.units import MIB, human_size, plural
from hpckit.planning.gpus import GpuOffer
from hpckit.planning.policy import Breach, Policy, flags_of
from hpckit.records.batch import Held, Shape

MAX_SLOTS = 32


@dataclass(frozen=True)
class Boost:
    """What earlier failures add to a request, as far as the partition allows."""

    memory: int = 1
    time: int = 1
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fit:
    needs: Needs
    shape: Shape
    partition: Partition
    offer: GpuOffer | None = None
    #: The kinds of node that can take the job, and how many of each the partition has.
    hardware: Mapping[Hardware, int] = field(default_factory=dict)
    #: How many such tasks one of those nodes can run side by side.
    room: int = 1
    avoid: tuple[str, ...] = ()
    #: Why, for each of partition, nodes, gpus, cpus, memory and time.
    reasons: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    stranded: int = 0
    #: The limits on the jobs that may be queued, of all its partitions.
    caps: tuple[Cap, ...] = ()
    #: Why the site would not run it, as far as hpckit knows the site.
    breach: Breach | None = None
    #: What to tell the user if Slurm, which may know better, agrees with that.
    doubt: InputError | None = None
    #: The other partitions of the user's list that can take the same job.
    also_in: tuple[str, ...] = ()
    #: How many threads of each core it uses, where that is fewer than Slurm counts.
    threads_per_core: int | None = None
    #: Where a job has whole nodes: the size of a task that shares one with others of its kind.
    side_by_side: Fit | None = None

    @property
    def partitions(self) -> str:
        """As sbatch takes them."""
        return ",".join((self.shape.partition, *self.also_in))

    def limited_to(self, seconds: int) -> Fit:
        """As if its partition allowed no longer job."""
        shared = self.side_by_side and self.side_by_side.limited_to(seconds)
        return replace(self, partition=replace(self.partition, max_time=seconds), side_by_side=shared)

    def gpu_models(self, site: Site) -> set[str]:
        """Those that its partition has."""
        name = self.offer.gres if self.offer else "gpu"
        kinds = {site.nodes[node].hardware for node in self.partition.nodes if node in site.nodes}
        return {gres.model for kind in kinds for gres in kind.gres if gres.name == name and gres.count}

    def short_of_nodes(self, site: Site) -> bool:
        """Whether so many suitable nodes are down, drained or reserved that the job has to wait for them."""
        nodes = (site.nodes[name] for name in self.partition.nodes if name in site.nodes and name not in self.avoid)
        return bool(self.hardware) and sum(n.open and n.hardware in self.hardware for n in nodes) < self.shape.nodes


class UnfitError(Exception):
    """A partition cannot take the job; the arguments are the key of `resources` at fault, and why."""


@dataclass(frozen=True)
class Sizer:
    needs: Needs
    launch: str
    partition: Partition
    site: Site
    offer: GpuOffer | None
    kinds: Mapping[Hardware, int]
    boost: Boost
    policy: Policy
    #: Whether the task leaves the rest of a whole node to others of its job.
    shares_whole_node: bool = False
    #: The most that the policy lets this job have of each node.
    most_cpus: int | None = None
    most_memory: int | None = None

    def best(self) -> Fit:
        """One that has a breach, if the hardware allows no other."""
        errors, breaching = [], []
        for nodes in self.node_counts():
            try:
                sized = self.size_within_policy(nodes)
            except UnfitError as error:
                errors.append(error)
                continue
            if sized.breach is None:
                return sized
            breaching.append(sized)
        if breaching:
            return breaching[0]
        raise errors[0]

    def size_within_policy(self, nodes: int) -> Fit:
        """What hpckit chooses itself stays within the site's limits. What the user asks for may not."""
        policy, longest = self.policy, self.policy.max_time(nodes)
        partition = replace(self.partition, max_time=longest and max(longest, self.needs.time or 0))
        sizer = replace(self, partition=partition)
        try:
            sized = replace(sizer, most_cpus=policy.max_cpus(nodes), most_memory=policy.max_memory(nodes)).size(nodes)
        except UnfitError:
            sized = sizer.size(nodes)
        sized = replace(sized, caps=policy.caps, breach=policy.breach(sized.shape))
        if self.partition.whole_nodes and self.launch == "single" and not self.shares_whole_node:
            return replace(sized, side_by_side=replace(self, shares_whole_node=True).size_within_policy(nodes))
        return sized

    def node_counts(self) -> Iterator[int]:
        """Fewest nodes first; but an even split of the GPUs beats an idle GPU, up to twice the nodes."""
        needs, processes = self.needs, self.needs.processes or 1
        if needs.nodes:
            yield needs.nodes
            return
        gpus = (needs.gpus or 0) if self.offer else 0
        fewest = -(-gpus // max(map(self.offer.held_by, self.kinds))) if self.offer else 1
        fewest = min(max(fewest, self.policy.fewest_nodes), processes)
        counts = range(fewest, max(min(processes, gpus or processes, sum(self.kinds.values())), fewest) + 1)
        yield from sorted(counts, key=lambda count: (bool(gpus % count) or count > 2 * fewest, count))

    def size(self, nodes: int) -> Fit:
        needs, offer, partition = self.needs, self.offer, self.partition
        gpus = -(-(needs.gpus or 0) // nodes)
        processes = -(-(needs.processes or 1) // nodes)
        kinds = {kind: count for kind, count in self.kinds.items() if not offer or offer.held_by(kind) >= gpus}
        if offer and not kinds:
            most = max(map(offer.held_by, self.kinds))
            raise UnfitError("gpus", f"its nodes have at most {plural(most, 'GPU')} each, not {gpus}")
        cpus, why_cpus = self.cpus(kinds, gpus, processes)
        memory, why_memory = self.memory(kinds, gpus, processes, cpus)
        if memory and (cap := partition.max_memory_per_cpu) and memory > cap * cpus * processes:
            cpus, why_cpus = -(-memory // (cap * processes)), f"the partition gives at most {human_size(cap)} to a CPU"
        if cpus * processes > (most := max(map(self.cpu_limit, kinds))):
            raise UnfitError("cpus", f"a node gives at most {plural(most, 'CPU')}, not {cpus * processes}")
        kinds = {kind: count for kind, count in kinds.items() if self.cpu_limit(kind) >= cpus * processes}
        if memory and memory > (most := max(map(self.memory_limit, kinds))):
            raise UnfitError("memory", f"a node gives at most {human_size(most)}, not {human_size(memory)}")
        kinds = {kind: count for kind, count in kinds.items() if self.memory_limit(kind) >= (memory or 0)}
        key = "nodes" if needs.nodes else "gpus" if needs.gpus else "processes"
        if nodes > (most := sum(kinds.values())):
            each = f" with {plural(gpus, 'GPU')} each" if gpus else ""
            raise UnfitError(key, f"that takes {nodes:,} nodes{each}, and it can give {most:,}")
        time, why_time = self.time()
        shape = Shape(partition.name, nodes, gpus, needs.processes or 1, cpus, memory, time, self.launch)
        threads = max(map(self.threads_per_cpu, kinds))
        shape = replace(shape, preemptible=partition.preemptible, held=self.held(kinds), threads=threads)
        reasons = {"cpus": why_cpus, "memory": why_memory, "time": why_time} | self.explain(shape)
        usable = [name for name in partition.nodes if (node := self.site.nodes.get(name)) and node.hardware in kinds]
        avoid = self.boost.avoid if self.boost.avoid and len(set(usable) - set(self.boost.avoid)) >= nodes else ()
        stranded = min(self.stranded(kind, shape) for kind in kinds)
        room = min(self.room(kind, shape) for kind in kinds)
        sized = Fit(needs, shape, partition, offer, kinds, room, avoid, reasons, self.notes(shape, stranded), stranded)
        used = [kind.threads // self.threads_per_cpu(kind) for kind in kinds if self.threads_per_cpu(kind) > 1]
        return replace(sized, threads_per_core=min(used, default=None))

    @property
    def has_whole_nodes(self) -> bool:
        return self.needs.exclusive or self.partition.whole_nodes

    def held(self, kinds: Mapping[Hardware, int]) -> Held | None:
        if not self.has_whole_nodes:
            return None
        return Held(max(kind.count("gpu") for kind in kinds), max(kind.cpus for kind in kinds))

    def threads_per_cpu(self, kind: Hardware) -> int:
        """How many of Slurm's CPUs go with each of `cpus`.

        A site may give a job one thread of each core without saying so. Whole cores are right on any site, so those
        are what hpckit chooses. A number of the user's means what it does to the site's sbatch.
        """
        flags = flags_of(self.site, self.needs)
        used = {"nomultithread": 1, "multithread": kind.threads}.get(flags.get("hint", ""))
        if flags.get("threads-per-core", "").isdecimal():
            used = int(flags["threads-per-core"])
        used = used or self.site.profile.threads_per_core or (kind.threads if self.needs.cpus else 1)
        return max(kind.threads // used, 1)

    def node_cpus(self, kind: Hardware) -> int:
        """What the partition's jobs share."""
        return min(kind.cpus, self.partition.max_cpus_per_node or kind.cpus) // self.threads_per_cpu(kind)

    def node_memory(self, kind: Hardware) -> int:
        by_cpus = (self.partition.max_memory_per_cpu or kind.memory) * self.node_cpus(kind)
        return min(kind.memory, self.partition.max_memory_per_node or kind.memory, by_cpus)

    def cpu_limit(self, kind: Hardware) -> int:
        return min(self.node_cpus(kind), (self.most_cpus or kind.cpus) // self.threads_per_cpu(kind))

    def memory_limit(self, kind: Hardware) -> int:
        return min(self.node_memory(kind), self.most_memory or kind.memory)

    def share(self, kind: Hardware, gpus: int) -> float:
        """The part of a node that goes with these GPUs."""
        if not self.offer or (self.has_whole_nodes and not self.shares_whole_node):
            return 1.0
        return gpus * (self.offer.part if self.offer.gres != "gpu" else 1) / kind.count("gpu")

    def cpus(self, kinds: Mapping[Hardware, int], gpus: int, processes: int) -> tuple[int, str]:
        if self.needs.cpus:
            return self.needs.cpus, ""
        if not gpus and not self.needs.exclusive:
            return 1, "the default; set cpus for more"
        shares = (int(self.node_cpus(kind) * self.share(kind, gpus) + 1e-9) for kind in kinds)
        cpus = min(*shares, *map(self.cpu_limit, kinds))
        whose = "the node's CPUs" if self.share(next(iter(kinds)), gpus) == 1 else "the GPUs' share of the node's CPUs"
        return max(cpus // processes, 1), whose + (f", over {processes} processes" if processes > 1 else "")

    def memory(self, kinds: Mapping[Hardware, int], gpus: int, processes: int, cpus: int) -> tuple[int | None, str]:
        if not self.site.counts_memory and max(kind.memory for kind in kinds) <= MIB:
            return None, ""
        if self.needs.memory:
            memory = self.needs.memory * processes
            why = f"{human_size(self.needs.memory)} for each of {processes} processes" if processes > 1 else ""
        elif gpus or self.needs.exclusive:
            shares = (int(self.node_memory(kind) * self.share(kind, gpus)) for kind in kinds)
            memory = min(*shares, *map(self.memory_limit, kinds))
            memory = min(memory, (self.partition.max_memory_per_cpu or memory) * cpus * processes)
            why = "the node's memory" if self.share(next(iter(kinds)), gpus) == 1 else "the GPUs' share of its memory"
        else:
            share = min(self.node_memory(kind) // kind.cpus for kind in kinds)
            memory = min(self.partition.default_memory_per_cpu or share, share) * cpus * processes
            why = "the site's default for these CPUs; set memory for more"
        if self.boost.memory > 1:
            limits = sorted((self.memory_limit(kind) for kind in kinds), reverse=True)
            ceiling = limits[0] if self.launch == "single" else limits[-1]
            memory, why = max(min(memory * self.boost.memory, ceiling), memory), "more than last time, when it ran out"
        return max(memory // MIB, 1) * MIB, why

    def time(self) -> tuple[int, str]:
        time, why = (
            self.needs.time or self.site.profile.default_time,
            "" if self.needs.time else "the default; set time",
        )
        if self.boost.time > 1:
            time, why = max(time, 60) * self.boost.time, "more than last time, when it ran out"
        return min(time, self.partition.max_time or time), why

    def explain(self, shape: Shape) -> dict[str, str]:
        needs, offer = self.needs, self.offer
        if not offer:
            return {
                "nodes": ""
                if needs.nodes
                else f"the fewest that hold {plural(shape.processes, 'process', 'processes')}"
            }
        most = max(map(offer.held_by, self.kinds))
        nodes = f"{plural(needs.gpus or 0, 'GPU')}, and a node has {most}"
        if offer.part < 1:
            means = {"shard": "shards", "mps": "an MPS share", "gpu": "the smallest MIG slice that is enough"}
            return {"nodes": "", "gpus": f"{offer.part:.0%} of a GPU, as {means[offer.gres]}"}
        why = "per node, so that processes can reach each other's GPUs" if shape.processes > 1 else ""
        if needs.gpu_memory:
            why = f"the smallest model with {human_size(needs.gpu_memory)}"
        return {"nodes": nodes if shape.launch != "single" else "", "gpus": why}

    def stranded(self, kind: Hardware, shape: Shape) -> int:
        """GPUs of the node that the job leaves without a CPU or memory, so that nobody can use them."""
        rest = kind.count("gpu") - shape.gpus_per_node
        if self.has_whole_nodes:
            return 0 if self.shares_whole_node else max(rest, 0)
        cpus = kind.cpus - shape.cpus * shape.processes_per_node * self.threads_per_cpu(kind)
        memory = kind.memory - (shape.memory or 0)
        return max(rest - min(cpus, memory // (1024 * MIB) if shape.memory else rest), 0)

    def room(self, kind: Hardware, shape: Shape) -> int:
        if self.offer and self.offer.part < 1:
            return 1
        # Tasks without GPUs keep to one GPU's share of a GPU node, so that its other GPUs stay usable.
        whole = shape.gpus_per_node or self.partition.whole_nodes
        cpus = self.cpu_limit(kind)
        if not self.site.profile.threads_per_core:
            cpus = min(cpus, kind.cpus // kind.threads)  # the site may give a job no more
        cpus //= 1 if whole else kind.count("gpu") or 1
        limits = [MAX_SLOTS, cpus // shape.cpus, self.memory_limit(kind) // (shape.memory or 1)]
        if self.offer:
            gpus = self.offer.held_by(kind)
            limits.append(min(gpus, self.policy.max_gpus(1) or gpus) // shape.gpus_per_node)
        return max(min(limits), 1)

    def notes(self, shape: Shape, stranded: int) -> tuple[str, ...]:
        notes = []
        if idle := shape.nodes * shape.gpus_per_node - (self.needs.gpus or 0):
            even = shape.nodes * shape.gpus_per_node
            notes.append(f"{self.needs.gpus} GPUs do not split evenly: the job holds {even} and leaves {idle} idle")
        if stranded:
            notes.append(f"the job leaves {plural(stranded, 'GPU')} on each of its nodes that nobody else can use")
        if self.needs.gpu_share and self.offer and self.offer.part == 1 > self.needs.gpu_share:
            notes.append("this site has no shards, MPS or large enough MIG slice, so the job holds a whole GPU")
        return tuple(notes)
