"""Running a script or a module as Python itself would."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from pytest_gpuleak.settings import SettingError


def make_way_for(folders: Sequence[str], earlier_modules: Collection[str]) -> None:
    """Forget the modules that we imported, where these folders have their own of the same name."""
    theirs = {found.name for found in pkgutil.iter_modules(folders)} - {"pytest_gpuleak"}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] in theirs else None
        if (
            file
            and name not in earlier_modules
            and not file.startswith(tuple(f"{f}{os.sep}{name.partition('.')[0]}" for f in folders))
        ):
            del sys.modules[name]


class Script:
    """Creating it sets `sys.argv` and `sys.path`, and runs none of it but its parent packages.

    Attributes:
        name: as the user gave it, and `module_name` the one by which it could be imported.
        tree: its code, which may be added to before `run`.
    """

    def __init__(self, name: str, is_module: bool, arguments: list[str]) -> None:
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(
                0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
            )
        self.is_module = is_module
        sys.argv[:] = ["-m", *arguments]  # as a module's parent packages see it
        self.name, self._spec = name, self._find(name) if is_module else None
        self.file = os.path.abspath(self._spec.origin or "" if self._spec else name)
        self.module_name = self._spec.name if self._spec else Path(name).stem
        try:
            self.tree = ast.parse(Path(self.file).read_bytes(), self.file)
        except OSError as error:
            raise SettingError(f"cannot read {name}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise SettingError(f"{name} is not valid Python: {error}") from None
        sys.argv[:] = [self.file if is_module else name, *arguments]

    def name_of_step(self, given: str) -> str:
        """The script's own functions are `__main__`'s, by whichever name the user calls it."""
        own = f"{self.module_name}."
        return f"__main__.{given.removeprefix(own)}" if given.startswith(own) else given

    @staticmethod
    def _find(name: str) -> ModuleSpec:
        """An error in one of its parent packages is the program's own, and passes through."""
        try:
            is_absolute = name != "__main__" and not name.startswith(".")  # `__main__` is ours
            spec = importlib.util.find_spec(name) if is_absolute else None
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(name := f"{name}.__main__")
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            spec = None
        if spec is None:
            raise SettingError(f"there is no module {name!r}")
        return spec

    def run(self) -> BaseException | None:
        """Returns what ended it, if that was an exception. Its traceback starts in the script."""
        main = ModuleType("__main__")
        vars(main).update(__file__=self.file, __builtins__=builtins, __cached__=None)
        main.__loader__ = (
            self._spec.loader if self._spec else SourceFileLoader("__main__", self.file)
        )
        main.__spec__, main.__package__ = self._spec, self._spec.parent if self._spec else None
        self._ours, sys.modules["__main__"] = sys.modules["__main__"], main
        try:
            exec(compile(self.tree, self.file, "exec", dont_inherit=True), vars(main))
        except BaseException as error:
            return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        return None
