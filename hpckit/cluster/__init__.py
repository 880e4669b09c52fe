"""Dask inside a job: TLS, the scheduler and its workers."""
