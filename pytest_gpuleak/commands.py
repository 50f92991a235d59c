"""The commands: the doctor, `run`, `attach`, and merging the reports of several shards."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Collection
from pathlib import Path

from pytest_gpuleak.programs import command, running
from pytest_gpuleak.report import files, html_report, json_report, terminal
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.settings import SettingError


def _merge(reports: list[Path], json: Path | None, html: Path | None) -> int:
    files.require_distinct({"--json": json, "--html": html})
    merged = Run()
    for number, report in enumerate(reports, 1):
        merged.absorb(json_report.read(report), f"shard {number}" if reports[1:] else None)
    if json:
        json_report.write(json, merged)
    if html:
        html_report.write(html, merged)
    for line, _ in terminal.summary(merged, verbosity=0):
        print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    sys.stdout.flush()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuleak", description="Show which meters work on this machine."
    )
    parser.add_argument(
        "--self-test",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="plant a small leak on each working meter, and show that it is seen",
    )
    commands = parser.add_subparsers(dest="command")
    command.for_run(
        commands.add_parser("run", help="watch a program for leaks", allow_abbrev=False)
    )
    command.for_attach(commands.add_parser("attach", help="look into a program that is running"))
    merge = commands.add_parser("merge", help="merge JSON reports")
    merge.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    merge.add_argument("-o", "--json", type=Path, metavar="FILE", help="write the merged JSON")
    merge.add_argument("--html", type=Path, metavar="FILE", help="write the merged page")
    return parser


def _other_than_run(given: argparse.Namespace) -> int:
    """Each is imported when it is asked for, since `run` is to start quickly."""
    if given.command == "merge":
        return _merge(given.reports, given.json, given.html)
    if given.command == "attach":
        from pytest_gpuleak.programs import attaching

        return attaching.main(given)
    from pytest_gpuleak import doctor

    return doctor.run(given.self_test)


def main(earlier_modules: Collection[str]) -> int:
    given = _parser().parse_args()
    try:
        if given.command != "run":
            return _other_than_run(given)
        program = running.WatchedRun(given, earlier_modules)
    except (SettingError, files.FileError) as error:
        print(f"error: {str(error).replace('--gpuleak-', '--')}", file=sys.stderr)
        return command.USAGE_ERROR
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return program.run()
