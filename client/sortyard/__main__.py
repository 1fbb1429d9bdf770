import sys


def main() -> None:
    if sys.argv[1:2] != ["serve"]:
        sys.exit("usage: sortyard serve [--help]")
    from service.server import serve

    sys.exit(serve(sys.argv[2:]))


if __name__ == "__main__":
    main()
