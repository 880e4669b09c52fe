"""How a grid is cut, and how its halos travel."""

import itertools
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpckit
from hpckit.domain.cutting import cut
from hpckit.domain.sockets import SocketHalo
from tests.harness import until


def places(leaves, nodes, gpus):
    return [("top", f"leaf{a}", f"node{a}-{b}") for a in range(leaves) for b in range(nodes) for _ in range(gpus)]


@st.composite
def grids(draw):
    axes = draw(st.lists(st.tuples(st.integers(3, 14), st.integers(0, 3), st.booleans()), min_size=1, max_size=3))
    shape, halo, periodic = zip(*axes, strict=True)
    return hpckit.Grid(shape, halo, periodic=periodic)


@given(grids(), st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz")), min_size=1, max_size=12))
def test_blocks_cover_the_grid_once_and_their_traffic_is_as_told(grid, where):
    result, covered, between_leaves = cut(grid, where), np.zeros(grid.shape, int), 0
    blocks = {block.rank: block for block in result.blocks}
    for block in result.blocks:
        covered[block.region] += 1
        for (axis, side), rank in block.neighbours.items():
            assert blocks[rank].neighbours[axis, -side] == block.rank
            face = grid.halo[axis] * math.prod(block.shape) // block.shape[axis]
            between_leaves += face * (where[rank][0] != where[block.rank][0])
    assert (covered == 1).all() and len(blocks) == math.prod(result.counts) and max(blocks) < len(where)
    assert result.traffic[0] == between_leaves


@pytest.mark.parametrize(("leaves", "planes"), [(2, 1), (4, 2), (8, 3)])
def test_each_leaf_gets_a_compact_part_whatever_the_order_of_its_workers(leaves, planes):
    """Slabs would cut one plane fewer than there are leaves."""
    where = places(leaves, 2, 4)
    np.random.default_rng(0).shuffle(where)
    assert cut(hpckit.Grid((512,) * 3), where).traffic[1] == 2 * planes * 512**2


def test_no_other_deal_of_the_blocks_sends_less_between_leaves():
    grid, where = hpckit.Grid((24, 60, 36), (1, 3, 2)), places(2, 2, 2)
    result = cut(grid, where)

    def between(first):
        faces = ((b, axis, rank) for b in result.blocks for (axis, _), rank in b.neighbours.items())
        return sum(
            grid.halo[a] * math.prod(b.shape) // b.shape[a]
            for b, a, rank in faces
            if (b.rank in first) != (rank in first)
        )

    assert result.traffic[1] == min(map(between, itertools.combinations(range(8), 4))) == 2 * 60 * 36


@contextmanager
def linked(grid, ranks, share=True, meddle=None, **options):
    halos = [SocketHalo(grid, block, **options) for block in cut(grid, [("here",)] * ranks).blocks]
    addresses = {halo.block.rank: halo.addresses for halo in halos}
    if meddle:
        meddle(addresses)
    with ThreadPoolExecutor(ranks) as pool:
        try:
            list(pool.map(lambda halo: halo.connect(addresses, b"secret", share), halos))
            yield halos, pool
        finally:
            for halo in halos:
                halo.close()


@given(grids(), st.integers(1, 9), st.booleans())
def test_every_halo_cell_and_corner_comes_from_the_right_place(grid, ranks, share):
    def exchange(halo):
        subdomain = hpckit.Subdomain(grid, halo.block, halo)
        for turn in (1, 2, 3):
            whole = turn * np.arange(1, 2 * math.prod(grid.shape) + 1).reshape(2, *grid.shape)
            fields = [subdomain.padded(whole[..., *halo.block.region].astype(kind)) for kind in ("i2", "f8")][:turn]
            with halo.exchanging(*fields):
                pass
            for axis, (width, wraps) in enumerate(zip(grid.halo, grid.periodic, strict=True), 1):
                whole = np.pad(
                    whole, [(width * (a == axis),) * 2 for a in range(whole.ndim)], "wrap" if wraps else "constant"
                )
            around = [slice(p.start, p.stop + 2 * width) for p, width in zip(halo.block.region, grid.halo, strict=True)]
            for field in fields:
                np.testing.assert_array_equal(field, whole[:, *around])

    with linked(grid, ranks, share, timeout=10) as (halos, pool):
        assert all(link.shares_memory == share for halo in halos for link in halo.links.values())
        list(pool.map(exchange, halos))


def test_a_halo_larger_than_the_sockets_hold_arrives_while_both_sides_compute():
    fields = [np.full((3, 4_000_000), rank + 1.0) for rank in range(2)]

    def exchange(halo):
        with halo.exchanging(fields[halo.block.rank]):
            until(lambda: (fields[0][2, -1], fields[1][0, -1]) == (2, 1), "both halos", timeout=20)

    with linked(hpckit.Grid((2, 4_000_000), (1, 0), whole=[1]), 2, share=False) as (halos, pool):
        list(pool.map(exchange, halos))
    assert [field.mean(axis=1).tolist() for field in fields] == [[1, 1, 2], [1, 2, 2]]


def test_a_caller_without_the_secret_is_turned_away_and_the_neighbour_still_gets_in():
    strangers = []

    def knock(addresses):
        strangers.append(socket.create_connection(addresses[1][0]))
        strangers[0].sendall(bytes(64))

    with linked(hpckit.Grid([4]), 2, meddle=knock) as (halos, _), strangers[0], strangers[0].makefile("rb") as answer:
        assert len(answer.read()) == 64  # a challenge and a signature, and then the end
        assert all(len(halo.links) == 1 for halo in halos)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("message", ["rank 0 lost its neighbour, rank 1", "silent for 0.1 s"])
def test_a_neighbour_that_is_gone_or_silent_is_an_error(share, message):
    def exchange(halo):
        with halo.exchanging(np.zeros(4)):
            pass

    silent = "silent" in message
    with linked(hpckit.Grid([4]), 2, share, timeout=0.1 if silent else 60) as ((one, other), pool):
        waiting = pool.submit(exchange, one)
        if not silent:
            other.hang_up()
        with pytest.raises(hpckit.HpckitError, match=message):
            waiting.result()


def test_ranks_that_exchange_different_things_are_told_so():
    def exchange(halo):
        with (
            pytest.raises(hpckit.HpckitError, match="the same fields"),
            halo.exchanging(np.zeros(4, f"f{4 << halo.block.rank}")),
        ):
            pass

    with linked(hpckit.Grid([4]), 2) as (halos, pool):
        list(pool.map(exchange, halos))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(((4, 0),), "shape is"), (((2,) * 4,), "shape is"), ((8,), "shape is"), (((4.5,),), "shape is"),
     (((4, 4), -1), "halo is -1"), (((4, 4), (1, 1, 1)), "Give one value, or 2")],
)  # fmt: skip
def test_a_bad_grid_is_refused(arguments, message):
    with pytest.raises(hpckit.InputError, match=message):
        hpckit.Grid(*arguments)
