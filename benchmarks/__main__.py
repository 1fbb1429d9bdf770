import argparse
from importlib.util import find_spec
from pathlib import Path

from benchmarks import crossover, end_to_end, startup

_PARTS = ["startup", "end-to-end", "crossover", "card"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Sortyard beside its peers.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--log2-items", type=int, default=28)
    parser.add_argument("--plot", type=Path, help="draw the crossover into this PNG file")
    arguments = parser.parse_args()
    count = 1 << arguments.log2_items
    if "startup" in arguments.only:
        startup.run()
    if "end-to-end" in arguments.only:
        end_to_end.run(count)
    if "crossover" in arguments.only:
        crossover.run(count, arguments.plot)
    if "card" in arguments.only:
        if not all(map(find_spec, ["cupy", "torch"])):
            raise SystemExit("the card's part needs a GPU, and CuPy, cuda-cccl and PyTorch installed")
        from benchmarks import card

        card.run(count)


if __name__ == "__main__":
    main()
