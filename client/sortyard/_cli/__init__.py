"""The `sortyard` command."""
