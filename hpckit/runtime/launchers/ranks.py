"""`launch: ranks`: the same program once for each GPU, as under srun."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hpckit.model.ranks import Place, rank_variables, rendezvous_variables
from hpckit.node.binding import Share, apply_binding, assume_gpus
from hpckit.runtime import launch
from hpckit.runtime.launchers.single import Single
from hpckit.runtime.task import Task, deal_ranks


class Ranks(Single):
    def hosts(self, task: Task) -> Sequence[str]:
        shape = task.batch.shape
        dealt = zip(task.nodes, deal_ranks(shape.processes, shape.nodes), strict=True)
        return [node for node, ranks in dealt for _ in ranks]

    def mpi(self, task: Task) -> str | None:
        return task.plan.profile.mpi

    def prepare(self, task: Task) -> None:
        address = launch.take_address(task)
        os.environ.update(rendezvous_variables(address, str(launch.free_port(address))))

    def take_place(self, task: Task, rank: int) -> None:
        shape, place, rotate = task.batch.shape, place_of(task, rank), self.rotates(task)
        assume_gpus(shape, task.plan.profile)
        share = Share(int(place.local_rank), place.local_world_size, shape.cpus)
        if share.index == 0:
            task.sample_this_node()
        launch.take_address(task, apply_binding(share, together=True, rotate=rotate))
        os.environ.update(rank_variables(place, own_gpu_first=rotate))
        os.environ.update(HPCKIT_RANK=str(rank), HPCKIT_LOCAL_RANK=str(share.index))
        if "SLURM_NTASKS" in os.environ:
            # srun leaves it out when it is given each rank's node, and Lightning then refuses to start.
            os.environ["SLURM_NTASKS_PER_NODE"] = str(share.count)

    def rotates(self, task: Task) -> bool:
        """Whether each rank has its own GPU first."""
        return task.step.devices == "rotated"

    def run(self, task: Task, play: launch.Play) -> int:
        if os.environ["HPCKIT_LOCAL_RANK"] == "0" and not launch.check_gpus(task):
            return 1
        return super().run(task, play)


def place_of(task: Task, rank: int) -> Place:
    shape = task.batch.shape
    dealt = deal_ranks(shape.processes, shape.nodes)
    node = next(node for node, ranks in enumerate(dealt) if rank in ranks)
    return Place(rank, rank - dealt[node].start, node, shape.processes, len(dealt[node]), shape.nodes)
