"""The server's side: folders, and the processes that it starts. It imports neither Dask nor pyarrow."""
