"""Tables, on pyarrow. Only `requests` runs in the API process; all else runs in a helper."""
