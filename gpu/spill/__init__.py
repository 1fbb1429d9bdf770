"""Jobs that run in pieces, written once for both back ends."""
