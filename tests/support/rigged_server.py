"""`sortyard serve`, with the worker of `rigged_worker` and system calls that can fail."""

import errno
import os
import sys

from service import server, supervisor
from tests.support import faults

real_fallocate = os.posix_fallocate


def fallocate(*args):
    if faults.strikes("no_pages"):
        raise OSError(errno.ENOSPC, "no space")
    real_fallocate(*args)


if __name__ == "__main__":
    os.posix_fallocate = fallocate
    supervisor.WORKER_MODULE = "tests.support.rigged_worker"
    sys.exit(server.serve(sys.argv[2:]))
