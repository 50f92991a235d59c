"""`python -m pytest_gpuleak run`: its options."""

from __future__ import annotations

import argparse
from typing import Any

from pytest_gpuleak import options

_OF_A_SESSION = ("require", "meters", "strict", "report_only", "baseline", "update_baseline")
_OF_A_SESSION += ("ignore", "json", "html")  # type: ignore[assignment]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser.add_argument(
        "--step",
        metavar="NAME",
        help="each call of this function or method is a step, such as app.Server.handle or "
        "__main__.answer (default: a step of a PyTorch optimiser, or a request to an ASGI server)",
    )
    for name in (*options.PER_TEST, *_OF_A_SESSION):
        metavar, text = options.ALL[name]
        shape: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        shape |= {"action": "append", "default": []} if name == "ignore" else {}
        parser.add_argument(flag(name), help=text, **shape)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
