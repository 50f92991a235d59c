"""`python -m pytest_gpuleak`: the doctor, `run`, and merging the reports of several shards."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from pytest_gpuleak import doctor
from pytest_gpuleak.programs import command, running
from pytest_gpuleak.report import files, html_report, json_report, terminal
from pytest_gpuleak.report.run import Run


def _merge(reports: list[Path], json: Path | None, html: Path | None) -> int:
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


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pytest_gpuleak", description="Show which meters work on this machine."
    )
    parser.add_argument(
        "--self-test",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="plant a small leak on each working meter, and show that it is seen",
    )
    commands = parser.add_subparsers(dest="command")
    command.add_arguments(
        commands.add_parser("run", help="watch a program for leaks", allow_abbrev=False)
    )
    merge = commands.add_parser("merge", help="merge JSON reports")
    merge.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    merge.add_argument("-o", "--json", type=Path, metavar="FILE", help="write the merged JSON")
    merge.add_argument("--html", type=Path, metavar="FILE", help="write the merged page")
    arguments = parser.parse_args()
    if arguments.command == "run":
        return running.main(arguments)
    try:
        if arguments.command is None:
            return doctor.run(arguments.self_test)
        return _merge(arguments.reports, arguments.json, arguments.html)
    except files.FileError as error:
        print(f"error: {error}", file=sys.stderr)
        return running.USAGE_ERROR
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


if __name__ == "__main__":
    sys.exit(main())
