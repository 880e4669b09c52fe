"""A GPU's memory, and copies to and from it. Whatever is made here is freed when its `owner` closes."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from hpckit.apps.gpu.calls import call
from hpckit.apps.gpu.streams import DeviceMemory, Stream

_HOST, _DEVICE = driver.CUmemorytype.CU_MEMORYTYPE_HOST, driver.CUmemorytype.CU_MEMORYTYPE_DEVICE


@dataclass(frozen=True)
class Box:
    """The place of a 3-D array within a larger one on the GPU."""

    #: Of its first element.
    address: int
    #: Bytes from row to row, and rows from plane to plane.
    pitch: int
    rows: int


def allocate(owner: ExitStack, nbytes: int) -> DeviceMemory:
    pointer = call(driver.cuMemAlloc, max(nbytes, 1))
    owner.callback(driver.cuMemFree, pointer)
    return DeviceMemory(int(pointer), nbytes)


def pin(owner: ExitStack, pages: NDArray[np.uint8]) -> DeviceMemory:
    """Let kernels read and write these pages of the host. They must outlive `owner`."""
    call(driver.cuMemHostRegister, pages.ctypes.data, pages.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
    owner.callback(driver.cuMemHostUnregister, pages.ctypes.data)
    return DeviceMemory(int(call(driver.cuMemHostGetDevicePointer, pages.ctypes.data, 0)), pages.nbytes)


def to_device(owner: ExitStack, array: NDArray[Any], stream: Stream) -> DeviceMemory:
    memory = allocate(owner, array.nbytes)
    upload(memory, array, stream)
    return memory


def clear(memory: DeviceMemory, stream: Stream) -> None:
    if memory.nbytes:
        call(driver.cuMemsetD8Async, memory.address, 0, memory.nbytes, stream.handle)


def copy(target: DeviceMemory, source: DeviceMemory, stream: Stream) -> None:
    call(driver.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, stream.handle)


def upload(target: DeviceMemory, array: NDArray[Any], stream: Stream) -> None:
    """This and the other copies of the host's arrays return once the stream is through."""
    if array.size:
        array = np.ascontiguousarray(array)
        call(driver.cuMemcpyHtoDAsync, target.address, array.ctypes.data, array.nbytes, stream.handle)
        stream.synchronize()


def download(array: NDArray[Any], source: DeviceMemory, stream: Stream) -> None:
    """`array` is contiguous."""
    if array.size:
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, source.address, array.nbytes, stream.handle)
    stream.synchronize()


def upload_box(target: Box, array: NDArray[Any], stream: Stream) -> None:
    array = np.ascontiguousarray(array)
    order = _order_for(array)
    order.srcMemoryType, order.srcHost = _HOST, array.ctypes.data
    order.srcPitch, order.srcHeight = order.WidthInBytes, order.Height
    order.dstMemoryType, order.dstDevice = _DEVICE, target.address
    order.dstPitch, order.dstHeight = target.pitch, target.rows
    call(driver.cuMemcpy3DAsync, order, stream.handle)
    stream.synchronize()


def download_box(array: NDArray[Any], source: Box, stream: Stream) -> None:
    """`array` is contiguous."""
    order = _order_for(array)
    order.srcMemoryType, order.srcDevice = _DEVICE, source.address
    order.srcPitch, order.srcHeight = source.pitch, source.rows
    order.dstMemoryType, order.dstHost = _HOST, array.ctypes.data
    order.dstPitch, order.dstHeight = order.WidthInBytes, order.Height
    call(driver.cuMemcpy3DAsync, order, stream.handle)
    stream.synchronize()


def _order_for(array: NDArray[Any]) -> Any:
    order = driver.CUDA_MEMCPY3D()
    order.Depth, order.Height, order.WidthInBytes = *array.shape[:2], array.shape[2] * array.itemsize
    return order
