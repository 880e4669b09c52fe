"""Dask inside a job: TLS, the scheduler and its workers, and teams of workers that exchange halos."""
