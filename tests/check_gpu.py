"""`make check-gpu`: what to run on a card after a change. Nothing else may use the card meanwhile."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.headline import checkout
from gpu.cores import usable_cores
from tests.support.public_files import FILES
from tests.support.server import KERNEL_CACHE, ROOT, Server, environment

# The seconds after which each stage is stopped. With compiling the kernels, they come to six minutes.
LIMITS = {"conformance": 190, "exhaustion": 40, "soak": 50, "headline": 60}
PYTEST = ["pytest", "-q", "-rfEs", "--tb=short", "--timeout=60", "--durations=3", "--disable-warnings"]
# Starting a process on the card, as each of these does again and again, is partly serial in the driver.
MOST_TEST_PROCESSES = 12


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.check_gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=list(LIMITS), help="the stages to run")
    parser.add_argument("--against", type=checkout, metavar="FOLDER", help="another checkout for the headline to time")
    parser.add_argument("--log2-items", type=int, default=28, help="scales the headline's sizes")
    parser.add_argument("--rehearse", action="store_true", help="try this command itself, on the CPU back end")
    return parser.parse_args()


def commands(arguments):
    if arguments.rehearse:
        shared, alone = ["-k", "cpu and test_flights"], ["-k", "cpu and test_max_items_fits"]
    else:
        shared, alone = (["--gpu", "-m", f"gpu and not slow and {which} whole_card"] for which in ("not", ""))
    against = ["--against", str(arguments.against)] if arguments.against else []
    return {
        "conformance": [*PYTEST, *shared, f"-n{min(usable_cores(), MOST_TEST_PROCESSES)}", "--dist=worksteal"],
        "exhaustion": [*PYTEST, *alone],
        "soak": ["benchmarks.soak", "--seconds=8", "--clients=8"],
        "headline": ["benchmarks.headline", f"--log2-items={arguments.log2_items}", *against],
    }


@contextmanager
def running(command, env):
    """Nothing that the command starts outlives the block, to hold the card during the next stage."""
    with subprocess.Popen([sys.executable, "-m", *command], cwd=ROOT, env=env, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def outcome(process, seconds):
    with suppress(subprocess.TimeoutExpired):
        return "FAILED" if process.wait(seconds) else "passed"
    process.send_signal(signal.SIGINT)  # pytest then reports what it has found so far
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    return "TIMED OUT"


def compile_kernels(device):
    """One server fills the cache for all the others. Returns the device's name."""
    with TemporaryDirectory() as folder:
        try:
            with closing(Server(Path(folder), device)) as server:
                server.check_works()
                return server.status()["device"]["name"]
        except AssertionError as error:
            sys.exit(f"check-gpu FAILED: no server starts on {device}, so nothing was checked.\n{error}")


def main():
    arguments, began = parse_arguments(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    if os.environ.get("TEST_FILES") and not FILES.is_dir():
        sys.exit(f"check-gpu FAILED: TEST_FILES names {FILES}, which is not a folder.")
    device = "cpu" if arguments.rehearse else "cuda"
    stages = {name: command for name, command in commands(arguments).items() if name in arguments.only}
    env = environment(with_pandas=True, device=device, cache_dir=KERNEL_CACHE)
    device_name = compile_kernels(device)
    results = {"kernels": ("passed", time.monotonic() - began)}
    with ExitStack() as stack:
        # It compiles during the first stage, and must be off the card before the others measure it.
        preparing = "headline" in stages and stack.enter_context(running([*stages["headline"], "--prepare"], env))
        for name, command in stages.items():
            print(f"\n== {name}")
            started = time.monotonic()
            if preparing and name != "conformance":
                outcome(preparing, LIMITS["headline"])
            # Tests choose their servers' settings themselves.
            with running(command, environment(with_pandas=True) if command[0] == "pytest" else env) as process:
                results[name] = outcome(process, LIMITS[name]), time.monotonic() - started
            print("== {}: {}, {:.0f} s".format(name, *results[name]))

    print(
        f"\n{'A rehearsal' if arguments.rehearse else 'check-gpu'} on {device_name}, {time.monotonic() - began:.0f} s"
    )
    for name, (verdict, seconds) in results.items():
        print(f"  {name:<12}{verdict:<10}{seconds:4.0f} s")
    if "conformance" in stages and FILES.is_dir():
        print(f"The public files were among the inputs: {len(list(FILES.iterdir()))} in {FILES}.")
    else:
        print("The public files were NOT among the inputs. Conformance reads them from the folder in TEST_FILES.")
    return int(any(verdict != "passed" for verdict, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
