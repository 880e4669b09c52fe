"""Time steps on an NVIDIA GPU. The field stays there: only faces, receivers and snapshots cross the bus.

One stream computes the block's inside. Beside it an urgent one packs the faces, and once the host has swapped them
unpacks the halos and computes the edges. Each replays a graph, so a step costs the host about ten calls.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.gpu import memory
from hpckit.apps.gpu.context import check_memory, own_device
from hpckit.apps.gpu.streams import DeviceMemory, Event, Launch, Stream
from hpckit.apps.wave import exchange
from hpckit.apps.wave.launches import DevicePatch, place_in
from hpckit.apps.wave.patch import Floats, Layout, Patch, Region, Setting, mirror_image
from hpckit.apps.wave.stencil import REACH

#: Steps to a graph, where no exchange comes between them.
_STEPS_ALONE = 8


@dataclass(frozen=True)
class DeviceField:
    """A block's cells on the GPU. A box of them is fetched when it is asked for, from any thread."""

    level: DeviceMemory
    layout: Layout
    own: Region
    stream: Stream
    dtype = np.dtype(np.float32)
    ndim = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.own)

    def __getitem__(self, box: Region) -> Floats:
        own_device()
        ranges = [range(own.start, own.stop)[part] for own, part in zip(self.own, box, strict=True)]
        values = np.empty([len(along) for along in ranges], np.float32)
        memory.download_box(values, place_in(self.level, self.layout, *(along.start for along in ranges)), self.stream)
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self[(slice(None),) * 3], dtype)


class GpuStepper:
    def __init__(self, patch: Patch, setting: Setting, courant: Floats) -> None:
        # Two time levels, the medium, and a snapshot on its way to disk.
        check_memory(f"a block of {' x '.join(map(str, patch.layout.shape))} cells", 4 * 4 * patch.layout.size)
        self._patch, self._setting = patch, setting
        self._graphs: dict[tuple[int, int], tuple[Callable[[], None], Callable[[], None]]] = {}
        self._owner = owner = ExitStack()
        try:
            self._inside, self._edges, self._copies = Stream(owner), Stream(owner, urgent=True), Stream(owner)
            self._arrays = DevicePatch(owner, self._inside, patch, setting, courant)
            self._held = memory.allocate(owner, 4 * patch.layout.size)
            self._rounds = [
                _Round(owner, self._arrays, self._edges, patch.subdomain.halo, strips)
                for strips in exchange.rounds(patch, setting.surface)
            ]
        except BaseException:
            owner.close()
            raise

    def advance(self, first: int, forces: Floats) -> Floats:
        own_device()
        arrays, heard = self._arrays, np.empty((len(forces), len(self._setting.receivers)), np.float32)
        interval = self._patch.interval if self._rounds else _STEPS_ALONE
        for start in range(0, len(forces), arrays.most_steps):
            stop = min(start + arrays.most_steps, len(forces))
            memory.clear(arrays.visits, self._inside)
            memory.upload(arrays.forces, forces[start:stop], self._inside)
            self._edges.wait_for(self._inside)
            for step in range(start, stop, interval):
                self._take(first + step, min(interval, stop - step))
            self._inside.wait_for(self._edges)
            memory.download(heard[start:stop], arrays.heard, self._inside)
        return heard

    def read(self, step: int) -> DeviceField:
        return DeviceField(self._arrays.levels[step % 2], self._patch.layout, self._patch.own, self._inside)

    def hold(self, step: int) -> DeviceField:
        own_device()
        memory.copy(self._held, self._arrays.levels[step % 2], self._inside)
        self._copies.wait_for(self._inside)
        return DeviceField(self._held, self._patch.layout, self._patch.own, self._copies)

    def write(self, step: int, values: Floats) -> None:
        own_device()
        level, layout, (planes, rows, _) = self._arrays.levels[step % 2], self._patch.layout, self._patch.own
        memory.upload_box(place_in(level, layout, planes.start, rows.start), values, self._inside)
        if self._setting.surface:
            memory.upload_box(place_in(level, layout, 1 - REACH, rows.start), mirror_image(values), self._inside)

    def close(self) -> None:
        own_device()
        with self._owner:
            for stream in (self._inside, self._edges, self._copies):
                stream.drain()

    def _take(self, first: int, count: int) -> None:
        """The steps that one exchange serves."""
        key = first % 2, count
        if key not in self._graphs:
            self._graphs[key] = self._capture(*key)
        compute_inside, compute_edges = self._graphs[key]
        if not self._rounds:
            compute_inside()
            return
        faces, *corners = self._rounds
        is_deep = self._patch.interval > 1
        if not is_deep:
            # The inside and the edges each need the other's last step, and nothing of this one.
            self._inside.wait_for(self._edges)
            faces.pack(first)
            self._edges.wait_for(self._inside)
            compute_inside()
        else:
            # The inside's later steps overwrite the faces, and the edges' later steps need the inside's.
            faces.pack(first)
            self._inside.wait_for(self._edges)
            compute_inside()
        faces.swap_and_unpack(first)
        for later in corners:
            later.pack(first)
            later.swap_and_unpack(first)
        if is_deep:
            self._edges.wait_for(self._inside)
        compute_edges()

    def _capture(self, first: int, count: int) -> tuple[Callable[[], None], Callable[[], None]]:
        arrays, inside, edges = self._arrays, [], []
        for step in range(count):
            core, outer = self._patch.core(step + 1), self._patch.core(step + 1 - count)
            points = arrays.points_in(core)
            inside += arrays.step(first + step, [core], points)
            edges += arrays.step(first + step, hpckit.rim(outer, core), ~points)
        return self._inside.graph(inside), self._edges.graph(edges)


class _Round:
    """One round of an exchange: its buffers, and for each level and each set of them the launches that use them."""

    def __init__(
        self, owner: ExitStack, arrays: DevicePatch, stream: Stream, halo: Any, strips: exchange.Round
    ) -> None:
        self._stream, self._packed = stream, Event(owner)
        sizes = {face: sum(arrays.strip_bytes(strip.leaving) for strip in own) for face, own in strips.items()}
        if halo.cuda_aware:
            self._channel = halo.channel(sizes, lambda size: memory.allocate(owner, size))
        else:
            self._channel = halo.channel(sizes)
        addresses: dict[int, int] = {}

        def address_of(buffer: Any) -> int:
            if id(buffer) not in addresses:
                addresses[id(buffer)] = (buffer if halo.cuda_aware else memory.pin(owner, buffer)).address
            return addresses[id(buffer)]

        self._launches: dict[tuple[int, int], tuple[Launch, Launch]] = {}
        for turn, buffers in enumerate(self._channel.buffers):
            for step in (0, 1):
                leaving, filled = [], []
                for face, own in strips.items():
                    (outgoing, incoming), offset = map(address_of, buffers[face]), 0
                    for strip in own:
                        leaving.append((step - strip.age, strip.leaving, outgoing + offset))
                        filled.append((step - strip.age, strip.filled, incoming + offset))
                        offset += arrays.strip_bytes(strip.leaving)
                self._launches[step, turn] = arrays.copy_strips(leaving, True), arrays.copy_strips(filled, False)

    def pack(self, step: int) -> None:
        pack, _ = self._launches[step % 2, self._channel.turn]
        pack(self._stream)
        self._packed.record(self._stream)

    def swap_and_unpack(self, step: int) -> None:
        _, unpack = self._launches[step % 2, self._channel.turn]
        self._packed.synchronize()
        self._channel.swap()
        unpack(self._stream)
