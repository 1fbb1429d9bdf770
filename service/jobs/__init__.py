"""Asynchronous jobs: on disk before they are acknowledged, and run again after a crash."""
