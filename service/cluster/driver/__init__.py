"""The process that leads one job at a time: it submits tasks, and sees only counts and totals."""
