"""Another process on the same card."""

import subprocess
import sys
from contextlib import contextmanager

_HOG = """
import sys
from cupy.cuda import runtime
runtime.malloc(runtime.memGetInfo()[0] - (100 << 20))
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def card_taken():
    """All but 100 MiB of it."""
    with subprocess.Popen([sys.executable, "-c", _HOG], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
        assert hog.stdout.readline()
        yield
