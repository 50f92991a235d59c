"""A test's name in results, and the command that checks it alone."""

from __future__ import annotations

import os
import shlex
import sys
import sysconfig

import pytest

from pytest_gpuleak import options
from pytest_gpuleak.heap import names
from pytest_gpuleak.ranks import launchers

# The settings that a verdict depends on. Counts of runs and times only make it more or less sure.
_DECISIVE = [name for name in options.PER_TEST if not name.endswith(("runs", "time", "growth"))]


def _from_here(item: pytest.Item) -> str:
    here = item.config.invocation_params.dir
    is_near = item.path.is_relative_to(here) or item.path.is_relative_to(item.config.rootpath)
    return os.path.relpath(item.path, here) if is_near else str(item.path)


def _is_misplaced(item: pytest.Item) -> bool:
    """Outside the root, pytest cuts the path down to what follows the argument that led to it."""
    path = item.nodeid.partition("::")[0]
    return not item.path.is_relative_to(item.config.rootpath) and (
        not path or item.config.getoption("pyargs")
    )


def _module(item: pytest.Item) -> str | None:
    """The dotted name by which --pyargs finds its file."""
    homes = [entry for entry in sys.path if entry and item.path.is_relative_to(entry)]
    if not item.config.getoption("pyargs") or not homes or item.path.suffix != ".py":
        return None
    packages = [home for home in homes if not os.path.exists(os.path.join(home, "__init__.py"))]
    return ".".join(item.path.relative_to(max(packages or homes, key=len)).with_suffix("").parts)


def _within_file(item: pytest.Item) -> str:
    _, separator, rest = item.nodeid.partition("::")
    return separator + rest


def name(item: pytest.Item) -> str:
    """pytest's id, unless that does not tell the test from one in another file."""
    if not _is_misplaced(item):
        return item.nodeid
    return (_module(item) or _from_here(item)) + _within_file(item)


def _needs_python(item: pytest.Item) -> bool:
    """Whether `pytest` is no command, or the tests import from where `python -m` was started."""
    config = item.config
    program = getattr(config, "workerinput", {}).get("mainargv", sys.argv)[0]
    if os.path.basename(program) != "__main__.py":
        return False
    if not os.path.exists(os.path.join(sysconfig.get_path("scripts"), "pytest")):
        return True
    here = config.invocation_params.dir
    if item.path.parent == here and config.getoption("importmode") != "importlib":
        return False  # pytest puts it on the path
    local = {entry.removesuffix(".py") for entry in os.listdir(here)} - {"conftest"}
    return any(names.file_of(name).startswith(f"{here}{os.sep}{name}") for name in local)


def command(item: pytest.Item) -> str:
    """As it must be typed where pytest was started."""
    config, inside = item.config, _within_file(item)
    if config.getoption("loadgroup", False) and item.get_closest_marker("xdist_group"):
        inside = inside.rpartition("@")[0]
    module = _module(item) if _is_misplaced(item) else None
    words = ["--pyargs", module + inside] if module else [_from_here(item) + inside]
    if isinstance(item, pytest.DoctestItem) and item.path.suffix == ".py":
        words.append("--doctest-modules")
    if (mode := config.getoption("importmode")) != "prepend":
        words.append(f"--import-mode={mode}")
    words += [f"--config-file={file}" for file in [config.getoption("inifilename")] if file]
    words += [f"--override-ini={entry}" for entry in config.getoption("override_ini") or ()]
    for setting in (*_DECISIVE, "meters"):
        if (value := config.getoption(options.ini_key(setting))) is not None:
            words.append(f"{options.flag(setting)}={value}")
    command = ["python", "-m", "pytest"] if _needs_python(item) else ["pytest"]
    if launcher := launchers.command():
        command = [*launcher, "pytest"]
    return shlex.join([*command, "--gpuleak", *words])
