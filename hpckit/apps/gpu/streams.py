"""Work for a GPU: streams, the events that order them, launches whose arguments are packed once, and graphs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from hpckit.apps.gpu.calls import call
from hpckit.apps.gpu.compiler import Source, machine_code
from hpckit.apps.gpu.context import own_device


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes that a kernel can reach: the GPU's own, or pinned ones of the host."""

    address: int
    nbytes: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}


#: A kernel takes memory as a pointer, an int as a `long long`, and an array by value, as a struct of its bytes.
Argument = DeviceMemory | int | NDArray[Any]


class Launch:
    """One call of a kernel, which can be made again and again."""

    def __init__(
        self, source: Source, kernel: str, blocks: tuple[int, int], threads: int, *arguments: Argument
    ) -> None:
        self._values = [np.array(_value_of(argument)) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*(value.ctypes.data for value in self._values))
        self._form = (_kernel(source, kernel), *blocks, 1, threads, 1, 1, 0)

    def __call__(self, stream: Stream) -> None:
        call(driver.cuLaunchKernel, *self._form, stream.handle, ctypes.addressof(self._pointers), 0)


class Event:
    def __init__(self, owner: ExitStack) -> None:
        self.handle = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        owner.callback(driver.cuEventDestroy, self.handle)

    def record(self, stream: Stream) -> None:
        call(driver.cuEventRecord, self.handle, stream.handle)

    def synchronize(self) -> None:
        call(driver.cuEventSynchronize, self.handle)


class Stream:
    """Its work is done in order, and beside that of other streams. What it makes is freed when `owner` closes."""

    def __init__(self, owner: ExitStack, urgent: bool = False) -> None:
        lowest, highest = call(driver.cuCtxGetStreamPriorityRange)
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = call(driver.cuStreamCreateWithPriority, flags, highest if urgent else lowest)
        owner.callback(driver.cuStreamDestroy, self.handle)
        self._owner, self._end = owner, Event(owner)

    def wait_for(self, other: Stream) -> None:
        """Hold back what comes next until the other stream has done all that it was given so far."""
        other._end.record(other)
        call(driver.cuStreamWaitEvent, self.handle, other._end.handle, 0)

    def synchronize(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)

    def drain(self) -> None:
        """Wait before memory is freed. After a fault the driver repeats it to every call, which is no news."""
        driver.cuStreamSynchronize(self.handle)

    def graph(self, launches: Iterable[Launch]) -> Callable[[], None]:
        """Gives a function that puts all these launches into the stream, with one call to the driver."""
        launches = list(launches)
        if not launches:
            return lambda: None
        call(driver.cuStreamBeginCapture, self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for launch in launches:
                launch(self)
        finally:
            captured = call(driver.cuStreamEndCapture, self.handle)
        self._owner.callback(driver.cuGraphDestroy, captured)
        graph = call(driver.cuGraphInstantiate, captured, 0)
        self._owner.callback(driver.cuGraphExecDestroy, graph)

        def replay() -> None:
            call(driver.cuGraphLaunch, graph, self.handle)

        return replay


def blocks_for(count: int, threads: int) -> int:
    return -(-count // threads)


def _value_of(argument: Argument) -> Any:
    if isinstance(argument, DeviceMemory):
        return np.uint64(argument.address)
    if isinstance(argument, int):
        return np.int64(argument)
    return argument


@cache
def _kernel(source: Source, name: str) -> Any:
    return call(driver.cuModuleGetFunction, load(source), name.encode())


@cache
def load(source: Source) -> Any:
    """Compile for this process's GPU, unless that is on disk, and hand the code to the driver."""
    code = np.frombuffer(machine_code(source, own_device().architecture), np.uint8)
    return call(driver.cuModuleLoadData, code.ctypes.data)
