"""A Dask worker, its engine, and the tasks that run on it."""
