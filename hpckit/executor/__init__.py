"""A `concurrent.futures.Executor` whose calls are the tasks of a run."""
