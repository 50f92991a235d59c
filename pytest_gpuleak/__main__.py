"""`gpuleak`, or `python -m pytest_gpuleak`."""

import sys


def main() -> int:
    # A program's own statistics.py must not be taken for the standard one, nor the other way round.
    earlier_modules = set(sys.modules)
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    from pytest_gpuleak import commands

    return commands.main(earlier_modules)


if __name__ == "__main__":
    sys.exit(main())
