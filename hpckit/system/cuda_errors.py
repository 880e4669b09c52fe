"""Which of the CUDA driver's errors say that a node is broken, and which that the software is wrong for it."""

#: The CUresult codes that another node with the same software would not give.
NODE_FAULTS = {
    46: "CUDA_ERROR_DEVICE_UNAVAILABLE",
    100: "CUDA_ERROR_NO_DEVICE",
    102: "CUDA_ERROR_DEVICE_NOT_LICENSED",
    214: "CUDA_ERROR_ECC_UNCORRECTABLE",
    220: "CUDA_ERROR_NVLINK_UNCORRECTABLE",
    802: "CUDA_ERROR_SYSTEM_NOT_READY",
    803: "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    999: "CUDA_ERROR_UNKNOWN",
}


def is_node_fault(code: int) -> bool:
    """Whether this CUresult blames the node. One that is not listed does not, so it excludes no node."""
    return code in NODE_FAULTS
