"""A compact job that has to queue on a large machine: its wide pool, and the looks that renew it."""

import math
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpckit
from hpckit.api.submit import start
from hpckit.backends.base import DeniedError, NodesUnavailableError, RefusedError
from hpckit.backends.slurm import commands
from hpckit.backends.slurm.occupancy import parse_running_jobs, running_jobs
from hpckit.engine.advance import advance
from hpckit.model.profile import Profile
from hpckit.model.site import Hardware, Node, Partition, Site
from hpckit.placement import hostlist
from hpckit.placement.choose import routes
from hpckit.placement.supply import RunningJob, groups_of, wide_pool
from hpckit.placement.topology import parse_topologies
from hpckit.records.queue import JobState
from tests.engine.simulated import SimulatedBackend

HOUR = 3600
#: Ten cells, a to j, each with four leaves of ten nodes.
CELLS = {cell: hostlist.expand(f"{cell}[00-39]") for cell in "abcdefghij"}
LINES = [
    *(f"SwitchName={cell}-{leaf} Nodes={cell}[{leaf}0-{leaf}9]" for cell in CELLS for leaf in range(4)),
    *(f"SwitchName={cell} Switches={cell}-[0-3]" for cell in CELLS),
    f"SwitchName=top Switches={','.join(CELLS)}",
]
NETWORK = parse_topologies("\n".join(LINES), "t.conf")[0]
NODES = [node for nodes in CELLS.values() for node in nodes]
GROUPS = groups_of(routes(NETWORK)[0], NODES)


def one_job_on_each_node(soon):
    """Those in the cells `soon` end within the hour."""
    return [RunningJob((node,), HOUR if node[0] in soon else 24 * HOUR) for node in NODES]


def cells_of(nodes):
    return "".join(sorted({node[0] for node in nodes}))


def test_the_groups_are_the_switches_below_the_lowest_that_holds_all_the_nodes():
    (part,) = routes(NETWORK)
    assert set(GROUPS.values()) == set(CELLS)
    assert set(groups_of(part, CELLS["c"]).values()) == {"c-0", "c-1", "c-2", "c-3"}
    assert groups_of(part, ["c00", "c01", "unknown"]) == {}


@pytest.mark.parametrize(
    ("waited", "cells"), [(599, "abcdefghij"), (1200, "cdegh"), (HOUR, "cde"), (4 * HOUR, "cd"), (99 * HOUR, "cd")]
)
def test_the_pool_is_where_jobs_end_soon_and_narrows_with_time(waited, cells):
    assert cells_of(wide_pool(GROUPS, (), one_job_on_each_node("cdeghj"), 16, waited)) == cells


def test_idle_nodes_count_and_a_shared_node_is_free_only_when_its_last_job_ends():
    running = [*one_job_on_each_node("ab"), *(RunningJob((node,), 24 * HOUR) for node in CELLS["a"])]
    assert cells_of(wide_pool(GROUPS, CELLS["j"], running, 32, 4 * HOUR)) == "bj"


def test_a_jobs_nodes_in_another_group_count_only_where_they_are_many():
    together, scattered = CELLS["j"][:12], [f"{cell}39" for cell in CELLS]
    running = [*one_job_on_each_node("abc"), RunningJob((*together, *scattered[:-1]), 24 * HOUR)]
    assert wide_pool(GROUPS, (), running, 16, HOUR) == {*CELLS["a"], *CELLS["b"], *together}


def test_where_jobs_are_hidden_the_pool_is_twice_as_wide_and_starts_from_idle_nodes():
    idle = CELLS["j"][:2]
    seen = [RunningJob((node,), 4 * HOUR) for node in NODES if node not in idle]
    assert cells_of(wide_pool(GROUPS, idle, seen, 16, 4 * HOUR)) == "aj"
    assert cells_of(wide_pool(GROUPS, idle, [], 16, 4 * HOUR)) == "abcj"


@given(st.integers(2, 60), st.floats(0, 1e6), st.lists(st.sampled_from([0, 60, HOUR, math.inf]), min_size=1))
def test_a_pool_always_has_room_for_the_job_twice(count, waited, ends):
    running = [RunningJob(tuple(NODES[first :: len(ends)]), end) for first, end in enumerate(ends)]
    pool = wide_pool(GROUPS, (), running, count, waited)
    assert len(pool) >= 2 * count and pool <= set(NODES)


def test_running_jobs_are_read_among_whatever_else_is_printed():
    text = "Welcome!\n1-02:03:04|n[1-2],m\n2:03:04|n3\n0:04|n4\nUNLIMITED|n5\nINVALID|n6\n1:00|\n1:00|n[\n"
    assert [(",".join(job.nodes), job.remaining) for job in parse_running_jobs(text)] == [
        *(("n1,n2,m", 93784), ("n3", 7384), ("n4", 4), ("n5", math.inf), ("n6", 0))
    ]


def test_a_site_that_refuses_to_list_them_gives_none(monkeypatch):
    def refuse(command, timeout):
        raise DeniedError("no")

    monkeypatch.setattr(commands, "ask", refuse)
    assert running_jobs(1) == []


class Centre(SimulatedBackend):
    """A full machine, whose queue moves only for helpers."""

    def __init__(self):
        super().__init__(Profile(), launch=None, now=lambda: self.time)
        self.time = time.time()
        self.idle, self.soon = (), "cd"
        #: The cells that the job was confined to by each update.
        self.updates = []
        self.refusals = {}

    def refuse(self, what):
        if what in self.refusals:
            raise self.refusals[what]

    def site(self):
        hardware = Hardware(4, 1 << 34)
        nodes = {name: Node(name, hardware, Hardware(0, 0) if name in self.idle else hardware) for name in NODES}
        partitions = (Partition("all", tuple(NODES), True),)
        return Site("slurm", "centre", self.profile, nodes=nodes, partitions=partitions, topologies={"": NETWORK})

    def schedule(self):
        pass

    def estimate(self, request):
        if any(directive.name == "exclude" for directive in request.directives):
            self.refuse("pool")

    def submit(self, submission):
        if submission.request.name.endswith("helper"):
            self.refuse("helper")
        return super().submit(submission)

    def confine(self, job, exclude, switches=None):
        self.refuse("update")
        self.updates.append(cells_of(set(NODES) - set(hostlist.expand(exclude))))

    def enqueue(self, resources="nodes: 16"):
        """Submit a job, and give its directives."""
        with open("flow.yaml", "w") as file:
            file.write(f"steps: {{a: {{run: a, launch: ranks, resources: {{{resources}}}}}}}")
        prepared = hpckit.plan("flow.yaml")
        start(prepared)
        self.run, self.began = prepared.state.run, self.time
        return {directive.name: directive.value for directive in self.all[0].submission.request.directives}

    def timers(self):
        return [own for own in self.all[1:] if own.job.alive and not own.submission.waits]

    def look(self):
        """Run the helper when it is due. Gives the minutes since the job was submitted."""
        (helper,) = self.timers()
        self.time = helper.begin + 1
        self.end(helper, JobState.COMPLETED)
        advance(self.run, self)
        return round((self.time - self.began) / 60)


@pytest.fixture
def centre(monkeypatch, tmp_path):
    backend = Centre()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "time", lambda: backend.time)
    monkeypatch.setattr("hpckit.engine.prepare.default_backend", lambda: "slurm")
    monkeypatch.setattr("hpckit.backends.slurm.client.SlurmBackend", lambda profile: backend)
    monkeypatch.setattr("hpckit.engine.pools.running_jobs", lambda timeout: one_job_on_each_node(backend.soon))
    return backend


def test_a_job_that_queues_is_left_alone_at_first_and_its_pool_then_follows_the_machine(centre):
    directives = centre.enqueue()
    assert "exclude" not in directives and directives["switches"] == "2@00:00:00"
    advance(centre.run, centre)
    assert centre.updates == []
    assert (centre.look(), centre.updates) == (10, ["abcdefghi"])
    centre.soon = "gh"
    assert (centre.look(), centre.updates) == (15, ["abcdefghi", "gh"])


def test_a_week_in_the_queue_takes_few_looks(centre):
    centre.enqueue()
    while centre.look() < 7 * 24 * 60:
        assert len(centre.updates) <= 18


def test_a_pool_of_free_nodes_is_released_after_its_patience_and_the_job_is_followed_from_there(centre):
    centre.idle = CELLS["j"][:16]
    assert set(NODES) - set(hostlist.expand(centre.enqueue()["exclude"])) == set(CELLS["j"][:20])
    centre.idle = ()
    assert [centre.look(), centre.look()] == [5, 10]
    assert centre.updates == ["abcdefghij", "abcdefghi"]


def test_a_wide_pool_holds_the_free_nodes_that_the_job_could_start_on(centre):
    centre.enqueue()
    centre.idle, centre.soon = CELLS["j"][:16], "abcdefg"
    centre.look()
    while centre.look() < 60:
        assert "j" in centre.updates[-1] and "h" not in centre.updates[-1]


@pytest.mark.parametrize(
    "resources", ["nodes: 100", "nodes: 16, placement: any", "nodes: 16, sbatch: {nodelist: j00}", "nodes: 1"]
)
def test_a_job_with_no_choice_or_wish_is_not_followed(centre, resources):
    centre.enqueue(resources)
    assert centre.timers() == []


@pytest.mark.parametrize("forbidden", ["update_jobs", "submit_from_nodes"])
def test_nor_is_one_at_a_site_that_is_known_to_forbid_the_means(centre, forbidden):
    centre.profile = replace(centre.profile, **{forbidden: False})
    assert "exclude" not in centre.enqueue()
    centre.time += 2 * HOUR
    advance(centre.run, centre)
    assert centre.timers() == centre.updates == []


def test_a_site_that_turns_out_to_forbid_updates_is_asked_once(centre):
    centre.refusals["update"] = DeniedError("this site does not let a waiting job be changed")
    centre.enqueue()
    centre.look()
    centre.time += 2 * HOUR
    advance(centre.run, centre)
    assert centre.timers() == [] and centre.all[0].job.state is JobState.PENDING
    assert centre.run.helper_log.read_text().count("stays as it is") == 1


def test_a_pool_that_no_helper_can_renew_is_released(centre):
    centre.enqueue()
    centre.look()
    centre.refusals["helper"] = RefusedError("no")
    centre.look()
    assert centre.updates[-1] == "abcdefghij" and centre.timers() == []


def test_a_pool_that_slurm_refuses_is_not_given(centre):
    centre.refusals["pool"] = NodesUnavailableError("Requested node configuration is not available")
    centre.enqueue()
    centre.look()
    assert centre.updates == ["abcdefghij"] and len(centre.timers()) == 1
