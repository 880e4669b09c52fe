"""The entry point of a job: it runs its tasks alone, as ranks, or on Dask."""
