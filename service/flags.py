"""What `sortyard serve` and `sortyard worker` both do as they start."""

import argparse
import resource
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from service.errors import StartupError
from service.settings import Settings


def settings_parser(command: str, summary: str, names: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command,
        description=f"{summary} Each setting is also a variable: --device is SORTYARD_DEVICE.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name in names:
        field = Settings.model_fields[name]
        flag, is_switch = "--" + name.replace("_", "-"), field.annotation is bool
        default = f" (default: {field.default})" if isinstance(field.default, str | int) and not is_switch else ""
        switch = {"nargs": "?", "const": "true"} if is_switch else {}
        parser.add_argument(flag, help=f"{field.description}{default}", metavar="X", **switch)  # type: ignore[arg-type]
    return parser


def parse_settings(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"SORTYARD_{str(first['loc'][0]).upper()}: {first['msg']}") from None


def raise_file_limit() -> None:
    """Every connection takes a descriptor, and the usual soft limit is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
