"""All that computes: planning, checked memory, the back ends and the worker. Internal."""
