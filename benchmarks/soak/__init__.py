"""Many callers against a server that is killed again and again, with every answer checked."""
