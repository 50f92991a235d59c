"""One file for each source of readings."""

from __future__ import annotations

import importlib
import pkgutil

from pytest_gpuleak.meters.base import Source
from pytest_gpuleak.model import KINDS


def built_in() -> list[Source]:
    """A fresh instance of every meter, host ones first."""
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
        if not module.ispkg
    ]
    sources: list[Source] = [cls() for module in modules for cls in getattr(module, "SOURCES", ())]
    return sorted(sources, key=lambda source: (KINDS.index(source.kind), source.resolution))
