"""Sorts and scans of folders of parts, on Dask. `api` runs in the server, and `driver` in a child of it."""
