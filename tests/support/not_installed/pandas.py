"""Hides pandas from the servers under test. It is not a dependency, but pyarrow imports it unasked."""

raise ModuleNotFoundError("No module named 'pandas'", name="pandas")
