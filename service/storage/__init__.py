"""Data at rest: datasets, and files under the data root."""
