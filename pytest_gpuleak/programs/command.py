"""The options of `gpuleak run` and `gpuleak attach`."""

from __future__ import annotations

import argparse
from typing import Any

from pytest_gpuleak import options

USAGE_ERROR = 4
_OF_A_SESSION = ("require", "meters", "strict", "report_only", "baseline", "update_baseline")
_OF_A_SESSION += ("ignore", "json", "html")  # type: ignore[assignment]
_FOR_A_PROGRAM = {
    "threshold": "growth allowed per step, on host and device",
    "host_threshold": "host growth allowed per step (default: 1 KiB)",
    "device_threshold": "device and pinned growth allowed per step (default: 0)",
    "warmup": "first steps, which count as start-up (default: 1)",
    "max_runs": "steps of growth that are enough to judge (default: 400)",
    "max_time": "the longest that one search for lines may slow the program (default: 20)",
    "max_host_peak": "fail if live host memory ever rises by more, imports apart",
    "max_host_kept": "fail if the program ends with more host memory alive, imports apart",
    "strict": "findings, inconclusive and unmeasured fail too",
    "report_only": "measure and report, but keep the program's exit status",
    **dict.fromkeys(
        ("min_runs", "runs", "max_growth"), argparse.SUPPRESS
    ),  # they only limit repeats
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    for name in (*options.PER_TEST, *_OF_A_SESSION):
        metavar, text = options.ALL[name]
        shape: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        shape |= {"action": "append", "default": []} if name == "ignore" else {}
        parser.add_argument(flag(name), help=_FOR_A_PROGRAM.get(name, text), **shape)


def for_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser.add_argument(
        "--step",
        metavar="NAME",
        help="each call of this function or method is a step, such as app.Server.handle or "
        "__main__.answer (default: a batch of PyTorch's optimisers, a web request, or none)",
    )
    _add_shared_options(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def for_attach(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--for SECONDS] [OPTIONS] PID"
    parser.add_argument("pid", type=int, metavar="PID", help="the id of a Python process")
    parser.add_argument(
        "--for",
        dest="seconds",
        metavar="SECONDS",
        help="watch it for so long, and judge as `run` does (default: show what holds its memory)",
    )
    _add_shared_options(parser)
