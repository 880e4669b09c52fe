"""NVIDIA GPUs, through the driver's own interface. The kernels are CUDA C++, which NVRTC compiles on the node."""
