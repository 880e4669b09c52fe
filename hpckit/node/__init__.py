"""What a process knows of its node, without Dask: devices, binding, memory, signals and `Context`."""
